//! What the first events of a trace say about it. The events themselves are not kept.

use std::collections::BTreeMap;
use stepscope_analyzer::collective_ends;
use stepscope_traces::{CallKind, Interval, ProcessId, ThreadId, Timeline, Timestamp, Trace};

const EVENTS: u64 = 500_000;
/// Few enough that a merged file's window has as many of each process as the windows of its parts have.
const OPS_IN_A_CHECKSUM: usize = 1024;

pub(super) struct FirstWindow {
    pub queues_work: bool,
    pub replays_graphs: bool,
    /// Those with calls or spans.
    pub busy_threads: Vec<ThreadId>,
    /// A checksum of the times of each process's first operations.
    pub work: BTreeMap<ProcessId, i64>,
    pub collective_ends: Vec<Timestamp>,
}

impl FirstWindow {
    pub fn of(trace: &Trace) -> Self {
        let mut blocks = trace.blocks();
        blocks.sort_unstable();
        let mut events = 0;
        let beyond = blocks.iter().find(|&&(_, count)| {
            let is_full = events >= EVENTS;
            events += count;
            is_full
        });
        match beyond {
            None if trace.is_whole() => Self::new(&trace.timeline),
            None => Self::new(&trace.read(Interval::ALL)),
            Some((time, _)) => Self::new(&trace.read(Interval::new(Interval::ALL.start, time.start))),
        }
    }

    fn new(window: &Timeline) -> Self {
        let calls = || window.threads.iter().flat_map(|thread| &thread.calls);
        let threads = (0..).map(ThreadId).zip(&window.threads);
        let mut work = BTreeMap::<ProcessId, i64>::new();
        for device in &window.devices {
            for op in device.ops.iter().take(OPS_IN_A_CHECKSUM) {
                let checksum = work.entry(device.process).or_default();
                *checksum = checksum.wrapping_add(op.time.start.ns()).wrapping_add(op.time.end.ns());
            }
        }
        Self {
            queues_work: calls().any(|call| call.kind.queues_work()),
            replays_graphs: calls().any(|call| call.kind == CallKind::GraphLaunch),
            busy_threads: (threads.filter(|(_, it)| !it.spans.is_empty() || !it.calls.is_empty()))
                .map(|(id, _)| id)
                .collect(),
            work,
            collective_ends: collective_ends(window),
        }
    }
}
