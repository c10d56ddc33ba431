//! A device's work in the order in which it was launched, which repeats more exactly than the order it ran in.

use super::setup::only_fills;
use crate::base::intervals::{hull, median_of_many};
use crate::catalog::kernels::{KernelKind, Kinds};
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;
use std::ops::Range;
use stepscope_traces::ordered::{SearchHint, sort_nearly_sorted};
use stepscope_traces::{CallKind, CopyDirection, DeviceOp, Interval, Name, Ns, OpKind, SpanKind, Timestamp};
use stepscope_traces::{Device, Timeline};

/// Parts of the names of optimizers' kernels, in lower case.
const OPTIMIZER_WORDS: [&str; 4] = ["adam", "sgd", "optimizer", "multi_tensor_apply"];

/// An idle time shorter than this says nothing about steps.
const SHORTEST_PAUSE: Ns = 100_000;

/// What was launched, numbered densely from zero.
pub(super) type Token = u32;

/// One launch. All the work of a graph is one.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    /// Where its work starts in `Launches::order`.
    first: u32,
    pub is_kernel: bool,
    pub kind: KernelKind,
    /// Whether it crosses between host and device, or follows a synchronisation.
    pub meets_host: bool,
    pub is_graph: bool,
    /// Whether it is the first of a backward pass.
    pub starts_backward: bool,
}

pub(super) struct Launches<'a> {
    timeline: &'a Timeline,
    ops: &'a [DeviceOp],
    /// Indices of `ops`.
    order: Vec<u32>,
    /// Whether `order` is that of the calls, and not that in which the operations ran.
    pub by_call: bool,
    hint: SearchHint,
    pub all: Vec<Launch>,
    pub tokens: Vec<Token>,
    /// For each token, a number that the same work has in any window.
    contents: Vec<u64>,
    /// For each token, whether it belongs to an optimizer.
    pub optimizes: Vec<bool>,
    /// For each token, whether it is a kernel of a neural network's layer, or any of PyTorch's own.
    pub is_from_a_network: Vec<bool>,
    /// For each token, whether it computes anything. Copying, filling and drawing random numbers do not.
    pub computes: Vec<bool>,
    /// The launches that follow a synchronisation.
    after_sync: Vec<u32>,
}

impl<'a> Launches<'a> {
    pub fn of(
        timeline: &'a Timeline,
        device: &'a Device,
        kinds: &Kinds,
        mut is_left_out: impl FnMut(&DeviceOp) -> bool,
    ) -> Self {
        let ops = &device.ops;
        // Work that was launched before the capture comes first, and is left out.
        let mut order: Vec<u32> = Vec::with_capacity(ops.len());
        order.extend(
            (0..).zip(ops.iter().copied()).filter(|(_, op)| op.launch.is_some()).map(|(index, _)| index),
        );
        let since_first = order.first().map_or(0, |&first| ops.len() - first as usize);
        let by_call = order.len() * 10 >= since_first * 9 && order.len() * 3 >= ops.len();
        if by_call {
            sort_nearly_sorted(&mut order, |&op| {
                ops[op as usize].launch.map(|call| (timeline.call(call).time.start, call))
            });
        } else {
            order = (0..ops.len() as u32).collect();
        }
        order.retain(|&op| !is_left_out(&ops[op as usize]));
        let mut launches = Self {
            timeline,
            ops,
            order,
            by_call,
            hint: SearchHint::default(),
            all: Vec::new(),
            tokens: Vec::new(),
            contents: Vec::new(),
            optimizes: Vec::new(),
            is_from_a_network: Vec::new(),
            computes: Vec::new(),
            after_sync: Vec::new(),
        };
        launches.name_work(kinds);
        launches.mark_host_events(device);
        launches
    }

