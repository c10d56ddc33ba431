//! Wall time by owner and stack.

pub(crate) mod fold;
pub(crate) mod tree;

use crate::Error;
use crate::base::text::printable;
use crate::catalog::owners::{Owner, accumulate};
use crate::rank::trace::Rank;
use crate::rank::window::RankDetail;
use std::collections::BTreeMap;
use stepscope_traces::Ns;

/// The frames above each owner, joined by `;`.
pub(crate) type Stacks = BTreeMap<(Owner, String), Ns>;

/// Stacks whose widths sum exactly to the wall time of the chosen steps.
#[derive(Debug, Clone)]
pub struct FlameGraph {
    pub(crate) stacks: Stacks,
    pub(crate) total: Ns,
    pub(crate) ranks: usize,
    /// Summed over the ranks.
    pub(crate) steps: usize,
    pub(crate) simulated: bool,
}

impl FlameGraph {
    /// Of the rank `only`, or else of all. It has no stacks yet.
    pub(crate) fn new(ranks: &[Rank], only: Option<u32>) -> Self {
        let chosen = || ranks.iter().filter(|rank| only.is_none_or(|wanted| rank.number == wanted));
        let steps = chosen().flat_map(Rank::steps).filter(|(.., step)| !step.warmup && !step.time.is_empty());
        Self {
            stacks: Stacks::new(),
            total: 0,
            ranks: chosen().count(),
            steps: steps.count(),
            simulated: chosen().flat_map(|rank| &rank.traces).any(|trace| trace.timeline.origin.simulated),
        }
    }

    /// Those of one window.
    pub(crate) fn stacks(details: &[RankDetail], only: Option<u32>) -> Stacks {
        let mut stacks = Stacks::new();
        let chosen = details.iter().filter(|rank| only.is_none_or(|wanted| rank.number == wanted));
        for (window, times) in chosen.flat_map(RankDetail::measured) {
            for (owner, frames, time) in fold::stacks(window, &times, frame) {
                accumulate(stacks.entry((owner, frames.join(";"))).or_default(), time);
            }
        }
        stacks
    }

    pub(crate) fn add(&mut self, stacks: Stacks) {
        for (stack, time) in stacks {
            accumulate(&mut self.total, time);
            accumulate(self.stacks.entry(stack).or_default(), time);
        }
    }

    pub(crate) fn checked(self) -> Result<Self, Error> {
        if self.total == Ns::MAX { Err(Error::TooLong) } else { Ok(self) }
    }
}

/// A name that stays one frame in the folded format, whichever tool reads it.
fn frame(name: &str) -> String {
    let name = printable(name.trim_matches(' ')).replace(';', "\u{ff1b}");
    let is_number = |word: &str| word.chars().all(|c| c.is_ascii_digit() || c == '.');
    match name.trim().rsplit_once(' ') {
        _ if name.trim().is_empty() => "(unnamed)".into(),
        // A number after a space would be read as the first of a differential graph's two counts.
        Some((words, last)) if is_number(last) => format!("{words}\u{a0}{last}"),
        _ => name,
    }
}
