//! Calls and operations without a correlation id. The id of the arrow that starts or ends at one serves instead.
//!
//! Arrows may come before or after their events, so both wait until the file has been read.

use crate::build::TimelineBuilder;
use crate::build::correlate::Correlation;
use crate::spill::{Cells, Lists, Spill};
use crate::timeline::lists::Row;
use crate::{Call, DeviceOp, ProcessId, ThreadId, Timestamp};

/// A pid and a tid.
pub(super) type Track = (i64, i64);
/// The process, if it is known, and the ordinal.
pub(super) type Device = (Option<ProcessId>, u32);

/// An instant on a track, and what is there.
type At<T> = ((Timestamp, Track), T);

impl<T: Copy + 'static> Row for At<T> {
    type Key = (Timestamp, Track);

    #[inline]
    fn key(&self) -> Self::Key {
        self.0
    }
}

#[derive(Default)]
pub(super) struct Flows {
    ends: Lists<At<Correlation>>,
    calls: Lists<At<(ThreadId, Call)>>,
    ops: Lists<At<(Device, DeviceOp)>>,
}

impl Flows {
    pub fn new(spill: &Spill) -> Self {
        Self { ends: Lists::new(spill), calls: Lists::new(spill), ops: Lists::new(spill) }
    }

    pub fn add_end(&mut self, track: Track, at: Timestamp, id: Correlation) {
        self.ends.push(0, ((at, track), id));
    }

    pub fn add_call(&mut self, track: Track, thread: ThreadId, call: Call) {
        self.calls.push(0, ((call.time.start, track), (thread, call)));
    }

    pub fn add_op(&mut self, track: Track, device: Device, op: DeviceOp) {
        self.ops.push(0, ((op.time.start, track), (device, op)));
    }

    pub fn hand_over(mut self, builder: &mut TimelineBuilder) {
        join(self.calls, &mut self.ends, |(thread, call), id| builder.add_call(thread, call, id));
        join(self.ops, &mut self.ends, |((process, ordinal), op), id| {
            builder.add_op(process, ordinal, op, id)
        });
    }
}

fn join<T: Cells + Copy + 'static>(
    mut events: Lists<At<T>>,
    ends: &mut Lists<At<Correlation>>,
    mut add: impl FnMut(T, Correlation),
) {
    if events.len(0) == 0 {
        return;
    }
    events.sort();
    ends.sort();
    let (mut ends, mut last) = (ends.iter(0).peekable(), None);
    for (place, event) in events.iter(0) {
        while let Some(end) = ends.next_if(|&(at, _)| at <= place) {
            last = Some(end);
        }
        add(event, last.filter(|&(at, _)| at == place).map_or(0, |(_, id)| id));
    }
}
