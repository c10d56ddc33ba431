//! How the mean step and its parts are distributed over the ranks, and which ranks stand apart.

use super::rank::RankReport;
use super::trend::{self, Excess, Part};
use crate::base::intervals::median;
use crate::catalog::owners::{Cause, Label, LoaderCause, Owner, Split};
use crate::job::merge::RankSet;
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use stepscope_traces::Ns;

const STEP: &str = "step";
const BINS: usize = 16;
/// Among fewer ranks there is no crowd to stand apart from.
const FEWEST_FOR_OUTLIERS: usize = 4;
/// An outlier is this many median deviations above the median, and this part of the step.
const DEVIATIONS: Ns = 6;
const PART_OF_A_STEP: Ns = 20;

#[derive(Debug, Serialize)]
pub(crate) struct Distribution {
    /// `step`, an owner, or a cause of waiting.
    part: &'static str,
    #[serde(skip)]
    pub words: &'static str,
    pub min_ns: Ns,
    pub median_ns: Ns,
    pub p95_ns: Ns,
    pub max_ns: Ns,
    pub max_rank: u32,
    /// The ranks in each of equal bins from the least to the most.
    pub histogram: [u32; BINS],
}

/// The ranks that have far more of one part than the others.
#[derive(Debug, Serialize)]
pub(crate) struct Outliers {
    part: &'static str,
    #[serde(skip)]
    pub words: &'static str,
    pub ranks: RankSet,
    pub hosts: BTreeSet<String>,
    /// Their median, and that of all ranks.
    pub ns: Ns,
    pub median_ns: Ns,
    pub worst_rank: u32,
    /// For the dataloader, what the worst has most more of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mostly: Option<LoaderCause>,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct Spread {
    pub distributions: Vec<Distribution>,
    /// The farthest first.
    pub outliers: Vec<Outliers>,
}

impl Spread {
    pub fn new(ranks: &[RankReport]) -> Self {
        // A rank without steps has totals where the others have means.
        let has_steps = ranks.iter().any(|rank| rank.summary.steps > 0);
        let peers: Vec<&RankReport> =
            ranks.iter().filter(|rank| (rank.summary.steps > 0) == has_steps).collect();
        let rows: Vec<Vec<Part>> = peers.iter().map(|rank| mean_step(rank)).collect();
        let mut spread = Self::default();
        let [first, _, ..] = &rows[..] else { return spread };
        let step = median(rows.iter().map(|row| row[0].2)).unwrap_or(0);
        for (column, &part) in first.iter().enumerate() {
            let mut values: Vec<_> =
                rows.iter().map(|row| row[column].2).zip(peers.iter().copied()).collect();
            values.sort_by_key(|&(time, rank)| (time, Reverse(rank.rank)));
            let distribution = Distribution::new(part, &values);
            if distribution.max_ns > step / 100 {
                spread.outliers.extend(Outliers::find(&distribution, &values, step, ranks));
                spread.distributions.push(distribution);
            }
        }
        // A longer step is no news where a part of it explains it.
        if let [step, parts @ ..] = &spread.outliers[..]
            && step.part == STEP
            && parts.iter().any(|part| part.ranks == step.ranks)
        {
            spread.outliers.remove(0);
        }
        spread.outliers.sort_by_key(|outliers| outliers.median_ns - outliers.ns);
        spread
    }
}

fn mean_step(rank: &RankReport) -> Vec<Part> {
    let whole = std::iter::once((STEP, STEP, rank.summary.wall_ns));
    whole
        .chain(trend::parts(&rank.summary.time))
        .map(|(key, words, time)| (key, words, rank.per_step(time)))
        .collect()
}

impl Distribution {
    /// `values` are sorted, and not empty.
    fn new((part, words, _): Part, values: &[(Ns, &RankReport)]) -> Self {
        let (min_ns, (max_ns, most)) = (values[0].0, values[values.len() - 1]);
        let mut histogram = [0; BINS];
        for (time, _) in values {
            let place = (time - min_ns) as f64 / (max_ns - min_ns).max(1) as f64;
            histogram[((place * BINS as f64) as usize).min(BINS - 1)] += 1;
        }
        Self {
            part,
            words,
            min_ns,
            median_ns: median(values.iter().map(|&(time, _)| time)).unwrap_or(0),
            p95_ns: values[(values.len() * 95).div_ceil(100) - 1].0,
            max_ns,
            max_rank: most.rank,
            histogram,
        }
    }
}

impl Outliers {
    fn find(
        all: &Distribution,
        values: &[(Ns, &RankReport)],
        step: Ns,
        ranks: &[RankReport],
    ) -> Option<Self> {
        // More communication is a sign of waiting for another rank, not of a fault of one's own.
        (values.len() >= FEWEST_FOR_OUTLIERS && all.part != Owner::Communication.key()).then_some(())?;
        let deviation = median(values.iter().map(|(time, _)| (time - all.median_ns).abs()))?;
        let margin = deviation.saturating_mul(DEVIATIONS).max(step / PART_OF_A_STEP);
        let apart = &values[values.partition_point(|(time, _)| time - all.median_ns <= margin)..];
        let &(_, worst) = apart.last()?;
        Some(Self {
            part: all.part,
            words: all.words,
            ranks: apart.iter().map(|(_, rank)| rank.rank).collect(),
            hosts: apart.iter().filter_map(|(_, rank)| rank.host.clone()).collect(),
            ns: median(apart.iter().map(|&(time, _)| time))?,
            median_ns: all.median_ns,
            worst_rank: worst.rank,
            mostly: (all.part == Cause::Dataloader.key()).then(|| loader_excess(ranks, worst)).flatten(),
        })
    }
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
        let own = trend::parts(&time).filter(|&(key, ..)| key != Owner::Communication.key());
        own.map(|(key, words, time)| (key, words, rank.per_step(time))).collect()
    };
    let others = ranks.iter().filter(|rank| rank.rank != number);
    let usual =
        trend::medians(others.map(|rank| mean_step(rank).into_iter().map(|(.., time)| time).collect()));
    let own = ranks.iter().find(|rank| rank.rank == number);
    own.map(|rank| trend::excess(mean_step(rank).into_iter(), &usual, loader_excess(ranks, rank)))
        .unwrap_or_default()
}

/// The cause inside the dataloader that `rank` has most more of than the median other rank.
fn loader_excess(ranks: &[RankReport], rank: &RankReport) -> Option<LoaderCause> {
    let mut more = Split::default();
    for &cause in LoaderCause::ALL {
        let of = |rank: &RankReport| rank.per_step(rank.summary.time.dataloader[cause]);
        let usual = median(ranks.iter().filter(|other| other.rank != rank.rank).map(of));
        more.add(cause, (of(rank) - usual.unwrap_or(0)).max(0));
    }
    trend::largest_cause(&more)
}
