//! Writes the device's operations to the ring, and a gap wherever one may be missing.
//!
//! Readers take a device with no operation for idle, so lost time must be written too. An operation that does not fit
//! in the ring becomes a gap of its length. Work that was queued while nothing timed it has no known end: its gap
//! stays open until the start of the first timed operation that was queued after it.

use super::lock;
use crate::cuda::Api;
use crate::thread::with_writer;
use std::ops::Range;
use std::sync::Mutex;
use stepscope_wire::record::{Correlation, DeviceGap, DeviceOp, UNKNOWN};
use stepscope_wire::{Writer, now};

/// An untimed range is written out as it goes, this far behind, in case the job is killed.
const UNTIMED_LAG_NS: u64 = 1_000_000_000;

static PENDING_GAPS: Mutex<PendingGaps> = Mutex::new(PendingGaps { untimed: None, unwritten: None });

/// The gaps that are not written yet.
struct PendingGaps {
    untimed: Option<UntimedRange>,
    /// Gaps that the ring had no room for, as one.
    unwritten: Option<DeviceGap>,
}

/// Untimed work is queued, and nobody will say when it ends. It has by the start of any work queued later.
struct UntimedRange {
    since: u64,
    queued_until: u64,
    /// The lowest correlation id of the later work.
    later_work: Option<u32>,
    end: Option<u64>,
}

/// A batch of records on their way out.
pub(super) struct ActivityWriter<'a> {
    gaps: &'a mut PendingGaps,
    pub writer: &'a mut Writer,
}

pub(super) fn write(api: &Api, batch: impl FnOnce(&mut ActivityWriter)) {
    with_writer(|writer| {
        let mut activity = ActivityWriter { gaps: &mut lock(api, &PENDING_GAPS), writer };
        batch(&mut activity);
        activity.write_gaps();
    });
}

/// Work queued from `since` until now is not timed.
pub(super) fn mark_untimed(api: &Api, since: u64) {
    write(api, |activity| activity.mark_untimed(since));
}

/// No more operations will come: ends any untimed range, and says when it began.
pub(super) fn close(api: &Api) -> Option<u64> {
    lock(api, &PENDING_GAPS).untimed.take().map(|untimed| untimed.since)
}

impl ActivityWriter<'_> {
    /// Notes when the work with this id was queued. It comes before that work's operations.
    pub fn queued(&mut self, at: u64, correlation: u32) {
        if let Some(untimed) = self.gaps.untimed.as_mut().filter(|untimed| at >= untimed.queued_until) {
            untimed.later_work =
                Some(untimed.later_work.map_or(correlation, |lowest| lowest.min(correlation)));
        }
    }

    pub fn correlation(&mut self, record: Correlation) {
        self.queued(record.start, record.correlation);
        if !self.writer.try_write(record) {
            self.gap(UNKNOWN, record.start..record.end, 1);
        }
    }

    pub fn op(&mut self, op: DeviceOp) {
        if let Some(untimed) = &mut self.gaps.untimed
            && untimed.later_work.is_some_and(|lowest| op.correlation >= lowest)
        {
            untimed.end = Some(untimed.end.map_or(op.start, |end| end.min(op.start)));
        }
        if !self.writer.try_write(op) {
            self.gap(op.device.into(), op.start..op.end, 1);
        }
    }

    pub fn gap(&mut self, device: u32, time: Range<u64>, lost: u32) {
        let gap = DeviceGap { start: time.start, end: time.end, device, lost };
        if !self.writer.try_write(gap) {
            self.gaps.unwritten = Some(self.gaps.unwritten.map_or(gap, |earlier| DeviceGap {
                start: earlier.start.min(gap.start),
                end: earlier.end.max(gap.end),
                device: if earlier.device == device { device } else { UNKNOWN },
                lost: earlier.lost.saturating_add(lost),
            }));
        }
    }

    /// The times of `records` operations, none of which started before `since`, will never be known.
    pub fn lose(&mut self, since: u64, records: u32) {
        let now = now();
        self.gap(UNKNOWN, since.min(now)..now, records);
        self.mark_untimed(now);
    }

    fn mark_untimed(&mut self, since: u64) {
        let since = self.gaps.untimed.as_ref().map_or(since, |earlier| earlier.since.min(since));
        self.gaps.untimed = Some(UntimedRange { since, queued_until: now(), later_work: None, end: None });
    }

    fn write_gaps(&mut self) {
        if let Some(mut untimed) = self.gaps.untimed.take() {
            let until = untimed.end.unwrap_or(now().saturating_sub(UNTIMED_LAG_NS));
            if until > untimed.since {
                self.gap(UNKNOWN, untimed.since..until, 0);
                untimed.since = until;
            }
            self.gaps.untimed = untimed.end.is_none().then_some(untimed);
        }
        self.gaps.unwritten.take_if(|gap| self.writer.try_write(*gap));
    }
}
