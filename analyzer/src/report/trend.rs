//! How steps differ: over time, from the median step, and from rank to rank.

use super::largest;
use super::rank::{RankReport, StepReport};
use crate::owners::{Breakdown, Cause, Label, LoaderCause, Owner};
use crate::track::median;
use serde::Serialize;
use stepscope_traces::Ns;

/// The pace of a run of consecutive steps.
#[derive(Debug, Serialize)]
pub(crate) struct Pace {
    first_step: usize,
    steps: usize,
    start_ns: Ns,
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
    part: &'static str,
    #[serde(skip)]
    pub words: &'static str,
    pub ns: Ns,
    /// For the dataloader, the largest part of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mostly: Option<LoaderCause>,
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
        excess: excess(parts(&step.time), &usual, &step.time),
    };
    largest(slow, MOST, |step| step.wall_ns).into_iter().map(explain).collect()
}

/// What the mean step of rank `number` has more of than that of the median other rank. Communication is
/// left out: that is where the others wait for it.
pub(super) fn against_other_ranks(ranks: &[RankReport], number: u32) -> Vec<Excess> {
    let mean_step = |rank: &RankReport| -> Vec<Part> {
        // Ranks that wait for the straggler in a synchronisation have their host CPU charged to it.
        let mut time = rank.summary.time;
        let synchronising = time.waiting[Cause::Sync];
        time.waiting.add(Cause::HostCpu, synchronising);
        time.waiting.add(Cause::Sync, -synchronising);
        let own = parts(&time).filter(|&(key, ..)| key != Owner::Communication.key());
        own.map(|(key, words, time)| (key, words, rank.per_step(time))).collect()
    };
    let others = ranks.iter().filter(|rank| rank.rank != number);
    let usual = medians(others.map(|rank| mean_step(rank).into_iter().map(|(.., time)| time).collect()));
    let own = ranks.iter().find(|rank| rank.rank == number);
    own.map(|rank| excess(mean_step(rank).into_iter(), &usual, &rank.summary.time)).unwrap_or_default()
}

/// A key, its words and its time.
type Part = (&'static str, &'static str, Ns);

/// The owners, with waiting replaced by its causes.
fn parts(time: &Breakdown) -> impl Iterator<Item = Part> {
    let owners = Owner::ALL.iter().filter(|&&owner| owner != Owner::Waiting);
    let causes = Cause::ALL.iter().map(|&cause| (cause.key(), cause.words(), time.waiting[cause]));
    owners.map(|&owner| (owner.key(), owner.words(), time.owners[owner])).chain(causes)
}

/// The median of each column.
fn medians(rows: impl Iterator<Item = Vec<Ns>>) -> Vec<Ns> {
    let rows: Vec<Vec<Ns>> = rows.collect();
    let columns = 0..rows.first().map_or(0, Vec::len);
    columns.filter_map(|column| median(rows.iter().map(|row| row[column]))).collect()
}

/// Up to three parts, none under a tenth of the largest.
fn excess(parts: impl Iterator<Item = Part>, usual: &[Ns], time: &Breakdown) -> Vec<Excess> {
    let over =
        largest(parts.zip(usual).map(|((key, words, time), usual)| ((key, words), time - usual)), 3, |&ns| {
            ns
        });
    let inside = time
        .dataloader
        .largest_first()
        .first()
        .map(|&(cause, _)| cause)
        .filter(|&cause| cause != LoaderCause::Other);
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
