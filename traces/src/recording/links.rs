//! Joins device operations to the calls that queued them.
//!
//! Hooks never see CUPTI's correlation ids. CUPTI's own record of the call has the id, and is on the same
//! thread at the same time: inside the hook if it is the driver's record, around it if it is the runtime's.

use crate::{Call, CallRef, Interval, Ns, ProcessId, ThreadId, Timeline};

#[derive(Default)]
pub struct Links {
    /// By thread.
    api_records: Vec<Vec<(Interval, u32)>>,
    /// By device, in the order of its `ops`.
    op_correlations: Vec<Vec<u32>>,
}

fn grown_to<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

impl Links {
    pub fn add_api_record(&mut self, thread: ThreadId, time: Interval, correlation: u32) {
        grown_to(&mut self.api_records, thread.index()).push((time, correlation));
    }

    pub fn add_op(&mut self, device: usize, correlation: u32) {
        grown_to(&mut self.op_correlations, device).push(correlation);
    }

    /// Links the operations, and sorts them and the calls.
    pub fn apply(self, timeline: &mut Timeline) {
        for thread in &mut timeline.threads {
            thread.calls.sort_by_key(|call| call.time.start);
        }
        let mut launches: Vec<Vec<Launch>> = Vec::new();
        for (thread, records) in (0..).map(ThreadId).zip(self.api_records) {
            let crate::Thread { process, calls, .. } = timeline.thread(thread);
            grown_to(&mut launches, process.index()).extend(records.into_iter().filter_map(
                |(time, correlation)| {
                    let index = call_during(calls, time)?;
                    Some(Launch {
                        correlation,
                        start: calls[index].time.start,
                        call: CallRef { thread, index: index as u32 },
                    })
                },
            ));
        }
        launches.iter_mut().for_each(|of_process| of_process.sort_unstable());

        for (device, correlations) in timeline.devices.iter_mut().zip(self.op_correlations) {
            let ProcessId(process) = device.process;
            let launches = grown_to(&mut launches, process as usize);
            for (op, correlation) in device.ops.iter_mut().zip(correlations) {
                op.launch = launch_of(launches, correlation, op.time.start);
            }
            device.ops.sort_by_key(|op| op.time.start);
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Launch {
    correlation: u32,
    start: Ns,
    call: CallRef,
}

/// The call that queues work and overlaps `time`. One that only touches it is its neighbour.
fn call_during(calls: &[Call], time: Interval) -> Option<usize> {
    let first = calls.partition_point(|call| call.time.end <= time.start && call.time.start < time.start);
    (first..calls.len())
        .take_while(|&index| calls[index].time.start < time.end || calls[index].time.start <= time.start)
        .find(|&index| calls[index].kind.queues_work())
}

/// Ids repeat after `exec`, after a change of timing method and when they wrap: the latest call before the
/// operation counts, or with skewed clocks the first after it.
fn launch_of(launches: &[Launch], correlation: u32, start: Ns) -> Option<CallRef> {
    let after = launches.partition_point(|launch| (launch.correlation, launch.start) <= (correlation, start));
    let mut nearest = launches[after.saturating_sub(1)..].iter().take(2);
    nearest.find(|launch| launch.correlation == correlation && correlation != 0).map(|launch| launch.call)
}
