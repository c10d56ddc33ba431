//! Ties device work to the calls that queued it, and so to its process.

use super::{Correlation, Lane};
use crate::{Call, CallKind, CallRef, DeviceOp, Ns, OpKind, Process, ProcessId, ThreadId};
use crate::{Device, Timeline};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// How many calls with one id are weighed on each side of an operation. It keeps the work linear.
const MAX_CANDIDATES: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    correlation: Correlation,
    start: Ns,
    call: CallRef,
}

/// Calls by their correlation ids.
#[derive(Default)]
pub(super) struct CallIndex(Vec<Entry>);

impl CallIndex {
    /// Sorts a thread's calls and indexes them. A call that is recorded at two levels, such as the
    /// runtime's and the driver's, becomes one.
    pub fn add_thread(&mut self, thread: ThreadId, mut recorded: Vec<(Call, Correlation)>) -> Vec<Call> {
        recorded.sort_by_key(|(call, correlation)| (call.time.start, Reverse(call.time.end), *correlation));
        let mut calls: Vec<Call> = Vec::with_capacity(recorded.len());
        let mut last_correlation = 0;
        for (call, correlation) in recorded {
            let same_id = correlation != 0 && correlation == last_correlation;
            let repeats = calls.last().is_some_and(|outer| {
                let same_work = outer.kind == call.kind && call.kind.queues_work() && outer.name != call.name;
                outer.time.encloses(call.time) && (same_id || (same_work && call.time.start < outer.time.end))
            });
            if !repeats {
                calls.push(call);
            }
            if correlation != 0 && !(repeats && same_id) {
                let at = CallRef { thread, index: calls.len() as u32 - 1 };
                self.0.push(Entry { correlation, start: call.time.start, call: at });
            }
            last_correlation = correlation;
        }
        calls
    }

    /// The calls with this id that are nearest to `at`.
    fn candidates(&self, correlation: Correlation, at: Ns) -> &[Entry] {
        let split = self.0.partition_point(|entry| (entry.correlation, entry.start) <= (correlation, at));
        let matches = |entry: &&Entry| entry.correlation == correlation;
        let before = self.0[..split].iter().rev().take(MAX_CANDIDATES).take_while(matches).count();
        let after = self.0[split..].iter().take(MAX_CANDIDATES).take_while(matches).count();
        &self.0[split - before..split + after]
    }
}

/// Makes the timeline's devices out of `lanes`.
pub(super) fn attach(timeline: &mut Timeline, lanes: Vec<Lane>, mut index: CallIndex) {
    index.0.sort_unstable();
    let owners = owners(timeline, &lanes, &index);
    let all_owners: FxHashSet<ProcessId> = owners.iter().copied().collect();
    let mut devices: BTreeMap<(ProcessId, u32), Vec<DeviceOp>> = BTreeMap::new();
    for (mut lane, owner) in lanes.into_iter().zip(owners) {
        // Another process may share the device, unless it is known to have one of its own.
        let may_share = |process| lane.process.is_none() && !all_owners.contains(&process);
        for (op, &correlation) in lane.ops.iter_mut().zip(&lane.correlations) {
            op.launch =
                best_call(timeline, index.candidates(correlation, op.time.start), op, owner, may_share);
            describe_launch(timeline, op, lane.ordinal);
        }
        let process_of = |op: &DeviceOp| op.launch.map_or(owner, |call| timeline.thread(call.thread).process);
        for op in lane.ops.extract_if(.., |op| process_of(op) != owner) {
            devices.entry((process_of(&op), lane.ordinal)).or_default().push(op);
        }
        let ops = devices.entry((owner, lane.ordinal)).or_default();
        lane.ops.append(ops);
        *ops = lane.ops;
    }
    for ((process, ordinal), mut ops) in devices.into_iter().filter(|(_, ops)| !ops.is_empty()) {
        ops.sort_unstable_by_key(|op| (op.time, op.launch, op.stream));
        timeline.devices.push(Device { process, ordinal, ops, ..Device::default() });
    }
}

