//! A capture whose events can be read a window at a time.

use crate::{
    Call, CallRef, Device, DeviceOp, Interval, Ns, Span, StateChange, Thread, ThreadState, Timeline,
};
use std::ops::Range;

/// How many events of one list make a block of [`Trace::blocks`].
const BLOCK: usize = 256;

#[derive(Debug, Default, Clone)]
pub struct Trace {
    /// Its origin, tables, gaps and NVML's readings. It has the events too if the trace [`is_whole`](Self::is_whole).
    pub timeline: Timeline,
}

impl From<Timeline> for Trace {
    fn from(timeline: Timeline) -> Self {
        Self { timeline }
    }
}

impl Trace {
    /// A thread's state is known at the start of a window if it began no longer than this before.
    pub const LOOK_BACK: Ns = 500_000_000;

    pub fn is_whole(&self) -> bool {
        true
    }

    /// Where its events are: so many start in each of these intervals, which may overlap.
    pub fn blocks(&self) -> Vec<(Interval, u64)> {
        fn of<T>(list: &[T], start: impl Fn(&T) -> Ns) -> impl Iterator<Item = (Interval, u64)> {
            let time = move |block: &[T]| Interval::new(start(&block[0]), start(&block[block.len() - 1]));
            list.chunks(BLOCK).map(move |block| (time(block), block.len() as u64))
        }
        let mut blocks = Vec::new();
        for thread in &self.timeline.threads {
            blocks.extend(of(&thread.calls, |call| call.time.start));
            blocks.extend(of(&thread.spans, |span| span.time.start));
            blocks.extend(of(&thread.states, |change| change.at));
            blocks.extend(of(&thread.stacks, |change| change.at));
        }
        for device in &self.timeline.devices {
            blocks.extend(of(&device.ops, |op| op.time.start));
        }
        blocks
    }

    /// The timeline with the spans that `keep` accepts, and no other events.
    pub fn spans(&self, keep: &(dyn Fn(&Span) -> bool + Sync)) -> Timeline {
        let mut timeline = self.timeline.without_events();
        for (thread, whole) in timeline.threads.iter_mut().zip(&self.timeline.threads) {
            thread.spans = whole.spans.iter().copied().filter(keep).collect();
        }
        (timeline.telemetry, timeline.gpu_users) =
            (self.timeline.telemetry.clone(), self.timeline.gpu_users.clone());
        timeline
    }

    /// The timeline with the events that meet `time`. Its handles are those of every other window.
    ///
    /// - A thread's calls go back, without a hole, to the first that queued one of these operations.
    /// - A thread's states begin with the one that holds at the start. If that is older than [`Self::LOOK_BACK`] it
    ///   may be `Unknown`, but it has its waker.
    /// - Exact stacks begin with the one that holds at the start.
    pub fn read(&self, time: Interval) -> Timeline {
        let meets = |other: Interval| other.start < time.end && other.end >= time.start;
        let (whole, mut window) = (&self.timeline, self.timeline.without_events());
        let mut calls: Vec<Range<usize>> = (whole.threads.iter())
            .map(|Thread { calls, .. }| {
                let end = calls.partition_point(|call| call.time.start < time.end);
                calls[..end].iter().position(|call: &Call| meets(call.time)).unwrap_or(end)..end
            })
            .collect();
        for (device, Device { ops, resident, .. }) in window.devices.iter_mut().zip(&whole.devices) {
            device.ops = ops.iter().copied().filter(|op: &DeviceOp| meets(op.time)).collect();
            device.resident = resident.iter().copied().filter(|&turn| meets(turn)).collect();
            for CallRef { thread, index } in device.ops.iter().filter_map(|op| op.launch) {
                let range = &mut calls[thread.index()];
                *range = range.start.min(index as usize)..range.end.max(index as usize + 1);
            }
        }
        for launch in
            window.devices.iter_mut().flat_map(|device| &mut device.ops).flat_map(|op| &mut op.launch)
        {
            launch.index -= calls[launch.thread.index()].start as u32;
        }
        for ((thread, whole), calls) in window.threads.iter_mut().zip(&whole.threads).zip(calls) {
            thread.calls = whole.calls[calls].to_vec();
            thread.spans = whole.spans.iter().copied().filter(|span| meets(span.time)).collect();
            thread.states = holding(&whole.states, |change| change.at, time).to_vec();
            if let Some(first) = thread.states.first_mut().filter(|it| it.at < time.start - Self::LOOK_BACK) {
                let unknown = StateChange { state: ThreadState::Unknown, ..StateChange::default() };
                *first = StateChange { at: time.start, waker: first.waker, ..unknown };
            }
            thread.stacks = holding(&whole.stacks, |change| change.at, time).to_vec();
        }
        window.telemetry =
            whole.telemetry.iter().copied().filter(|sample| time.contains(sample.at)).collect();
        window.gpu_users = whole.gpu_users.iter().copied().filter(|sample| meets(sample.time)).collect();
        window
    }

    /// Why a read since the trace was opened lacked events, if one did.
    pub fn failure(&self) -> Option<&std::io::Error> {
        None
    }
}

fn holding<T>(changes: &[T], at: impl Fn(&T) -> Ns, time: Interval) -> &[T] {
    let end = changes.partition_point(|change| at(change) < time.end);
    &changes[changes[..end].partition_point(|change| at(change) < time.start).saturating_sub(1)..end]
}
