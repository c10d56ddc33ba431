//! Finds a process's steps: by name, by markers, by the optimizer, or by inference.

mod counter;
mod cycles;
mod markers;
mod optimizer;

pub use counter::StepCounter;
pub(crate) use markers::{letters, marker_key, stem};

use crate::host::Host;
use crate::inference::infer_steps;
use crate::owners::{Cause, Owner};
use crate::rank::Step;
use crate::track::{Track, median};
use crate::workers::Worker;
use optimizer::starting_in;
use stepscope_traces::{Format, Interval, Ns, ProcessId, SpanKind, ThreadId};

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StepSource {
    Marker,
    Optimizer,
    Inferred,
    #[default]
    None,
}

#[derive(Debug, Default)]
pub(crate) struct Found {
    pub source: StepSource,
    pub steps: Vec<Step>,
    /// Whether `step_on` was given and named nothing.
    pub name_missing: bool,
    /// How long after its marker the work of a typical imported step ends, if that is long.
    pub device_lag: Option<Ns>,
}

/// The thread that marks the process's steps, if one does.
pub(crate) fn marking_thread(host: &Host, process: ProcessId, step_on: Option<&str>) -> Option<ThreadId> {
    let has_name = |wanted| {
        let named =
            |span: &stepscope_traces::Span| markers::is_named(host.timeline.names.text(span.name), wanted);
        host.threads(process).find(|(_, thread)| thread.spans.iter().any(named)).map(|(id, _)| id)
    };
    step_on.and_then(has_name).or_else(|| Some(markers::found(host, process, None)?.0))
}

pub(crate) fn find(host: &Host, worker: &Worker, step_on: Option<&str>) -> Found {
    let mut found = Found::default();
    let mut times = Vec::new();
    if let Some(trainer) = worker.trainer {
        times = step_on.map_or_else(Vec::new, |name| markers::named(host, worker.process, trainer, name));
        found.name_missing = step_on.is_some() && times.is_empty();
        if times.is_empty() {
            times = markers::found(host, worker.process, Some(trainer))
                .map(|(_, times)| times)
                .unwrap_or_default();
        }
        found.source = StepSource::Marker;
        if times.is_empty() {
            found.source = StepSource::Optimizer;
            times = optimizer::steps(host, worker.process, trainer);
        } else if host.timeline.origin.format == Format::Recording {
            include_fetches(host, trainer, &mut times);
        }
    }
    found.steps = times
        .iter()
        .map(|&time| Step { time, warmup: false, samples: samples(host, worker, time) })
        .collect();
    if found.source == StepSource::Marker && host.timeline.origin.format != Format::Recording {
        found.device_lag = device_lag(host, worker, &times);
    } else {
        follow_device(host, worker, &mut found.steps);
        drop_partial(host, &mut found.steps);
    }
    if found.steps.is_empty()
        || (found.source == StepSource::Optimizer && goes_on(host, worker, &found.steps))
    {
        infer(host, worker, &mut found);
    }
    flag_warmup(host, worker, &mut found.steps);
    found
}

/// In `for batch in loader: with step: …`, the fetch belongs to the step that follows it.
fn include_fetches(host: &Host, trainer: ThreadId, times: &mut [Interval]) {
    let spans = host.timeline.thread(trainer).spans.iter();
    let interludes: Vec<_> =
        spans.filter(|span| matches!(span.kind, SpanKind::Eval | SpanKind::Checkpoint)).collect();
    let mut previous_end = None;
    for time in times {
        let between = Interval::new(previous_end.unwrap_or(host.timeline.origin.recorded.start), time.start);
        let resumed = starting_in(&interludes, between).iter().map(|span| span.time.end).max();
        let fetches = starting_in(
            &host.view(trainer).fetches,
            Interval::new(resumed.unwrap_or(between.start), between.end),
        );
        let own = if previous_end.is_some() { fetches.first() } else { fetches.last() };
        time.start = own.map_or(time.start, |fetch| fetch.time.start);
        previous_end = Some(time.end);
    }
}

fn samples(host: &Host, worker: &Worker, time: Interval) -> u64 {
    let fetches = worker.trainer.map_or(&[][..], |trainer| starting_in(&host.view(trainer).fetches, time));
    fetches.iter().fold(0, |sum, fetch| sum.saturating_add(fetch.amount))
}

