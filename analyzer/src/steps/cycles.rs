//! Groups calls of optimizers into cycles, one for each step.

use rustc_hash::{FxBuildHasher, FxHashSet};
use std::hash::BuildHasher;
use stepscope_traces::{Interval, SpanKind};

/// Fed one process's spans in the order in which they end.
#[derive(Debug, Default)]
pub(super) struct Cycles {
    started: u64,
    /// The optimizers of the current cycle, and of all cycles.
    current: FxHashSet<u64>,
    known: FxHashSet<u64>,
    calls: u64,
    calls_in_previous: u64,
    last: Option<(SpanKind, Interval)>,
    /// Whether the job marks its fetches or backward passes, and whether one ended after `last`.
    marks_work: bool,
    worked: bool,
    fetched: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Starts,
    Joins,
}

impl Cycles {
    /// What the span is to the cycles, if anything.
    pub fn observe(&mut self, kind: SpanKind, name: &str, id: u64, time: Interval) -> Option<Role> {
        let optimizer =
            (kind == SpanKind::Optimizer).then(|| if id == 0 { FxBuildHasher.hash_one(name) } else { id });
        let starts = match (kind, optimizer) {
            (SpanKind::Fetch | SpanKind::Backward, _) => {
                (self.marks_work, self.worked) = (true, true);
                self.fetched |= kind == SpanKind::Fetch;
                return None;
            }
            (_, Some(optimizer)) => self.optimizer_starts_one(optimizer, id != 0, time),
            (SpanKind::ScalerUpdate, _) => {
                self.last.is_none_or(|(last, _)| last == kind && self.may_have_worked())
            }
            _ => return None,
        };
        if starts {
            self.started += 1;
            self.current.clear();
            self.calls_in_previous = std::mem::take(&mut self.calls);
        }
        self.current.extend(optimizer);
        self.known.extend(optimizer);
        self.calls += 1;
        self.last = Some((kind, time));
        (self.worked, self.fetched) = (false, false);
        Some(if starts { Role::Starts } else { Role::Joins })
    }

    fn optimizer_starts_one(&self, optimizer: u64, identified: bool, time: Interval) -> bool {
        match self.last {
            None => true,
            Some((_, inner)) if time.encloses(inner) => false,
            // The scaler skipped the current cycle.
            _ if self.current.is_empty() => true,
            // Optimizers that go by name may be several of one class.
            _ if self.current.contains(&optimizer) => identified || self.may_have_worked(),
            // A new optimizer takes over, as from one stage of training to the next.
            _ => self.started > 1 && self.fetched && !self.known.contains(&optimizer),
        }
    }

    fn may_have_worked(&self) -> bool {
        self.worked || !self.marks_work
    }

    /// The current cycle counts once it has had as many calls as the one before, or the scaler's update.
    pub fn completed(&self) -> u64 {
        let updated = self.last.is_some_and(|(kind, _)| kind == SpanKind::ScalerUpdate);
        self.started - u64::from(self.calls < self.calls_in_previous && !updated)
    }
}
