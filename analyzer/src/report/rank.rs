//! One entry of the report's `ranks`.

use super::phases::Phases;
use super::stalls::Stalls;
use super::step::StepReport;
use super::totals::{Spent, Totals};
use super::trend::{self, Pace, SlowStep};
use super::work::Work;
use crate::base::intervals::{median, p95};
use crate::catalog::owners::{Breakdown, Cause, Owner, Owners, accumulate, every_owner};
use crate::catalog::peaks::Precision;
use crate::job::collectives::CollectiveSplit;
use crate::rank::bursts::Launching;
use crate::rank::steps::StepSource;
use crate::rank::trace::Rank;
use serde::Serialize;
use std::collections::BTreeMap;
use stepscope_traces::Ns;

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
    /// These three are as in [`Totals`].
    #[serde(skip)]
    pub precisions: BTreeMap<Precision, Ns>,
    #[serde(skip)]
    pub unexplained_gaps: BTreeMap<Ns, u64>,
    #[serde(skip)]
    pub reading_at_start_ns: Ns,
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
    #[serde(skip)]
    pub launching: Launching,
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
    pub fn new(rank: &Rank, totals: Totals, split: Option<CollectiveSplit>) -> Self {
        let first = &rank.traces[0];
        let (mut phases, mut window_ns, mut lost) = (Phases::default(), 0, 0_u64);
        for trace in &rank.traces {
            phases.add(trace);
            accumulate(&mut window_ns, trace.activity.len());
            lost = lost.saturating_add(trace.owner().lost);
        }
        let counts =
            Counts { launches: totals.launches, kernels: totals.kernels, copies: totals.copies, lost };
        let activity =
            Activity { window_ns, owners: totals.activity, overlap_ns: totals.activity_overlap_ns };
        let with_its_trace =
            |(place, tallies): (usize, _)| (&rank.traces[place], rank.traces[place].training(), tallies);
        let stalls = Stalls::new(totals.stalls.into_iter().map(with_its_trace));
        let (work, steps) = (Work::new(rank, totals.work), StepReport::all(rank, totals.steps));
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
            step_source: rank.traces.iter().map(|trace| trace.step_source).min().unwrap_or_default(),
            has_scheduler_states: first
                .trainer
                .is_some_and(|trainer| !first.timeline.thread(trainer).states.is_empty()),
            summary: Summary::new(&steady, totals.stepless, totals.felt_contention_ns),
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
            precisions: totals.precisions,
            unexplained_gaps: totals.unexplained_gaps,
            reading_at_start_ns: totals.reading_at_start_ns,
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

impl Summary {
    fn new(steady: &[&StepReport], stepless: Spent, felt_contention: Ns) -> Self {
        let mut spent = stepless;
        for step in steady {
            spent.merge(&Spent { time: step.time, overlap_ns: step.overlap_ns, launching: step.launching });
        }
        let walls: Vec<Ns> = steady.iter().map(|step| step.wall_ns).collect();
        let (steps, wall_ns) = (steady.len() as u64, spent.time.owners.total());
        let has_neighbours = spent.time.waiting[Cause::GpuContention] > 0 && steps > 0;
        Self {
            steps,
            wall_ns,
            median_step_ns: median(walls.iter().copied()),
            p95_step_ns: p95(walls),
            solo_step_ns: has_neighbours.then(|| (wall_ns - felt_contention) / steps as Ns),
            time: spent.time,
            overlap_ns: spent.overlap_ns,
            launching: spent.launching,
        }
    }
}
