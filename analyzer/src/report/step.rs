//! One entry of a rank's `steps`.

use super::totals::Spent;
use crate::catalog::owners::Breakdown;
use crate::rank::bursts::Launching;
use crate::rank::trace::Rank;
use serde::Serialize;
use stepscope_traces::Ns;

#[derive(Debug, Serialize)]
pub(crate) struct StepReport {
    pub index: usize,
    pub warmup: bool,
    pub start_ns: i64,
    pub wall_ns: Ns,
    #[serde(flatten)]
    pub time: Breakdown,
    pub overlap_ns: Ns,
    pub samples: Option<u64>,
    pub tokens: Option<u64>,
    #[serde(skip)]
    pub launching: Launching,
}

impl StepReport {
    /// `parts` are what the windows had of each, by its index.
    pub(super) fn all(rank: &Rank, mut parts: Vec<(usize, Spent)>) -> Vec<Self> {
        // From the end, so that the memory of the parts is given back as that of the reports is taken.
        parts.sort_by_key(|&(index, _)| std::cmp::Reverse(index));
        let mut reports = Vec::with_capacity(rank.traces.iter().map(|trace| trace.steps.len()).sum());
        for (trace, index, step) in rank.steps() {
            let mut spent = Spent::default();
            while let Some((_, part)) = parts.pop_if(|(its_index, _)| *its_index <= index) {
                spent.merge(&part);
            }
            if parts.len() + 4096 < parts.capacity() {
                parts.shrink_to_fit();
            }
            reports.push(Self {
                index,
                warmup: step.warmup,
                start_ns: step.time.start.ns(),
                wall_ns: trace.without_breaks(step.time).map(|part| part.len()).sum(),
                time: spent.time,
                overlap_ns: spent.overlap_ns,
                samples: (step.samples > 0).then_some(step.samples),
                tokens: (step.tokens > 0).then_some(step.tokens),
                launching: spent.launching,
            });
        }
        reports
    }
}
