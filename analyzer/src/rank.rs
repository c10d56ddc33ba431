//! A job's ranks: the processes and devices that did work, with their time attributed.

use crate::Options;
use crate::attribution::{Attribution, attribute};
use crate::host::Host;
use crate::kernels::KernelKind;
use crate::owners::Cause;
use crate::parallel;
use crate::phases::{Break, BreakKind};
use crate::sharing::{Contention, Neighbourhood};
use crate::steps::{self, Step, StepSource};
use crate::track::{Track, hull};
use crate::worker::{Worker, ops_of};
use crate::workers;
use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use stepscope_traces::{Call, CallRef, DeviceOp, Interval, ProcessId, ThreadId};
use stepscope_traces::{Device, Thread, Timeline};

/// One process's work on one device, across the timelines that saw it.
pub(crate) struct Rank<'a> {
    pub number: u32,
    /// In order of time; never empty.
    pub captures: Vec<Capture<'a>>,
}

/// What one timeline saw of a rank.
pub(crate) struct Capture<'a> {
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
    /// Whether the range asked for as the step is not there.
    pub step_name_missing: bool,
    /// Evaluation, checkpoints and pauses: sorted, disjoint and placed on the device. One may lie inside a step.
    pub breaks: Vec<Break>,
    /// The device's communication kernels, by start.
    pub collectives: Vec<DeviceOp>,
    /// Its share of the timeline's time: all of it, unless the rank was restarted there.
    pub recorded: Interval,
    /// From the device's first operation to its last.
    pub activity: Interval,
    /// Covers the activity and the steps.
    pub attribution: Attribution,
    /// Kept for the findings, of which several ask when the host only dispatches.
    pub bursts: OnceLock<Track>,
}

pub(crate) fn captures<'a>(
    job: &'a [Timeline],
    mut neighbourhood: Neighbourhood,
    options: &Options,
) -> Vec<Capture<'a>> {
    let events = job.iter().map(parallel::events).sum();
    let workers = parallel::map(events, job.iter().collect(), |timeline| {
        let host = Arc::new(Host::new(timeline, &options.communication));
        let step_on = options.step_on.as_deref().or(timeline.origin.step_on.as_deref());
        let workers = workers::find(&host, step_on).into_iter();
        workers.map(|worker| (host.clone(), worker, step_on)).collect::<Vec<_>>()
    });
    let workers = workers.into_iter().flatten().map(|found| (neighbourhood.take(found.1.device), found));
    parallel::map(events, workers.collect(), |(contention, (host, worker, step_on))| {
        Capture::new(&host, contention, worker, step_on)
    })
}

impl<'a> Rank<'a> {
    /// Every step with its capture. A step's index is its place here.
    pub fn steps(&self) -> impl Iterator<Item = (&Capture<'a>, &Step)> {
        self.captures.iter().flat_map(|capture| capture.steps.iter().map(move |step| (capture, step)))
    }

    /// About how many events a pass over it meets.
    pub fn events(&self) -> usize {
        let states = |capture: &Capture| Some(capture.timeline.thread(capture.trainer?).states.len());
        self.captures.iter().map(|capture| capture.ops().len() + states(capture).unwrap_or(0)).sum()
    }

    /// For each capture, the time that summaries cover: the steps with these `indices`, or all that are
    /// not warm-up, or the whole activity of a rank that has no steps.
    pub fn measured(&self, indices: Option<&Range<usize>>) -> Vec<(&Capture<'a>, Vec<Interval>)> {
        let stepless = indices.is_none() && self.steps().next().is_none();
        let mut counter = 0..;
        let mut of_capture = |capture: &Capture| {
            let steps = capture.steps.iter().zip(&mut counter);
            let chosen =
                steps.filter(|(step, index)| indices.map_or(!step.warmup, |wanted| wanted.contains(index)));
            let times = chosen.flat_map(|(step, _)| capture.without_breaks(step.time));
            times
                .chain(if stepless { capture.without_pauses(capture.activity) } else { Vec::new() })
                .collect()
        };
        self.captures.iter().map(|capture| (capture, of_capture(capture))).collect()
    }
}

