//! What tells which job a file is of.

use super::first_window::FirstWindow;
use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::Path;
use stepscope_traces::{
    Interval, ProcessId, Producer, SourceKind, Span, SpanKind, Timeline, Timestamp, Trace,
};

const STEP_MARKER: &str = "ProfilerStep#";

/// An imported file, or the recordings that their output folder shows to be one job.
pub struct Capture {
    pub(in crate::load) traces: Vec<Trace>,
    /// Among all that were read.
    pub(super) place: usize,
    /// Whether the user named it, and not just a folder above it.
    pub(super) is_named: bool,
    /// The processes that did the work, by pid.
    pub(super) processes: Vec<Participant>,
    pub(super) world_size: Option<u32>,
    /// On the wall clock.
    pub(super) time: Interval,
    /// Events are looked at only where there is a choice to make. These go with `traces`.
    first_windows: Vec<OnceCell<FirstWindow>>,
    trains: OnceCell<bool>,
}

pub(super) struct Participant {
    pub pid: i64,
    pub rank: Option<u32>,
    /// In its own trace.
    id: ProcessId,
}

impl Capture {
    /// `traces` is not empty.
    pub fn new(traces: Vec<Trace>, place: usize, is_named: bool) -> Self {
        let timelines = traces.iter().map(|trace| &trace.timeline);
        let world_size =
            timelines.clone().flat_map(|it| &it.processes).map(|it| it.world_size).max().flatten();
        let mut processes: Vec<_> = traces.iter().flat_map(|it| participants(it, world_size)).collect();
        processes.sort_by_key(|process| (process.pid, process.rank));
        let time = timelines.map(on_wall_clock).reduce(Interval::hull).unwrap_or_default();
        let first_windows = traces.iter().map(|_| OnceCell::new()).collect();
        Self { traces, place, is_named, processes, world_size, time, first_windows, trains: OnceCell::new() }
    }

    /// Without its events.
    pub(super) fn first(&self) -> &Timeline {
        &self.traces[0].timeline
    }

    fn first_window(&self, trace: usize) -> &FirstWindow {
        self.first_windows[trace].get_or_init(|| FirstWindow::of(&self.traces[trace]))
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
        self.traces.iter().any(|trace| trace.timeline.origin.incomplete)
    }

    pub(super) fn on_gpu(&self) -> bool {
        self.traces.iter().any(|trace| !trace.timeline.devices.is_empty())
            || (0..self.traces.len()).any(|trace| self.first_window(trace).queues_work)
    }

    pub(super) fn events(&self) -> u64 {
        self.traces[0].events()
    }

    /// A checksum of the times of a process's first device operations, in a capture of one file.
    pub(super) fn work_of(&self, process: &Participant) -> Option<i64> {
        self.first_window(0).work.get(&process.id).copied()
    }

    /// When its first collectives ended.
    pub(super) fn collective_ends(&self) -> &[Timestamp] {
        &self.first_window(0).collective_ends
    }

    /// The lowest and the highest `N` of its `ProfilerStep#N`.
    pub(super) fn step_numbers(&self) -> Option<(u64, u64)> {
        let names = self.first().names.iter();
        let numbers: BTreeSet<u64> =
            names.filter_map(|(_, name)| name.strip_prefix(STEP_MARKER)?.parse().ok()).collect();
        numbers.first().copied().zip(numbers.last().copied())
    }

    pub(super) fn trains(&self) -> bool {
        *self.trains.get_or_init(|| {
            let is_training = |span: &Span| matches!(span.kind, SpanKind::Backward | SpanKind::Optimizer);
            self.first().names.iter().any(|(_, name)| name.starts_with("autograd::engine::"))
                || self.traces[0].spans(&is_training).threads.iter().any(|thread| !thread.spans.is_empty())
        })
    }

    /// Whether a backward pass would show if there were one. It would not inside a graph's replay.
    pub(super) fn shows_all_operators(&self) -> bool {
        self.first().sources.contains_key(&SourceKind::Python)
            && !self.is_damaged()
            && !(0..self.traces.len()).any(|trace| self.first_window(trace).replays_graphs)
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
        for index in 0..self.traces.len() {
            let threads = self.first_window(index).busy_threads.clone();
            let Timeline { names, origin, .. } = &mut self.traces[index].timeline;
            let name = names.intern("evaluation");
            let span = Span { time: origin.recorded, kind: SpanKind::Eval, name, ..Span::default() };
            let markers = names.iter().filter(|(_, text)| text.starts_with(STEP_MARKER));
            let markers: Vec<_> = markers.map(|(name, _)| name).collect();
            self.traces[index]
                .replace_spans(markers, threads.into_iter().map(|thread| (thread, span)).collect());
        }
    }
}

fn on_wall_clock(timeline: &Timeline) -> Interval {
    let (time, offset) = (timeline.origin.recorded, timeline.origin.epoch_offset.unwrap_or(0));
    let moved = |at: Timestamp| at.saturating_add(offset).clamped();
    Interval::new(moved(time.start), moved(time.end))
}

/// Those with a GPU, or else all of the world: a launcher that has a number counts nodes, in a smaller one.
fn participants(trace: &Trace, world_size: Option<u32>) -> impl Iterator<Item = Participant> {
    let Timeline { processes, devices, .. } = &trace.timeline;
    let working = devices.iter().enumerate().filter(|&(index, _)| trace.has_ops(index));
    let working: BTreeSet<ProcessId> = working.map(|(_, device)| device.process).collect();
    (0..).map(ProcessId).zip(processes).filter_map(move |(id, process)| {
        let takes_part = working.contains(&id) || (devices.is_empty() && process.world_size == world_size);
        takes_part.then_some(Participant { pid: process.pid, rank: process.rank, id })
    })
}
