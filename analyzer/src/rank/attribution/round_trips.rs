//! Code that waits for the device after every few operations, as a loop over `.item()` does.
//!
//! Each of its waits is short, since little was queued. Yet the host never gets ahead, and no graph could hold the
//! work, so all its time from one such wait to the next is the synchronisation's.

use crate::base::intervals::IntervalMap;
use crate::rank::index::Host;
use stepscope_traces::{CallKind, CopyDirection, Interval, Ns, ProcessId, StackId, ThreadId};

/// From the end of one wait to the start of the next.
pub(crate) const LONGEST_ROUND_TRIP: Ns = 1_000_000;
/// Fewer in a row are ordinary, such as the values that a step logs.
pub(crate) const FEWEST_ROUND_TRIPS: usize = 16;
pub(crate) const MOST_OPERATIONS: usize = 4;

/// When the process makes round trips, each with the thread and the site of the wait that ends it.
pub(super) fn find(host: &Host, process: ProcessId) -> IntervalMap<(ThreadId, StackId)> {
    let mut found = Vec::new();
    for (id, thread) in host.threads(process) {
        let (mut run, mut last_wait, mut queued) = (Vec::new(), None, 0_usize);
        let mut close = |run: &mut Vec<(Interval, StackId)>| {
            let is_long = run.len() >= FEWEST_ROUND_TRIPS;
            let trips = run.drain(..).filter(|_| is_long);
            found.extend(trips.map(|(time, site)| (time, (id, host.site_or_stack(site, id, time)))));
        };
        for call in thread.calls.iter().copied() {
            queued = queued.saturating_add(call.kind.queues_work().into());
            let reads_back = call.kind == CallKind::Copy(CopyDirection::DeviceToHost)
                && !host.timeline.names.text(call.name).contains("Async");
            if queued == 0 || !(call.kind == CallKind::Sync || reads_back) {
                continue;
            }
            match last_wait.replace(call.time.end) {
                Some(since) if queued <= MOST_OPERATIONS && call.time.start - since <= LONGEST_ROUND_TRIP => {
                    run.push((Interval::new(since, call.time.end), call.stack));
                }
                _ => close(&mut run),
            }
            queued = 0;
        }
        close(&mut run);
    }
    IntervalMap::topmost(found, |_| ())
}
