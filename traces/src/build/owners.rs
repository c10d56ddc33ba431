//! The process behind each device of a source that does not say whose work it shows.
//!
//! It is the one whose calls precede most of that work. Of processes that fit alike each gets a device of its own,
//! the earliest the earliest.

use super::builder::{Lane, RawOp, STAMPED, TimelineBuilder};
use super::correlate::{Candidate, Sweep};
use crate::spill::Lists;
use crate::{Process, ProcessId, Thread, Timestamp};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cmp::Reverse;

/// How well a process's calls explain a lane's work.
struct Fit {
    lane: usize,
    process: ProcessId,
    explained: u64,
    distance: u64,
}

/// The process of the busiest thread, or a new one if a trace with no host events needs one.
pub(super) fn fallback(builder: &mut TimelineBuilder) -> ProcessId {
    let TimelineBuilder { tables, calls, slices, lanes, .. } = builder;
    let timeline = &mut tables.timeline;
    match (0..timeline.threads.len()).max_by_key(|&thread| (calls.len(thread), slices.len(thread))) {
        Some(busiest) => timeline.threads[busiest].process,
        None if lanes.iter().all(|lane| lane.process.is_some()) => ProcessId::default(),
        None => timeline.add_process(Process::default()),
    }
}

pub(super) fn of_lanes(
    lanes: &[Lane],
    threads: &[Thread],
    launches: &Lists<Candidate>,
    ops: &Lists<RawOp>,
    fallback: ProcessId,
) -> Vec<ProcessId> {
    let mut owners: Vec<Option<ProcessId>> = lanes.iter().map(|lane| lane.process).collect();
    if owners.contains(&None) && threads.iter().any(|thread| thread.process != fallback) {
        let fits = fits(lanes, threads, launches, ops);
        let (mut best, mut taken) = (vec![0; owners.len()], FxHashSet::default());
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
    owners.into_iter().map(|owner| owner.unwrap_or(fallback)).collect()
}

/// The best come first.
fn fits(lanes: &[Lane], threads: &[Thread], launches: &Lists<Candidate>, ops: &Lists<RawOp>) -> Vec<Fit> {
    let (mut fits, mut starts) = (FxHashMap::default(), vec![Timestamp::MAX; lanes.len()]);
    let mut sweep = Sweep::new(launches.iter(0));
    for RawOp { op, correlation, lane } in ops.iter(STAMPED) {
        let lane = lane as usize;
        starts[lane] = starts[lane].min(op.time.start);
        for candidate in sweep.same_correlation_id(correlation, op.time.start) {
            let (process, (is_late, distance)) = (
                threads[candidate.launch.call.thread.index()].process,
                candidate.launch.misfit(op.time.start),
            );
            let fit = fits.entry((lane, process)).or_insert(Fit { lane, process, explained: 0, distance: 0 });
            fit.explained += 1 + u64::from(!is_late);
            fit.distance = fit.distance.saturating_add(distance);
        }
    }
    let mut fits: Vec<Fit> = fits.into_values().collect();
    fits.sort_unstable_by_key(|fit| {
        (Reverse(fit.explained), starts[fit.lane], Reverse(fit.distance), fit.lane, fit.process)
    });
    fits
}
