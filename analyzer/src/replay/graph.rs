//! What each operation and each blocking call of a capture had to wait for.

use crate::rank::Capture;
use rustc_hash::{FxHashMap, FxHashSet};
use stepscope_traces::{Call, CallKind, CallRef, DeviceOp, Interval, Ns, SpanKind};

/// How far the device's clock and the host's may disagree.
const CLOCK_SLACK: Ns = 20_000;
/// A launch or a copy that returns sooner did not wait for the device.
const SHORTEST_BLOCK: Ns = 50_000;
/// A slow launch whose work starts this much later found the queue full.
const BACKLOG: Ns = 1_000_000;

pub(super) struct Graph<'a> {
    pub ops: &'a [DeviceOp],
    /// In the host's order.
    pub events: Vec<Event>,
    /// Indices of `ops`.
    pub by_end: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    /// `after` are the operation before it on its stream, and the last earlier one of any stream that had
    /// ended when it started: waits between streams are not recorded, so it may have needed that.
    Launch { op: u32, queued: Option<Ns>, after: [Option<u32>; 2] },
    /// The host cannot go on until `awaited` ends. `is_asked` is false where it only found the queue full.
    Block { time: Interval, awaited: u32, is_asked: bool },
    /// The host waits for a collective of its own.
    HostCollective(Interval),
}

impl<'a> Graph<'a> {
    pub fn new(capture: &Capture<'a>) -> Self {
        let ops = capture.ops();
        let mut by_end: Vec<u32> = (0..ops.len() as u32).collect();
        by_end.sort_by_key(|&op| ops[op as usize].time.end);
        let order = Order { ops, by_end: &by_end, launched: launch_times(capture) };

        let mut events: Vec<(Ns, Event)> = Vec::with_capacity(ops.len());
        let mut last_on_stream = FxHashMap::default();
        let mut blocking = FxHashSet::<CallRef>::default();
        for (index, op) in (0..).zip(ops) {
            let launched = order.launched[index as usize];
            let call = op.launch.map(|call| capture.timeline.call(call));
            let block = call.and_then(|call| order.block_in_launch(call, index));
            let queued = call.map(|call| {
                if block.is_none() && call.time.end <= op.time.start { call.time.end } else { launched }
            });
            let after =
                [last_on_stream.insert(op.stream, index), order.last_ended(op.time.start, (launched, index))];
            events.push((launched, Event::Launch { op: index, queued, after }));
            if let (Some(block), Some(launch), Some(call)) = (block, op.launch, call)
                && !prefetches(capture, launch)
                && blocking.insert(launch)
            {
                events.push((call.time.end, block));
            }
        }
        events.extend(synchronisations(capture, &order));
        let spans = capture.trainer.iter().flat_map(|&trainer| &capture.timeline.thread(trainer).spans);
        let waits = spans.filter(|span| span.kind == SpanKind::CollectiveWait);
        events.extend(waits.map(|span| (span.time.end, Event::HostCollective(span.time))));
        events.sort_by_key(|(at, event)| (*at, matches!(event, Event::Launch { .. })));
        Self { ops, events: events.into_iter().map(|(_, event)| event).collect(), by_end }
    }
}

/// Whether the call is a loader's own thread's, whose waits do not hold up the training loop.
fn prefetches(capture: &Capture, call: CallRef) -> bool {
    Some(call.thread) != capture.trainer && capture.host.view(call.thread).handles_batches()
}

/// An operation whose launch was not seen was launched no later than the next one.
fn launch_times(capture: &Capture) -> Vec<Ns> {
    let mut next = Ns::MAX;
    let launched = |op: &DeviceOp| {
        next = op.launch.map_or(next, |call| capture.timeline.call(call).time.start).min(op.time.start);
        next
    };
    let mut times: Vec<Ns> = capture.ops().iter().rev().map(launched).collect();
    times.reverse();
    times
}

fn synchronisations(capture: &Capture, order: &Order) -> Vec<(Ns, Event)> {
    let launchers = order.ops.iter().filter_map(|op| op.launch).filter(|&call| !prefetches(capture, call));
    let mut threads: Vec<_> = launchers
        .map(|call| call.thread)
        .chain(capture.trainer)
        .collect::<FxHashSet<_>>()
        .into_iter()
        .collect();
    threads.sort();
    let is_ours = |call: &&Call| {
        call.kind == CallKind::Sync
            && call.device.is_none_or(|ordinal| Some(ordinal.into()) == capture.ordinal)
    };
    let calls = threads.into_iter().flat_map(|thread| &capture.timeline.thread(thread).calls).filter(is_ours);
    let block = |call: &Call| {
        let awaited = order.last_ended(call.time.end + CLOCK_SLACK, (call.time.start, 0))?;
        Some((call.time.end, Event::Block { time: call.time, awaited, is_asked: true }))
    };
    calls.filter_map(block).collect()
}

struct Order<'o> {
    ops: &'o [DeviceOp],
    by_end: &'o [u32],
    launched: Vec<Ns>,
}

impl Order<'_> {
    /// The operation that ended last by `at`, of those whose launch time and index come before `before`.
    fn last_ended(&self, at: Ns, before: (Ns, u32)) -> Option<u32> {
        const CANDIDATES: usize = 64;
        let ended = &self.by_end[..self.by_end.partition_point(|&op| self.ops[op as usize].time.end <= at)];
        ended.iter().rev().take(CANDIDATES).copied().find(|&op| (self.launched[op as usize], op) < before)
    }

    /// The wait inside the call that launched `index`, if it has one.
    fn block_in_launch(&self, call: &Call, index: u32) -> Option<Event> {
        let (op, time) = (&self.ops[index as usize], call.time);
        let is_slow = time.len() >= SHORTEST_BLOCK;
        // A copy from pageable memory returns once its last piece is staged, just before it ends.
        let copied = op.time.end <= time.end || (is_slow && op.time.start < time.end && op.pageable);
        if matches!(call.kind, CallKind::Copy(_)) && copied {
            return Some(Event::Block { time, awaited: index, is_asked: true });
        }
        (is_slow && op.time.start - time.end >= BACKLOG).then_some(())?;
        let awaited = self.last_ended(time.end, (time.start, 0))?;
        time.contains(self.ops[awaited as usize].time.end).then_some(Event::Block {
            time,
            awaited,
            is_asked: false,
        })
    }
}
