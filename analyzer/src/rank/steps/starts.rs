//! Where steps start. Most start where the one before ends; the first has to be told from the start-up.

use super::marks::{Marks, every_launch, starting_in};
use crate::rank::index::Host;
use crate::rank::target::RankTarget;
use stepscope_traces::{Interval, Timestamp};

/// The steps that these sorted intervals close.
pub(super) fn steps_ending_with(
    host: &Host,
    target: &RankTarget,
    marks: &Marks,
    ends: &[Interval],
) -> Vec<Interval> {
    let origin = &host.timeline.origin;
    let earliest = ends.first().map_or(Timestamp::ZERO, |first| first.start.min(origin.recorded.start));
    let previous_ends = std::iter::once(earliest).chain(ends.iter().map(|end| end.end));
    let mut steps: Vec<Interval> =
        previous_ends.zip(ends).map(|(start, end)| Interval::new(start, end.end)).collect();
    // From a step's start to its first backward pass, or else to its update.
    let lead_in = |start: Timestamp, index: usize| {
        let before = Interval::new(start, ends[index].start);
        Interval::new(
            start,
            starting_in(&marks.backward, before).first().map_or(before.end, |pass| pass.time.start),
        )
    };
    let next_lead_in = |index: usize| (index + 1 < ends.len()).then(|| lead_in(ends[index].end, index + 1));
    for (index, step) in steps.iter_mut().enumerate() {
        // The loop begins anew after its step has been captured as a graph.
        let captured = starting_in(&marks.captured_updates, *step).last().map(|update| update.time.end);
        if let Some(after) = captured.or((index == 0).then_some(step.start)) {
            let start = first_start(host, target, marks, lead_in(after, index), next_lead_in(index));
            step.start = start.min(step.end);
        }
    }
    if let ([first, second, ..], Some(usual)) = (&steps[..], ends.first().and_then(|_| next_lead_in(0))) {
        let counts =
            |time| (starting_in(&marks.fetches, time).len(), starting_in(&marks.backward, time).len());
        let has_its_lead_in = counts(*first).0 > 0 || lead_in(earliest, 0).len() >= usual.len() / 10 * 8;
        if origin.starts_late && !(counts(*first) == counts(*second) && has_its_lead_in) {
            steps.remove(0);
        }
    }
    steps
}

/// The first fetch of the pass over the loader that trains. Without one, the step is given as much time and as
/// many launches before its backward pass as the `next` step has.
fn first_start(
    host: &Host,
    target: &RankTarget,
    marks: &Marks,
    lead_in: Interval,
    next: Option<Interval>,
) -> Timestamp {
    let fetches = starting_in(&marks.fetches, lead_in);
    if let Some(last) = fetches.last() {
        let loaders = starting_in(&marks.loader_starts, Interval::new(lead_in.start, last.time.start));
        let pass_start = loaders.last().map_or(lead_in.start, |loader| loader.time.start);
        return fetches.iter().find(|fetch| fetch.time.start >= pass_start).unwrap_or(last).time.start;
    }
    let Some(next) = next else { return lead_in.end };
    let by_time = lead_in.end - next.len().min(lead_in.len());
    let (own, usual) = (every_launch(host, target, lead_in), every_launch(host, target, next).len());
    own.get(own.len().saturating_sub(usual)).map_or(by_time, |&by_launches| by_launches.min(by_time))
}

/// In `for batch in loader: with step: …`, the fetch belongs to the step that follows it.
pub(super) fn with_their_fetches(marks: &Marks, mut markers: Vec<Interval>) -> Vec<Interval> {
    let mut previous_end = None;
    for time in &mut markers {
        let before =
            starting_in(&marks.fetches, Interval::new(previous_end.unwrap_or(Timestamp::MIN), time.start));
        let own = match previous_end {
            Some(_) => before.first(),
            None => before.last().filter(|_| starting_in(&marks.fetches, *time).is_empty()),
        };
        time.start = own.map_or(time.start, |fetch| fetch.time.start);
        previous_end = Some(time.end);
    }
    markers
}
