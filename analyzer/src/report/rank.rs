//! One entry of the report's `ranks`.

use super::phases::Phases;
use super::stalls::Stalls;
use super::step::StepReport;
use super::trend::{self, Pace, SlowStep};
use super::work::Work;
use crate::owners::{Breakdown, Cause, Owner, Owners, accumulate, every_owner};
use crate::parallel;
use crate::rank::{Capture, Rank};
use crate::steps::StepSource;
use crate::stragglers::CollectiveSplit;
use crate::track::{Track, median, p95};
use serde::Serialize;
use stepscope_traces::{Interval, Ns, OpKind};

#[derive(Debug, Serialize)]
pub(crate) struct RankReport {
    pub rank: u32,
    pub device: String,
    pub device_name: Option<String>,
    pub device_uuid: Option<String>,
    pub host: Option<String>,
    pub pid: i64,
    pub step_source: StepSource,
    /// Whether the training thread has them. If not, `host_cpu` is judged from its calls and operators.
    pub has_scheduler_states: bool,
    pub counts: Counts,
    pub activity: Activity,
    pub phases: Phases,
    pub summary: Summary,
    pub collectives: Option<Collectives>,
    #[serde(flatten)]
    pub work: Work,
    #[serde(flatten)]
    pub stalls: Stalls,
    pub throughput: Vec<Pace>,
    pub slowest_steps: Vec<SlowStep>,
    pub steps: Vec<StepReport>,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Counts {
    pub launches: u64,
    pub kernels: u64,
    pub copies: u64,
    pub lost: u64,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Activity {
    window_ns: Ns,
    #[serde(flatten, serialize_with = "every_owner")]
    owners: Owners,
    overlap_ns: Ns,
}

/// Totals over the steps that are not warm-up, or over the activity if there are no steps.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Summary {
    pub steps: u64,
    pub wall_ns: Ns,
    pub median_step_ns: Option<Ns>,
    pub p95_step_ns: Option<Ns>,
    /// The mean step on a GPU of its own, where neighbours took time from it.
    pub solo_step_ns: Option<Ns>,
    #[serde(flatten)]
    pub time: Breakdown,
    pub overlap_ns: Ns,
}

#[derive(Debug, Serialize)]
pub(crate) struct Collectives {
    pub transfer_ns: Ns,
    pub waiting_for_ranks_ns: Ns,
    /// The part of that in which it had no compute to run.
    #[serde(skip)]
    pub stalled_ns: Ns,
}

impl RankReport {
    pub fn new(rank: &Rank, split: Option<CollectiveSplit>) -> Self {
        let first = &rank.captures[0];
        let measured = rank.measured(None);
        let of_device = || {
            let (mut counts, mut activity, mut phases) = <(Counts, Activity, Phases)>::default();
            for capture in &rank.captures {
                counts.add(capture);
                activity.add(capture);
                phases.add(capture);
            }
            (Work::new(&measured), counts, activity, phases)
        };
        let of_waits =
            || (rank.steps().enumerate().map(StepReport::new).collect::<Vec<_>>(), Stalls::new(&measured));
        let ((steps, stalls), (work, counts, activity, phases)) =
            parallel::join(rank.events(), of_waits, of_device);
        let steady: Vec<&StepReport> = steps.iter().filter(|step| !step.warmup).collect();
        Self {
            rank: rank.number,
            device: first.ordinal.map_or_else(|| "cpu".into(), |ordinal| format!("cuda:{ordinal}")),
            device_uuid: first.device.and_then(|device| device.uuid.clone()),
            device_name: first
                .device
                .and_then(|device| device.name.clone())
                .filter(|name| !name.trim().is_empty()),
            host: first.timeline.origin.host.clone(),
            pid: first.timeline.process(first.process).pid,
            step_source: rank.captures.iter().map(|capture| capture.step_source).min().unwrap_or_default(),
            has_scheduler_states: first
                .trainer
                .is_some_and(|trainer| !first.timeline.thread(trainer).states.is_empty()),
            summary: Summary::new(rank, &steady),
            counts,
            activity,
            phases,
            collectives: split.map(|split| Collectives {
                transfer_ns: split.transfer_ns,
                waiting_for_ranks_ns: split.waiting_ns,
                stalled_ns: split.stalled_ns,
            }),
            work,
            stalls,
            throughput: trend::throughput(&steady),
            slowest_steps: trend::slowest(&steady),
            steps,
        }
    }

