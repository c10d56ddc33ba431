//! A job's ranks over all of their time: the processes and devices that did work, with their steps and breaks.

use super::attribution::attribute;
use super::contention::Contention;
use super::index::{Host, Source};
use super::phases::{Break, BreakKind};
use super::processes;
use super::steps::{self, Step, StepSource};
use super::target::RankTarget;
use crate::base::intervals::{IntervalMap, hull};
use crate::base::parallel;
use crate::catalog::owners::Cause;
use std::sync::Arc;
use stepscope_traces::{Device, Interval, ProcessId, ThreadId, Timeline};

/// One process's work on one device, across the traces that saw it.
pub(crate) struct Rank<'a> {
    pub number: u32,
    /// In order of time; never empty.
    pub traces: Vec<RankTrace<'a>>,
}

/// What one trace saw of a rank. Its timeline may be an outline: what needs every event takes a `RankWindow`.
pub(crate) struct RankTrace<'a> {
    /// The place of the trace among the job's.
    pub source: usize,
    pub timeline: &'a Timeline,
    pub host: Arc<Host<'a>>,
    pub process: ProcessId,
    /// `None` for a job on the CPU, whose collectives are `Collective` and `CollectiveWait` spans, and
    /// for a GPU of which only the launches were seen.
    pub device: Option<&'a Device>,
    /// The `N` of `cuda:N`; `None` on the CPU.
    pub ordinal: Option<u32>,
    /// The thread that runs the training loop.
    pub trainer: Option<ThreadId>,
    pub step_source: StepSource,
    /// Sorted and disjoint; empty where none were found.
    pub steps: Vec<Step>,
    /// The index that the first of them has among the rank's.
    pub first_index: usize,
    /// Whether the rank has any, here or in another trace.
    pub rank_has_steps: bool,
    /// Whether the range asked for as the step is not there.
    pub step_name_missing: bool,
    /// Evaluation, checkpoints and pauses: sorted, disjoint and placed on the device. One may lie inside a step.
    pub breaks: Vec<Break>,
    /// The index of the job's attempt that it is of.
    pub attempt: usize,
    /// Its share of the trace's time: all of it, unless the rank was restarted there or only a part is wanted.
    pub recorded: Interval,
    /// Whether `recorded` leaves out the start of the job.
    pub starts_late: bool,
    /// Whether `recorded` leaves out the end of the job.
    pub ends_early: bool,
    /// From the device's first operation to its last.
    pub activity: Interval,
    /// The time that is attributed, which holds the activity and the steps.
    pub extent: Interval,
}

pub(crate) fn traces<'a>(job: &'a [Source], step_on: Option<&'a str>) -> Vec<RankTrace<'a>> {
    let events = job.iter().map(|source| source.density.total() as usize).sum();
    let targets = parallel::map(events, job.iter().collect(), |source| {
        let host = Arc::new(Host::of(source));
        let step_on = step_on.or(source.timeline().origin.step_on.as_deref());
        let targets = processes::find(&host, step_on).into_iter();
        targets.map(|target| (source.place, host.clone(), target, step_on)).collect::<Vec<_>>()
    });
    parallel::map(events, targets.into_iter().flatten().collect(), |(source, host, target, step_on)| {
        RankTrace::new(source, host, target, step_on)
    })
}

impl<'a> Rank<'a> {
    /// Every step with its trace and its index.
    pub fn steps(&self) -> impl Iterator<Item = (&RankTrace<'a>, usize, &Step)> {
        self.traces.iter().flat_map(|trace| {
            (trace.first_index..).zip(&trace.steps).map(move |(index, step)| (trace, index, step))
        })
    }

    /// For each trace, the time that summaries cover.
    pub fn measured(&self) -> Vec<(&RankTrace<'a>, Vec<Interval>)> {
        self.traces.iter().map(|trace| (trace, trace.measured())).collect()
    }
}

