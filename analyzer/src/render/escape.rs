//! Keeps the job's own words as text in each format.

use crate::base::text::printable;

/// For an element's text or a quoted attribute, in HTML and in SVG.
pub(crate) fn html(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// One cell that a spreadsheet shows and never runs.
pub(crate) fn csv(text: &str) -> String {
    let text = printable(text);
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

/// For a table's cell or the rest of a line. Nothing in it becomes a link, a mention or an emoji.
pub(crate) fn markdown(text: &str) -> String {
    const WORD_JOINER: &str = "&#8288;";
    let text = printable(text);
    let words = text.trim_start_matches(' ');
    let mut safe = "&nbsp;".repeat(text.len() - words.len());
    for (at, c) in words.char_indices() {
        let (before, after) = (&words[..at], &words[at + c.len_utf8()..]);
        let is_in_word = before.ends_with(char::is_alphanumeric) && after.starts_with(char::is_alphanumeric);
        let is_markup = match c {
            '\\' | '`' | '*' | '[' | ']' | '<' | '>' | '|' | '~' | '&' | '$' | '#' => true,
            '_' => !is_in_word,
            ':' => after.starts_with('/'),
            '.' => before.ends_with("www"),
            _ => false,
        };
        safe.extend(is_markup.then_some('\\').into_iter().chain([c]));
        // Forges look for these in the rendered text, where a backslash is gone.
        let opens_emoji = c == ':' && (before.is_empty() || before.ends_with(' '));
        if matches!(c, '@' | '#') || opens_emoji {
            safe.push_str(WORD_JOINER);
        }
    }
    safe
}
