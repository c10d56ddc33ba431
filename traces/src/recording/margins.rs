//! Sources run for a while before and after a recorded window. Their work from then is not the window's.

use crate::{Interval, Ns, Timeline};

/// Keeps the work that was launched in `window` or ran in it. Call once calls and operations are linked.
pub fn trim(timeline: &mut Timeline, window: Interval) {
    let Timeline { threads, devices, .. } = timeline;
    let mut earliest_call: Ns = window.start;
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
    let dropped_before: Vec<usize> = (threads.iter_mut())
        .map(|thread| {
            thread.calls.retain(|call| call.time.start < window.end);
            let dropped = thread.calls.partition_point(|call| call.time.start < earliest_call);
            thread.calls.drain(..dropped);
            dropped
        })
        .collect();
    for call in devices.iter_mut().flat_map(|device| &mut device.ops).filter_map(|op| op.launch.as_mut()) {
        call.index -= dropped_before[call.thread.index()] as u32;
    }
}
