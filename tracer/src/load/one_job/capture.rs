//! What tells which job a file is of.

use std::collections::BTreeSet;
use std::path::Path;
use stepscope_traces::Timeline;
use stepscope_traces::{CallKind, Interval, Ns, ProcessId, Producer, SourceKind, Span, SpanKind};

const STEP_MARKER: &str = "ProfilerStep#";

/// An imported file, or the recordings that their output folder shows to be one job.
pub struct Capture {
    pub(in crate::load) timelines: Vec<Timeline>,
    /// Among all that were read.
    pub(super) place: usize,
    /// Whether the user named it, and not just a folder above it.
    pub(super) is_named: bool,
    /// The processes that did the work, by pid.
    pub(super) processes: Vec<Participant>,
    pub(super) world_size: Option<u32>,
    /// On the wall clock.
    pub(super) time: Interval,
}

pub(super) struct Participant {
    pub pid: i64,
    pub rank: Option<u32>,
    /// A checksum of the times of its device operations, if it has any.
    pub work: Option<Ns>,
}

impl Capture {
    /// `timelines` is not empty.
    pub fn new(timelines: Vec<Timeline>, place: usize, is_named: bool) -> Self {
        let sizes = timelines.iter().flat_map(|timeline| &timeline.processes).map(|it| it.world_size);
        let world_size = sizes.max().flatten();
        let mut processes: Vec<_> = timelines.iter().flat_map(|it| participants(it, world_size)).collect();
        processes.sort_by_key(|process| (process.pid, process.rank));
        let time = timelines.iter().map(on_wall_clock).reduce(Interval::hull).unwrap_or_default();
        Self { timelines, place, is_named, processes, world_size, time }
    }

    pub(super) fn first(&self) -> &Timeline {
        &self.timelines[0]
    }

    pub(super) fn producer(&self) -> Producer {
        self.first().origin.producer
    }

    pub(super) fn label(&self) -> &str {
        &self.first().origin.label
    }

    fn file_name(&self) -> &str {
        Path::new(self.label()).file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// Few traces state their host, but `tensorboard_trace_handler` calls them `HOST_PID.TIME.pt.trace.json`.
    pub(super) fn host(&self) -> Option<&str> {
        let in_name = || Some(self.file_name().split_once(&format!("_{}.", self.processes.first()?.pid))?.0);
        self.first().origin.host.as_deref().or_else(in_name)
    }

    pub(super) fn may_share_host_with(&self, other: &Self) -> bool {
        self.host().zip(other.host()).is_none_or(|(own, theirs)| own == theirs)
    }

    /// Kineto traces one process, so a file with more was put together afterwards.
    pub(super) fn is_merged(&self) -> bool {
        self.producer().traces_one_process && self.processes.len() > 1
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.timelines.iter().any(|timeline| timeline.origin.incomplete)
    }

    pub(super) fn on_gpu(&self) -> bool {
        self.timelines.iter().any(|it| !it.devices.is_empty()) || self.has_call(CallKind::queues_work)
    }

    fn has_call(&self, is_wanted: impl Fn(CallKind) -> bool) -> bool {
        let threads = self.timelines.iter().flat_map(|timeline| &timeline.threads);
        threads.flat_map(|thread| thread.calls.iter().copied()).any(|call| is_wanted(call.kind))
    }

    pub(super) fn events(&self) -> usize {
        let threads = self.first().threads.iter().map(|thread| thread.calls.len() + thread.stacks.len());
        threads.chain(self.first().devices.iter().map(|device| device.ops.len())).sum()
    }

    fn spans(&self) -> impl Iterator<Item = &Span> {
        self.first().threads.iter().flat_map(|thread| &thread.spans)
    }

    /// The lowest and the highest `N` of its `ProfilerStep#N`.
    pub(super) fn step_numbers(&self) -> Option<(u64, u64)> {
        let names = self.first().names.iter();
        let numbers: BTreeSet<u64> =
            names.filter_map(|(_, name)| name.strip_prefix(STEP_MARKER)?.parse().ok()).collect();
        numbers.first().copied().zip(numbers.last().copied())
    }

    pub(super) fn trains(&self) -> bool {
        self.spans().any(|span| matches!(span.kind, SpanKind::Backward | SpanKind::Optimizer))
            || self.first().names.iter().any(|(_, name)| name.starts_with("autograd::engine::"))
    }

    /// Whether a backward pass would show if there were one. It would not inside a graph's replay.
    pub(super) fn shows_all_operators(&self) -> bool {
        self.first().sources.contains_key(&SourceKind::Python)
            && !self.is_damaged()
            && !self.has_call(|kind| kind == CallKind::GraphLaunch)
    }

    /// Lightning puts the name of the hook that it profiled into the file's.
    pub(super) fn is_named_as_evaluation(&self) -> bool {
        let name = self.file_name().to_lowercase();
        let mut words = name.split(|c: char| !c.is_alphabetic());
        words.any(|word| matches!(word, "val" | "validation" | "validate" | "eval" | "evaluation"))
            || name.contains("test_step")
            || name.contains("predict_step")
    }

    /// Replaces the steps of each thread that has any, or that launches, by one evaluation.
    pub(super) fn mark_as_evaluation(&mut self) {
        for Timeline { threads, names, origin, .. } in &mut self.timelines {
            let name = names.intern("evaluation");
            for thread in threads.iter_mut().filter(|it| !it.spans.is_empty() || !it.calls.is_empty()) {
                thread.spans.retain(|span| !names.text(span.name).starts_with(STEP_MARKER));
                let span = Span { time: origin.recorded, kind: SpanKind::Eval, name, ..Span::default() };
                thread.spans.insert(0, span);
            }
        }
    }
}

fn on_wall_clock(timeline: &Timeline) -> Interval {
    let (time, offset) = (timeline.origin.recorded, timeline.origin.epoch_offset.unwrap_or(0));
    let moved = |at: Ns| at.saturating_add(offset).clamp(-Interval::LIMIT, Interval::LIMIT);
    Interval::new(moved(time.start), moved(time.end))
}

/// Those with a GPU, or else all of the world: a launcher that has a number counts nodes, in a smaller one.
fn participants(timeline: &Timeline, world_size: Option<u32>) -> impl Iterator<Item = Participant> {
    (0..).map(ProcessId).zip(&timeline.processes).filter_map(move |(id, process)| {
        let ops = timeline.devices.iter().filter(|it| it.process == id).flat_map(|it| it.ops.iter().copied());
        let work = ops.map(|op| op.time.start.wrapping_add(op.time.end)).reduce(Ns::wrapping_add);
        let takes_part = work.is_some() || (timeline.devices.is_empty() && process.world_size == world_size);
        takes_part.then_some(Participant { pid: process.pid, rank: process.rank, work })
    })
}
