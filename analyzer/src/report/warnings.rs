//! What the reader must know before trusting the figures.

use super::rank::RankReport;
use crate::Options;
use crate::owners::{Cause, Owner};
use crate::rank::{Capture, Rank};
use crate::steps::StepSource;
use crate::text::{counted, duration, percent};
use crate::workers::handed_to;
use rustc_hash::{FxHashMap, FxHashSet};
use stepscope_traces::{Ns, Timeline};

pub(super) fn collect(
    job: &[Timeline],
    ranks: &[Rank],
    reports: &[RankReport],
    options: &Options,
) -> Vec<String> {
    let mut warnings: Vec<String> =
        job.iter().flat_map(|timeline| timeline.warnings.iter().cloned()).collect();
    if ranks.is_empty() {
        warnings.push(match job.iter().find_map(handed_to) {
            Some(client) => format!(
                "{client} hands the work to processes that stepscope does not see, so there is no verdict"
            ),
            None => "no work was seen, on a GPU or on the CPU".into(),
        });
    }
    // A warning is given once, for the first rank that earns it, with a count of the others.
    let mut earned = Vec::<(u32, String, u64)>::new();
    let mut places = FxHashMap::default();
    for (rank, report) in ranks.iter().zip(reports) {
        for (kind, warning) in of_rank(rank, report, options).into_iter().enumerate() {
            let Some(warning) = warning else { continue };
            let place = *places.entry(kind).or_insert_with(|| {
                earned.push((rank.number, warning, 0));
                earned.len() - 1
            });
            earned[place].2 += 1;
        }
    }
    warnings.extend(earned.into_iter().map(|(first, warning, count)| match count {
        _ if ranks.len() == 1 => warning,
        1 => format!("rank {first}: {warning}"),
        _ => format!("rank {first} and {}: {warning}", counted(count - 1, "other")),
    }));
    let mut seen = FxHashSet::default();
    warnings.retain(|warning| seen.insert(warning.clone()));
    warnings
}

fn of_rank(rank: &Rank, report: &RankReport, options: &Options) -> [Option<String>; 8] {
    let first = &rank.captures[0];
    let wall = report.summary.wall_ns;
    let share = |time: Ns| (time > wall / 100).then(|| percent(time, wall));
    let step_on = options.step_on.as_ref().or(first.timeline.origin.step_on.as_ref());
    let between_steps = report.phases.between_steps;
    [
        step_on.filter(|_| first.step_name_missing).map(|name| format!("no range is named \"{name}\", so it makes no steps")),
        (report.step_source == StepSource::None).then(|| {
            "no steps were found, so the whole activity is reported; name a range that marks them with --step-on".into()
        }),
        rank.captures.iter().find_map(|capture| capture.device_lag).map(|lag| {
            format!(
                "the GPU runs about {} behind the step markers, so a step shows work that earlier ones launched",
                duration(lag)
            )
        }),
        (between_steps > wall / 10).then(|| {
            format!("{} passes between the marked steps and is in none of them", duration(between_steps))
        }),
        (report.counts.lost > 0).then(|| format!("{} lost", counted(report.counts.lost, "record"))),
        share(report.owned(Owner::Unknown)).map(|share| match first.ops() {
            [] if !report.is_on_cpu() => "the GPU was not timed, so what it did is unknown".into(),
            _ => format!("{share} of the time is unknown: records were lost, or it was not timed"),
        }),
        share(report.summary.time.waiting[Cause::Unexplained]).map(|share| {
            format!("for {share} of the time the GPU is idle with work queued: records are probably missing, or another process uses it")
        }),
        without_states(first, report),
    ]
}

fn without_states(capture: &Capture, report: &RankReport) -> Option<String> {
    let Some(trainer) = capture.trainer else {
        return Some("there are no host events, so why the GPU waits is unknown".into());
    };
    let time = &report.summary.time;
    let warning = match report.is_on_cpu() {
        _ if !capture.timeline.thread(trainer).states.is_empty() => return None,
        true => "without scheduler states, all time outside marked spans counts as compute, blocked or not",
        false
            if time.waiting[Cause::HostCpu].saturating_add(time.waiting[Cause::Other])
                > report.summary.wall_ns / 20 =>
        {
            "without scheduler states, host CPU is time in or close to traced calls and operators, and longer silences are other"
        }
        false => return None,
    };
    Some(warning.into())
}
