//! The kernels and operators that own the most wall time.

use super::largest;
use crate::kernels::KernelKind;
use crate::owners::{Label, Owner, Split, Usage, accumulate, update};
use crate::partition::shares;
use crate::rank::Capture;
use crate::track::{Track, holding};
use rustc_hash::FxHashMap;
use serde::Serialize;
use stepscope_traces::Timeline;
use stepscope_traces::ordered::Finger;
use stepscope_traces::{CallKind, FrameKind, Interval, Name, Ns, OpKind, StackId};

const MOST: usize = 20;

#[derive(Debug, Serialize)]
pub(crate) struct Work {
    pub top_kernels: Vec<Kernel>,
    pub top_operators: Vec<Operator>,
    pub kernel_kinds: Split<KernelKind, { KernelKind::ALL.len() }>,
    /// The part of the kernels that graphs replay; `None` without kernels.
    pub graph_fraction: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Kernel {
    pub name: String,
    pub kind: KernelKind,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Serialize)]
pub(crate) struct Operator {
    pub name: String,
    #[serde(flatten)]
    pub tally: Tally,
}

#[derive(Debug, Default, Clone, Copy, Serialize)]
pub(crate) struct Tally {
    pub wall_ns: Ns,
    pub count: u64,
}

impl Tally {
    fn add(&mut self, other: Self) {
        accumulate(&mut self.wall_ns, other.wall_ns);
        self.count += other.count;
    }
}

impl Work {
    pub fn new(measured: &[(&Capture, Vec<Interval>)]) -> Self {
        Self::top(measured, MOST)
    }

    /// With up to `most` kernels and operators.
    pub fn top(measured: &[(&Capture, Vec<Interval>)], most: usize) -> Self {
        let mut kernels = FxHashMap::<(&str, KernelKind), Tally>::default();
        let mut operators = FxHashMap::<&str, Tally>::default();
        let mut kernel_kinds = Split::default();
        for (capture, windows) in measured {
            let names = &capture.timeline.names;
            let mut by_stack = FxHashMap::default();
            for ((name, kind, stack), tally) in on_device(capture, windows) {
                kernels.entry((names.text(name), kind)).or_default().add(tally);
                kernel_kinds.add(kind, tally.wall_ns);
                by_stack.entry(stack).or_insert_with(Tally::default).add(tally);
            }
            if capture.ordinal.is_none() {
                by_stack = on_cpu(capture, windows);
            }
            for (stack, tally) in by_stack {
                if let Some(operator) = innermost_operator(capture.timeline, stack) {
                    operators.entry(names.text(operator)).or_default().add(tally);
                }
            }
        }
        let kernel = |((name, kind), tally): ((&str, _), _)| Kernel { name: name.into(), kind, tally };
        let operator = |(name, tally): (&str, _)| Operator { name: name.into(), tally };
        Self {
            top_kernels: largest(kernels, most, |tally| tally.wall_ns).into_iter().map(kernel).collect(),
            top_operators: largest(operators, most, |tally| tally.wall_ns)
                .into_iter()
                .map(operator)
                .collect(),
            kernel_kinds,
            graph_fraction: graph_fraction(measured),
        }
    }
}

fn graph_fraction(measured: &[(&Capture, Vec<Interval>)]) -> Option<f64> {
    let (mut all, mut in_graphs) = (0.0, 0.0);
    for (capture, windows) in measured {
        let inside = Track::union(windows.iter().copied());
        let kernels = capture
            .ops()
            .iter()
            .copied()
            .filter(|op| op.kind == OpKind::Kernel && inside.at(op.time.start).is_some());
        for kernel in kernels {
            let launch = kernel.launch.map(|call| capture.timeline.call(call).kind);
            all += f64::from(kernel.count);
            in_graphs += if launch == Some(CallKind::GraphLaunch) { f64::from(kernel.count) } else { 0.0 };
        }
    }
    (all > 0.0).then(|| in_graphs / all)
}

/// An operation counts where it starts.
fn on_device(capture: &Capture, windows: &[Interval]) -> FxHashMap<(Name, KernelKind, StackId), Tally> {
    let mut tallies = FxHashMap::<_, Tally>::default();
    let inside = Track::union(windows.iter().copied());
    let turns = capture.attribution.own_turns(windows);
    for (op, wall_ns) in capture.ops().iter().copied().zip(shares(capture.ops(), &capture.host.kinds, &turns))
    {
        let count = inside.at(op.time.start).map_or(0, |()| u64::from(op.count));
        let stack = op.launch.map_or(StackId::EMPTY, |call| capture.timeline.call(call).stack);
        update(&mut tallies, (op.name, capture.host.kinds.of(&op), stack), |sum| {
            sum.add(Tally { wall_ns, count })
        });
    }
    tallies
}

/// On the CPU an operator owns the compute in which it is the training thread's innermost.
fn on_cpu(capture: &Capture, windows: &[Interval]) -> FxHashMap<StackId, Tally> {
    let mut tallies = FxHashMap::<_, Tally>::default();
    let timeline = capture.timeline;
    let exact =
        capture.trainer.map(|trainer| timeline.thread(trainer)).filter(|thread| !thread.stacks_sampled);
    let Some(changes) = exact.map(|thread| &thread.stacks) else { return tallies };
    let segments = windows.iter().flat_map(|&window| capture.attribution.segments.within(window));
    let finger = Finger::default();
    for segment in segments.filter(|segment| segment.usage == Usage::Owned(Owner::Compute)) {
        for (time, index) in holding(changes, &finger, |change| change.at, segment.time) {
            let Some(index) = index else { continue };
            let stack = changes[index].stack;
            let previous = index.checked_sub(1).map(|previous| changes[previous].stack);
            let mut callers = std::iter::successors(previous, |&inner| Some(timeline.stacks.pop(inner)?.0));
            let is_operator =
                timeline.stacks.pop(stack).is_some_and(|(_, top)| top.kind == FrameKind::Operator);
            let entered =
                is_operator && time.start == changes[index].at && !callers.any(|caller| caller == stack);
            tallies.entry(stack).or_default().add(Tally { wall_ns: time.len(), count: entered.into() });
        }
    }
    tallies
}

fn innermost_operator(timeline: &Timeline, stack: StackId) -> Option<Name> {
    let mut frames = timeline.stacks.innermost_first(stack);
    frames.find(|frame| frame.kind == FrameKind::Operator).map(|frame| frame.function)
}
