//! Keeps secrets on the command line out of recordings and reports, which get passed round.
//!
//! First the values that are named like secrets are masked (`named`). No list of names is ever complete, so of the
//! rest only what is plainly harmless is then kept (`harmless`). Masking twice gives the same as masking once.

mod harmless;
mod named;

use std::path::Path;

const MASK: &str = "***";

pub fn masked(command: &[String]) -> Vec<String> {
    let mut values = named::Values::default();
    let mut runs_remotely = false;
    let mut previous: Option<&str> = None;
    let mut mask = |argument| {
        let argument: &str = argument;
        let before = previous.replace(argument);
        runs_remotely |= before.is_some_and(|word| matches!(file_name(word), "ssh" | "pdsh"));
        if values.is_secret(argument) {
            MASK.to_owned()
        } else if before.is_none() && !argument.contains(['=', ':']) {
            argument.to_owned()
        } else if runs_remotely || before.is_some_and(takes_a_script) {
            masked_script(argument)
        } else {
            masked_word(argument)
        }
    };
    command.iter().map(|argument| mask(argument)).collect()
}

fn file_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or(word)
}

/// As `sh -c`, `bash -lc` and `sbatch --wrap` do.
fn takes_a_script(flag: &str) -> bool {
    let letters = flag.strip_prefix('-').filter(|letters| letters.bytes().all(|it| it.is_ascii_lowercase()));
    flag == "--wrap" || letters.is_some_and(|letters| letters.ends_with('c'))
}

/// Word by word, with the quotes, brackets and semicolons around each word kept.
fn masked_script(script: &str) -> String {
    let is_syntax = |c: char| c.is_whitespace() || "'\";&|<>(){}[]\\,".contains(c);
    let mut values = named::Values::default();
    let mask = |piece: &str| {
        let start = piece.trim_start_matches(is_syntax);
        let word = start.trim_end_matches(is_syntax);
        let shown = if !word.is_empty() && values.is_secret(word) { MASK.into() } else { masked_word(word) };
        if start[word.len()..].contains([';', '&', '|', '\n']) || piece.starts_with([';', '&', '|']) {
            values = named::Values::default();
        }
        [&piece[..piece.len() - start.len()], &shown, &start[word.len()..]].concat()
    };
    named::masked_in_script(script).split_inclusive(char::is_whitespace).map(mask).collect()
}

/// A flag, a setting such as `--lr=1` or `model.width=8`, or a value.
fn masked_word(word: &str) -> String {
    let (mut shown, mut value) = (String::new(), word);
    // As in `--env=MODE=fast`.
    while let Some((name, rest)) = value.split_once('=').filter(|(name, _)| harmless::is_name(name)) {
        if rest.starts_with('=') || (rest.is_empty() && !name.starts_with('-')) {
            // Base64 ends so.
            return shown + MASK;
        }
        shown = shown + name + "=";
        if named::Values::after(name).is_secret(rest.trim_start_matches('-')) {
            return shown + MASK;
        }
        value = rest;
    }
    if value.contains("://") {
        return shown + &harmless::part_of_url(value);
    }
    let is_shown = (harmless::is_flag(value) || harmless::is_value(value) || Path::new(value).exists())
        && named::masked_in_script(value) == value;
    shown + if is_shown { value } else { MASK }
}

#[cfg(test)]
mod tests {
    fn masked(command: &[&str]) -> Vec<String> {
        let command: Vec<String> = ["run"].iter().chain(command).map(ToString::to_string).collect();
        let masked = super::masked(&command);
        assert_eq!(super::masked(&masked), masked, "masking again changes it");
        masked[1..].to_vec()
    }

    #[track_caller]
    fn assert_hidden(secret: &str, commands: &[&[&str]]) {
        for command in commands {
            let command: Vec<String> = command.iter().map(|word| word.replace('§', secret)).collect();
            let masked = masked(&command.iter().map(String::as_str).collect::<Vec<_>>()).join(" ");
            let mut pieces = secret.split(|c: char| !c.is_alphanumeric()).filter(|piece| piece.len() > 3);
            assert!(masked.contains("***") && !pieces.any(|it| masked.contains(it)), "{command:?}: {masked}");
        }
    }

