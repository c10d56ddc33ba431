//! The steps of a job that has no optimizer: one that updates its weights by hand, or only runs a model.

use super::marks::{Marks, launch_times, starting_in};
use super::starts;
use crate::base::intervals::{IntervalMap, median};
use crate::rank::index::Host;
use crate::rank::target::RankTarget;
use stepscope_traces::{Interval, Ns};

const FEWEST_STEPS: usize = 3;
/// On the CPU, fetches that are closer than this are of loaders that are zipped together.
const SHORTEST_WORK: Ns = 100_000;

/// A step is its fetches and the work that follows them.
pub(super) fn by_fetches(host: &Host, target: &RankTarget, marks: &Marks) -> Option<Vec<Interval>> {
    let origin = &host.timeline.origin;
    let fetching: Vec<Interval> =
        IntervalMap::union(marks.fetches.iter().map(|fetch| fetch.time)).times().collect();
    let trains = !marks.backward.is_empty();
    // Without a GPU's work to show for it, the pass may be a look at the data before training.
    if fetching.len() < FEWEST_STEPS || (!trains && target.ordinal.is_none() && origin.ends_early) {
        return None;
    }
    let work_end = |time: Interval| match (trains, target.ordinal) {
        (true, _) => starting_in(&marks.backward, time).last().map(|pass| pass.time.end),
        (false, Some(_)) => launch_times(host, target, time).last().map(|&at| at + 1),
        (false, None) => (time.len() >= SHORTEST_WORK && time.end < Interval::ALL.end).then_some(time.end),
    };
    let mut steps = Vec::new();
    let mut start = fetching[0].start;
    let next_starts = fetching[1..].iter().map(|next| Some(next.start)).chain([None]);
    for (fetch, next) in fetching.iter().zip(next_starts) {
        let after = Interval::new(fetch.end, next.unwrap_or(Interval::ALL.end));
        let ran_out = starting_in(&marks.fetches, *fetch).last().is_some_and(|last| last.id == 0)
            && marks.fetches[0].id != 0;
        match work_end(after).filter(|_| !ran_out) {
            // The last work may be cut short.
            Some(_) if next.is_none() && origin.ends_early => {}
            Some(end) => {
                steps.push(Interval::new(std::mem::replace(&mut start, after.end), next.unwrap_or(end)))
            }
            None if ran_out => start = after.end,
            None => {}
        }
    }
    // A pass over the data before the loop is no part of its first step.
    if let [first, second, ..] = &mut steps[..] {
        let (own, usual) = (starting_in(&marks.fetches, *first), starting_in(&marks.fetches, *second).len());
        first.start = own.get(own.len().saturating_sub(usual + 1)).map_or(first.start, |it| it.time.start);
    }
    Some(steps).filter(|steps| steps.len() + 1 >= FEWEST_STEPS)
}

pub(super) fn by_backward_passes(
    host: &Host,
    target: &RankTarget,
    marks: &Marks,
    are_exact: bool,
) -> Option<Vec<Interval>> {
    let passes: Vec<Interval> =
        IntervalMap::union(marks.backward.iter().map(|pass| pass.time)).times().collect();
    // A trace may show one pass in pieces, and those differ in length.
    let usual = median(passes.iter().map(|pass| pass.len()))?;
    let is_whole =
        |pass: &&Interval| are_exact || (usual / 2..=usual.saturating_mul(2)).contains(&pass.len());
    let alike = passes.iter().filter(is_whole).count();
    (alike >= FEWEST_STEPS.max(passes.len() * 2 / 3))
        .then(|| starts::steps_ending_with(host, target, marks, &passes))
}
