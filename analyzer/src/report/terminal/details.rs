//! The sections under the breakdown, each left out when it has nothing to say.

use super::page::{Cell, Page, Style, cell, figure, plain, sparkline};
use super::{each, excess};
use crate::kernels::{KernelKind, function_name};
use crate::owners::{Cause, Label, Owner};
use crate::report::rank::RankReport;
use crate::report::stalls::{Place, Resource};
use crate::report::work::Tally;
use crate::text::{bytes, counted, duration, grouped, percent, rounded, shortened};
use stepscope_traces::Ns;

const ROWS: usize = 5;
const NAME_WIDTH: usize = 64;

pub(super) fn write(page: &mut Page, rank: &RankReport) {
    let matters = |time: Ns| time >= rank.summary.wall_ns / 100;
    let places = rank.stalls.stalls.iter().filter(|place| matters(place.wall_ns)).take(ROWS);
    page.section(
        &format!("where it waits{}", comma(rank)),
        places.map(|place| place_row(rank, place)).collect(),
    );

    let tables = [("mount", &rank.stalls.mounts), ("file", &rank.stalls.files), ("peer", &rank.stalls.peers)];
    let resources = tables.into_iter().flat_map(|(kind, table)| {
        let top = table.iter().filter(|resource| matters(resource.usage.wall_ns)).take(3);
        top.map(move |resource| resource_row(rank, kind, resource))
    });
    page.section(&format!("what it waits on{}", comma(rank)), resources.collect());

    let slow = rank.slowest_steps.iter().take(3).map(|step| {
        vec![
            plain(format!("step {}", step.index)),
            figure(duration(step.wall_ns)),
            plain(excess(&step.excess)),
        ]
    });
    page.section("slowest steps, against the median", slow.collect());

    let kernels = rank.work.top_kernels.iter().take(ROWS).map(|kernel| {
        let name =
            if kernel.kind == KernelKind::Copy { kernel.name.clone() } else { kernel_name(&kernel.name) };
        let mut row = tally_row(rank, kernel.tally, &name);
        row.push(cell(Style::Dim, kernel.kind.words()));
        row
    });
    page.section(&format!("top kernels{}", comma(rank)), kernels.collect());
    kinds(page, rank);
    let operators = rank.work.top_operators.iter().take(ROWS);
    let operators = operators.map(|operator| tally_row(rank, operator.tally, &operator.name));
    page.section(&format!("top operators{}", comma(rank)), operators.collect());
}

fn comma(rank: &RankReport) -> &'static str {
    if each(rank).is_empty() { "" } else { ", per step" }
}

pub(super) fn throughput(page: &mut Page, rank: &RankReport) {
    if rank.throughput.len() < 8 {
        return;
    }
    let seconds = rank.summary.wall_ns.max(1) as f64 / 1e9;
    let mut pace = rounded(rank.summary.steps as f64 / seconds, "steps/s");
    let steady = rank.steps.iter().filter(|step| !step.warmup);
    let samples: f64 = steady.filter_map(|step| step.samples).map(|samples| samples as f64).sum();
    if samples > 0.0 {
        pace += &format!(", {}", rounded(samples / seconds, "samples/s"));
    }
    let paces: Vec<f64> = rank.throughput.iter().map(|pace| pace.steps_per_second).collect();
    page.line([
        cell(Style::Bold, "throughput "),
        plain(pace + "  "),
        cell(Style::Of(Owner::Compute), sparkline(&paces)),
    ]);
}

fn time_cells(rank: &RankReport, time: Ns) -> Vec<Cell> {
    vec![figure(duration(rank.per_step(time))), figure(percent(time, rank.summary.wall_ns))]
}

fn place_row(rank: &RankReport, Place { site, wall_ns }: &Place) -> Vec<Cell> {
    let cause = match site.dataloader {
        Some(inside) => format!("dataloader, {}", inside.words()),
        None => site.cause.words().into(),
    };
    let whom = if site.cause == Cause::Lock { "held by" } else { "worker in" };
    let stalled = site.at.iter().map(|line| shortened(&line.label, NAME_WIDTH));
    let awaited =
        site.waiting_for.iter().map(|line| format!("{whom} {}", shortened(&line.label, NAME_WIDTH)));
    let mut row = time_cells(rank, *wall_ns);
    row.extend([plain(cause), plain(stalled.chain(awaited).collect::<Vec<_>>().join(", "))]);
    row
}

fn resource_row(rank: &RankReport, kind: &str, Resource { name, usage }: &Resource) -> Vec<Cell> {
    let latency = duration(usage.blocked_ns / usage.waits.max(1) as Ns);
    let mut note = format!("{} of {latency}", counted(usage.waits, "wait"));
    if usage.bytes > 0 {
        note += &format!(", {} in all", bytes(usage.bytes));
    }
    let mut row = time_cells(rank, usage.wall_ns);
    row.extend([plain(kind), plain(shortened(name, NAME_WIDTH)), cell(Style::Dim, note)]);
    row
}

fn tally_row(rank: &RankReport, tally: Tally, name: &str) -> Vec<Cell> {
    let per_step = tally.count as f64 / rank.summary.steps.max(1) as f64;
    let whole = per_step >= 10.0 || (per_step >= 0.95 && (per_step - per_step.round()).abs() < 0.05);
    let count = if whole {
        grouped(per_step.round() as u64)
    } else {
        format!("{per_step:.*}", if per_step < 0.1 { 2 } else { 1 })
    };
    let mut row = time_cells(rank, tally.wall_ns);
    row.extend([figure(count + "×"), plain(shortened(name, NAME_WIDTH))]);
    row
}

/// A templated kernel keeps its arguments, which are often all that tells two apart.
fn kernel_name(signature: &str) -> String {
    let returned = signature.strip_prefix("std::enable_if<").and_then(|rest| rest.split_once(">::type "));
    let short = returned
        .map_or(signature, |(_, name)| name)
        .trim_start_matches("void ")
        .replace("(anonymous namespace)::", "");
    let short = short.replace("at::native::", "").replace("c10::", "");
    let name = if short.contains('<') || !short.ends_with(')') { short } else { function_name(&short) };
    match name.char_indices().nth(NAME_WIDTH - 1) {
        Some((end, _)) if name.contains('<') => format!("{}…", &name[..end]),
        _ => name,
    }
}

fn kinds(page: &mut Page, rank: &RankReport) {
    let kinds = &rank.work.kernel_kinds;
    let large = kinds.largest_first().into_iter().filter(|&(_, time)| time >= kinds.total() / 50);
    let parts: Vec<String> =
        large.map(|(kind, time)| format!("{} {}", kind.words(), percent(time, kinds.total()))).collect();
    if parts.len() > 1 {
        page.paragraph(cell(Style::Dim, "  of the busy time:"), &parts.join(" · "));
    }
}