    #[test]
    fn even_a_short_word_is_masked_where_its_place_makes_it_a_secret() {
        let commands: &[&[&str]] = &[
            &["--token", "§"],
            &["--hf-token=§"],
            &["--token=--§"],
            &["--jwt", "§"],
            &["aws", "configure", "set", "aws_secret_access_key", "§"],
            &["--password=a §"],
            &["--apiKey", "-§"],
            &["--api-keys", "§", "§"],
            &["--hf-tokens=§"],
            &["env", "WANDB_API_KEY=§", "python"],
            &["--env=PGPASSWORD=§"],
            &["--export=ALL,HF_TOKEN=§"],
            &["+logger.wandb.api_key=§"],
            &["--db", "postgres://me:§@db/x"],
            &["--db", "postgres://me:§/§@db/x"],
            &["--db=https://me:1/§@db/x"],
            &["--db", "redis://:a?§#§@db"],
            &["https://bucket/x?X-Amz-Credential=§"],
            &["https://account.blob.example/c?sv=1&sig=§"],
            &["https://host/x?a=b@§"],
            &["https://hooks.example/services/§"],
            &["me:§@db"],
            &["bash", "-c", "HF_TOKEN=§ python t.py --secret 'a §' --auth=\"b §\""],
            &["--config", r#"{"aws_secret_access_key": "§"}"#],
            &["-H", "Authorization: Bearer §"],
            &["-H", "Authorization: Basic §"],
            &["-H", "X-Api-Key:§"],
            &["sh", "-c", "curl -H 'Authorization: Basic §' x"],
            &["sh", "-c", "wandb login --relogin § && python t.py"],
            &["wandb", "login", "§"],
            &["curl", "-u", "me:§"],
            &["mysql", "-p§"],
        ];
        assert_hidden("hunter2", commands);
    }

    #[test]
    fn a_token_is_masked_under_any_name_or_none() {
        let places: &[&[&str]] = &[
            &["§"],
            &["--x", "§"],
            &["--x=§"],
            &["X=§"],
            &["-x§"],
            &["sh", "-c", "a '§'; b"],
            &["ssh", "a", "b §"],
        ];
        for token in [
            "3f9a1c07be5d48e2a6c1f0937b2d5e84c7a09f16",
            "hf_abcdefgh",
            "sk-live-abcdefgh",
            "ghp_R7dK2mQx9ZpL4vWn8YtB3cHs6JfA1eGu5oXi",
            "AKIAEXAMPLEEXAMPLE00",
            "dXNlcjpwYXNz",
            "Zm9v/YmFy+YmF6==",
            "7c9e6679-7425-40de-944b-e07fc1f90ae7",
            "correct-horse-battery-staple",
            "qwhzkrmtpxlvbnsd",
            "Tr0ub4dor&3",
            "4111111111111111",
        ] {
            assert_hidden(token, places);
        }
    }

    #[test]
    fn what_is_plainly_harmless_is_kept() {
        let folder = tempfile::Builder::new().prefix("x9Qk3 Zr7").tempdir().unwrap();
        let command = "-m torch.distributed.run --nproc-per-node 8 tö.py --tokenizer gpt2 --max-tokens=9 --use-auth \
            --lr 3e-4 --betas 0.9,0.95 -np 4 --offset -1 --per_device_train_batch_size=16 --optim AdamW --fp16 \
            --model meta-llama/Llama-2-7b-hf model.arch=ResNet50 --device cuda:0 --master 10.0.0.1:29500 \
            tcp://node-1:29500 env:// pytorch/pytorch:2.1 me@node7 hf_trainer.py --seed 1234567890 -- ";
        let command: Vec<&str> = command.split(' ').chain(folder.path().to_str()).collect();
        assert_eq!(masked(&command), command);
        assert_eq!(masked(&["sh", "-c", "KEY=1 run --lr 2; cd 'x'"])[2], "KEY=*** run --lr 2; cd 'x'");
        assert_eq!(
            masked(&["sh", "-c", "wandb login a && python t.py"])[2],
            "wandb login *** && python t.py"
        );
        assert_eq!(masked(&["postgres://me:a/b@db.example:5432/x"]), ["postgres://***@db.example:5432/***"]);
    }
}
