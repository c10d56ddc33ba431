//! What every format says of a job's ranks. None of it grows with their number.

use super::{each, excess};
use crate::base::text::{capitalised, counted, duration, grouped, hosts};
use crate::catalog::owners::{Label, Owner};
use crate::job::merge::RankSet;
use crate::render::document::{Cell, Section, Style, cell, figure, plain};
use crate::render::terminal::Page;
use crate::report::Report;
use crate::report::rank::RankReport;
use crate::report::spread::{Distribution, Outliers};
use std::collections::BTreeSet;

/// Beyond this many, distributions take the place of a full table.
const MANY: usize = 16;
/// How many stragglers, and how many kinds of outlier, get a sentence.
const MOST_REMARKS: usize = 5;

pub(super) fn write(page: &mut Page, report: &Report) {
    page.headed(distributions(report));
    let listed = listed_ranks(report, MANY);
    page.headed(rank_table(report, &listed));
    if let Some(rest) = unlisted_ranks(report, &listed) {
        page.line([cell(Style::Dim, format!("  {rest}"))]);
    }
    for (lead, sentence) in remarks(report) {
        page.blank();
        page.paragraph(lead, &sentence);
    }
}

/// All ranks if there are at most `most`; else the first, the stragglers and the outliers. None of one alone.
pub(crate) fn listed_ranks(report: &Report, most: usize) -> Vec<&RankReport> {
    let stragglers = report.stragglers.iter().take(most / 2).map(|straggler| straggler.rank);
    let outliers = report.spread.outliers.iter().take(most / 4).map(|outliers| outliers.worst_rank);
    let mut notable: BTreeSet<u32> = stragglers.chain(outliers).collect();
    let first = if report.ranks.len() <= most { most } else { most / 4 };
    let ranks = report.ranks.iter().enumerate().filter(|_| report.ranks.len() > 1);
    ranks.filter(|&(index, rank)| notable.remove(&rank.rank) || index < first).map(|(_, rank)| rank).collect()
}

pub(crate) fn unlisted_ranks(report: &Report, listed: &[&RankReport]) -> Option<String> {
    let unlisted = (report.ranks.len() - listed.len()) as u64;
    (unlisted > 0 && !listed.is_empty())
        .then(|| format!("and {} more, in the JSON report", grouped(unlisted)))
}

pub(crate) fn rank_table(report: &Report, listed: &[&RankReport]) -> Section {
    let is_used = |&owner: &Owner| report.ranks.iter().any(|rank| rank.owned(owner) > 0);
    let owners: Vec<Owner> = Owner::ALL.iter().copied().filter(is_used).collect();
    let has_steps = report.ranks.iter().any(|rank| !rank.steps.is_empty());
    let has_nodes = has_nodes(report);
    let mut columns = vec!["rank"];
    columns.extend(has_nodes.then_some("host"));
    columns.extend(["device", if has_steps { "step" } else { "activity" }]);
    columns.extend(owners.iter().map(|owner| owner.words()));
    if report.ranks.iter().any(|rank| rank.collectives.is_some()) {
        columns.extend(["transfer", "for other ranks"]);
    }
    let row = |rank: &&RankReport| {
        let split = rank.collectives.iter().flat_map(|split| [split.transfer_ns, split.waiting_for_ranks_ns]);
        let owned = owners.iter().map(|&owner| rank.owned(owner));
        let times = [rank.summary.wall_ns].into_iter().chain(owned).chain(split);
        let mut row = vec![figure(rank.rank.to_string())];
        row.extend(has_nodes.then(|| plain(hosts(&rank.host))));
        row.push(figure(&rank.device));
        row.extend(times.map(|time| figure(duration(rank.per_step(time)))));
        row
    };
    Section { title: "ranks".into(), columns, rows: listed.iter().map(row).collect() }
}

fn has_nodes(report: &Report) -> bool {
    report.ranks.iter().any(|rank| rank.host != report.ranks[0].host)
}

