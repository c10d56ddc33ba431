//! One step of a rank.

use stepscope_traces::Interval;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Step {
    pub time: Interval,
    pub warmup: bool,
    /// Zero if unknown.
    pub samples: u64,
    /// Zero if unknown.
    pub tokens: u64,
}