    fn name_work(&mut self, kinds: &Kinds) {
        let (ops, names) = (self.ops, &self.timeline.names);
        let launch_of = |&op: &u32| ops[op as usize].launch;
        let mut known: FxHashMap<u64, Token> = FxHashMap::default();
        let mut first = 0;
        for indices in
            self.order.chunk_by(|one, next| launch_of(one).is_some() && launch_of(one) == launch_of(next))
        {
            let (work, opener) = (indices.iter().map(|&op| ops[op as usize]), ops[indices[0] as usize]);
            // A graph's kernels may start in any order.
            let content = work.clone().fold(0_u64, |sum, op| sum.wrapping_add(scramble(op.name)));
            self.tokens.push(*known.entry(content).or_insert_with(|| {
                self.contents.push(content);
                self.is_from_a_network.push(is_from_a_network(kinds.of(&opener), names.text(opener.name)));
                self.optimizes.push(work.clone().any(|op| is_optimizer(names.text(op.name))));
                self.computes.push(
                    work.clone().any(|op| op.kind == OpKind::Kernel && !only_fills(names.text(op.name))),
                );
                self.optimizes.len() as Token - 1
            }));
            self.all.push(Launch {
                first,
                is_kernel: work.clone().any(|op| op.kind == OpKind::Kernel),
                kind: kinds.of(&opener),
                meets_host: matches!(
                    opener.kind,
                    OpKind::Copy(CopyDirection::HostToDevice | CopyDirection::DeviceToHost)
                ),
                is_graph: opener
                    .launch
                    .is_some_and(|call| self.timeline.call(call).kind == CallKind::GraphLaunch),
                starts_backward: false,
            });
            first += indices.len() as u32;
        }
    }

    fn mark_host_events(&mut self, device: &Device) {
        for (_, thread) in self.timeline.threads_of(device.process) {
            for call in thread.calls.iter().copied().filter(|call| call.kind == CallKind::Sync) {
                let index = self.index_at(call.time.start);
                if let Some(launch) = self.all.get_mut(index) {
                    launch.meets_host = true;
                    self.after_sync.push(index as u32);
                }
            }
            for span in thread.spans.iter().filter(|span| span.kind == SpanKind::Backward) {
                let index = self.index_at(span.time.start);
                self.all.get_mut(index).into_iter().for_each(|launch| launch.starts_backward = true);
            }
        }
        self.after_sync.sort_unstable();
        self.after_sync.dedup();
    }

    pub fn content(&self, index: usize) -> u64 {
        self.contents[self.tokens[index] as usize]
    }

    /// When the host asked for it, or else when it ran.
    pub fn at(&self, index: usize) -> Timestamp {
        let op = self.ops[self.order[self.all[index].first as usize] as usize];
        op.launch.filter(|_| self.by_call).map_or(op.time.start, |call| self.timeline.call(call).time.start)
    }

    #[inline]
    pub fn ran(&self, index: usize) -> Interval {
        let end = self.all.get(index + 1).map_or(self.order.len(), |next| next.first as usize);
        let work = self.order[self.all[index].first as usize..end].iter();
        hull(work.map(|&op| self.ops[op as usize].time)).unwrap_or_default()
    }

    /// The launches that follow a synchronisation, and those that follow a rare pause. Either may open
    /// steps whose kernels alone show no seam.
    pub fn seams(&self) -> [Vec<u32>; 2] {
        let pauses = || self.pauses(0..self.all.len());
        let long = median_of_many(pauses().map(|(pause, _)| pause))
            .unwrap_or(0)
            .saturating_mul(20)
            .max(SHORTEST_PAUSE);
        let after_pause = pauses().filter(|&(pause, _)| pause >= long).map(|(_, index)| index as u32);
        [self.after_sync.clone(), after_pause.collect()]
    }

    /// The pause before each launch in `range` that has another before it, and its index.
    fn pauses(&self, range: Range<usize>) -> impl Iterator<Item = (Ns, usize)> {
        let range = range.start.max(1)..range.end;
        let mut before = if range.is_empty() { Interval::default() } else { self.ran(range.start - 1) };
        range.map(move |index| {
            let ran = self.ran(index);
            (ran.start - std::mem::replace(&mut before, ran).end, index)
        })
    }

    /// The index of the first launch at or after `at`.
    pub fn index_at(&self, at: Timestamp) -> usize {
        self.hint.search_indices(self.all.len(), |index| self.at(index) < at)
    }

    /// The launch in `range` that follows the longest pause, if that pause dwarfs every other there.
    pub fn after_long_pause(&self, range: Range<usize>) -> Option<usize> {
        let (mut longest, mut second) = ((0, range.start), 0);
        for (pause, index) in self.pauses(range) {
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

pub(crate) fn is_optimizer(kernel: &str) -> bool {
    let kernel = kernel.to_ascii_lowercase();
    OPTIMIZER_WORDS.iter().any(|word| kernel.contains(word))
}

fn is_from_a_network(kind: KernelKind, kernel: &str) -> bool {
    matches!(kind, KernelKind::Attention | KernelKind::Convolution | KernelKind::Normalisation)
        || kernel.contains("at::native::")
        || kernel.starts_with("triton_")
}
