//! A process that ends abruptly takes the timings of its last launches with it.
//!
//! For each device, slices of the recording are read backwards from its last operation to find the last launch that
//! was timed. Usually that is the last launch of all. If not, they are read forwards to find the launch after it.
//! CUPTI 13 has a buffer for each thread, so one thread's last timings may be missing although another's later ones came.

use super::assemble::Assembled;
use super::event;
use super::read::Recording;
use crate::{Device, Interval, Thread, Timeline, Timestamp};

const EVENTS_IN_A_SLICE: u32 = 2048;
/// Far more events than the buffers of a few threads hold.
const LAST_SLICES: usize = 16;

/// For each device, the start of the first launch after all that were timed.
pub fn untimed(recording: &Recording, timeline: &Timeline, assembled: &Assembled) -> Vec<Option<Timestamp>> {
    let last_launch = |device: &Device| {
        let of = |ordinal| assembled.last_launches.get(&(device.process, ordinal)).copied();
        let end = recording.handles.without_margins.map_or(Timestamp::MAX, |recorded| recorded.end);
        of(None).max(of(Some(device.ordinal))).unwrap_or(Timestamp::ZERO).min(end)
    };
    let last_launches: Vec<Timestamp> = timeline.devices.iter().map(last_launch).collect();
    let (slices, devices) = (slices(recording), 0..timeline.devices.len());
    let read = |slice| {
        let mut window = timeline.without_events();
        recording.read(&mut window, slice, |_| false);
        window
    };

    let mut timed = vec![Timestamp::ZERO; devices.len()];
    for &slice in slices.iter().rev() {
        let may_gain = |index: usize| {
            timed[index] < slice.end.min(last_launches[index])
                && assembled.last_ops.get(&index).is_some_and(|&last| last >= slice.start)
        };
        if devices.clone().any(may_gain) {
            let window = read(slice);
            for (timed, device) in timed.iter_mut().zip(&window.devices) {
                *timed = timed_until(device, &window).max(*timed);
            }
        }
    }

    let mut untimed = vec![None; devices.len()];
    for &slice in &slices {
        let may_hold_it = |&index: &usize| {
            let last = last_launches[index];
            untimed[index].is_none() && timed[index] < slice.end.min(last) && slice.start <= last
        };
        let sought: Vec<usize> = devices.clone().filter(may_hold_it).collect();
        if let Some(window) = (!sought.is_empty()).then(|| read(slice)) {
            for index in sought {
                untimed[index] = first_launch_after(timed[index], &window.devices[index], &window);
            }
        }
    }
    if timeline.origin.ends_early && recording.handles.without_margins.is_none() {
        let window =
            read(Interval::new(slices[slices.len().saturating_sub(LAST_SLICES)].start, Interval::ALL.end));
        for (untimed, device) in untimed.iter_mut().zip(&window.devices) {
            *untimed = untimed.iter().copied().chain(first_untimed_on_a_thread(device, &window)).min();
        }
    }
    untimed
}

/// The earliest of each thread's first launch after all of its own that were timed.
fn first_untimed_on_a_thread(device: &Device, timeline: &Timeline) -> Option<Timestamp> {
    let (mut of_all, mut by_thread) = (Timestamp::ZERO, vec![Timestamp::ZERO; timeline.threads.len()]);
    // A call's record may not say which of the process's devices it was for.
    for op in timeline.devices.iter().filter(|it| it.process == device.process).flat_map(|it| &it.ops) {
        match op.launch.filter(|_| op.count <= 1) {
            Some(call) => {
                by_thread[call.thread.index()] =
                    timeline.call(call).time.start.max(by_thread[call.thread.index()])
            }
            None => of_all = of_all.max(op.time.end),
        }
    }
    let threads = timeline.threads_of(device.process);
    threads.filter_map(|(id, thread)| launch_after(of_all.max(by_thread[id.index()]), device, thread)).min()
}

/// They cover all time, in order.
fn slices(recording: &Recording) -> Vec<Interval> {
    let of_launches =
        recording.index.iter().filter(|it| matches!(it.kind, event::Call::KIND | event::DeviceOp::KIND));
    let mut batches: Vec<(Timestamp, u32)> =
        of_launches.map(|it| (it.extent.first_start, it.extent.count)).collect();
    batches.sort_unstable();
    let (mut slices, mut start, mut events) = (Vec::new(), Interval::ALL.start, 0_u32);
    for (at, count) in batches {
        if events >= EVENTS_IN_A_SLICE && at > start {
            slices.push(Interval::new(start, at));
            (start, events) = (at, 0);
        }
        events = events.saturating_add(count);
    }
    slices.push(Interval::new(start, Interval::ALL.end));
    slices
}

pub fn timed_until(device: &Device, timeline: &Timeline) -> Timestamp {
    // An operation that stands for several is linked to only one of their launches.
    let launches = device.ops.iter().map(|op| (op.launch.filter(|_| op.count <= 1), op.time.end));
    launches
        .map(|(launch, end)| launch.map_or(end, |call| timeline.call(call).time.start))
        .max()
        .unwrap_or(Timestamp::ZERO)
}

pub fn first_launch_after(at: Timestamp, device: &Device, timeline: &Timeline) -> Option<Timestamp> {
    timeline.threads_of(device.process).filter_map(|(_, thread)| launch_after(at, device, thread)).min()
}

fn launch_after(at: Timestamp, device: &Device, thread: &Thread) -> Option<Timestamp> {
    let is_here = |ordinal: u8| u32::from(ordinal) == device.ordinal;
    let later = &thread.calls[thread.calls.partition_point(|call| call.time.start <= at)..];
    later
        .iter()
        .find(|call| call.kind.is_launch() && call.device.is_none_or(is_here))
        .map(|call| call.time.start)
}
