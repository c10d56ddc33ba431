//! One trace of a job: whole if it is small, and otherwise as an outline and windows.

use crate::base::density::Density;
use crate::base::intervals::starting_in;
use crate::catalog::kernels::Kinds;
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::cmp::Reverse;
use stepscope_traces::ordered::sort_nearly_sorted;
use stepscope_traces::{
    Interval, Ns, Span, StackChange, StateChange, Thread, ThreadId, ThreadState, Timeline, Timestamp, Trace,
};

/// How many of a thread's earlier marks a window gets. A loader's workers are this many batches ahead at most.
const EARLIER_MARKS: usize = 32;

pub(crate) struct Source {
    /// Its place among the job's.
    pub place: usize,
    pub trace: Trace,
    pub kinds: Kinds,
    pub density: Density,
    /// `None` if `trace` is whole, and is analysed as it is.
    pub outline: Option<Outline>,
}

/// Enough of a long trace to find its ranks, steps and phases in.
pub(crate) struct Outline {
    /// The marks of the training loop, and the few other events at the edges of steps.
    pub timeline: Timeline,
    pub census: Census,
    /// For each device, the steps that its launches show, if they were looked for and found.
    pub inferred: Vec<Option<Inferred>>,
    /// For each thread, its first span of each kind.
    pub first_spans: Vec<Vec<Span>>,
}

#[derive(Debug, Clone)]
pub(crate) struct Inferred {
    /// Sorted and disjoint.
    pub times: Vec<Interval>,
    /// Whether they are the times at which the work ran, since its launches were not seen.
    pub in_device_time: bool,
}

/// How much each device and thread did, which an outline no longer shows.
#[derive(Debug, Default)]
pub(crate) struct Census {
    /// By device.
    pub operations: Vec<usize>,
    /// By device and thread.
    pub launched: FxHashMap<(usize, ThreadId), usize>,
    /// By thread: the time that it ran, and one for each event.
    pub effort: Vec<Ns>,
}

impl Census {
    /// Of the events that start in `time`.
    pub fn of(timeline: &Timeline, time: Interval) -> Self {
        let mut census = Self::default();
        for (index, device) in timeline.devices.iter().enumerate() {
            let ops = starting_in(&device.ops, |op| op.time.start, time);
            census.operations.push(ops.len());
            let launcher = |op: &stepscope_traces::DeviceOp| op.launch.map(|call| call.thread);
            for run in ops.chunk_by(|one, next| launcher(one) == launcher(next)) {
                if let Some(thread) = launcher(&run[0]) {
                    *census.launched.entry((index, thread)).or_default() += run.len();
                }
            }
        }
        let running = timeline.origin.recorded.intersection(time).unwrap_or_default();
        let effort = |thread: &Thread| {
            let ends = thread.states.iter().skip(1).map(|next| next.at).chain([running.end]);
            let runs = thread.states.iter().zip(ends).filter(|(it, _)| it.state == ThreadState::Running);
            let ran = runs.filter_map(|(it, end)| Interval::new(it.at, end).intersection(running));
            let events = thread.stacks.len() + thread.spans.len() + thread.calls.len();
            ran.map(Interval::len).fold(events as Ns, Ns::saturating_add)
        };
        Self { effort: timeline.threads.iter().map(effort).collect(), ..census }
    }

    pub fn merge(&mut self, other: Self) {
        self.operations.resize(other.operations.len(), 0);
        self.operations.iter_mut().zip(other.operations).for_each(|(sum, count)| *sum += count);
        self.effort.resize(other.effort.len(), 0);
        self.effort.iter_mut().zip(other.effort).for_each(|(sum, time)| *sum = sum.saturating_add(time));
        other.launched.into_iter().for_each(|(key, count)| *self.launched.entry(key).or_default() += count);
    }
}

impl Source {
    pub fn new(place: usize, trace: Trace, communication: &[String]) -> Self {
        let (kinds, density) =
            (Kinds::new(&trace.timeline.names, communication), Density::new(trace.blocks()));
        Self { place, trace, kinds, density, outline: None }
    }

    /// The whole timeline, or its outline.
    pub fn timeline(&self) -> &Timeline {
        self.outline.as_ref().map_or(&self.trace.timeline, |outline| &outline.timeline)
    }

    /// A timeline with at least the events of `time`, and what it takes to explain them from before.
    pub fn window(&self, time: Interval) -> Cow<'_, Timeline> {
        let Some(outline) = &self.outline else {
            let is_at_hand = self.trace.is_whole() && (time == Interval::ALL || self.density.total() == 0);
            return if is_at_hand {
                Cow::Borrowed(&self.trace.timeline)
            } else {
                Cow::Owned(self.trace.read(time))
            };
        };
        let mut window = self.trace.read(time);
        let whole = outline.timeline.threads.iter().zip(&outline.first_spans);
        for (thread, (outlined, first_spans)) in window.threads.iter_mut().zip(whole) {
            let is_active = thread.states.len() > 1 || !(thread.spans.is_empty() && thread.calls.is_empty());
            complete_states(&mut thread.states, &outlined.states, time);
            if is_active {
                add_marks(&mut thread.spans, &outlined.spans, first_spans, time);
                add_a_sample(thread, &outlined.stacks, time);
            }
        }
        Cow::Owned(window)
    }
}

/// Gives a state that began long before `time` its cause, and one that goes on after it its end.
fn complete_states(states: &mut Vec<StateChange>, outlined: &[StateChange], time: Interval) {
    let holding = |at: Timestamp| outlined.partition_point(|change| change.at < at).checked_sub(1);
    let opening =
        holding(time.start).map(|index| outlined[index]).filter(|it| it.state != ThreadState::Unknown);
    match (opening, states.first_mut()) {
        (Some(known), Some(first)) if first.at <= time.start && first.state == ThreadState::Unknown => {
            *first = StateChange { waker: first.waker.or(known.waker), ..known };
        }
        (Some(known), first) if first.as_ref().is_none_or(|first| first.at >= time.start) => {
            states.insert(0, known)
        }
        _ => {}
    }
    // Whether a thread has any states says how it was observed.
    if states.is_empty() && !outlined.is_empty() {
        states.push(StateChange { at: time.start, ..StateChange::default() });
    }
    let last = holding(time.end).filter(|&index| states.last().is_some_and(|it| it.at == outlined[index].at));
    let end = last.and_then(|index| outlined.get(index + 1));
    states.extend(end.map(|next| StateChange { at: next.at, ..StateChange::default() }));
}

/// A fetch waits for a batch that was made earlier, and what kinds of span a thread has at all says what it is for.
fn add_marks(spans: &mut Vec<Span>, outlined: &[Span], first_spans: &[Span], time: Interval) {
    let earlier = &outlined[..outlined.partition_point(|span| span.time.start < time.start)];
    let recent = &earlier[earlier.len().saturating_sub(EARLIER_MARKS)..];
    let firsts = first_spans.iter().filter(|first| !recent.contains(first));
    let was_not_read = |span: &&Span| span.time.end < time.start || span.time.start >= time.end;
    spans.splice(..0, firsts.chain(recent).filter(was_not_read).copied());
    sort_nearly_sorted(spans, |span| (span.time.start, Reverse(span.time.end)));
}

/// A thread that runs Python is known by its samples.
fn add_a_sample(thread: &mut Thread, outlined: &[StackChange], time: Interval) {
    if thread.stacks_sampled && thread.stacks.is_empty() {
        let next = outlined.partition_point(|sample| sample.at < time.start);
        thread.stacks.extend(outlined.get(next.saturating_sub(1)));
    }
}
