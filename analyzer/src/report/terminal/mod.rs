//! The report as text: one rank in full, and a table of all of them.

pub(crate) mod details;
pub(crate) mod page;
pub(crate) mod ranks;

use super::Report;
use super::phases::Phase;
use super::rank::RankReport;
use super::sources::SOURCES;
use super::trend::Excess;
use crate::owners::{Cause, Label, Owner};
use crate::report::finding::Health;
use crate::steps::StepSource;
use crate::text::{counted, duration, percent};
use page::{Cell, Page, Section, Style, bar, cell, figure, plain};
use std::collections::{BTreeMap, BTreeSet};
use stepscope_traces::Ns;

pub(crate) const SIMULATED: &str = "the GPU's figures come from the simulator, not from a real card";
pub(crate) const INCOMPLETE: &str = "the capture was cut short or damaged";

pub(super) fn render(report: &Report, colour: bool) -> String {
    let mut page = Page { text: String::new(), colour };
    if let Some(rank) = featured(report) {
        page.line([cell(Style::Bold, headline(report, rank))]);
        page.line([cell(Style::Dim, basis(report, rank))]);
        page.blank();
        page.table(breakdown(rank).rows);
        if let Some(solo) = rank.summary.solo_step_ns {
            page.line([plain(format!("on a GPU of its own: about {} a step", duration(solo)))]);
        }
        page.blank();
        if let Some((lead, phases)) = phases(rank) {
            page.paragraph(cell(Style::Bold, lead), &phases);
        }
        details::throughput(&mut page, report, rank);
        verdict(&mut page, report);
        ranks::write(&mut page, report);
        details::write(&mut page, rank);
    }
    page.blank();
    notes(report).into_iter().for_each(|(lead, note)| page.paragraph(lead, note));
    page.text.trim_end().to_owned() + "\n"
}

fn verdict(page: &mut Page, report: &Report) {
    page.blank();
    let style = if report.verdict.state == Health::Unknown { Style::Warning } else { Style::Bold };
    page.paragraph(cell(style, "verdict:"), &report.verdict.text);
    for (number, finding) in (1..).zip(&report.findings) {
        page.blank();
        page.paragraph(cell(Style::Bold, format!("{number}.")), &finding.in_words());
    }
}

/// The worst straggler, or else the first rank that has a real share of the work.
pub(crate) fn featured(report: &Report) -> Option<&RankReport> {
    let named = report.chosen_rank.or(report.stragglers.first().map(|worst| worst.rank));
    let named = named.and_then(|number| report.ranks.iter().find(|rank| rank.rank == number));
    let takes_the_steps =
        |&(place, _): &(usize, _)| report.step_time.steps == 0 || report.step_time.includes(place);
    let mut ranks = report.ranks.iter().enumerate().filter(takes_the_steps).map(|(_, rank)| rank);
    let most = ranks.clone().map(|rank| rank.owned(Owner::Compute)).max()?;
    named.or_else(|| ranks.find(|rank| rank.owned(Owner::Compute) >= most / 2))
}

pub(crate) fn headline(report: &Report, rank: &RankReport) -> String {
    let mut devices = BTreeMap::<&str, usize>::new();
    let mut cards = BTreeSet::new();
    for rank in
        report.ranks.iter().filter(|rank| rank.device_uuid.as_ref().is_none_or(|uuid| cards.insert(uuid)))
    {
        let unnamed = if rank.is_on_cpu() { "CPU" } else { "GPU" };
        *devices
            .entry(rank.device_name.as_deref().unwrap_or(unnamed).trim_start_matches("NVIDIA "))
            .or_default() += 1;
    }
    let devices: Vec<String> = devices.iter().map(|(name, count)| format!("{count} × {name}")).collect();
    let mut parts = vec![devices.join(", ")];
    if report.simulated && !rank.is_on_cpu() && !parts[0].to_lowercase().contains("simulated") {
        parts[0].push_str(" (simulated)");
    }
    let time = &report.step_time;
    let steps = time.places.iter().map(|&place| report.ranks[place].steps.len() as u64).max().unwrap_or(0);
    match [time.mean_ns, time.median_ns, time.p95_ns].map(|time| time.map(duration)) {
        [Some(only), ..] if steps == 1 => parts.push(format!("1 step of {only}")),
        [Some(mean), Some(median), Some(p95)] => {
            parts.extend([counted(steps, "step"), format!("{mean} mean, {median} median, {p95} p95")]);
        }
        _ => parts.push(format!("no steps · {} of activity", duration(rank.summary.wall_ns))),
    }
    for (_, key, name) in &SOURCES[..2] {
        let source = &report.sources[key];
        let method = if source.on { source.method.as_deref() } else { source.applies.then_some("off") };
        if let Some(method) = method.filter(|_| *key != "gpu" || !rank.is_on_cpu()) {
            parts.push(format!("{name}: {}", method.replace("cupti", "CUPTI").replace("ebpf", "eBPF")));
        }
    }
    parts.join(" · ")
}

