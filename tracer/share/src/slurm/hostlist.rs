//! Slurm's lists of numbers and of names.

/// No list of Slurm's is longer, and one that a job's name imitates must not fill the memory.
const LONGEST: usize = 1 << 16;

/// Expands `0-2,07-08`, keeping leading zeroes.
pub(super) fn numbers(ranges: &str) -> impl Iterator<Item = String> {
    let expand = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len().min(10);
        Some((first.parse::<u32>().ok()?..=last.parse().ok()?).map(move |number| format!("{number:0width$}")))
    };
    ranges.split(',').filter_map(expand).flatten().take(LONGEST)
}

/// Splits at the commas that are in no brackets.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    list.split(move |letter| {
        depth += i32::from(matches!(letter, '[' | '(')) - i32::from(matches!(letter, ']' | ')'));
        letter == ',' && depth == 0
    })
}

/// Expands `login,rack[1-2]-gpu[01,03]`.
pub(super) fn names(list: &str) -> Vec<String> {
    let expand = |mut rest: &str| {
        let mut names = vec![String::new()];
        while let Some((text, (ranges, after))) =
            rest.split_once('[').and_then(|(text, open)| Some((text, open.split_once(']')?)))
        {
            let longer =
                names.iter().flat_map(|name| numbers(ranges).map(move |n| format!("{name}{text}{n}")));
            (names, rest) = (longer.take(LONGEST).collect(), after);
        }
        names.into_iter().map(|name| name + rest).collect::<Vec<_>>()
    };
    items(list).flat_map(expand).take(LONGEST).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_multiply_and_keep_their_width() {
        let expected = ["login", "r1-g09", "r1-g10", "r1-g3", "r2-g09", "r2-g10", "r2-g3"];
        assert_eq!(super::names("login,r[1-2]-g[09-10,3]"), expected);
    }
}
