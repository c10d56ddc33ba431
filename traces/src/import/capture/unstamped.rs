//! CUPTI leaves the start of work that it could not time at zero, with or without an end.

use super::Capture;
use crate::import::counted;
use crate::{DeviceOp, Ns};

/// Zero is a real start in a trace whose other events begin within this time of it.
const NEAR_ZERO: Ns = 1_000_000_000;

impl Capture {
    pub(super) fn drop_unstamped_work(&mut self) {
        let starts_later = self.watched.is_some_and(|watched| watched.start > NEAR_ZERO);
        let is_stamped = |op: &DeviceOp| op.time.start != 0 || (op.time.end != 0 && !starts_later);
        let (mut dropped, mut from_zero) = (0, None);
        for lane in &mut self.lanes {
            let mut ops = lane.ops.iter();
            lane.correlations.retain(|_| ops.next().is_some_and(is_stamped));
            dropped += (lane.ops.len() - lane.correlations.len()) as u64;
            lane.ops.retain(is_stamped);
            from_zero = from_zero.max(lane.ops.iter().map(|op| op.time).filter(|time| time.start == 0).max());
        }
        from_zero.into_iter().for_each(|time| self.watch(time));
        if dropped > 0 {
            let ops = counted(dropped, "GPU operation");
            self.report_damage(format!("The figures leave out {ops} that the profiler could not time."));
        }
    }
}