/// For each of the sorted `instants`, when the compute launched before it has ended, if that is later.
fn settled(host: &Host, worker: &Worker, instants: &[Ns]) -> Vec<Ns> {
    let mut ends = instants.to_vec();
    let mut slot = 0;
    for op in worker.ops().iter().filter(|op| host.kinds.of(op).owner() == Owner::Compute) {
        let Some(launched) = op.launch.map(|call| host.timeline.call(call).time.start) else { continue };
        let same_slot = instants.get(slot).is_some_and(|&end| launched < end)
            && (slot == 0 || instants[slot - 1] <= launched);
        if !same_slot {
            slot = instants.partition_point(|&instant| instant <= launched);
        }
        if let Some(end) = ends.get_mut(slot) {
            *end = op.time.end.max(*end);
        }
    }
    for index in 1..ends.len() {
        ends[index] = ends[index].max(ends[index - 1]);
    }
    ends
}

/// Moves the edges of steps to where the device has caught up with the host.
fn follow_device(host: &Host, worker: &Worker, steps: &mut [Step]) {
    let edges: Vec<Ns> = steps.iter().flat_map(|step| [step.time.start, step.time.end]).collect();
    for (step, edges) in steps.iter_mut().zip(settled(host, worker, &edges).chunks(2)) {
        step.time = Interval::new(edges[0], edges[1]);
    }
}

fn device_lag(host: &Host, worker: &Worker, times: &[Interval]) -> Option<Ns> {
    let ends: Vec<Ns> = times.iter().map(|time| time.end).collect();
    let lag = median(settled(host, worker, &ends).iter().zip(&ends).map(|(device, host)| device - host))?;
    (lag > median(times.iter().map(|time| time.len()))? / 10).then_some(lag)
}

fn drop_partial(host: &Host, steps: &mut Vec<Step>) {
    let origin = &host.timeline.origin;
    steps.retain(|step| {
        let cut_at_start = origin.starts_late && step.time.start < origin.recorded.start;
        let cut_at_end = origin.ends_early && step.time.end > origin.recorded.end;
        !(cut_at_start || cut_at_end)
    });
}

/// Whether most of the device's work, evaluation apart, comes after the optimizer's last call.
fn goes_on(host: &Host, worker: &Worker, steps: &[Step]) -> bool {
    let last_end = steps.last().map_or(Ns::MIN, |step| step.time.end);
    let (before, after) = worker.ops().split_at(worker.ops().partition_point(|op| op.time.start < last_end));
    let evaluations = host.spans(worker.process).filter(|span| span.kind == SpanKind::Eval);
    let evaluations = Track::union(evaluations.map(|span| span.time));
    let launches = after.iter().filter_map(|op| op.launch).map(|call| host.timeline.call(call).time.start);
    launches.filter(|&at| evaluations.at(at).is_none()).count() > before.len()
}

fn infer(host: &Host, worker: &Worker, found: &mut Found) {
    let inferred = worker.device.and_then(|device| infer_steps(host.timeline, device)).unwrap_or_default();
    if inferred.len() > found.steps.len() {
        found.source = StepSource::Inferred;
        found.steps.retain(|step| step.time.end <= inferred[0].start);
        let step = |time| Step { time, warmup: false, samples: samples(host, worker, time) };
        found.steps.extend(inferred.into_iter().map(step));
    } else if found.steps.is_empty() {
        found.source = StepSource::None;
    }
}

fn flag_warmup(host: &Host, worker: &Worker, steps: &mut [Step]) {
    let Some(median) = median(steps.iter().map(|step| step.time.len())) else { return };
    let slow = |step: &Step| step.time.len() > median.saturating_mul(2);
    let spans = host.spans(worker.process).filter(|span| span.kind == SpanKind::Compile);
    let compiling = Track::union(spans.map(|span| span.time));
    let compiles = |step: &Step| {
        let marks = |trainer| {
            host.view(trainer).marks.within(step.time).any(|(_, mark)| mark.cause == Cause::Compile)
        };
        compiling.covered(step.time) > 0 || worker.trainer.is_some_and(marks)
    };
    // A job that compiles in every step is not warming up: that is how it runs.
    let steady = steps.iter().position(|step| !slow(step) && !compiles(step));
    let steady = steady.or_else(|| steps.iter().position(|step| !slow(step))).unwrap_or(0);
    steps[..steady].iter_mut().for_each(|step| step.warmup = true);
}
