//! A rank's steps. The host says which work belongs to a step, and the device says when it ends.
//!
//! 1. [`detect`] finds the turns of the job's main loop, in host time. It serves every source, and
//!    [`crate::StepCounter`] runs it on the latest events of a live job.
//! 2. Steps that the edge of the capture cuts, or whose work was not seen to end, are dropped.
//! 3. Evaluation, checkpoints and pauses are cut out.
//! 4. Every edge, of steps and of those breaks, moves to where the device has finished the compute that was
//!    launched before it.

mod cycles;
mod detect;
mod device;
mod infer;
mod markers;
mod marks;
mod passes;
mod samples;
mod starts;
mod step;
mod trimming;
mod warmup;

pub(crate) use detect::{Detected, StepSource, detect};
pub(crate) use infer::{Pattern, is_optimizer};
pub(crate) use markers::is_marker;
pub(crate) use marks::Marks;
pub(crate) use samples::CALL;
pub(crate) use step::Step;
pub(crate) use trimming::without_breaks;
pub(crate) use warmup::flag_warmup;

use super::index::Host;
use super::phases::{self, Break, BreakKind};
use super::target::RankTarget;
use crate::base::intervals::hull;
use stepscope_traces::{Interval, ProcessId, ThreadId, Timestamp};

#[derive(Debug)]
pub(crate) struct Found {
    pub source: StepSource,
    /// Sorted and disjoint. A break may lie inside one.
    pub steps: Vec<Step>,
    /// Sorted and disjoint.
    pub breaks: Vec<Break>,
    /// Whether `step_on` was given and named nothing.
    pub name_missing: bool,
}

/// The thread that marks the process's steps, if one does.
pub(crate) fn marking_thread(host: &Host, process: ProcessId, step_on: Option<&str>) -> Option<ThreadId> {
    let named = step_on.and_then(|name| markers::named(host, process, None, name));
    named.or_else(|| markers::found(host, process, None)).map(|(thread, _)| thread)
}

pub(crate) fn find(host: &Host, target: &RankTarget, step_on: Option<&str>) -> Found {
    let marks = Marks::of(host, target);
    let detected = detect(host, target, &marks, step_on);
    let mut times = detected.times;
    let ends: Vec<Timestamp> = times.iter().map(|time| time.end).collect();
    let mut breaks = phases::breaks(host, target, &ends);
    add_evaluations(&mut breaks, &detected.validation);

    let origin = &host.timeline.origin;
    let unseen_from = device::unseen_from(host, target, &times).filter(|_| !detected.in_device_time);
    times.retain(|time| {
        let cut_at_start = origin.starts_late && time.start < origin.recorded.start;
        let cut_at_end = origin.ends_early && time.end > origin.recorded.end;
        !(cut_at_start || cut_at_end) && unseen_from.is_none_or(|unseen| time.end <= unseen)
    });
    trimming::trim(&mut times, &breaks, &marks);

    let mut steps = samples::count(host, target, &marks, &times, &breaks);
    warmup::flag_before_replays(&marks, &mut steps);
    if !detected.in_device_time {
        device::place(host, target, &mut steps, &mut breaks);
        // A step's first part may have gone, if the device was still busy with earlier work.
        for step in &mut steps {
            step.time = hull(without_breaks(step.time, &breaks))
                .unwrap_or(Interval::new(step.time.end, step.time.end));
        }
    }
    let source = if steps.is_empty() { StepSource::None } else { detected.source };
    Found { source, steps, breaks, name_missing: detected.name_missing }
}

/// Adds those of the sorted `evaluations` that no break accounts for.
fn add_evaluations(breaks: &mut Vec<Break>, evaluations: &[Interval]) {
    let is_new = |time: &&Interval| without_breaks(**time, breaks).eq([**time]);
    let new: Vec<Break> =
        evaluations.iter().filter(is_new).map(|&time| Break::new(BreakKind::Eval, time)).collect();
    breaks.extend(new);
    breaks.sort_by_key(|each| each.time.start);
}
