//! What the device says of steps: when each ended, and whether it was seen to.

use super::Step;
use crate::catalog::owners::Owner;
use crate::rank::index::Host;
use crate::rank::phases::Break;
use crate::rank::target::RankTarget;
use rustc_hash::FxHashMap;
use stepscope_traces::ordered::SearchHint;
use stepscope_traces::{Call, CallKind, DeviceOp, Interval, Ns, ThreadId};
use stepscope_traces::{Thread, Timestamp};

/// An operation that starts this long after its launch was waiting behind other work.
const LONGEST_LAUNCH_LATENCY: Ns = 1_000_000;
/// With fewer steps than this, one kernel may well take half of their time.
const FEW_STEPS: usize = 8;

/// Moves each edge to the later of its time on the host and the end of the compute launched before it.
pub(super) fn place(host: &Host, target: &RankTarget, steps: &mut [Step], breaks: &mut Vec<Break>) {
    // A kernel that serves all steps, polling beside them, ends none.
    let longest = match (&steps[..], target.ops().len().checked_sub(1)) {
        ([first, ..], Some(last)) if steps.len() >= FEW_STEPS => {
            (target.ops()[last].time.end - first.time.start) / 2
        }
        _ => Ns::MAX,
    };
    let mut times: Vec<&mut Interval> = steps
        .iter_mut()
        .map(|step| &mut step.time)
        .chain(breaks.iter_mut().map(|each| &mut each.time))
        .collect();
    let mut edges: Vec<Timestamp> = times.iter().flat_map(|time| [time.start, time.end]).collect();
    edges.sort_unstable();
    edges.dedup();
    let placed = caught_up(host, target, &edges, longest);
    let moved = |at: Timestamp| placed[edges.partition_point(|&edge| edge < at)];
    times.iter_mut().for_each(|time| **time = Interval::new(moved(time.start), moved(time.end)));
    breaks.retain(|each| !each.time.is_empty());
}

/// For each of the sorted `instants`, when the compute launched before it has ended, if that is later.
fn caught_up(host: &Host, target: &RankTarget, instants: &[Timestamp], longest_op: Ns) -> Vec<Timestamp> {
    let mut ends = instants.to_vec();
    if instants.is_empty() {
        return ends;
    }
    let launched = |op: &DeviceOp| op.launch.map(|call| host.timeline.call(call).time.start);
    let (first_launches, unseen_until) = inherited_work(host, target);
    ends[0] = ends[0].max(unseen_until);
    let was_busy = target.ops().iter().copied().next().is_some_and(|first| first.time.start <= instants[0]);
    let is_inherited = |op: &DeviceOp| {
        let first = first_launches.get(&op.stream);
        first.is_some_and(|first| {
            op.time.start < first.end && (was_busy || first.len() > LONGEST_LAUNCH_LATENCY)
        })
    };
    let hint = SearchHint::default();
    for op in target.ops().iter().copied() {
        let at =
            launched(&op).unwrap_or_else(|| if is_inherited(&op) { Timestamp::MIN } else { op.time.start });
        if host.kinds.of(&op).owner() == Owner::Compute
            && op.time.len() <= longest_op
            && let Some(end) = ends.get_mut(hint.search(instants, |&instant| instant <= at))
        {
            *end = op.time.end.max(*end);
        }
    }
    for index in 1..ends.len() {
        ends[index] = ends[index].max(ends[index - 1]);
    }
    ends
}

/// Work that was queued before a capture began shows in a device that is busy from the start, or in how long
/// each stream's first launch waits: these are the waits, by stream. Some profilers show that work, with no launch. Others do not, and then the first operation
/// waits for nothing that can be seen: this is until when.
fn inherited_work(host: &Host, target: &RankTarget) -> (FxHashMap<u32, Interval>, Timestamp) {
    let mut waits = FxHashMap::default();
    if !host.timeline.origin.starts_late {
        return (waits, Timestamp::MIN);
    }
    let launch = |op: &DeviceOp| op.launch.map(|call| host.timeline.call(call).time);
    for op in target.ops().iter().copied() {
        if !waits.contains_key(&op.stream) {
            waits.extend(launch(&op).map(|call| (op.stream, Interval::new(call.start, op.time.start))));
        }
    }
    // From the call's return, since a first call may be slow by itself.
    let has_waited =
        |op: &DeviceOp| launch(op).is_some_and(|call| op.time.start - call.end > LONGEST_LAUNCH_LATENCY);
    (
        waits,
        target
            .ops()
            .iter()
            .copied()
            .next()
            .filter(has_waited)
            .map_or(Timestamp::MIN, |first| first.time.start),
    )
}

/// The first launch of the work at the capture's end that was never seen on a device. `None` where the device
/// was not being timed by then.
pub(super) fn unseen_from(host: &Host, target: &RankTarget, steps: &[Interval]) -> Option<Timestamp> {
    let (device, last_step) = (target.device?, steps.last()?);
    if device.ops.is_empty() || device.timing_stopped.is_some_and(|at| at < last_step.start) {
        return None;
    }
    // By thread, since each thread's records are delivered on their own.
    let mut seen_until = vec![Timestamp::MIN; host.timeline.threads.len()];
    let devices = host.timeline.devices.iter().filter(|other| other.process == target.process);
    for op in devices.flat_map(|device| device.ops.iter().copied()) {
        let Some(launch) = op.launch else { continue };
        let call = host.timeline.call(launch);
        // An operation that stands for several launches is linked to only one of them.
        let until = if op.count > 1 && call.kind == CallKind::Launch { op.time.end } else { call.time.start };
        seen_until[launch.thread.index()] = until.max(seen_until[launch.thread.index()]);
    }
    let latest = seen_until.iter().copied().max().filter(|&latest| latest > Timestamp::MIN)?;
    let is_ours = |call: &Call| {
        call.kind.is_launch() && call.device.is_none_or(|ordinal| u32::from(ordinal) == device.ordinal)
    };
    let first_unseen = |(id, thread): (ThreadId, &Thread)| {
        let launch_after = |at: Timestamp| {
            let later =
                thread.calls[thread.calls.partition_point(|call| call.time.start <= at)..].iter().copied();
            later.filter(is_ours).map(|call| call.time.start).next()
        };
        // A thread that had stopped launching by then lost its work some other way.
        let at_the_end = launch_after(latest)?;
        let seen = seen_until[id.index()];
        if seen == Timestamp::MIN { Some(at_the_end) } else { launch_after(seen) }
    };
    host.threads(target.process).filter_map(first_unseen).min()
}
