//! Groups the calls of optimizers into cycles, one for each step.
//!
//! First, calls with no fetch or backward pass between them make one *update*: ZeRO calls its optimizer once for
//! each parameter group, and a wrapper calls the optimizer inside it. Then an update starts a new cycle if
//!
//! - one of its optimizers has had its turn in the current cycle. In a job whose optimizers take turns on each
//!   batch, such as a GAN, the cycle waits for the next fetch;
//! - it has a batch of its own, and does not run about as often as the others, so that a rare one lengthens no step; or
//! - its optimizers take over from the others for good, as from one stage of training to the next.

use super::marks::{Marks, starting_in};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::ops::Range;
use stepscope_traces::{Interval, Span, SpanKind, Timestamp};

/// More updates than this after one fetch are a loop over data that was loaded beforehand.
const MOST_TURNS_ON_A_BATCH: usize = 32;
/// How many earlier cycles show how many calls a whole one has.
const RECENT_CYCLES: usize = 16;

pub(super) struct Cycles {
    /// Each from the start of its first call to the end of its last.
    pub times: Vec<Interval>,
    /// How many of the last ones later calls could still change.
    pub unsettled: usize,
}

/// Its number, or else its name.
type Optimizer = (u64, usize);

struct Update {
    time: Interval,
    /// Empty if the gradient scaler skipped it.
    optimizers: Vec<Optimizer>,
    calls: usize,
    /// Whether a batch was fetched since the update before.
    fetched: bool,
}

/// The updates in which an optimizer runs: how many, and the indices of the first and the last.
struct Use {
    count: usize,
    first: usize,
    last: usize,
}

pub(super) fn find(marks: &Marks) -> Cycles {
    let updates = updates(marks);
    let cycles = group(&updates);
    let time = |cycle: &Range<usize>| updates[cycle.start].time.hull(updates[cycle.end - 1].time);
    let mut times: Vec<Interval> = cycles.iter().map(time).collect();
    // Threads may call their optimizers at the same time.
    for index in 1..times.len() {
        times[index] = Interval::new(times[index].start.max(times[index - 1].end), times[index].end);
    }
    Cycles { times, unsettled: unsettled(marks, &updates, &cycles) }
}

fn updates(marks: &Marks) -> Vec<Update> {
    let mut calls = marks.updates.clone();
    calls.sort_by_key(|span| (span.time.end, Reverse(span.time.start)));
    let ends = |spans: &[&Span]| {
        let mut ends: Vec<Timestamp> = spans.iter().map(|span| span.time.end).collect();
        ends.sort_unstable();
        ends
    };
    let (fetches, passes) = (ends(&marks.fetches), ends(&marks.backward));
    // With nothing marked between steps, only an optimizer's next call shows the next one.
    let marks_work = !passes.is_empty() || fetches.len() > 1;

    let mut updates: Vec<Update> = Vec::new();
    let (mut previous, mut current) = (None::<&Span>, FxHashSet::<Optimizer>::default());
    for call in calls {
        let since = previous.map_or(Timestamp::MIN, |previous| previous.time.end);
        let came_between = |instants: &[Timestamp]| {
            instants.get(instants.partition_point(|&at| at <= since)).is_some_and(|&at| at <= call.time.end)
        };
        let optimizer = (call.kind == SpanKind::Optimizer)
            .then(|| (call.id, if call.id == 0 { call.name.index() } else { 0 }));
        let repeats = match optimizer {
            Some(optimizer) => current.is_empty() || current.contains(&optimizer),
            None => previous.is_some_and(|previous| previous.kind == call.kind),
        };
        let wraps = previous.is_some_and(|inner| !inner.time.is_empty() && call.time.encloses(inner.time));
        let fetched = came_between(&fetches);
        let worked = fetched || came_between(&passes) || came_between(&marks.graph_launches);
        if updates.is_empty() || !wraps && (worked || repeats && !marks_work) {
            updates.push(Update { time: call.time, optimizers: Vec::new(), calls: 0, fetched });
            current.clear();
        }
        if let Some(update) = updates.last_mut() {
            update.optimizers.extend(optimizer.filter(|&optimizer| current.insert(optimizer)));
            update.calls += 1;
            update.time = update.time.hull(call.time);
        }
        previous = Some(call);
    }
    // Optimizers that run inside the backward pass end their step with it.
    for pass in &marks.backward {
        let inside = updates.partition_point(|update| update.time.start < pass.time.start);
        if let Some(update) = updates.get_mut(inside).filter(|update| pass.time.encloses(update.time)) {
            update.time.end = pass.time.end;
        }
    }
    updates
}