/// What the table under it sums up.
pub(crate) fn basis(report: &Report, rank: &RankReport) -> String {
    let steps = match rank.summary.steps {
        1 => "1 step".into(),
        count => format!("mean of {}", counted(count, "step")),
    };
    let mut basis = match rank.step_source {
        StepSource::Marker => format!("{steps} from markers"),
        StepSource::Optimizer => format!("{steps} from the optimizer"),
        StepSource::Inferred => format!("{steps} inferred from what repeats"),
        StepSource::None => "the whole activity".into(),
    };
    match rank.steps.len() as u64 - rank.summary.steps {
        0 => {}
        warmup => basis += &format!(", after {warmup} of warm-up"),
    }
    let own = duration(rank.per_step(rank.summary.wall_ns));
    if report.step_time.mean_ns.is_some_and(|mean| duration(mean) != own) {
        basis += &format!(", {own} on this rank");
    }
    if report.ranks.len() > 1 { format!("rank {}: {basis}", rank.rank) } else { basis }
}

pub(crate) fn breakdown(rank: &RankReport) -> Section {
    let (time, wall) = (&rank.summary.time, rank.summary.wall_ns);
    let row = |label: String, bar: Cell, time: Ns, note: String| {
        vec![
            plain(label),
            bar,
            figure(duration(rank.per_step(time))),
            figure(percent(time, wall)),
            cell(Style::Dim, note),
        ]
    };
    let share = |time: Ns| time as f64 / wall.max(1) as f64;
    let mut rows = Vec::new();
    for &owner in Owner::ALL {
        let owned = time.owners[owner];
        let note = if owner == Owner::Communication { communication_note(rank) } else { String::new() };
        if owned > 0 || !note.is_empty() {
            let bar = cell(Style::Of(owner), bar(share(owned))).with_share(share(owned));
            rows.push(row(owner.words().into(), bar, owned, note));
        }
    }
    for (cause, waited) in
        time.waiting.largest_first().into_iter().filter(|&(_, waited)| waited >= wall / 200)
    {
        let inside = time.dataloader.largest_first().into_iter().filter(|&(_, part)| part >= waited / 20);
        let inside = inside.filter(|_| cause == Cause::Dataloader).take(3);
        let inside: Vec<String> =
            inside.map(|(cause, part)| format!("{} {}", cause.words(), percent(part, waited))).collect();
        let note = match cause {
            Cause::HostCpu if !rank.has_scheduler_states => {
                "in or between traced calls; no scheduler states".into()
            }
            Cause::Other => "cause unknown".into(),
            _ => inside.join(", "),
        };
        rows.push(row(
            format!("  {}", cause.words()),
            cell(Style::Of(Owner::Waiting), "").with_share(share(waited)),
            waited,
            note,
        ));
    }
    Section { title: "where the time goes".into(), columns: vec!["", "", "time", "share", ""], rows }
}

fn communication_note(rank: &RankReport) -> String {
    match rank.summary.overlap_ns {
        0 => String::new(),
        hidden => format!("and {} hidden under compute", duration(rank.per_step(hidden))),
    }
}

/// A lead and a line, if there is more to the run than steps.
pub(crate) fn phases(rank: &RankReport) -> Option<(&'static str, String)> {
    let time = &rank.phases.time;
    let parts = Phase::ALL.iter().filter(|&&phase| time[phase] > 0);
    let parts: Vec<String> =
        parts.map(|&phase| format!("{} {}", phase.words(), duration(time[phase]))).collect();
    let lead = if rank.phases.is_window { "recorded" } else { "whole run" };
    let compiling = Some(rank.phases.compiling).filter(|&compiling| compiling > time.total() / 100);
    let compiling = compiling.map(|time| format!(", {} of it compiling", duration(time))).unwrap_or_default();
    (rank.step_source != StepSource::None && parts.len() > 1)
        .then(|| (lead, format!("{}{compiling}: {}", duration(time.total()), parts.join(" · "))))
}

pub(crate) fn each(rank: &RankReport) -> &'static str {
    if rank.summary.steps > 0 { " a step" } else { "" }
}

fn excess(parts: &[Excess]) -> String {
    let describe = |part: &Excess| {
        let mostly = part.mostly.map(|cause| format!(" (mostly {})", cause.words())).unwrap_or_default();
        format!("{} +{}{mostly}", part.words, duration(part.ns))
    };
    parts.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// What limits the report, each with its lead.
pub(crate) fn notes(report: &Report) -> Vec<(Cell, &str)> {
    let mut notes = Vec::new();
    if report.simulated {
        notes.push((cell(Style::Warning, "simulated:"), SIMULATED));
    }
    if !report.complete {
        notes.push((cell(Style::Warning, "incomplete:"), INCOMPLETE));
    }
    notes.extend(report.warnings.iter().map(|warning| (cell(Style::Warning, "warning:"), warning.as_str())));
    if report.sampled_fraction.is_some() && !report.findings.is_empty() {
        notes.push((
            cell(Style::Dim, "sampled:"),
            "times are of every step, and predictions from a weighted sample of them",
        ));
    }
    let has_gpu = report.ranks.iter().any(|rank| !rank.is_on_cpu());
    for (_, key, name) in SOURCES.iter().filter(|(_, key, _)| has_gpu || !matches!(*key, "gpu" | "nvml")) {
        let source = &report.sources[key];
        if let Some(reason) = source.reason.as_ref().filter(|_| source.applies) {
            notes.push((cell(Style::Dim, format!("{name}{}:", if source.on { "" } else { " off" })), reason));
        }
    }
    notes
}
