//! The stages of an analysis, in their order.

use crate::rank::{self, Rank};
use crate::{
    Error, FlameGraph, FlameOptions, Options, Report, findings, merge, sharing, stragglers, workers,
};
use std::sync::Arc;
use stepscope_traces::packed::Timeline;
use stepscope_traces::timeline as plain;

/// A job with every instant attributed.
pub struct Analysis<'a> {
    pub(crate) ranks: Vec<Rank<'a>>,
    pub(crate) report: Report,
    handed_to: Option<&'a str>,
    /// What the other fields borrow from, if the caller's timelines were plain. It is last, and so dropped last.
    packed_copy: Option<Arc<[Timeline]>>,
}

pub fn analyze<'a>(job: &'a [plain::Timeline], options: &Options) -> Analysis<'a> {
    analyze_beside(job, &[], options)
}

/// `neighbours` are the timelines of other jobs that time-sliced its GPUs.
pub fn analyze_beside<'a>(
    job: &'a [plain::Timeline],
    neighbours: &[plain::Timeline],
    options: &Options,
) -> Analysis<'a> {
    let copy: Arc<[Timeline]> = packed_copy(job).into();
    // SAFETY: the analysis keeps the copy alive and unchanged, and lends nothing for longer than itself.
    let job = unsafe { &*Arc::as_ptr(&copy) };
    let mut analysis = analyze_packed(job, &packed_copy(neighbours), options);
    analysis.packed_copy = Some(copy);
    analysis
}

fn packed_copy(timelines: &[plain::Timeline]) -> Vec<Timeline> {
    timelines.iter().cloned().map(Into::into).collect()
}

/// Like [`analyze_beside`], and copies nothing.
pub fn analyze_packed<'a>(job: &'a [Timeline], neighbours: &[Timeline], options: &Options) -> Analysis<'a> {
    let mut ranks = merge::ranks(rank::captures(job, sharing::Neighbourhood::new(job, neighbours), options));
    let mut comparison = stragglers::share_breaks_and_compare(&mut ranks);
    let collectives = std::mem::take(&mut comparison.collectives);
    let mut report = Report::new(job, &ranks, comparison, options);
    (report.verdict, report.findings) = findings::find(&report, &ranks, &collectives);
    report.warn(sharing::strangers(job, neighbours));
    let handed_to = job.iter().find_map(workers::handed_to).filter(|_| ranks.is_empty());
    Analysis { ranks, report, handed_to, packed_copy: None }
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
