//! Where each run of a few tokens occurs, in time linear in their number.

use super::launches::Token;
use rustc_hash::FxHashMap;

pub(super) struct Runs {
    length: usize,
    /// For the run that starts at each place. Runs are numbered densely, in order of appearance.
    numbers: Vec<u32>,
    kinds: usize,
}

impl Runs {
    pub fn new(tokens: &[Token]) -> Self {
        let kinds = tokens.iter().max().map_or(0, |&most| most as usize + 1);
        Self { length: 1, numbers: tokens.to_vec(), kinds }
    }

    /// A run of twice the length is a pair of runs.
    pub fn grow_to(&mut self, length: usize) {
        while self.length < length {
            let mut known = FxHashMap::<[u32; 2], u32>::default();
            // What followed each run the last time, which in a loop mostly follows it again.
            let mut recent = vec![(u32::MAX, 0); self.kinds];
            let count = self.numbers.len().saturating_sub(self.length);
            for place in 0..count {
                let (first, second) = (self.numbers[place], self.numbers[place + self.length]);
                let recent = &mut recent[first as usize];
                if recent.0 != second {
                    let unused = known.len() as u32;
                    *recent = (second, *known.entry([first, second]).or_insert(unused));
                }
                self.numbers[place] = recent.1;
            }
            self.numbers.truncate(count);
            (self.length, self.kinds) = (2 * self.length, known.len());
        }
    }

    /// Gives `visit` the places of each run, in order of appearance.
    pub fn occurrences(&self, mut visit: impl FnMut(&[u32])) {
        let mut next = vec![0_u32; self.kinds];
        self.numbers.iter().for_each(|&number| next[number as usize] += 1);
        next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut places = vec![0; self.numbers.len()];
        for (place, &number) in (0..).zip(&self.numbers) {
            places[next[number as usize] as usize] = place;
            next[number as usize] += 1;
        }
        let mut start = 0;
        for end in next.into_iter().map(|end| end as usize) {
            visit(&places[std::mem::replace(&mut start, end)..end]);
        }
    }
}