impl<'a> Capture<'a> {
    fn new(host: &Arc<Host<'a>>, contention: Contention, worker: Worker<'a>, step_on: Option<&str>) -> Self {
        let is_collective = |op: &DeviceOp| host.kinds.of(op) == KernelKind::Collective;
        let (mut found, (working, collectives)) = parallel::join(
            worker.ops().len(),
            || steps::find(host, &worker, step_on),
            || {
                (
                    hull(worker.ops().iter().copied().map(|op| op.time)),
                    worker.ops().iter().copied().filter(is_collective).collect(),
                )
            },
        );
        let stepping = hull(found.steps.iter().map(|step| step.time));
        let activity = working.unwrap_or_else(|| activity(host, &worker, stepping));
        let window = stepping.map_or(activity, |stepping| stepping.hull(activity));
        let attribution = attribute(host, &worker, &found.steps, window, contention);
        let starved = |time| attribution.segments.breakdown(time).waiting[Cause::Dataloader];
        steps::flag_warmup(host, &worker, starved, &found.breaks, &mut found.steps);
        Self {
            timeline: host.timeline,
            host: host.clone(),
            process: worker.process,
            device: worker.device,
            ordinal: worker.ordinal,
            trainer: worker.trainer,
            attribution,
            step_source: found.source,
            steps: found.steps,
            step_name_missing: found.name_missing,
            breaks: found.breaks,
            collectives,
            bursts: OnceLock::new(),
            recorded: host.timeline.origin.recorded,
            activity,
        }
    }

    /// The parts of `time` that are no evaluation, checkpoint or pause.
    pub fn without_breaks(&self, time: Interval) -> impl Iterator<Item = Interval> + Clone {
        steps::without_breaks(time, &self.breaks)
    }

    /// The parts of `time` in which the job was not stopped or idle on a person.
    pub fn without_pauses(&self, time: Interval) -> Vec<Interval> {
        let pauses = self.breaks.iter().filter(|each| each.kind == BreakKind::Pause);
        let pauses = Track::union(pauses.map(|each| each.time));
        pauses.pieces(time).filter(|(_, pause)| pause.is_none()).map(|(part, _)| part).collect()
    }

    pub fn ops(&self) -> &'a [DeviceOp] {
        ops_of(self.device)
    }

    /// The launch calls made for this device.
    pub fn launches(&self) -> u64 {
        let mut devices = self
            .timeline
            .devices
            .iter()
            .filter(|device| device.process == self.process && !device.ops.is_empty());
        let is_alone = devices.all(|device| Some(device.ordinal) == self.ordinal);
        let linked =
            LazyCell::new(|| self.ops().iter().copied().filter_map(|op| op.launch).collect::<BTreeSet<_>>());
        let count = |(thread, own): (ThreadId, &Thread)| {
            let is_ours = |&(index, call): &(u32, Call)| match call.device {
                Some(ordinal) => Some(u32::from(ordinal)) == self.ordinal,
                None => is_alone || linked.contains(&CallRef { thread, index }),
            };
            (0..)
                .zip(own.calls.iter().copied())
                .filter(|(_, call)| call.kind.is_launch())
                .filter(is_ours)
                .count() as u64
        };
        self.host.threads(self.process).map(count).sum()
    }
}

/// Where no device operation was seen, the launches stand in; on the CPU, the steps or the whole life of
/// the training thread.
fn activity(host: &Host, worker: &Worker, stepping: Option<Interval>) -> Interval {
    let recorded = host.timeline.origin.recorded;
    let launches = || {
        let calls = host.threads(worker.process).flat_map(|(_, thread)| thread.calls.iter().copied());
        hull(calls.filter(|call| worker.ordinal.is_some() && call.kind.queues_work()).map(|call| call.time))
    };
    let life = || {
        let thread = host.timeline.thread(worker.trainer?);
        let instants =
            thread.states.iter().map(|change| change.at).chain(thread.stacks.iter().map(|change| change.at));
        let life =
            hull(instants.map(|at| Interval::new(at, at)).chain(thread.spans.iter().map(|span| span.time)))?;
        Some(life.intersection(recorded).filter(|_| !host.timeline.origin.producer.is_window).unwrap_or(life))
    };
    launches().or(stepping).or_else(life).unwrap_or(recorded)
}
