//! Keeps, of a window's events, the few that finding steps and phases depends on.
//!
//! A process's time is cut into *slots* at the edges of its steps and breaks, and wherever a thread falls silent.
//! The detectors ask what comes first or last in a slot: the first launch after a save, the last call before a pause,
//! the compute that ends last of all that a step launched. So those are kept, with the thread states that last long,
//! the stacks where a thread begins or ceases to compile or to idle, and a few calls and stacks from all over.

use crate::catalog::owners::Owner;
use crate::rank::index::{Host, Inferred, frames};
use crate::rank::phases::is_idle;
use crate::rank::steps::is_optimizer;
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::ops::Range;
use stepscope_traces::ordered::SearchHint;
use stepscope_traces::{
    Call, CallKind, CallRef, Device, DeviceOp, Interval, Ns, Span, SpanKind, StackChange, StateChange,
    Thread, ThreadId, ThreadState, Timeline, Timestamp,
};

/// A thread that makes no call for this long may be paused.
const SILENCE: Ns = 100_000_000;
/// How many calls and stacks of a thread are kept from all over a window.
const SPREAD: usize = 64;
/// Even a short pass without gradients needs a few samples to be judged by.
const SAMPLES_IN_A_SLOT: usize = 3;

#[derive(Default)]
pub(super) struct Kept {
    calls: Vec<(ThreadId, Call)>,
    /// Each with the place of its device, and its call.
    ops: Vec<(usize, DeviceOp, Option<Call>)>,
    spans: Vec<(ThreadId, Span)>,
    states: Vec<(ThreadId, StateChange)>,
    stacks: Vec<(ThreadId, StackChange)>,
}

impl Kept {
    /// Of the events that start in `core`. `edges` are by process, and `inferred` by device.
    pub fn of(host: &Host, core: Interval, edges: &[Vec<Timestamp>], inferred: &[Option<Inferred>]) -> Self {
        let mut kept = Self::default();
        let devices = || host.timeline.devices.iter().zip(inferred).enumerate();
        for process in host.process_ids() {
            let own = || devices().filter(|(_, (device, _))| device.process == process);
            let calls = || host.threads(process).map(|(_, thread)| &thread.calls);
            let earliest =
                calls().filter_map(|calls| Some(calls.first()?.time.start)).fold(core.start, Timestamp::min);
            let marked = &edges[process.index()];
            let mut edges = marked[within(marked, |&at| at, Interval::new(earliest, core.end))].to_vec();
            let steps = own().filter_map(|(_, (_, inferred))| inferred.as_ref()).flat_map(|it| &it.times);
            edges.extend(steps.flat_map(|time| [time.start, time.end]));
            let pairs = calls().flat_map(|calls| calls.windows(2));
            edges.extend(
                pairs.filter(|it| it[1].time.start - it[0].time.end >= SILENCE).map(|it| it[1].time.start),
            );
            edges.sort_unstable();
            edges.dedup();

            own().for_each(|(place, (device, _))| kept.keep_ops(host, place, device, core, &edges));
            for (id, thread) in host.threads(process) {
                kept.keep_calls(id, thread, core, &edges);
                kept.keep_states(id, thread, core);
                kept.keep_stacks(host.timeline, id, core, &edges);
                let mut spans = thread.spans[within(&thread.spans, |span| span.time.start, core)].iter();
                kept.spans
                    .extend(spans.find(|span| span.kind == SpanKind::Collective).map(|&span| (id, span)));
            }
        }
        kept
    }

