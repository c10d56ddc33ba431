//! Where in its cycle a step begins, and the time that each step takes.

use super::cycles::{Cycle, Likeness, allowance};
use super::launches::Launches;
use std::ops::Range;
use stepscope_traces::{Interval, Timestamp};

/// A step runs from the end of the one before to its own last launch, so it owns the wait for its input.
pub(super) fn steps(launches: &Launches, cycle: &Cycle, opener: usize) -> Vec<Interval> {
    let mut steps = Vec::new();
    let (mut passed, mut end) = (0, Timestamp::MIN);
    let end_of = |index| if launches.by_call { launches.at(index) + 1 } else { launches.ran(index).end };
    let latest_end = |range: Range<usize>, end: Timestamp| range.map(end_of).fold(end, Timestamp::max);
    for turn in turns(launches, cycle, opener) {
        let follows_a_step = passed == turn.start && !steps.is_empty();
        end = latest_end(passed..turn.start, end);
        let start = if follows_a_step { end } else { end.max(launches.at(turn.start)) };
        (passed, end) = (turn.end, latest_end(turn, end));
        steps.extend(Some(Interval::new(start, end)).filter(|step| !step.is_empty()));
    }
    steps
}

/// The launches of each whole step.
fn turns(launches: &Launches, cycle: &Cycle, opener: usize) -> Vec<Range<usize>> {
    let (tokens, length) = (&launches.tokens, cycle.length());
    let lead = cycle.typical.end - opener;
    // Launches that vary move the opener a little against the anchor.
    let start_for = |anchor: usize| {
        let expected = anchor.saturating_sub(lead);
        let near =
            expected.saturating_sub(allowance(length))..(expected + allowance(length) + 1).min(tokens.len());
        let fits = |index: usize| {
            let same = |(one, other): &(&u32, &u32)| one == other;
            tokens[index..].iter().zip(&tokens[opener..]).take(4).take_while(same).count()
        };
        let best = near
            .filter(|&index| fits(index) > 0)
            .min_by_key(|&index| (4 - fits(index), index.abs_diff(expected)));
        best.unwrap_or(expected.min(tokens.len()))
    };
    let mut starts: Vec<usize> = cycle.anchors.iter().map(|&anchor| start_for(anchor as usize)).collect();
    starts.sort_unstable();
    starts.dedup();
    let last = starts[starts.len() - 1];
    let end = if tokens.len() - last <= length + allowance(length) { tokens.len() } else { last + length };
    starts.push(end);

    let mut turns: Vec<Range<usize>> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();
    let mut likeness = Likeness::new(&tokens[cycle.typical.clone()]);
    let mut is_whole = |turn: &Range<usize>| likeness.holds(&tokens[turn.clone()]);
    turns.truncate(turns.iter().rposition(&mut is_whole).map_or(0, |index| index + 1));
    turns.drain(..turns.iter().position(is_whole).unwrap_or(0));
    // One that is far off holds something else too, such as an evaluation, or is two steps.
    turns.retain(|turn| turn.len().abs_diff(length) * 2 <= length && !turn.is_empty());
    turns
}

/// The index of the launch that opens a step: in the typical turn, or just after it. `breaks_off` says that
/// the capture ends at no particular point of a step.
pub(super) fn opener(launches: &Launches, cycle: &Cycle, breaks_off: bool) -> usize {
    let (typical, head) = (&cycle.typical, cycle.anchors[0] as usize);
    let by_the_start = if head < cycle.length() { typical.end - head } else { typical.end };
    opener_without_the_start(launches, cycle, breaks_off).unwrap_or(by_the_start)
}

/// By a pause that most turns have, or by where the capture ends.
pub(super) fn opener_without_the_start(
    launches: &Launches,
    cycle: &Cycle,
    breaks_off: bool,
) -> Option<usize> {
    let (typical, tail) = (&cycle.typical, launches.tokens.len() - cycle.last_anchor());
    let after_pause = launches.after_long_pause(typical.start + 1..typical.end + 1);
    let pauses = cycle.usually(|turn| launches.after_long_pause(turn.start + 1..turn.end + 1).is_some());
    // Most captures end where a step does.
    after_pause.filter(|_| pauses).or((tail <= cycle.length() && !breaks_off).then_some(typical.start + tail))
}