/// It has no rows unless the ranks are many.
pub(crate) fn distributions(report: &Report) -> Section {
    let row = |part: &Distribution| {
        let times =
            [part.min_ns, part.median_ns, part.p95_ns, part.max_ns].map(|time| figure(duration(time)));
        let rest = [figure(part.max_rank.to_string()), cell(Style::Dim, histogram(&part.histogram))];
        std::iter::once(plain(part.words)).chain(times).chain(rest).collect()
    };
    let shown = report.spread.distributions.iter().filter(|_| report.ranks.len() > MANY);
    let counted_in: u32 = report.spread.distributions.first().map_or(0, |part| part.histogram.iter().sum());
    Section {
        title: format!("across {}", counted(counted_in.into(), "rank")),
        columns: vec!["", "least", "median", "p95", "most", "on rank", "least to most"],
        rows: shown.map(row).collect(),
    }
}

/// A bin of one rank shows beside one of a thousand.
fn histogram(bins: &[u32]) -> String {
    let highest = bins.iter().copied().fold(1, u32::max);
    let level = |&count: &u32| (u64::from(count) * 8).div_ceil(highest.into()) as usize;
    bins.iter().map(|count| ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'][level(count)]).collect()
}

/// A lead and a sentence for each straggler, for each part that has other outliers, and for the clocks.
pub(crate) fn remarks(report: &Report) -> Vec<(Cell, String)> {
    let (worst, rest) = report.stragglers.split_at(report.stragglers.len().min(MOST_REMARKS));
    let mut remarks = Vec::new();
    for straggler in worst {
        let Some(rank) = report.ranks.iter().find(|rank| rank.rank == straggler.rank) else { continue };
        let cause = straggler.cause.map(|cause| format!("it {cause}, and ")).unwrap_or_default();
        let cost = duration(rank.per_step(straggler.cost_ns));
        let mut sentence = format!("{cause}the others wait {cost}{} for it.", each(rank));
        if !straggler.causes.is_empty() {
            sentence += &format!(" Against them it has {}.", excess(&straggler.causes));
        }
        remarks.push((cell(Style::Bold, format!("Rank {} is a straggler:", rank.rank)), sentence));
    }
    if !rest.is_empty() {
        let rest: RankSet = rest.iter().map(|straggler| straggler.rank).collect();
        remarks.push((cell(Style::Bold, "Lesser stragglers:"), rest.words() + "."));
    }
    let is_news = |it: &&Outliers| it.ranks.len() > 1 || worst.iter().all(|late| late.rank != it.worst_rank);
    remarks.extend(
        report.spread.outliers.iter().filter(is_news).take(MOST_REMARKS).map(|it| standing_apart(report, it)),
    );
    remarks.extend(clock_note(report).map(|note| (cell(Style::Bold, "Clocks:"), note)));
    remarks
}

fn standing_apart(report: &Report, outliers: &Outliers) -> (Cell, String) {
    let Outliers { ranks, words, .. } = outliers;
    let lead = format!("{} {} out:", capitalised(&ranks.words()), ranks.agreeing("stands", "stand"));
    let mostly = outliers.mostly.map(|cause| format!(" (mostly {})", cause.words())).unwrap_or_default();
    let place = if outliers.hosts.is_empty() || !has_nodes(report) {
        String::new()
    } else {
        format!(", on {}", hosts(&outliers.hosts))
    };
    let [own, usual] = [outliers.ns, outliers.median_ns].map(duration);
    (cell(Style::Bold, lead), format!("{words} {own}{mostly} where the median rank has {usual}{place}."))
}

/// What is said of the wall clock that is furthest from its reference's, if that is far enough to mislead.
fn clock_note(report: &Report) -> Option<String> {
    const NOTABLE: i64 = 1_000_000;
    let offsets = report.clocks.iter().filter_map(|clock| Some((clock.wall_offset_ns?, clock)));
    let notable = offsets.filter(|(offset, clock)| offset.saturating_abs() >= NOTABLE && clock.is_out());
    let (offset, clock) = notable.max_by_key(|(offset, _)| offset.saturating_abs())?;
    let host = clock.host.as_ref().map(|host| format!(" ({})", hosts([host]))).unwrap_or_default();
    Some(format!(
        "aligned on the ends of collectives. The furthest wall clock, of {}{host}, is {} {} rank {}'s.",
        clock.ranks.words(),
        duration(offset.saturating_abs()),
        if offset > 0 { "ahead of" } else { "behind" },
        clock.reference_rank
    ))
}
