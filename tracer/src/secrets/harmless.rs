//! What is plainly no secret: names, numbers, short words and a URL's host.
//!
//! Keys and tokens are long, or change between letters, cases and digits far more often than words do.

use super::MASK;
use url::Url;

const LONGEST_WORD: usize = 12;
const LONGEST_WORD_IN_A_NAME: usize = 20;
const LONGEST_NUMBER: usize = 10;
/// Of a value between its slashes, such as `torch.distributed.launch`.
const LONGEST_PART: usize = 24;
const LONGEST_VALUE: usize = 64;
/// As `Res`, `Net` and `50` are.
const MOST_SYLLABLES: usize = 3;

/// How well-known services begin their tokens.
const TOKEN_PREFIXES: &str = "hf_ sk- sk_ pk_ rk_ ghp_ gho_ ghs_ ghu_ github_pat_ glpat- xoxb- xoxp- xapp- AKIA ASIA \
    AIza ya29. nvapi- dapi pypi- npm_ gsk_ r8_ wandb_v1_ eyJ";
const SHORTEST_TOKEN: usize = 8;

/// Such as `-np` or `--batch-size`. After one dash, what is not a short name may be a letter and its value.
pub(super) fn is_flag(word: &str) -> bool {
    match (word.strip_prefix("--"), word.strip_prefix('-')) {
        (Some(_), _) => is_name(word),
        (_, Some(name)) => {
            name.len() <= 3 || (name.len() <= LONGEST_WORD && name.bytes().all(|it| it.is_ascii_lowercase()))
        }
        _ => false,
    }
}

/// Of a flag, a variable or a setting.
pub(super) fn is_name(name: &str) -> bool {
    let mut words = name.trim_start_matches(['+', '~']).split(['-', '_', '.', '/']);
    !name.is_empty() && !has_token_prefix(name) && words.all(|word| is_word(word, LONGEST_WORD_IN_A_NAME))
}

/// A number, or short words with the punctuation of lists, addresses and relative paths.
pub(super) fn is_value(value: &str) -> bool {
    let is_short = |part: &str| {
        part.len() <= LONGEST_PART && part.split(['-', '_', '.', '+']).all(|it| is_word(it, LONGEST_WORD))
    };
    // `cuda:0` and `/data:/mnt` are harmless, but `user:word` is not.
    let follows_a_colon =
        |rest: &str| rest.is_empty() || rest.starts_with(|c: char| c.is_ascii_digit() || c == '/');
    let is_dashed = value.starts_with('-') && value.parse::<f64>().is_err();
    value.len() <= LONGEST_VALUE
        && !is_dashed
        && value
            .split(':')
            .skip(1)
            .all(|rest| !rest.contains('@') && (follows_a_colon(rest) || rest == "latest"))
        && value.split(['/', ',', ':', '@']).all(|part| is_short(part) && !has_token_prefix(part))
}

fn has_token_prefix(word: &str) -> bool {
    let is_rest = |rest: &str| rest.len() >= SHORTEST_TOKEN && !rest.contains('.');
    TOKEN_PREFIXES.split(' ').any(|prefix| word.strip_prefix(prefix).is_some_and(is_rest))
}

/// Letters and digits that make few syllables: runs of digits, of capitals, or of small letters after a capital.
fn is_word(word: &str, longest: usize) -> bool {
    let characters: Vec<char> = word.chars().collect();
    let begins_a_syllable = |&at: &usize| {
        let (before, own, after) = (characters[at - 1], characters[at], characters.get(at + 1));
        before.is_numeric() != own.is_numeric()
            || (own.is_uppercase() && (before.is_lowercase() || after.is_some_and(|it| it.is_lowercase())))
    };
    let longest = if word.contains(char::is_numeric) { LONGEST_NUMBER } else { longest };
    characters.iter().all(|c| c.is_alphanumeric())
        && characters.len() <= longest
        && (1..characters.len()).filter(begins_a_syllable).count() < MOST_SYLLABLES
}

/// The scheme, the host and the port. A path or a query may be a capability too.
pub(super) fn part_of_url(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://").filter(|(scheme, _)| is_value(scheme)) else {
        return MASK.into();
    };
    if rest.is_empty() {
        return text.into();
    }
    // People leave `/`, `?` and `#` unescaped in passwords, where a parser takes them for the host's end. So the
    // host is looked for after the last `@`, unless that could as well be in a query.
    let (user, address) = match rest.rsplit_once('@') {
        Some((before, _)) if before.contains(['?', '#']) => return format!("{scheme}://{MASK}"),
        Some((_, address)) => (format!("{MASK}@"), address),
        None => (String::new(), rest),
    };
    // Under a scheme that it does not know, the parser keeps a port that would be the default.
    let url = Url::parse(&format!("any://{address}")).ok();
    let is_host = |host: &str| host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:[]".contains(c));
    let Some(url) = url.filter(|url| url.host_str().is_some_and(is_host)) else {
        return format!("{scheme}://{MASK}");
    };
    let has_more = url.path().len() > 1 || url.query().is_some() || url.fragment().is_some();
    format!(
        "{scheme}://{user}{}{}",
        url.authority(),
        if has_more { format!("/{MASK}") } else { String::new() }
    )
}