    /// A total of the summary as the mean of a step; as it is, if there are no steps.
    pub fn per_step(&self, total: Ns) -> Ns {
        total / self.summary.steps.max(1) as Ns
    }

    /// Over the steps that are not warm-up, as are the other rates.
    pub fn steps_per_second(&self) -> Option<f64> {
        (self.summary.steps > 0).then(|| self.summary.steps as f64 / self.seconds())
    }

    pub fn samples_per_second(&self) -> Option<f64> {
        let steady = self.steps.iter().filter(|step| !step.warmup);
        let samples: f64 = steady.filter_map(|step| step.samples).map(|samples| samples as f64).sum();
        (samples > 0.0).then(|| samples / self.seconds())
    }

    pub fn tokens_per_second(&self) -> Option<f64> {
        Some(self.mean_count(|step| step.tokens)? * self.steps_per_second()?)
    }

    pub fn seconds(&self) -> f64 {
        self.summary.wall_ns.max(1) as f64 / 1e9
    }

    /// The mean of a count over the steps that are not warm-up; unknown unless most of them have it. A job
    /// that fetches ahead has no samples in its last steps.
    pub fn mean_count(&self, count: fn(&StepReport) -> Option<u64>) -> Option<f64> {
        let known = self.steps.iter().filter(|step| !step.warmup).filter_map(count);
        let (steps, sum) = known.fold((0, 0.0), |(steps, sum), count| (steps + 1, sum + count as f64));
        (2 * steps > self.summary.steps).then(|| sum / steps as f64)
    }

    pub fn is_on_cpu(&self) -> bool {
        self.device == "cpu"
    }

    pub fn owned(&self, owner: Owner) -> Ns {
        self.summary.time.owners[owner]
    }
}

impl Counts {
    fn add(&mut self, capture: &Capture) {
        self.launches += capture.launches();
        self.lost = self.lost.saturating_add(capture.timeline.process(capture.process).lost);
        for op in capture.ops().iter().copied() {
            match op.kind {
                OpKind::Kernel => self.kernels += u64::from(op.count),
                OpKind::Copy(_) => self.copies += u64::from(op.count),
                OpKind::Memset => {}
            }
        }
    }
}

impl Activity {
    fn add(&mut self, capture: &Capture) {
        accumulate(&mut self.window_ns, capture.activity.len());
        self.owners.merge(&capture.attribution.segments.breakdown(capture.activity).owners);
        accumulate(&mut self.overlap_ns, capture.attribution.overlap_in(capture.activity));
    }
}

impl Summary {
    fn new(rank: &Rank, steady: &[&StepReport]) -> Self {
        let walls: Vec<Ns> = steady.iter().map(|step| step.wall_ns).collect();
        let mut summary = Self {
            steps: steady.len() as u64,
            median_step_ns: median(walls.iter().copied()),
            p95_step_ns: p95(walls),
            ..Self::default()
        };
        for step in steady {
            summary.add(&step.time, step.overlap_ns);
        }
        for (Capture { attribution, .. }, parts) in
            if steady.is_empty() { rank.measured(None) } else { Vec::new() }
        {
            for part in parts {
                summary.add(&attribution.segments.breakdown(part), attribution.overlap_in(part));
            }
        }
        summary.solo_step_ns = summary.solo_step(rank);
        summary
    }

    /// Without the contention, but no shorter than the host's own work, which the contention may have hidden.
    fn solo_step(&self, rank: &Rank) -> Option<Ns> {
        let contention = self.time.waiting[Cause::GpuContention];
        (contention > 0 && self.steps > 0).then_some(())?;
        let in_driver = |(capture, steps): (&Capture, Vec<Interval>)| {
            let calls =
                capture.host.threads(capture.process).flat_map(|(_, thread)| thread.calls.iter().copied());
            let calls = Track::union(calls.map(|call| call.time));
            steps.into_iter().map(|step| calls.covered(step)).fold(0, Ns::saturating_add)
        };
        let in_driver = rank.measured(None).into_iter().map(in_driver).fold(0, Ns::saturating_add);
        Some((self.wall_ns - contention.min(in_driver)) / self.steps as Ns)
    }

    fn add(&mut self, time: &Breakdown, overlap: Ns) {
        self.time.merge(time);
        accumulate(&mut self.wall_ns, time.owners.total());
        accumulate(&mut self.overlap_ns, overlap);
    }
}
