//! Keeps secrets on the command line out of recordings and reports, which get shared.

const MASK: &str = "***";

const SECRET_WORDS: &[&str] =
    &["auth", "authorization", "bearer", "credential", "credentials", "pass", "pw", "pwd"];
const SECRET_ENDINGS: &[&str] = &["key", "passphrase", "passwd", "password", "secret", "token"];

/// Masks the values in `--token X`, `--token=X`, `hub.token=X` and `scheme://user:X@host`, also inside a
/// script given as one argument.
pub fn masked(command: &[String]) -> Vec<String> {
    let mut follows_secret_flag = false;
    (command.iter())
        .map(|argument| {
            let is_value = std::mem::replace(&mut follows_secret_flag, is_secret_flag(argument));
            if is_value && !argument.starts_with("--") {
                return MASK.to_owned();
            }
            match argument.split_once('=') {
                // The value of a real argument runs to its end, spaces and all.
                Some((name, _)) if name.starts_with('-') && is_plain(name) && is_secret(name) => {
                    format!("{name}={MASK}")
                }
                _ => masked_script(argument),
            }
        })
        .collect()
}

fn masked_script(script: &str) -> String {
    let (mut masked, mut rest) = (String::new(), script);
    while !rest.is_empty() {
        let name_length = rest.find(|c| !is_name_character(c)).unwrap_or(rest.len());
        let (name, after) = rest.split_at(name_length.max(rest.ceil_char_boundary(1)));
        masked += name;
        rest = after;
        if let Some((kept, secret)) = secret_after(name, after) {
            masked += &after[..kept];
            masked += MASK;
            rest = &after[kept + secret..];
        }
    }
    masked
}

/// If a secret follows `name`: the lengths of what lies between them, and of the secret.
fn secret_after(name: &str, after: &str) -> Option<(usize, usize)> {
    if let Some(url) = after.strip_prefix("://") {
        let authority = url.split(|c: char| c == '/' || c.is_whitespace()).next()?;
        return Some(("://".len(), authority.rfind('@')?));
    }
    if !is_secret(name) {
        return None;
    }
    let assigned = after.trim_start_matches(['"', '\'']).trim_start().strip_prefix(['=', ':']);
    let spaced = name.starts_with('-') || name.eq_ignore_ascii_case("bearer");
    let value = assigned.or(spaced.then_some(after).filter(|after| after.starts_with(' ')))?.trim_start();
    let value = value.strip_prefix("Bearer ").unwrap_or(value);
    let length = match value.chars().next()? {
        quote @ ('"' | '\'') => value[1..].find(quote).map_or(value.len(), |end| end + 2),
        _ if value.starts_with("--") => return None,
        _ => value.find(char::is_whitespace).unwrap_or(value.len()),
    };
    Some((after.len() - value.len(), length))
}

fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '-' | '_' | '.')
}

fn is_plain(name: &str) -> bool {
    name.chars().all(is_name_character)
}

fn is_secret_flag(argument: &str) -> bool {
    argument.starts_with('-') && is_plain(argument) && is_secret(argument)
}

/// By whole words and endings, so that `--tokenizer` and `--max-tokens` stay readable.
fn is_secret(name: &str) -> bool {
    (name.to_lowercase().split(['-', '_', '.'])).any(|word| {
        SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|ending| word.ends_with(ending))
    })
}

#[cfg(test)]
mod tests {
    fn masked(command: &[&str]) -> Vec<String> {
        super::masked(&command.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    #[test]
    fn secrets_are_masked_in_every_spelling() {
        let commands: &[&[&str]] = &[
            &["--token", "hunter2"],
            &["--hf-token=hunter2"],
            &["--password=a hunter2"],
            &["--apiKey", "-hunter2"],
            &["env", "WANDB_API_KEY=hunter2", "python"],
            &["+logger.wandb.api_key=hunter2"],
            &["--db", "postgres://me:hunter2@db/x"],
            &["https://bucket/x?X-Amz-Credential=hunter2"],
            &["bash", "-c", "HF_TOKEN=hunter2 python t.py --secret 'a hunter2' --auth=\"b hunter2\""],
            &["--config", r#"{"aws_secret_access_key": "hunter2"}"#],
            &["-H", "Authorization: Bearer hunter2"],
        ];
        for command in commands {
            let masked = masked(command).join(" ");
            assert!(!masked.contains("hunter2") && masked.contains("***"), "{command:?} became {masked}");
        }
    }

    #[test]
    fn everything_else_is_kept() {
        let command = [
            "python",
            "tö.py",
            "--tokenizer",
            "gpt2",
            "--max-tokens=9",
            "--use-auth",
            "--lr",
            "1",
            "s3://b/a@1",
            "",
        ];
        assert_eq!(masked(&command), command);
        assert_eq!(masked(&["sh", "-c", "KEY=1 run --lr 2"])[2], "KEY=*** run --lr 2");
    }
}
