//! Some versions of Kineto give a thread's calls its pthread id, and its operators the kernel's id.
//!
//! Time tells that the two are one. `External id` cannot: in 2023 a call's was its correlation id.

use super::Capture;
use crate::{FrameKind, Interval};
use std::cmp::Reverse;

/// How many threads of each sort are weighed. It keeps the work linear.
const MAX_THREADS: usize = 64;

impl Capture {
    /// Moves the calls of each thread without slices to the thread without calls whose operators enclose them.
    pub(in crate::import) fn join_aliased_threads(&mut self) {
        let has_only_calls = |index: &usize| {
            let track = &self.tracks[*index];
            track.slices.is_empty() && track.calls.iter().any(|(call, _)| call.kind.queues_work())
        };
        let aliases: Vec<usize> = (0..self.tracks.len()).filter(has_only_calls).take(MAX_THREADS).collect();
        if aliases.is_empty() {
            return;
        }
        let without_calls = (0..self.tracks.len()).filter(|&index| self.tracks[index].calls.is_empty());
        let candidates: Vec<(usize, Vec<Interval>)> = without_calls
            .map(|index| (index, self.outermost_operators(index)))
            .filter(|(_, operators)| !operators.is_empty())
            .take(MAX_THREADS)
            .collect();
        for alias in aliases {
            if let Some(thread) = self.best_fit(alias, &candidates) {
                let calls = std::mem::take(&mut self.tracks[alias].calls);
                self.tracks[thread].calls.extend(calls);
            }
        }
    }

    /// The candidate that encloses most of the alias's launches, if none does as well.
    fn best_fit(&self, alias: usize, candidates: &[(usize, Vec<Interval>)]) -> Option<usize> {
        let calls = self.tracks[alias].calls.iter().map(|(call, _)| call);
        let launches: Vec<Interval> =
            calls.filter(|call| call.kind.queues_work()).map(|call| call.time).collect();
        let enclosed = |operators: &[Interval]| {
            let is_enclosed = |launch: &&Interval| {
                let before = &operators[..operators.partition_point(|time| time.start <= launch.start)];
                before.last().is_some_and(|time| time.encloses(**launch))
            };
            launches.iter().filter(is_enclosed).count()
        };
        let process = |index: usize| self.timeline.threads[index].process;
        let mut fits: Vec<(usize, usize)> = (candidates.iter())
            .filter(|(index, _)| process(*index) == process(alias))
            .map(|(index, operators)| (enclosed(operators), *index))
            .collect();
        fits.sort_unstable();
        let (most, thread) = fits.pop()?;
        (most * 2 > launches.len() && fits.last().is_none_or(|rival| rival.0 < most)).then_some(thread)
    }

    fn outermost_operators(&self, track: usize) -> Vec<Interval> {
        let mut times: Vec<Interval> = (self.tracks[track].slices.iter())
            .filter(|slice| self.meanings[slice.label.index()].frame.kind == FrameKind::Operator)
            .map(|slice| slice.time)
            .collect();
        times.sort_unstable_by_key(|time| (time.start, Reverse(time.end)));
        times.dedup_by(|inner, outer| inner.end <= outer.end);
        times
    }
}
