//! Values that are secrets by their name or their place, however harmless they look.

use super::MASK;

const WORDS: &str =
    "auth authorization bearer cookie credential credentials creds jwt pass pat pw pwd sas sig signature";
const ENDINGS: &str = "key keys passphrase passwd password passwords secret secrets token";

/// Goes through a command's words in order, and knows what the last flag has made of those that follow it.
#[derive(Default, Clone, Copy, PartialEq)]
pub(super) enum Values {
    #[default]
    Harmless,
    One,
    /// Up to the next flag, as after `--api-keys`.
    Several,
    /// `--max-tokens 9` is a count, and `--hf-tokens a b` is not.
    UnlessNumbers,
    /// All that are not flags, as after `wandb login`.
    Rest,
    /// As after `curl -u`.
    UserAndPassword,
}

impl Values {
    /// What follows a flag or a setting of this name.
    pub fn after(name: &str) -> Self {
        match name {
            "-u" | "--user" => Self::UserAndPassword,
            _ if is_secret(name) && name.ends_with(['s', 'S']) && !name.ends_with("ss") => Self::Several,
            _ if is_secret(name) => Self::One,
            _ if name.to_lowercase().ends_with("tokens") => Self::UnlessNumbers,
            _ => Self::Harmless,
        }
    }

    /// Takes the next word.
    pub fn is_secret(&mut self, word: &str) -> bool {
        let is_flag =
            word.starts_with("--") || (word.starts_with('-') && (*self != Self::One || word.len() == 2));
        let is_secret = !is_flag
            && match self {
                Self::Harmless => false,
                Self::One | Self::Several | Self::Rest => true,
                Self::UnlessNumbers => word.parse::<f64>().is_err(),
                Self::UserAndPassword => word.contains(':'),
            };
        *self = match *self {
            Self::Rest => Self::Rest,
            _ if is_flag && word.chars().all(is_name_character) => Self::after(word),
            Self::Several | Self::UnlessNumbers if is_secret => *self,
            // A setting's name as a word of its own, as `aws configure set` takes it.
            _ if word.contains('_') && !word.contains(['.', '/', '=']) && self::is_secret(word) => Self::One,
            _ if word == "login" => Self::Rest,
            _ => Self::Harmless,
        };
        is_secret
    }
}

/// Masks the values in `--token X`, `TOKEN=X`, `"token": "X"` and `Authorization: Basic X`, quoted or not.
pub(super) fn masked_in_script(script: &str) -> String {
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
    if !is_secret(name) {
        return None;
    }
    let assigned = after.trim_start_matches(['"', '\'']).trim_start().strip_prefix(['=', ':']);
    let spaced = name.starts_with('-') || name.eq_ignore_ascii_case("bearer");
    let value = assigned.or(spaced.then_some(after).filter(|after| after.starts_with(' ')))?.trim_start();
    let length = match value.chars().next()? {
        quote @ ('"' | '\'') => value[1..].find(quote).map_or(value.len(), |end| end + 2),
        _ if value.starts_with("--") => return None,
        // A header's value has spaces in it.
        _ if after.starts_with(':') => value.find(['"', '\'', '\n']).unwrap_or(value.len()),
        _ => value.find(char::is_whitespace).unwrap_or(value.len()),
    };
    Some((after.len() - value.len(), length))
}

fn is_name_character(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '-' | '_' | '.')
}

/// By whole words and endings, so that `--tokenizer` and `--max-tokens` stay readable.
fn is_secret(name: &str) -> bool {
    (name.to_lowercase().split(['-', '_', '.'])).any(|word| {
        WORDS.split(' ').any(|known| known == word) || ENDINGS.split(' ').any(|ending| word.ends_with(ending))
    })
}