fn group(updates: &[Update]) -> Vec<Range<usize>> {
    let mut uses = FxHashMap::<Optimizer, Use>::default();
    for (index, update) in updates.iter().enumerate() {
        for &optimizer in &update.optimizers {
            let entry = uses.entry(optimizer).or_insert(Use { count: 0, first: index, last: index });
            (entry.count, entry.last) = (entry.count + 1, index);
        }
    }
    let turns_are_taken = take_turns(updates);

    let mut cycles: Vec<Range<usize>> = Vec::new();
    let mut current = FxHashSet::<Optimizer>::default();
    let mut indices = 0..;
    for batch in batches(updates) {
        let is_one_step = turns_are_taken && batch.len() <= MOST_TURNS_ON_A_BATCH;
        for (update, index) in batch.iter().zip(&mut indices) {
            let (own, others) =
                (update.optimizers.iter().map(|id| &uses[id]), current.iter().map(|id| &uses[id]));
            let differs_in_pace = || {
                let own = own.clone().map(|own| own.count).max().unwrap_or(0);
                let others = others.clone().map(|other| other.count).max().unwrap_or(0);
                (own.min(others) + 1) * 10 < own.max(others) * 9
            };
            let takes_over = || {
                own.clone().all(|own| own.first == index && own.last > index)
                    && others.clone().all(|other| other.last < index)
            };
            let is_skipped = update.optimizers.is_empty() || current.is_empty();
            let repeats = is_skipped || update.optimizers.iter().any(|id| current.contains(id));
            let starts = match is_one_step {
                true => update.fetched,
                false => repeats || (update.fetched && differs_in_pace()) || takes_over(),
            };
            match cycles.last_mut().filter(|_| !starts) {
                Some(cycle) => cycle.end = index + 1,
                None => {
                    cycles.push(index..index + 1);
                    current.clear();
                }
            }
            current.extend(&update.optimizers);
        }
    }
    cycles
}

/// The updates from each fetch to the next.
fn batches(updates: &[Update]) -> impl Iterator<Item = &[Update]> {
    updates.chunk_by(|_, next| !next.fetched)
}

/// Whether most batches are given to several optimizers, each after a backward pass of its own.
fn take_turns(updates: &[Update]) -> bool {
    let is_shared = |batch: &&[Update]| {
        let mut optimizers = batch.iter().filter_map(|update| update.optimizers.first());
        let first = optimizers.next();
        batch.len() <= MOST_TURNS_ON_A_BATCH && optimizers.any(|other| Some(other) != first)
    };
    let count = batches(updates).count();
    count > 1 && batches(updates).filter(is_shared).count() * 2 >= count
}

fn unsettled(marks: &Marks, updates: &[Update], cycles: &[Range<usize>]) -> usize {
    let (Some(last_update), Some((last, earlier))) = (updates.last(), cycles.split_last()) else { return 0 };
    // Only the second batch shows whether optimizers take turns.
    if updates[0].fetched && updates.len() <= MOST_TURNS_ON_A_BATCH && batches(updates).count() == 1 {
        return cycles.len();
    }
    let calls =
        |cycle: &Range<usize>| updates[cycle.clone()].iter().map(|update| update.calls).sum::<usize>();
    let whole = earlier.iter().rev().take(RECENT_CYCLES).map(calls).max();
    let moved_on =
        !starting_in(&marks.fetches, Interval::new(last_update.time.end, Timestamp::MAX)).is_empty();
    // Markers, which come before the optimizer, are known from their second on.
    usize::from(earlier.len() < 2 || !(moved_on || whole.is_some_and(|whole| calls(last) >= whole)))
}