    fn keep_ops(&mut self, host: &Host, place: usize, device: &Device, core: Interval, edges: &[Timestamp]) {
        let timeline = host.timeline;
        let ops = &device.ops[within(&device.ops, |op| op.time.start, core)];
        let (Some(first), Some(last)) = (ops.first(), ops.last()) else { return };
        let mut kept = vec![first, last];
        // Beside a kernel that serves all steps, the others would never end last.
        let longest = timeline.origin.recorded.len() / 2;
        let (mut ends_last, mut ends_last_in_slot) = (first, vec![[None::<&DeviceOp>; 2]; edges.len() + 1]);
        let mut launched_last = vec![None::<&DeviceOp>; timeline.threads.len()];
        // For each stream: its last operation so far, until one has a launch.
        let (mut unlinked, mut stream) = (FxHashMap::<u32, Result<&DeviceOp, ()>>::default(), None);
        let (mut judged, mut has_an_update) = (vec![false; timeline.names.iter().len()], false);
        let hint = SearchHint::default();
        for op in ops {
            ends_last = if op.time.end > ends_last.time.end { op } else { ends_last };
            let launched = op.launch.map_or(op.time.start, |call| timeline.call(call).time.start);
            if op.time.len() > longest {
                kept.push(op);
            } else if host.kinds.of(op).owner() == Owner::Compute {
                // Work without a launch may turn out to be from before the capture, and of no slot.
                let slot = hint.search(edges, |&edge| edge <= launched);
                let slot = &mut ends_last_in_slot[slot][usize::from(op.launch.is_some())];
                *slot = slot.filter(|other| other.time.end > op.time.end).or(Some(op));
            }
            match op.launch {
                Some(call) => {
                    let latest = &mut launched_last[call.thread.index()];
                    *latest = latest.filter(|other| other.launch > op.launch).or(Some(op));
                    if stream.replace(op.stream) != Some(op.stream) {
                        match unlinked.insert(op.stream, Err(())) {
                            Some(Err(())) => {}
                            before => kept.extend(before.and_then(Result::ok).into_iter().chain([op])),
                        }
                    }
                }
                None => {
                    let last = unlinked.entry(op.stream).or_insert(Ok(op));
                    *last = last.map(|_| op);
                }
            }
            if !has_an_update && !std::mem::replace(&mut judged[op.name.index()], true) {
                has_an_update = is_optimizer(timeline.names.text(op.name));
                kept.extend(has_an_update.then_some(op));
            }
        }
        kept.extend(
            ends_last_in_slot
                .into_iter()
                .flatten()
                .chain(launched_last.iter().copied())
                .flatten()
                .chain([ends_last]),
        );
        kept.sort_unstable_by_key(|&op| std::ptr::from_ref(op));
        kept.dedup_by_key(|op| std::ptr::from_ref(*op));
        self.ops.extend(kept.into_iter().map(|op| (place, *op, op.launch.map(|call| timeline.call(call)))));

        // If the capture ends here, these launches are the first whose work was never seen.
        let seen = launched_last.into_iter().flatten().filter_map(|op| Some((op, timeline.call(op.launch?))));
        for at in seen.flat_map(|(op, call)| [call.time.start, op.time.end]) {
            for (id, Thread { calls, .. }) in host.threads(device.process) {
                let mut later = calls[calls.partition_point(|call| call.time.start <= at)..].iter();
                self.calls.extend(later.find(|call| call.kind.is_launch()).map(|&call| (id, call)));
            }
        }
    }

    fn keep_calls(&mut self, id: ThreadId, thread: &Thread, core: Interval, edges: &[Timestamp]) {
        let calls = &thread.calls[within(&thread.calls, |call| call.time.start, core)];
        let mut kept: Vec<&Call> = spread(calls).collect();
        for slot in slots(calls, |call| call.time.start, edges) {
            let launches = || slot.iter().filter(|call| call.kind.is_launch());
            let graph = slot.iter().find(|call| call.kind == CallKind::GraphLaunch);
            let captured = slot.iter().rfind(|call| call.kind == CallKind::Captured);
            let notable =
                [slot.first(), slot.last(), launches().next(), launches().next_back(), graph, captured];
            kept.extend(notable.into_iter().flatten());
        }
        kept.sort_unstable_by_key(|&call| std::ptr::from_ref(call));
        kept.dedup_by_key(|call| std::ptr::from_ref(*call));
        self.calls.extend(kept.into_iter().map(|&call| (id, call)));
    }

    /// The time between two that are kept is `Unknown`.
    fn keep_states(&mut self, id: ThreadId, thread: &Thread, core: Interval) {
        let states = &thread.states[within(&thread.states, |change| change.at, core)];
        // A thread that only keeps a timer would add states for as long as the job runs.
        let takes_part = !(thread.calls.is_empty() && thread.spans.is_empty() && thread.stacks.is_empty());
        let mut is_open = true;
        for (index, change) in states.iter().enumerate() {
            let is_kept = states.get(index + 1).is_none_or(|next| {
                next.at - change.at >= Timeline::LOOK_BACK
                    && (takes_part || change.state == ThreadState::Blocked)
            });
            // A read's first state may stand in for an earlier one.
            if index == 0 && change.at == core.start && change.state == ThreadState::Unknown {
                continue;
            }
            if std::mem::replace(&mut is_open, is_kept) || is_kept {
                let unknown = StateChange { at: change.at, ..StateChange::default() };
                self.states.push((id, if is_kept { *change } else { unknown }));
            }
        }
    }