fn best_call(
    timeline: &Timeline,
    candidates: &[Entry],
    op: &DeviceOp,
    owner: ProcessId,
    may_share: impl Fn(ProcessId) -> bool,
) -> Option<CallRef> {
    let process_of = |entry: &Entry| timeline.thread(entry.call.thread).process;
    let allowed =
        candidates.iter().filter(|entry| process_of(entry) == owner || may_share(process_of(entry)));
    let best = allowed.min_by_key(|entry| {
        let call = timeline.call(entry.call);
        let taken = call.device.is_some() && call.kind != CallKind::GraphLaunch;
        (taken, entry.start > op.time.start, process_of(entry) != owner, entry.start.abs_diff(op.time.start))
    });
    best.map(|entry| entry.call)
}

/// What ran says more about a call than its name: old profilers name new functions `INVALID`.
fn describe_launch(timeline: &mut Timeline, op: &DeviceOp, ordinal: u32) {
    let Some(launch) = op.launch else { return };
    let call = &mut timeline.threads[launch.thread.index()].calls[launch.index as usize];
    call.device = u8::try_from(ordinal).ok();
    match (call.kind, op.kind) {
        (CallKind::Other, OpKind::Kernel) => call.kind = CallKind::Launch,
        (CallKind::Other | CallKind::Copy(_), OpKind::Copy(direction)) => {
            (call.kind, call.bytes) = (CallKind::Copy(direction), op.bytes);
        }
        (CallKind::Other | CallKind::Memset, OpKind::Memset) => {
            (call.kind, call.bytes) = (CallKind::Memset, op.bytes)
        }
        _ => {}
    }
}

/// The process behind each lane. Where the source does not say, it is the one whose calls precede most of
/// the lane's work. Of processes that fit alike each gets a lane of its own, the earliest the earliest.
fn owners(timeline: &mut Timeline, lanes: &[Lane], index: &CallIndex) -> Vec<ProcessId> {
    let mut owners: Vec<Option<ProcessId>> = lanes.iter().map(|lane| lane.process).collect();
    if timeline.processes.len() > 1 && owners.contains(&None) {
        let mut fits: Vec<Fit> =
            lanes.iter().enumerate().flat_map(|(number, lane)| fits(timeline, number, lane, index)).collect();
        let starts: Vec<_> = lanes.iter().map(|lane| lane.ops.iter().map(|op| op.time.start).min()).collect();
        fits.sort_unstable_by_key(|fit| {
            (Reverse(fit.explained), starts[fit.lane], Reverse(fit.distance), fit.lane, fit.process)
        });
        let mut best = vec![0; lanes.len()];
        let mut taken = FxHashSet::default();
        for fit in &fits {
            best[fit.lane] = best[fit.lane].max(fit.explained);
            if owners[fit.lane].is_none() && fit.explained * 2 >= best[fit.lane] && taken.insert(fit.process)
            {
                owners[fit.lane] = Some(fit.process);
            }
        }
        for fit in &fits {
            owners[fit.lane].get_or_insert(fit.process);
        }
    }
    let mut fallback = None;
    owners
        .iter()
        .map(|owner| owner.unwrap_or_else(|| *fallback.get_or_insert_with(|| busiest(timeline))))
        .collect()
}

/// How well a process's calls explain a lane's work.
struct Fit {
    lane: usize,
    process: ProcessId,
    explained: u64,
    distance: u64,
}

fn fits(timeline: &Timeline, number: usize, lane: &Lane, index: &CallIndex) -> impl Iterator<Item = Fit> {
    let mut fits = FxHashMap::default();
    for (op, &correlation) in lane.ops.iter().zip(&lane.correlations) {
        for entry in index.candidates(correlation, op.time.start) {
            let process = timeline.thread(entry.call.thread).process;
            let fit = fits.entry(process).or_insert(Fit { lane: number, process, explained: 0, distance: 0 });
            fit.explained += 1 + u64::from(entry.start <= op.time.start);
            fit.distance = fit.distance.saturating_add(entry.start.abs_diff(op.time.start));
        }
    }
    fits.into_values()
}

/// The process of the busiest thread, or a new one in a trace with no host events.
fn busiest(timeline: &mut Timeline) -> ProcessId {
    let thread = timeline.threads.iter().max_by_key(|thread| (thread.calls.len(), thread.stacks.len()));
    thread.map(|thread| thread.process).unwrap_or_else(|| timeline.add_process(Process::default()))
}
