//! What a trace lacks: each gap is named in a warning, and untimed work is never passed off as idle time.

use crate::import::counted;
use crate::timeline::disjoint;
use crate::{CallKind, Interval, Ns, ProcessId};
use crate::{Device, Thread, Timeline};
use rustc_hash::FxHashMap;

/// For each call of each thread: the device and start of the first work that it queued.
type FirstWork = Vec<Vec<Option<(u32, Ns)>>>;

/// `lacks_work` says that records are known to be missing. Otherwise a launch without work is normal at
/// the edges of a capture.
pub(super) fn account(timeline: &mut Timeline, lacks_work: bool, cut_short: bool) {
    let first_work = first_work(timeline);
    mark_captured(timeline, &first_work);
    warn_of_links(timeline);
    if timeline.devices.is_empty() {
        return account_for_no_work(timeline);
    }
    warn_of_launches_without_work(timeline, &first_work);
    if lacks_work {
        add_gaps(timeline, &first_work, cut_short);
    }
}

fn first_work(timeline: &Timeline) -> FirstWork {
    let mut first: FirstWork = timeline.threads.iter().map(|thread| vec![None; thread.calls.len()]).collect();
    for (number, device) in (0..).zip(&timeline.devices) {
        for (op, launch) in device.ops.iter().filter_map(|op| Some((op, op.launch?))) {
            first[launch.thread.index()][launch.index as usize].get_or_insert((number, op.time.start));
        }
    }
    first
}

/// Calls made while any thread of their process captures a graph run nothing.
fn mark_captured(timeline: &mut Timeline, first_work: &FirstWork) {
    let marks = timeline.names.iter().map(|(_, text)| match text {
        _ if text.contains("StreamBeginCapture") => Some(true),
        _ if text.contains("StreamEndCapture") => Some(false),
        _ => None,
    });
    let marks: Vec<Option<bool>> = marks.collect();
    let mut switches: FxHashMap<ProcessId, Vec<(Ns, bool)>> = FxHashMap::default();
    for thread in &timeline.threads {
        let found = thread.calls.iter().filter_map(|call| Some((call.time.start, marks[call.name.index()]?)));
        switches.entry(thread.process).or_default().extend(found);
    }
    switches.values_mut().for_each(|switches| switches.sort_unstable());
    for (thread, first_work) in timeline.threads.iter_mut().zip(first_work) {
        let switches = &switches[&thread.process];
        for (call, _) in thread.calls.iter_mut().zip(first_work).filter(|(_, work)| work.is_none()) {
            let earlier = &switches[..switches.partition_point(|&(at, _)| at <= call.time.start)];
            if call.kind.queues_work() && earlier.last().is_some_and(|&(_, capturing)| capturing) {
                call.kind = CallKind::Captured;
            }
        }
    }
}

fn warn_of_links(timeline: &mut Timeline) {
    let (mut unlinked, mut early, mut skew) = (0, 0, 0);
    for op in timeline.devices.iter().flat_map(|device| &device.ops) {
        match op.launch.map(|launch| timeline.call(launch).time.start - op.time.start) {
            None => unlinked += 1,
            Some(lead) if lead > 0 => (early, skew) = (early + 1, skew.max(lead)),
            Some(_) => {}
        }
    }
    if unlinked > 0 && timeline.threads.iter().all(|thread| thread.calls.is_empty()) {
        timeline.warnings.push(
            "The trace has no host events for its launches, so it cannot say what launched the GPU's work or why \
             the GPU waited."
                .into(),
        );
    } else if unlinked > 0 {
        let ops = counted(unlinked, "GPU operation");
        timeline
            .warnings
            .push(format!("The trace has no launch for {ops}: the time counts, but has no call site."));
    }
    if early > 0 {
        timeline.warnings.push(format!(
            "The GPU's clock is skewed against the host's: {} stamped up to {:.1} µs before the launch. Causes of \
             waits that short are uncertain.",
            counted(early, "operation"),
            skew as f64 / 1e3,
        ));
    }
}

/// A process that launched work of which nothing was timed has a device that is unknown throughout.
fn account_for_no_work(timeline: &mut Timeline) {
    let launches = |thread: &&Thread| thread.calls.iter().any(|call| call.kind.queues_work());
    let mut launchers: Vec<ProcessId> =
        timeline.threads.iter().filter(launches).map(|thread| thread.process).collect();
    launchers.sort_unstable();
    launchers.dedup();
    timeline.warnings.push(if launchers.is_empty() {
        "The trace has no GPU events: the job used no GPU, or GPU activity was not profiled.".into()
    } else {
        "The trace has launches but no GPU events, so the GPU's time is unknown.".into()
    });
    let gaps = vec![timeline.origin.recorded];
    timeline.devices = launchers
        .iter()
        .map(|&process| Device { process, gaps: gaps.clone(), ..Device::default() })
        .collect();
}

fn warn_of_launches_without_work(timeline: &mut Timeline, first_work: &FirstWork) {
    let mut missing = 0;
    for (thread, work) in timeline.threads.iter().zip(first_work) {
        let first = work.iter().position(Option::is_some).unwrap_or(0);
        let last = work.iter().rposition(Option::is_some).unwrap_or(0);
        let inner = thread.calls[first..last].iter().zip(&work[first..last]);
        missing += inner.filter(|(call, work)| call.kind.is_launch() && work.is_none()).count() as u64;
    }
    if missing > 0 {
        let calls = counted(missing, "launch call");
        timeline
            .warnings
            .push(format!("The trace has no GPU work for {calls}: the profiler may have dropped records."));
    }
}

/// Work whose record is lost ran between its launch and the next work that its thread queued.
fn add_gaps(timeline: &mut Timeline, first_work: &FirstWork, cut_short: bool) {
    let end = timeline.origin.recorded.end;
    let device_of: FxHashMap<ProcessId, u32> =
        (0..).zip(&timeline.devices).map(|(number, device)| (device.process, number)).collect();
    for (thread, work) in timeline.threads.iter().zip(first_work) {
        let Some(&usual_device) = device_of.get(&thread.process) else { continue };
        let mut next = (usual_device, end);
        for (call, work) in thread.calls.iter().zip(work).rev() {
            next = work.unwrap_or(next);
            if work.is_none() && call.kind.queues_work() {
                timeline.devices[next.0 as usize].gaps.push(Interval::new(call.time.start, next.1));
                timeline.processes[thread.process.index()].lost += 1;
            }
        }
    }
    for device in &mut timeline.devices {
        if cut_short {
            device.gaps.extend(device.ops.last().map(|last| Interval::new(last.time.end, end)));
        }
        device.gaps.retain(|gap| !gap.is_empty());
        device.gaps = disjoint(std::mem::take(&mut device.gaps));
    }
}