    fn keep_stacks(&mut self, timeline: &Timeline, id: ThreadId, core: Interval, edges: &[Timestamp]) {
        let thread = timeline.thread(id);
        let stacks = &thread.stacks[within(&thread.stacks, |change| change.at, core)];
        let mut kept: Vec<&StackChange> = stacks.first().into_iter().chain(stacks.last()).collect();
        let may_train = !thread.calls.is_empty()
            || thread.tid == timeline.process(thread.process).pid && !edges.is_empty()
            || thread.spans.iter().any(|span| !matches!(span.kind, SpanKind::Produce | SpanKind::Pin));
        if may_train {
            kept.extend(spread(stacks));
            for slot in slots(stacks, |change| change.at, edges) {
                kept.extend(slot.iter().step_by(slot.len().div_ceil(SAMPLES_IN_A_SLOT)).chain(slot.last()));
            }
        }
        let (mut compiles, mut classes) =
            (frames::StackFilter::new(timeline, frames::is_compiler), FxHashMap::default());
        let mut class = |change: &StackChange| {
            *classes.entry(change.stack).or_insert_with_key(|&stack| {
                let is_idle = thread.stacks_sampled && is_idle(timeline, stack);
                (compiles.passes(stack), is_idle)
            })
        };
        let mut previous = None;
        for (index, change) in stacks.iter().enumerate() {
            let own = class(change);
            if previous.replace(own).is_some_and(|previous| previous != own) {
                kept.extend(&stacks[index - 1..=index]);
            }
        }
        kept.sort_unstable_by_key(|&change| std::ptr::from_ref(change));
        kept.dedup_by_key(|change| std::ptr::from_ref(*change));
        self.stacks.extend(kept.into_iter().map(|&change| (id, change)));
    }

    /// Whether the last work that it saw a device begin was launched before `at`.
    pub fn runs_work_from_before(&self, at: Timestamp) -> bool {
        let mut by_device = self.ops.chunk_by(|one, next| one.0 == next.0);
        by_device.any(|ops| ops.iter().rev().find_map(|op| op.2).is_some_and(|call| call.time.start < at))
    }

    /// `later` is of the next window.
    pub fn merge(&mut self, later: Self) {
        self.calls.extend(later.calls);
        self.ops.extend(later.ops);
        self.spans.extend(later.spans);
        self.states.extend(later.states);
        self.stacks.extend(later.stacks);
    }

    pub fn add_to(self, outline: &mut Timeline) {
        let threads = &mut outline.threads;
        let launches = self.ops.iter().filter_map(|&(_, op, call)| Some((op.launch?.thread, call?)));
        self.calls.into_iter().chain(launches).for_each(|(id, call)| threads[id.index()].calls.push(call));
        self.states.into_iter().for_each(|(id, change)| threads[id.index()].states.push(change));
        self.stacks.into_iter().for_each(|(id, change)| threads[id.index()].stacks.push(change));
        let mut has_one = FxHashSet::default();
        for (id, span) in self.spans.into_iter().filter(|&(id, _)| has_one.insert(id)) {
            let spans = &mut threads[id.index()].spans;
            let order = |span: &Span| (span.time.start, Reverse(span.time.end));
            spans.insert(spans.partition_point(|other| order(other) < order(&span)), span);
        }
        for Thread { calls, .. } in threads.iter_mut() {
            calls.sort_by_key(|call| call.time);
            calls.dedup_by_key(|call| (call.time, call.kind));
            calls.shrink_to_fit();
        }
        for (place, op, call) in self.ops {
            let launch = op.launch.zip(call).map(|(CallRef { thread, .. }, call)| {
                let index = threads[thread.index()].calls.partition_point(|other| other.time < call.time);
                CallRef { thread, index: index as u32 }
            });
            outline.devices[place].ops.push(DeviceOp { launch, ..op });
        }
    }
}

/// The indices of the items that start in `time`.
fn within<T>(sorted: &[T], start: impl Fn(&T) -> Timestamp, time: Interval) -> Range<usize> {
    sorted.partition_point(|item| start(item) < time.start)
        ..sorted.partition_point(|item| start(item) < time.end)
}

fn spread<T>(items: &[T]) -> impl Iterator<Item = &T> {
    // An odd stride does not fall in with the steps.
    items.iter().step_by((items.len() / SPREAD) | 1)
}

/// The runs of items that no edge comes between.
fn slots<'t, T>(
    mut sorted: &'t [T],
    start: impl Fn(&T) -> Timestamp,
    edges: &[Timestamp],
) -> impl Iterator<Item = &'t [T]> {
    std::iter::from_fn(move || {
        let first = start(sorted.first()?);
        let end = edges.get(edges.partition_point(|&edge| edge <= first)).copied().unwrap_or(Timestamp::MAX);
        sorted.split_off(..sorted.partition_point(|item| start(item) < end).max(1))
    })
}
