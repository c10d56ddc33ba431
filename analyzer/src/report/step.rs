//! One entry of a rank's `steps`.

use crate::owners::Breakdown;
use crate::rank::Capture;
use crate::steps::Step;
use serde::Serialize;
use stepscope_traces::Ns;

#[derive(Debug, Serialize)]
pub(crate) struct StepReport {
    pub index: usize,
    pub warmup: bool,
    pub start_ns: Ns,
    pub wall_ns: Ns,
    #[serde(flatten)]
    pub time: Breakdown,
    pub overlap_ns: Ns,
    pub samples: Option<u64>,
    pub tokens: Option<u64>,
}

impl StepReport {
    pub(super) fn new((index, (capture, step)): (usize, (&Capture, &Step))) -> Self {
        let parts = capture.without_breaks(step.time);
        let mut time = Breakdown::default();
        parts.clone().for_each(|part| time.merge(&capture.attribution.segments.breakdown(part)));
        Self {
            index,
            warmup: step.warmup,
            start_ns: step.time.start,
            wall_ns: parts.clone().map(|part| part.len()).sum(),
            time,
            overlap_ns: parts.map(|part| capture.attribution.overlap_in(part)).sum(),
            samples: (step.samples > 0).then_some(step.samples),
            tokens: (step.tokens > 0).then_some(step.tokens),
        }
    }
}
