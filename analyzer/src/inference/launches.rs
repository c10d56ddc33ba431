//! A device's work in the order in which it was launched, which repeats more exactly than the order it ran in.

use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use stepscope_traces::{
    CallKind, CopyDirection, Device, DeviceOp, Interval, Name, Ns, OpKind, SpanKind, Timeline,
};

/// Parts of the names of optimizers' kernels, in lower case.
const OPTIMIZER_WORDS: [&str; 4] = ["adam", "sgd", "optimizer", "multi_tensor_apply"];

/// What was launched, numbered densely from zero.
pub(super) type Token = u32;

/// One launch. All the work of a graph is one.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    /// When the host asked for it, or else when it ran.
    pub at: Ns,
    pub ran: Interval,
    pub is_kernel: bool,
    /// Whether it crosses between host and device, follows a synchronisation or replays a graph.
    pub meets_host: bool,
    /// Whether it is the first of a backward pass.
    pub starts_backward: bool,
}

pub(super) struct Launches {
    pub all: Vec<Launch>,
    pub tokens: Vec<Token>,
    /// For each token, whether it belongs to an optimizer.
    pub optimizes: Vec<bool>,
}

impl Launches {
    pub fn of(timeline: &Timeline, device: &Device) -> Self {
        let at = |op: &DeviceOp| op.launch.map_or(op.time.start, |call| timeline.call(call).time.start);
        // Work from before the capture has no launch, and would land among later launches.
        let mostly_linked =
            device.ops.iter().filter(|op| op.launch.is_some()).count() * 10 >= device.ops.len() * 9;
        let mut ops: Vec<&DeviceOp> =
            device.ops.iter().filter(|op| !mostly_linked || op.launch.is_some()).collect();
        if mostly_linked {
            ops.sort_by_cached_key(|op| (at(op), op.launch));
        }
        let mut launches = Self { all: Vec::new(), tokens: Vec::new(), optimizes: Vec::new() };
        let mut known: FxHashMap<u64, Token> = FxHashMap::default();
        for work in ops.chunk_by(|one, next| one.launch.is_some() && one.launch == next.launch) {
            // A graph's kernels may start in any order.
            let content = work.iter().fold(0_u64, |sum, op| sum.wrapping_add(scramble(op.name)));
            launches.tokens.push(*known.entry(content).or_insert_with(|| {
                launches.optimizes.push(work.iter().any(|op| is_optimizer(timeline.names.text(op.name))));
                launches.optimizes.len() as Token - 1
            }));
            launches.all.push(Launch {
                at: if mostly_linked { at(work[0]) } else { work[0].time.start },
                ran: work.iter().fold(work[0].time, |all, op| all.hull(op.time)),
                is_kernel: work.iter().any(|op| op.kind == OpKind::Kernel),
                meets_host: meets_host(timeline, work[0]),
                starts_backward: false,
            });
        }
        launches.mark_host_events(timeline, device);
        launches
    }

    fn mark_host_events(&mut self, timeline: &Timeline, device: &Device) {
        for (_, thread) in timeline.threads_of(device.process) {
            for call in thread.calls.iter().filter(|call| call.kind == CallKind::Sync) {
                self.first_from(call.time.start).into_iter().for_each(|launch| launch.meets_host = true);
            }
            for span in thread.spans.iter().filter(|span| span.kind == SpanKind::Backward) {
                self.first_from(span.time.start).into_iter().for_each(|launch| launch.starts_backward = true);
            }
        }
    }

    fn first_from(&mut self, at: Ns) -> Option<&mut Launch> {
        let index = self.index_at(at);
        self.all.get_mut(index)
    }

    /// The index of the first launch at or after `at`.
    pub fn index_at(&self, at: Ns) -> usize {
        self.all.partition_point(|launch| launch.at < at)
    }

    /// The launch in `range` that follows the longest pause, if that pause dwarfs every other there.
    pub fn after_long_pause(&self, range: std::ops::Range<usize>) -> Option<usize> {
        const SHORTEST: Ns = 100_000;
        let (mut longest, mut second) = ((0, range.start), 0);
        for index in range.filter(|&index| index > 0) {
            let pause = self.all[index].ran.start - self.all[index - 1].ran.end;
            second = second.max(pause.min(longest.0));
            longest = longest.max((pause, index));
        }
        (longest.0 >= SHORTEST && longest.0 / 4 >= second).then_some(longest.1)
    }
}

fn scramble(name: Name) -> u64 {
    let hash = FxBuildHasher.hash_one(name.index() + 1);
    hash.wrapping_mul(hash.rotate_left(32) | 1)
}

fn is_optimizer(kernel: &str) -> bool {
    let kernel = kernel.to_ascii_lowercase();
    OPTIMIZER_WORDS.iter().any(|word| kernel.contains(word))
}

fn meets_host(timeline: &Timeline, op: &DeviceOp) -> bool {
    matches!(op.kind, OpKind::Copy(CopyDirection::HostToDevice | CopyDirection::DeviceToHost))
        || op.launch.is_some_and(|call| timeline.call(call).kind == CallKind::GraphLaunch)
}
