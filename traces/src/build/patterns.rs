//! Bounds the number of distinct names, for jobs that name a range after each request or read millions of files.
//!
//! The first 64,000 names are kept. After that, a new name is replaced by its pattern, in which `*` stands for each
//! word with a digit, if many names have that pattern already. Random names have no such pattern in common, so
//! past twice as many names the same is done with the first word alone, and past three times with `*`.

use crate::{Name, Names};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

const KEPT: usize = 64_000;
/// More than a model has layers.
const MANY: u32 = 256;

#[derive(Default)]
pub struct Patterns {
    /// How many names have each pattern, by its hash.
    members: FxHashMap<u64, u32>,
    /// How many names `members` knows of.
    counted: usize,
    first_used: Option<Name>,
    pattern: String,
}

impl Patterns {
    pub fn fold(&mut self, text: &str, names: &mut Names) -> Option<Name> {
        let count = names.iter().len();
        if count < KEPT || names.find(text).is_some() {
            return None;
        }
        for index in std::mem::replace(&mut self.counted, count)..count {
            without_numbers(names.text(Name::at(index)), &mut self.pattern);
            *self.members.entry(FxBuildHasher.hash_one(&self.pattern)).or_default() += 1;
            shorten(&mut self.pattern);
            // Apart, since a first word may also be a whole pattern.
            *self.members.entry(!FxBuildHasher.hash_one(&self.pattern)).or_default() += 1;
        }
        let is_common = |hash| self.members.get(&hash).is_some_and(|&members| members >= MANY);
        without_numbers(text, &mut self.pattern);
        if !is_common(FxBuildHasher.hash_one(&self.pattern)) {
            (count >= 2 * KEPT).then_some(())?;
            shorten(&mut self.pattern);
            if !is_common(!FxBuildHasher.hash_one(&self.pattern)) {
                (count >= 3 * KEPT).then_some(())?;
                self.pattern.replace_range(.., "*");
            }
        }
        let name = names.intern(&self.pattern);
        self.first_used.get_or_insert(name);
        Some(name)
    }

    pub fn warning(&self, names: &Names) -> Option<String> {
        Some(format!(
            "there are more than {KEPT} distinct names, so later ranges and files are counted under patterns such \
             as `{:.80}`",
            names.text(self.first_used?)
        ))
    }
}

/// `step12` keeps its letters, unless they may be hexadecimal digits.
fn without_numbers(text: &str, pattern: &mut String) {
    pattern.clear();
    for piece in text.split_inclusive(|c: char| !c.is_alphanumeric()) {
        let word = piece.trim_end_matches(|c: char| !c.is_alphanumeric());
        let Some(first_digit) = word.bytes().position(|byte| byte.is_ascii_digit()) else {
            pattern.push_str(piece);
            continue;
        };
        let (letters, rest) = word.split_at(first_digit);
        if rest.bytes().all(|byte| byte.is_ascii_digit()) && !letters.bytes().all(|it| it.is_ascii_hexdigit())
        {
            pattern.push_str(letters);
        }
        pattern.push('*');
        pattern.push_str(&piece[word.len()..]);
    }
}

/// Keeps the first word and what follows it, if there is a second.
fn shorten(pattern: &mut String) {
    let is_of_a_word = |c: char| c.is_alphanumeric() || c == '*';
    let later = pattern.trim_start_matches(|c| !is_of_a_word(c)).trim_start_matches(is_of_a_word);
    let later = later.trim_start_matches(|c| !is_of_a_word(c));
    pattern.truncate(if later.is_empty() { 0 } else { pattern.len() - later.len() });
    pattern.push('*');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_keep_what_does_not_count() {
        for (text, fine, coarse) in [
            ("request 1234567", "request *", "request *"),
            ("/data/train/n0144_12.jpg", "/data/train/n*_*.jpg", "/data/*"),
            ("ProfilerStep#7", "ProfilerStep#*", "ProfilerStep#*"),
            ("step12", "step*", "*"),
            ("für ab12-9f3e", "für *-*", "für *"),
        ] {
            let mut pattern = String::new();
            without_numbers(text, &mut pattern);
            assert_eq!(pattern, fine);
            shorten(&mut pattern);
            assert_eq!(pattern, coarse);
        }
    }

    #[test]
    fn no_names_grow_the_table_beyond_its_cap() {
        let letters =
            |number: usize| number.to_string().bytes().map(|it| char::from(it + 49)).collect::<String>();
        type Naming<'a> = &'a dyn Fn(usize) -> String;
        let cases: [(Naming, usize, &str); 3] = [
            (&|number| format!("request {number}"), KEPT, "request *"),
            (&|number| format!("user {}", letters(number)), 2 * KEPT, "user *"),
            (&|number| format!("{} asks", letters(number)), 3 * KEPT, "*"),
        ];
        for (text, kept, pattern) in cases {
            let (mut patterns, mut names) = (Patterns::default(), Names::default());
            for text in (0..3 * KEPT + 100).map(text) {
                patterns.fold(&text, &mut names).unwrap_or_else(|| names.intern(&text));
            }
            assert_eq!((names.iter().len(), names.text(Name::at(kept))), (kept + 1, pattern));
            assert_eq!(patterns.fold("epoch 3", &mut names).is_some(), pattern == "*");
        }
    }
}