impl<'a> RankTrace<'a> {
    fn new(source: usize, host: Arc<Host<'a>>, target: RankTarget<'a>, step_on: Option<&str>) -> Self {
        let origin = &host.timeline.origin;
        let mut found = steps::find(&host, &target, step_on);
        let stepping = hull(found.steps.iter().map(|step| step.time));
        let working = hull(target.ops().iter().map(|op| op.time));
        let activity = working.unwrap_or_else(|| activity(&host, &target, stepping));
        let mut extent = stepping.map_or(activity, |stepping| stepping.hull(activity));
        // A profiler may be started well before the device's first work, which the host then prepares.
        if working.is_some() && stepping.is_none() && origin.producer.is_started_by_the_program {
            let first_call = target.trainer.and_then(|trainer| host.timeline.thread(trainer).stacks.first());
            extent.start = first_call.map_or(extent.start, |it| it.at.min(extent.start));
        }
        let starved = |time| {
            let mut starved = 0;
            host.in_detail(time, |detail, part| {
                let target = target.in_window(detail.timeline);
                let attribution =
                    attribute(detail, &target, working.is_some(), &[], part, Contention::default());
                starved += attribution.segments.breakdown(part).waiting[Cause::Dataloader];
            });
            starved
        };
        steps::flag_warmup(&host, &target, starved, &found.breaks, &mut found.steps);
        Self {
            source,
            timeline: host.timeline,
            process: target.process,
            device: target.device,
            ordinal: target.ordinal,
            trainer: target.trainer,
            step_source: found.source,
            steps: found.steps,
            first_index: 0,
            rank_has_steps: stepping.is_some(),
            step_name_missing: found.name_missing,
            breaks: found.breaks,
            attempt: 0,
            recorded: origin.recorded,
            starts_late: origin.starts_late,
            ends_early: origin.ends_early,
            activity,
            extent,
            host,
        }
    }

    pub fn target(&self) -> RankTarget<'a> {
        RankTarget {
            process: self.process,
            device: self.device,
            ordinal: self.ordinal,
            trainer: self.trainer,
        }
    }

    /// Whether any of its device's work was timed.
    pub fn is_timed(&self) -> bool {
        self.device.is_some_and(|device| !device.ops.is_empty())
    }

    /// The time that summaries cover: the steps that are not warm-up, or the activity of a rank that has no steps.
    pub fn measured(&self) -> Vec<Interval> {
        if !self.rank_has_steps {
            return self.without_pauses(self.activity);
        }
        self.steps
            .iter()
            .filter(|step| !step.warmup)
            .flat_map(|step| self.without_breaks(step.time))
            .collect()
    }

    /// From the start of the measured time to its end.
    pub fn training(&self) -> Option<Interval> {
        if !self.rank_has_steps {
            return hull(self.measured());
        }
        let steady = &self.steps[self.steps.partition_point(|step| step.warmup)..];
        let parts = || steady.iter().map(|step| hull(self.without_breaks(step.time)));
        Some(parts().flatten().next()?.hull(parts().flatten().next_back()?))
    }

    /// The parts of `time` that are no evaluation, checkpoint or pause.
    pub fn without_breaks(&self, time: Interval) -> impl Iterator<Item = Interval> + Clone {
        steps::without_breaks(time, &self.breaks)
    }

    /// The parts of `time` in which the job was not stopped or idle on a person.
    pub fn without_pauses(&self, time: Interval) -> Vec<Interval> {
        let pauses = self.breaks.iter().filter(|each| each.kind == BreakKind::Pause);
        let pauses = IntervalMap::union(pauses.map(|each| each.time));
        pauses.pieces(time).filter(|(_, pause)| pause.is_none()).map(|(part, _)| part).collect()
    }

    /// For each break, from its end to that of the next step: when it next meets the other ranks.
    pub fn resumptions(&self) -> impl Iterator<Item = Interval> {
        self.breaks.iter().map(|each| {
            let next = self.steps.get(self.steps.partition_point(|step| step.time.end <= each.time.end));
            Interval::new(each.time.end, next.map_or(each.time.end, |step| step.time.end) + 1)
        })
    }

    /// Adds the parts of these breaks that are in none so far.
    pub fn add_breaks(&mut self, more: &[Break]) {
        let parts = |each: &Break| {
            self.without_breaks(each.time).map(|time| Break { time, ..*each }).collect::<Vec<_>>()
        };
        let new: Vec<Break> = more.iter().flat_map(parts).collect();
        self.breaks.extend(new);
        self.breaks.sort_by_key(|each| each.time.start);
    }
}

/// Where no device operation was seen, the launches stand in; on the CPU, the steps or the whole life of
/// the training thread.
fn activity(host: &Host, target: &RankTarget, stepping: Option<Interval>) -> Interval {
    let recorded = host.timeline.origin.recorded;
    let launches = || {
        let calls = host.threads(target.process).flat_map(|(_, thread)| thread.calls.iter().copied());
        hull(calls.filter(|call| target.ordinal.is_some() && call.kind.queues_work()).map(|call| call.time))
    };
    let life = || {
        let thread = host.timeline.thread(target.trainer?);
        let instants =
            thread.states.iter().map(|change| change.at).chain(thread.stacks.iter().map(|change| change.at));
        let life =
            hull(instants.map(|at| Interval::new(at, at)).chain(thread.spans.iter().map(|span| span.time)))?;
        Some(life.intersection(recorded).filter(|_| !host.timeline.origin.producer.is_window).unwrap_or(life))
    };
    launches().or(stepping).or_else(life).unwrap_or(recorded)
}
