//! A device's work in the order in which it was launched, which repeats more exactly than the order it ran in.

use crate::kernels::{KernelKind, Kinds};
use crate::track::median;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use stepscope_traces::{
    CallKind, CopyDirection, Device, DeviceOp, Interval, Name, Ns, OpKind, SpanKind, Timeline,
};

/// Parts of the names of optimizers' kernels, in lower case.
const OPTIMIZER_WORDS: [&str; 4] = ["adam", "sgd", "optimizer", "multi_tensor_apply"];

/// An idle time shorter than this says nothing about steps.
const SHORTEST_PAUSE: Ns = 100_000;

/// What was launched, numbered densely from zero.
pub(super) type Token = u32;

/// One launch. All the work of a graph is one.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    /// When the host asked for it, or else when it ran.
    pub at: Ns,
    pub ran: Interval,
    pub is_kernel: bool,
    pub kind: KernelKind,
    /// Whether it is a kernel of a neural network's layer, or any of PyTorch's own.
    pub is_from_a_network: bool,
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
    /// The launches that follow a synchronisation.
    after_sync: Vec<usize>,
}

impl Launches {
    pub fn of(timeline: &Timeline, device: &Device) -> Self {
        let at = |op: &DeviceOp| op.launch.map_or(op.time.start, |call| timeline.call(call).time.start);
        // Work that was launched before the capture comes first, and is left out.
        let linked = device.ops.iter().filter(|op| op.launch.is_some()).count();
        let since_first = device.ops.iter().skip_while(|op| op.launch.is_none()).count();
        let mostly_linked = linked * 10 >= since_first * 9 && linked * 3 >= device.ops.len();
        let mut ops: Vec<&DeviceOp> =
            device.ops.iter().filter(|op| !mostly_linked || op.launch.is_some()).collect();
        if mostly_linked {
            ops.sort_by_cached_key(|op| (at(op), op.launch));
        }
        let mut launches =
            Self { all: Vec::new(), tokens: Vec::new(), optimizes: Vec::new(), after_sync: Vec::new() };
        let kinds = Kinds::new(&timeline.names, device.ops.iter(), &[]);
        let mut known: FxHashMap<u64, Token> = FxHashMap::default();
        let mut from_a_network = Vec::new();
        for work in ops.chunk_by(|one, next| one.launch.is_some() && one.launch == next.launch) {
            // A graph's kernels may start in any order.
            let content = work.iter().fold(0_u64, |sum, op| sum.wrapping_add(scramble(op.name)));
            launches.tokens.push(*known.entry(content).or_insert_with(|| {
                from_a_network.push(is_from_a_network(kinds.of(work[0]), timeline.names.text(work[0].name)));
                launches.optimizes.push(work.iter().any(|op| is_optimizer(timeline.names.text(op.name))));
                launches.optimizes.len() as Token - 1
            }));
            launches.all.push(Launch {
                at: if mostly_linked { at(work[0]) } else { work[0].time.start },
                ran: work.iter().fold(work[0].time, |all, op| all.hull(op.time)),
                is_kernel: work.iter().any(|op| op.kind == OpKind::Kernel),
                kind: kinds.of(work[0]),
                is_from_a_network: from_a_network[launches.tokens[launches.all.len()] as usize],
                meets_host: meets_host(timeline, work[0]),
                starts_backward: false,
            });
        }
        launches.mark_host_events(timeline, device);
        launches
    }

    fn mark_host_events(&mut self, timeline: &Timeline, device: &Device) {
        for (_, thread) in timeline.threads_of(device.process) {
            let syncs = thread.calls.iter().filter(|call| call.kind == CallKind::Sync);
            let indices: Vec<usize> = syncs.map(|call| self.index_at(call.time.start)).collect();
            self.after_sync.extend(indices.into_iter().filter(|&index| index < self.all.len()));
            for span in thread.spans.iter().filter(|span| span.kind == SpanKind::Backward) {
                let index = self.index_at(span.time.start);
                self.all.get_mut(index).into_iter().for_each(|launch| launch.starts_backward = true);
            }
        }
        self.after_sync.sort_unstable();
        self.after_sync.dedup();
        self.after_sync.iter().for_each(|&index| self.all[index].meets_host = true);
    }

    /// The launches that follow a synchronisation, and those that follow a rare pause. Either may open
    /// steps whose kernels alone show no seam.
    pub fn seams(&self) -> [Vec<usize>; 2] {
        let pauses = (1..self.all.len()).map(|index| self.pause_before(index));
        let long = median(pauses).unwrap_or(0).saturating_mul(20).max(SHORTEST_PAUSE);
        [
            self.after_sync.clone(),
            (1..self.all.len()).filter(|&index| self.pause_before(index) >= long).collect(),
        ]
    }

    fn pause_before(&self, index: usize) -> Ns {
        self.all[index].ran.start - self.all[index - 1].ran.end
    }

    /// The index of the first launch at or after `at`.
    pub fn index_at(&self, at: Ns) -> usize {
        self.all.partition_point(|launch| launch.at < at)
    }

    /// The launch in `range` that follows the longest pause, if that pause dwarfs every other there.
    pub fn after_long_pause(&self, range: std::ops::Range<usize>) -> Option<usize> {
        let (mut longest, mut second) = ((0, range.start), 0);
        for index in range.filter(|&index| index > 0) {
            let pause = self.pause_before(index);
            second = second.max(pause.min(longest.0));
            longest = longest.max((pause, index));
        }
        (longest.0 >= SHORTEST_PAUSE && longest.0 / 4 >= second).then_some(longest.1)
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

fn is_from_a_network(kind: KernelKind, kernel: &str) -> bool {
    matches!(kind, KernelKind::Attention | KernelKind::Convolution | KernelKind::Normalisation)
        || kernel.contains("at::native::")
        || kernel.starts_with("triton_")
}

fn meets_host(timeline: &Timeline, op: &DeviceOp) -> bool {
    matches!(op.kind, OpKind::Copy(CopyDirection::HostToDevice | CopyDirection::DeviceToHost))
        || op.launch.is_some_and(|call| timeline.call(call).kind == CallKind::GraphLaunch)
}
