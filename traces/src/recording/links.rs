//! Gathers calls and device operations, and joins each operation to the call that queued it.
//!
//! Hooks never see CUPTI's correlation ids. CUPTI's own record of the call has the id, and is on the same
//! thread at the same time: inside the hook if it is the driver's record, around it if it is the runtime's.

use crate::Timeline;
use crate::ordered::{Finger, sort_nearly_sorted};
use crate::{Call, CallRef, DeviceOp, Interval, Ns, ThreadId};

#[derive(Default)]
pub struct Links {
    threads: Vec<OfThread>,
    /// By device. Until an operation is linked, the index of its `launch` is its correlation id.
    ops: Vec<Vec<DeviceOp>>,
}

#[derive(Default)]
struct OfThread {
    calls: Vec<Call>,
    records: Vec<ApiRecord>,
    /// Those whose length does not fit an `ApiRecord`.
    long_records: Vec<(Interval, u32)>,
}

/// Aligned as a `Launch` is, so that the launches are collected into the memory of the records.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct ApiRecord {
    start: Ns,
    length: u32,
    correlation: u32,
}

#[derive(Clone, Copy)]
struct Launch {
    correlation: u32,
    call: CallRef,
}

#[inline]
fn grown_to<T: Default>(list: &mut Vec<T>, index: usize) -> &mut T {
    if list.len() <= index {
        list.resize_with(index + 1, T::default);
    }
    &mut list[index]
}

impl Links {
    #[inline(always)]
    pub fn add_call(&mut self, thread: ThreadId, call: Call) {
        grown_to(&mut self.threads, thread.index()).calls.push(call);
    }

    #[inline(always)]
    pub fn add_api_record(&mut self, thread: ThreadId, time: Interval, correlation: u32) {
        let own = grown_to(&mut self.threads, thread.index());
        match time.len().try_into() {
            Ok(length) => own.records.push(ApiRecord { start: time.start, length, correlation }),
            Err(_) => own.long_records.push((time, correlation)),
        }
    }

    #[inline(always)]
    pub fn add_op(&mut self, device: usize, op: DeviceOp, correlation: u32) {
        let launch = Some(CallRef { thread: ThreadId(0), index: correlation });
        grown_to(&mut self.ops, device).push(DeviceOp { launch, ..op });
    }

    /// Gives the timeline its calls and operations, linked and sorted.
    pub fn apply(self, timeline: &mut Timeline) {
        let mut by_process: Vec<Vec<Launch>> = vec![Vec::new(); timeline.processes.len()];
        for ((id, thread), own) in (0..).map(ThreadId).zip(&mut timeline.threads).zip(self.threads) {
            let mut launches = own.into_launches(id, &mut thread.calls);
            let all = &mut by_process[thread.process.index()];
            if all.len() < launches.len() {
                std::mem::swap(all, &mut launches);
            }
            all.append(&mut launches);
        }
        for launches in &mut by_process {
            launches.sort_by_key(|launch| launch.correlation);
            for namesakes in launches.chunk_by_mut(|one, next| one.correlation == next.correlation) {
                namesakes.sort_unstable_by_key(|launch| (launch.start(timeline), launch.call));
            }
        }
        for (device, mut ops) in self.ops.into_iter().enumerate() {
            let (launches, finger) =
                (&by_process[timeline.devices[device].process.index()], Finger::default());
            for op in &mut ops {
                let correlation = op.launch.map_or(0, |unlinked| unlinked.index);
                op.launch = launch_of(timeline, launches, &finger, correlation, op.time.start);
            }
            timeline.devices[device].ops = ops;
        }
        // A sort may need the memory.
        drop(by_process);
        timeline
            .devices
            .iter_mut()
            .for_each(|device| sort_nearly_sorted(&mut device.ops, |op| op.time.start));
    }
}

impl OfThread {
    /// Also moves its calls, sorted, to `calls`.
    fn into_launches(self, thread: ThreadId, calls: &mut Vec<Call>) -> Vec<Launch> {
        *calls = self.calls;
        sort_nearly_sorted(calls, |call| call.time.start);
        let finger = Finger::default();
        let launch = |(time, correlation)| {
            let index = call_during(calls, &finger, time)? as u32;
            Some(Launch { correlation, call: CallRef { thread, index } })
        };
        let widened = |ApiRecord { start, length, correlation }| {
            (Interval::new(start, start + Ns::from(length)), correlation)
        };
        let mut launches: Vec<Launch> = self.records.into_iter().map(widened).filter_map(launch).collect();
        launches.extend(self.long_records.into_iter().filter_map(launch));
        launches.shrink_to_fit();
        sort_nearly_sorted(&mut launches, |launch| launch.correlation);
        launches
    }
}

impl Launch {
    #[inline]
    fn start(&self, timeline: &Timeline) -> Ns {
        timeline.call(self.call).time.start
    }
}

/// The call that queues work and overlaps `time`. One that only touches it is its neighbour.
#[inline(always)]
fn call_during(calls: &[Call], finger: &Finger, time: Interval) -> Option<usize> {
    let first = finger.search_indices(calls.len(), |index| {
        let call = calls[index].time;
        call.end <= time.start && call.start < time.start
    });
    let mut overlapping = calls[first..]
        .iter()
        .copied()
        .take_while(|call| call.time.start < time.end || call.time.start <= time.start);
    Some(first + overlapping.position(|call| call.kind.queues_work())?)
}

/// Ids repeat after `exec`, after a change of timing method and when they wrap: the latest call before the
/// operation counts, or with skewed clocks the first after it.
#[inline(always)]
fn launch_of(
    timeline: &Timeline,
    launches: &[Launch],
    finger: &Finger,
    correlation: u32,
    start: Ns,
) -> Option<CallRef> {
    (correlation != 0).then_some(())?;
    let namesakes = &launches[finger.search(launches, |launch| launch.correlation < correlation)..];
    let is_namesake = |launch: &Launch| launch.correlation == correlation;
    let first = namesakes.first().filter(|launch| is_namesake(launch))?;
    if !namesakes.get(1).is_some_and(is_namesake) {
        return Some(first.call);
    }
    let after =
        Finger::default().search(namesakes, |launch| is_namesake(launch) && launch.start(timeline) <= start);
    Some(namesakes[after.saturating_sub(1)].call)
}
