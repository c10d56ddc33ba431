//! The successive captures of one process, as a profiler's schedule repeats.
//!
//! A pid alone does not prove that two captures are of one process, since a container gives each run the same
//! pids. So the later capture must also go on counting the steps, or follow the earlier one closely.

use super::capture::Capture;
use stepscope_traces::{Interval, Ns};

/// A capture that follows another this closely is hardly of a job that was started anew.
const SOON: Ns = 60_000_000_000;

/// Not empty, and in order of time.
pub(super) struct Series(pub Vec<Capture>);

pub(super) fn link(mut captures: Vec<Capture>) -> Vec<Series> {
    captures.sort_by_key(|capture| capture.time.start);
    let mut all: Vec<Series> = Vec::new();
    for capture in captures {
        match all.iter_mut().rev().find(|series| series.goes_on_in(&capture)) {
            Some(series) => series.0.push(capture),
            None => all.push(Series(vec![capture])),
        }
    }
    all
}

impl Series {
    pub fn time(&self) -> Interval {
        self.0.iter().map(|capture| capture.time).reduce(Interval::hull).unwrap_or_default()
    }

    pub fn only_evaluates(&self) -> bool {
        self.0.iter().all(|capture| self.evaluates_in(capture))
    }

    /// With those that are evaluation marked as such. In a process that does nothing else, that is its steps.
    pub fn into_captures(mut self) -> Vec<Capture> {
        let evaluations: Vec<bool> = self.0.iter().map(|capture| self.evaluates_in(capture)).collect();
        if evaluations.contains(&false) {
            let marked = self.0.iter_mut().zip(evaluations).filter(|&(_, evaluates)| evaluates);
            marked.for_each(|(capture, _)| capture.mark_as_evaluation());
        }
        self.0
    }

    /// It runs no backward pass, and either its name says why, or the process trains in other captures.
    fn evaluates_in(&self, capture: &Capture) -> bool {
        !capture.trains()
            && (capture.is_named_as_evaluation()
                || (capture.shows_all_operators() && self.0.iter().any(Capture::trains)))
    }

    fn goes_on_in(&self, next: &Capture) -> bool {
        let Some(last) = self.0.last().filter(|last| has_same_processes(last, next)) else { return false };
        // Evaluation has a count of its own, and may come an epoch later.
        let counting = self.0.iter().rfind(|capture| !self.evaluates_in(capture));
        let Some(counting) = counting.filter(|_| !self.evaluates_in(next)) else { return true };
        let numbers = counting.step_numbers().zip(next.step_numbers());
        numbers.is_some_and(|((_, reached), (resumed, _))| resumed > reached)
            || next.time.start - last.time.end < SOON
            || (last.is_named && next.is_named)
    }
}

fn has_same_processes(a: &Capture, b: &Capture) -> bool {
    let [first, second] = [a, b].map(|it| it.processes.iter().map(|process| (process.pid, process.rank)));
    first.eq(second)
        && (a.producer(), a.world_size) == (b.producer(), b.world_size)
        && a.producer().is_window
        && a.may_share_host_with(b)
        && a.time.end <= b.time.start.midpoint(b.time.end)
}
