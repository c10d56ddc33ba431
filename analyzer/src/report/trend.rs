//! How steps differ: over time, and from the median step.

use super::largest;
use super::step::StepReport;
use crate::base::intervals::median;
use crate::catalog::owners::{Breakdown, Cause, Label, LoaderCause, Owner, Split};
use serde::Serialize;
use stepscope_traces::Ns;

/// The pace of a run of consecutive steps.
#[derive(Debug, Serialize)]
pub(crate) struct Pace {
    first_step: usize,
    steps: usize,
    start_ns: i64,
    pub steps_per_second: f64,
    pub samples_per_second: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(crate) struct SlowStep {
    pub index: usize,
    pub wall_ns: Ns,
    /// What it has more of than a median step.
    pub excess: Vec<Excess>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Excess {
    /// An owner, or a cause of waiting.
    pub part: &'static str,
    #[serde(skip)]
    pub words: &'static str,
    pub ns: Ns,
    /// For the dataloader, the largest part of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mostly: Option<LoaderCause>,
}

impl Excess {
    /// What a rank with this excess does, such as `waits on storage`.
    pub(super) fn as_a_habit(&self) -> Option<&'static str> {
        let Some(&cause) = Cause::ALL.iter().find(|cause| cause.key() == self.part) else {
            let owners = [(Owner::Compute, "computes for longer"), (Owner::Copy, "copies for longer")];
            return owners.into_iter().find(|(owner, _)| owner.key() == self.part).map(|(_, habit)| habit);
        };
        Some(match (cause, self.mostly) {
            (Cause::HostIo, _) | (_, Some(LoaderCause::Storage)) => "waits on storage",
            (Cause::Network, _) | (_, Some(LoaderCause::Network)) => "waits on the network",
            (Cause::CpuContention, _) | (_, Some(LoaderCause::CpuContention)) => "is short of CPUs",
            (Cause::Dataloader, _) => "waits on its dataloader",
            (Cause::Checkpoint, _) => "writes checkpoints",
            (Cause::Compile, _) => "compiles",
            (Cause::Gc, _) => "collects garbage",
            (Cause::Alloc, _) => "allocates memory",
            (Cause::HostCpu | Cause::Sync, _) => "is busy on the host",
            (Cause::Lock, _) => "waits on a lock",
            (Cause::Sleep, _) => "sleeps",
            (Cause::GpuContention, _) => "shares its GPU",
            (Cause::KernelGap | Cause::Unexplained | Cause::Other, _) => return None,
        })
    }
}

pub(super) fn throughput(steady: &[&StepReport]) -> Vec<Pace> {
    const MOST_POINTS: usize = 40;
    let points = steady.len().min(MOST_POINTS);
    let pace = |point: usize| {
        let run = &steady[point * steady.len() / points..(point + 1) * steady.len() / points];
        let seconds = run.iter().map(|step| step.wall_ns as f64).sum::<f64>().max(1.0) / 1e9;
        let samples: f64 = run.iter().filter_map(|step| step.samples).map(|samples| samples as f64).sum();
        Pace {
            first_step: run[0].index,
            steps: run.len(),
            start_ns: run[0].start_ns,
            steps_per_second: run.len() as f64 / seconds,
            samples_per_second: (samples > 0.0).then(|| samples / seconds),
        }
    };
    (0..points).map(pace).collect()
}

/// The steps that take at least a fifth longer than the median, the slowest first.
pub(super) fn slowest(steady: &[&StepReport]) -> Vec<SlowStep> {
    const MOST: usize = 5;
    let Some(typical) = median(steady.iter().map(|step| step.wall_ns)).filter(|_| steady.len() >= 3) else {
        return Vec::new();
    };
    let usual = medians(steady.iter().map(|step| parts(&step.time).map(|(.., time)| time).collect()));
    let slow =
        steady.iter().filter(|step| step.wall_ns - typical > typical / 5).map(|step| (step.index, step));
    let explain = |(index, step): (usize, &&StepReport)| SlowStep {
        index,
        wall_ns: step.wall_ns,
        excess: excess(parts(&step.time), &usual, largest_cause(&step.time.dataloader)),
    };
    largest(slow, MOST, |step| step.wall_ns).into_iter().map(explain).collect()
}

pub(super) fn largest_cause(inside: &Split<LoaderCause, { LoaderCause::ALL.len() }>) -> Option<LoaderCause> {
    inside.largest_first().first().map(|&(cause, _)| cause).filter(|&cause| cause != LoaderCause::Other)
}

/// A key, its words and its time.
pub(super) type Part = (&'static str, &'static str, Ns);

/// The owners, with waiting replaced by its causes.
pub(super) fn parts(time: &Breakdown) -> impl Iterator<Item = Part> {
    let owners = Owner::ALL.iter().filter(|&&owner| owner != Owner::Waiting);
    let causes = Cause::ALL.iter().map(|&cause| (cause.key(), cause.words(), time.waiting[cause]));
    owners.map(|&owner| (owner.key(), owner.words(), time.owners[owner])).chain(causes)
}

/// The median of each column.
pub(super) fn medians(rows: impl Iterator<Item = Vec<Ns>>) -> Vec<Ns> {
    let rows: Vec<Vec<Ns>> = rows.collect();
    let columns = 0..rows.first().map_or(0, Vec::len);
    columns.filter_map(|column| median(rows.iter().map(|row| row[column]))).collect()
}

/// Up to three parts, none under a tenth of the largest.
pub(super) fn excess(
    parts: impl Iterator<Item = Part>,
    usual: &[Ns],
    inside: Option<LoaderCause>,
) -> Vec<Excess> {
    let over =
        largest(parts.zip(usual).map(|((key, words, time), usual)| ((key, words), time - usual)), 3, |&ns| {
            ns
        });
    let least = over.first().map_or(0, |&(_, ns)| ns / 10);
    over.into_iter()
        .filter(|&(_, ns)| ns >= least)
        .map(|((part, words), ns)| Excess {
            part,
            words,
            ns,
            mostly: inside.filter(|_| part == Cause::Dataloader.key()),
        })
        .collect()
}
