//! Takes evaluation, checkpoints and pauses out of the steps.

use super::marks::{Marks, starting_in};
use crate::rank::phases::{Break, BreakKind};
use stepscope_traces::{Interval, Ns};

/// The parts of `time` that are in none of the sorted, disjoint `breaks`.
pub(crate) fn without_breaks(time: Interval, breaks: &[Break]) -> impl Iterator<Item = Interval> + Clone {
    let rest = &breaks[breaks.partition_point(|each| each.time.end <= time.start)..];
    let inside = rest.iter().map(|each| each.time).take_while(move |each| each.start < time.end);
    let starts = std::iter::once(time.start).chain(inside.clone().map(|each| each.end));
    let ends = inside.map(|each| each.start).chain([time.end]);
    starts.zip(ends).map(|(start, end)| Interval::new(start, end)).filter(|part| !part.is_empty())
}

/// Moves the edges of `steps` so that a break lies inside one only if it interrupts that step's own work.
/// A short time between an update and a break goes to the step of that update.
pub(super) fn trim(steps: &mut Vec<Interval>, breaks: &[Break], marks: &Marks) {
    let is_own_work = |part: &Interval| {
        starting_in(&marks.fetches, *part).iter().any(|fetch| fetch.id != 0) || marks.trains_in(*part)
    };
    let ends_in_a_pause = |part: &Interval| {
        let next = breaks.get(breaks.partition_point(|each| each.time.start < part.end));
        next.is_some_and(|next| next.kind == BreakKind::Pause)
    };
    for index in 0..steps.len() {
        let parts: Vec<Interval> = without_breaks(steps[index], breaks).collect();
        let Some(last) = parts.last() else {
            steps[index].end = steps[index].start;
            continue;
        };
        let length: Ns = parts.iter().map(|part| part.len()).sum();
        let mut start = last.start;
        for part in &parts[..parts.len() - 1] {
            let is_long = part.len() > length / 20;
            let previous = index.checked_sub(1).filter(|&previous| steps[previous].end == part.start);
            // Before the first step it is start-up, unless a pause has cut that step.
            if is_own_work(part) || is_long && (index > 0 || ends_in_a_pause(part)) {
                start = part.start;
                break;
            }
            previous.into_iter().for_each(|previous| steps[previous].end = part.end);
        }
        steps[index] = Interval::new(start, last.end);
    }
    steps.retain(|step| !step.is_empty());
}
