//! Sources run for a while before and after a recorded window. Their work from then is not the window's.

use crate::{CallRef, Interval, Timeline, Timestamp};

/// Keeps the work that was launched in `window` or ran in it. Call once calls and operations are linked.
pub fn trim(timeline: &mut Timeline, window: Interval) {
    let Timeline { threads, devices, .. } = timeline;
    let mut earliest_call: Timestamp = window.start;
    for device in devices.iter_mut() {
        device.ops.retain(|op| {
            let launched =
                op.launch.map(|call| threads[call.thread.index()].calls[call.index as usize].time.start);
            let kept = op.time.end > window.start && launched.unwrap_or(op.time.start) < window.end;
            if let Some(launched) = launched.filter(|_| kept) {
                earliest_call = earliest_call.min(launched);
            }
            kept
        });
    }
    let dropped_before: Vec<u32> = (threads.iter_mut())
        .map(|thread| {
            let dropped = thread.calls.partition_point(|call| call.time.start < earliest_call);
            thread.calls.retain(|call| (earliest_call..window.end).contains(&call.time.start));
            dropped as u32
        })
        .collect();
    let moved = |call: CallRef| CallRef { index: call.index - dropped_before[call.thread.index()], ..call };
    for device in devices {
        device.ops.iter_mut().for_each(|op| op.launch = op.launch.map(moved));
    }
}
