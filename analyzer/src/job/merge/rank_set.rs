//! Sets of ranks, which stay short in JSON and in words.

use crate::base::text::grouped;
use serde::Serialize;
use std::collections::BTreeSet;

const MOST_RUNS_IN_WORDS: usize = 8;

#[derive(Debug, Default, Clone, PartialEq, Serialize)]
pub(crate) struct RankSet(Vec<Run>);

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
struct Run {
    first: u32,
    last: u32,
}

impl FromIterator<u32> for RankSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ranks: I) -> Self {
        let mut runs: Vec<Run> = Vec::new();
        for rank in ranks.into_iter().collect::<BTreeSet<_>>() {
            match runs.last_mut() {
                Some(run) if run.last + 1 == rank => run.last = rank,
                _ => runs.push(Run { first: rank, last: rank }),
            }
        }
        Self(runs)
    }
}

impl RankSet {
    /// The ranks of a world of this size that are not in the set.
    pub fn missing_from(&self, world_size: u32) -> Self {
        let starts = std::iter::once(0).chain(self.0.iter().map(|run| run.last.saturating_add(1)));
        let ends = self.0.iter().map(|run| run.first.min(world_size)).chain([world_size]);
        let gaps = starts.zip(ends).filter(|(start, end)| start < end);
        Self(gaps.map(|(first, end)| Run { first, last: end - 1 }).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> u64 {
        count(&self.0)
    }

    /// Such as `rank 3`, or `ranks 0–7, 12`.
    pub fn words(&self) -> String {
        let (named, rest) = self.0.split_at(self.0.len().min(MOST_RUNS_IN_WORDS));
        let run = |&Run { first, last }: &Run| match last - first {
            0 => first.to_string(),
            1 => format!("{first}, {last}"),
            _ => format!("{first}–{last}"),
        };
        let more =
            if rest.is_empty() { String::new() } else { format!(" and {} more", grouped(count(rest))) };
        let named: Vec<String> = named.iter().map(run).collect();
        format!("{} {}{more}", self.agreeing("rank", "ranks"), named.join(", "))
    }

    pub fn agreeing(&self, singular: &'static str, plural: &'static str) -> &'static str {
        if self.len() == 1 { singular } else { plural }
    }
}

fn count(runs: &[Run]) -> u64 {
    runs.iter().map(|run| u64::from(run.last - run.first) + 1).sum()
}
