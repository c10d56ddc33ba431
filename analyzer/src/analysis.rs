//! The stages of an analysis, in their order.

use crate::rank::{self, Rank};
use crate::{
    Error, FlameGraph, FlameOptions, Options, Report, findings, merge, sharing, stragglers, workers,
};
use stepscope_traces::Timeline;

/// A job with every instant attributed.
pub struct Analysis<'a> {
    pub(crate) ranks: Vec<Rank<'a>>,
    pub(crate) report: Report,
    handed_to: Option<&'a str>,
}

/// `neighbours` are the timelines of other jobs that time-sliced its GPUs.
pub fn analyze<'a>(job: &'a [Timeline], neighbours: &[Timeline], options: &Options) -> Analysis<'a> {
    let mut ranks = merge::ranks(rank::captures(job, sharing::Neighbourhood::new(job, neighbours), options));
    let mut comparison = stragglers::share_breaks_and_compare(&mut ranks);
    let collectives = std::mem::take(&mut comparison.collectives);
    let mut report = Report::new(job, &ranks, comparison, options);
    (report.verdict, report.findings) = findings::find(&report, &ranks, &collectives);
    report.warn(sharing::strangers(job, neighbours));
    let handed_to = job.iter().find_map(workers::handed_to).filter(|_| ranks.is_empty());
    Analysis { ranks, report, handed_to }
}

impl Analysis<'_> {
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// For a part of a job: the report no longer calls its other ranks missing, and gives `advice` instead.
    pub fn expect_ranks_elsewhere(&mut self, advice: &str) {
        self.report.expect_ranks_elsewhere(advice);
    }

    /// Whether no process did any work.
    pub fn is_empty(&self) -> bool {
        self.ranks.is_empty()
    }

    /// The program, such as `srun`, that handed all the work to processes outside the recording.
    pub fn handed_to(&self) -> Option<&str> {
        self.handed_to
    }

    pub fn flame_graph(&self, options: &FlameOptions) -> Result<FlameGraph, Error> {
        FlameGraph::new(&self.ranks, options)
    }
}
