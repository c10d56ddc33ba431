//! Collectives matched across ranks: who waits for whom.

use crate::rank::Rank;
use stepscope_traces::Ns;

#[derive(Debug, Default)]
pub(crate) struct Comparison {
    /// Worst first; empty for a healthy job.
    pub stragglers: Vec<Straggler>,
    /// In the order of the ranks; missing or `None` where a rank's collectives match no other's.
    pub splits: Vec<Option<CollectiveSplit>>,
    /// Lines for the report's warnings.
    pub warnings: Vec<String>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Straggler {
    /// Its `Rank::number`.
    pub rank: u32,
    /// The time that another rank, on average, waited for it over all the steps that are not warm-up.
    pub cost_ns: Ns,
}

/// The time in a rank's matched collectives, hidden under compute or not, over all the steps that are
/// not warm-up (or the whole capture, if it has no steps).
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct CollectiveSplit {
    pub transfer_ns: Ns,
    /// Before the last rank arrived.
    pub waiting_ns: Ns,
}

pub(crate) fn compare(_ranks: &[Rank]) -> Comparison {
    Comparison::default()
}
