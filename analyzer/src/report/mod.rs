//! The report: plain data, as `report --json` writes it.

pub(crate) mod phases;
pub(crate) mod rank;
mod sources;
pub(crate) mod stalls;
pub(crate) mod terminal;
mod trend;
mod warnings;
pub(crate) mod work;

use crate::findings::{self, Finding, Verdict};
use crate::rank::Rank;
use crate::{Options, stragglers};
use rank::RankReport;
use serde::Serialize;
use sources::Source;
use std::collections::BTreeMap;
use std::io::{self, Write};
use stepscope_traces::{Format, Ns, Timeline};
use trend::Excess;

/// Its serialised form is the interface; `schema` numbers it.
#[derive(Debug, Serialize)]
pub struct Report {
    schema: u32,
    pub(crate) source: &'static str,
    pub(crate) simulated: bool,
    pub(crate) complete: bool,
    pub(crate) warnings: Vec<String>,
    pub(crate) sources: BTreeMap<&'static str, Source>,
    pub(crate) ranks: Vec<RankReport>,
    pub(crate) stragglers: Vec<Straggler>,
    pub(crate) verdict: Verdict,
    pub(crate) findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Straggler {
    pub rank: u32,
    pub cost_ns: Ns,
    /// What its mean step has more of than the other ranks' have.
    pub causes: Vec<Excess>,
}

impl Report {
    pub(crate) fn new(job: &[Timeline], ranks: &[Rank], options: &Options) -> Self {
        let comparison = stragglers::compare(ranks);
        let splits = comparison.splits.iter().copied().chain(std::iter::repeat(None));
        let reports: Vec<RankReport> =
            ranks.iter().zip(splits).map(|(rank, split)| RankReport::new(rank, split)).collect();
        let straggler = |found: &stragglers::Straggler| Straggler {
            rank: found.rank,
            cost_ns: found.cost_ns,
            causes: trend::against_other_ranks(&reports, found.rank),
        };
        let mut warnings = warnings::collect(job, ranks, &reports, options);
        warnings.extend(comparison.warnings);
        let mut report = Self {
            schema: 1,
            source: match job.first().map(|timeline| timeline.origin.format).unwrap_or_default() {
                Format::Recording => "recording",
                Format::Kineto => "kineto",
                Format::Nsys => "nsys",
            },
            simulated: job.iter().any(|timeline| timeline.origin.simulated),
            complete: job.iter().all(|timeline| !timeline.origin.incomplete),
            warnings,
            sources: sources::merged(job),
            stragglers: comparison.stragglers.iter().map(straggler).collect(),
            ranks: reports,
            verdict: Verdict::default(),
            findings: Vec::new(),
        };
        (report.verdict, report.findings) = findings::find(&report, ranks, &comparison.collectives);
        report
    }

    pub(crate) fn warn(&mut self, warnings: Vec<String>) {
        self.warnings.extend(warnings);
    }

    pub fn write_text(&self, out: &mut dyn Write, colour: bool) -> io::Result<()> {
        out.write_all(terminal::render(self, colour).as_bytes())
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut out = io::BufWriter::new(out);
        serde_json::to_writer(&mut out, self)?;
        writeln!(out)?;
        out.flush()
    }
}

/// The `limit` largest entries; ties go by their keys, so that a report is the same every time.
fn largest<K: Ord, V>(
    entries: impl IntoIterator<Item = (K, V)>,
    limit: usize,
    size: impl Fn(&V) -> Ns,
) -> Vec<(K, V)> {
    let mut entries: Vec<(K, V)> = entries.into_iter().filter(|(_, value)| size(value) > 0).collect();
    entries.sort_by(|a, b| size(&b.1).cmp(&size(&a.1)).then_with(|| a.0.cmp(&b.0)));
    entries.truncate(limit);
    entries
}
