//! A typical step and the slowest, as data for `timeline.js`.

use super::names::Names;
use super::page::{Page, text};
use crate::Analysis;
use crate::base::text::{counted, duration, grouped};
use crate::catalog::owners::{Cause, Label, Usage};
use crate::rank::trace::Rank;
use crate::rank::window::RankWindow;
use crate::render::tracks::{self, LaneKind, Slice, Track};
use crate::report::rank::RankReport;
use crate::report::step::StepReport;
use serde_json::{Value, json};
use std::cmp::Reverse;
use std::collections::BTreeSet;
use stepscope_traces::{Interval, Ns, SpanKind, ThreadId};

const MOST_SLICES: usize = 20_000;
const MOST_THREADS: usize = 10;
const MOST_STREAMS: usize = 8;
const MOST_ROWS: usize = 5;

/// Of the rank at this `place`.
pub(super) fn write(page: &mut Page, analysis: &Analysis, place: usize) {
    let (rank, report) = (&analysis.ranks[place], &analysis.report.ranks[place]);
    let choices = choices(rank, report);
    if choices.is_empty() {
        return;
    }
    let title = if report.steps.is_empty() { "Timeline" } else { "Inside one step" };
    page.section(
        title,
        "Time runs from left to right. The top row says who owns each instant; the rows below show why.",
    );
    let options: String =
        choices.iter().map(|(label, ..)| format!("<option>{}</option>", text(label))).collect();
    page.markup(format!(
        "<div class=controls><select id=timeline-step aria-label='The step to show'>{options}</select>\
         <button id=timeline-in aria-label='Zoom in'>+</button><button id=timeline-out aria-label='Zoom out'>−</button>\
         <button id=timeline-reset>Show all</button><output id=timeline-range></output>\
         <span class='dim hint'>Click or Ctrl + scroll to zoom, drag to move.</span></div>\
         <div id=timeline><div id=timeline-tracks></div><div><div id=timeline-axis></div><canvas></canvas></div></div>\
         <p class=dim id=timeline-note></p>"
    ));
    page.legend([
        ("compute", "compute"),
        ("communication", "communication"),
        ("copy", "copy"),
        ("waiting", "waiting for data, loading it"),
        ("stalled", "other waiting"),
        ("host", "host at work"),
        ("idle", "blocked"),
    ]);
    let mut names = Names::default();
    let views: Vec<Value> = choices
        .iter()
        .map(|&(_, trace, time)| {
            analysis.windows.around(&analysis.ranks, (place, trace), time, |window, shown| {
                view(window, shown, shown != time, &mut names)
            })
        })
        .collect();
    page.data("timeline-data", &json!({"views": views, "names": names.into_list()}));
}

/// Each with its label, and the place of its trace among the rank's.
fn choices(rank: &Rank, report: &RankReport) -> Vec<(String, usize, Interval)> {
    let steady = || report.steps.iter().filter(|step| !step.warmup);
    let Some(median) = report.summary.median_step_ns else {
        let first_active = rank.traces.iter().position(|trace| !trace.activity.is_empty());
        return first_active
            .map(|place| ("The whole activity".into(), place, rank.traces[place].activity))
            .into_iter()
            .collect();
    };
    let typical = steady().min_by_key(|step| step.wall_ns.abs_diff(median));
    let slowest = steady()
        .max_by_key(|step| step.wall_ns)
        .filter(|step| typical.is_some_and(|it| it.index != step.index));
    let choice = |(words, step): (&str, Option<&StepReport>)| {
        let index = step?.index;
        let (trace, _, step) = rank.steps().find(|&(_, own, step)| own == index && !step.time.is_empty())?;
        let place = rank.traces.element_offset(trace)?;
        Some((
            format!("{words}: step {}, {}", grouped(index as u64), duration(step.time.len())),
            place,
            step.time,
        ))
    };
    [("Typical", typical), ("Slowest", slowest)].into_iter().filter_map(choice).collect()
}

fn view(window: &RankWindow, shown: Interval, is_cut: bool, names: &mut Names) -> Value {
    let mut notes = Vec::from_iter(is_cut.then(|| format!("These are its first {}.", duration(shown.len()))));
    let groups = groups(window, shown, &mut notes);
    let rows: Vec<Vec<_>> = groups.iter().map(|(_, tracks)| tracks.iter().map(rows).collect()).collect();
    let count = |grain| rows.iter().flatten().flatten().map(|row| runs(row, grain).count()).sum::<usize>();
    let grains = std::iter::successors(Some(0), |&grain: &Ns| {
        Some((shown.len() >> 16).max(1).max(grain.saturating_mul(2)))
    });
    let grain = grains.take(32).find(|&grain| count(grain) <= MOST_SLICES).unwrap_or(Ns::MAX);
    if grain > 0 {
        notes.push(format!("Neighbouring events shorter than {} are merged.", duration(grain)));
    }
    if !notes.is_empty() {
        notes.push("stepscope export --format perfetto has everything.".into());
    }
    let mut encoded = Vec::new();
    for ((title, tracks), rows) in groups.iter().zip(&rows) {
        let track = |(track, rows): (&Track, &Vec<Vec<&Slice>>)| {
            let row = |row: &Vec<&Slice>| runs(row, grain).map(|run| encode(run, shown, names)).collect();
            let rows: Vec<Vec<Value>> = rows.iter().map(row).collect();
            let is_sampled = track.slices[0].category == "sampled";
            json!({"name": track.name() + if is_sampled { ", sampled" } else { "" }, "rows": rows})
        };
        let tracks: Vec<Value> = tracks.iter().zip(rows).map(track).collect();
        encoded.push(json!({"name": names.index(title), "tracks": tracks}));
    }
    json!({"length": shown.len(), "groups": encoded, "note": notes.join(" ")})
}

/// The device and then the threads, each with its title.
fn groups<'a>(
    window: &RankWindow<'a>,
    shown: Interval,
    notes: &mut Vec<String>,
) -> Vec<(String, Vec<Track<'a>>)> {
    let mut note_surplus = |count: usize, most: usize, noun| {
        if count > most {
            notes.push(format!("Left out: {}.", counted((count - most) as u64, noun)));
        }
    };
    let mut device = tracks::of_device(window, shown.into());
    let busy = |track: &Track| track.slices.iter().map(|slice| slice.time.len()).fold(0, Ns::saturating_add);
    device.sort_by_cached_key(|track| (track.kind, Reverse(busy(track))));
    note_surplus(
        device.iter().filter(|track| track.kind == LaneKind::Stream).count(),
        MOST_STREAMS,
        "stream",
    );
    device.truncate(1 + MOST_STREAMS);
    let threads = threads(window, shown);
    note_surplus(threads.len(), MOST_THREADS, "thread");

    let title = window.ordinal.map_or_else(|| "CPU".into(), |ordinal| format!("GPU {ordinal}"));
    let thread =
        |thread| (thread_title(window, thread), tracks::of_thread(&window.host, thread, shown.into()));
    let groups = [(title, device)].into_iter().chain(threads.into_iter().take(MOST_THREADS).map(thread));
    groups.filter(|(_, tracks)| !tracks.is_empty()).collect()
}

/// The threads that have a part in `shown`: the trainer, those to blame for a wait, and the busiest others.
fn threads(window: &RankWindow, shown: Interval) -> Vec<ThreadId> {
    let host = &window.host;
    let blamed = window.attribution.segments.within(shown).flat_map(|segment| match segment.usage {
        Usage::Waiting(wait) => [wait.thread, wait.awaited],
        Usage::Owned(_) => [None; 2],
    });
    let blamed: BTreeSet<ThreadId> = blamed.flatten().chain(window.trainer).collect();
    let family = host.process_ids().filter(|&process| host.lineage(process).any(|id| id == window.process));
    let busy = family.flat_map(|process| host.threads(process)).filter_map(|(id, thread)| {
        let mut events = thread
            .calls
            .iter()
            .copied()
            .map(|call| call.time)
            .chain(thread.spans.iter().map(|span| span.time));
        let running: Ns = host.runs(id, shown).map(Interval::len).sum();
        let takes_part = running > shown.len() / 50 || events.any(|time| time.intersection(shown).is_some());
        takes_part.then_some((Reverse(running), id))
    });
    let others: BTreeSet<_> = busy.filter(|(_, id)| !blamed.contains(id)).collect();
    let helpers = blamed.iter().copied().filter(|&id| Some(id) != window.trainer);
    window.trainer.into_iter().chain(helpers).chain(others.into_iter().map(|(_, id)| id)).collect()
}

fn thread_title(window: &RankWindow, id: ThreadId) -> String {
    let thread = window.timeline.thread(id);
    let makes_batches = thread.spans.iter().any(|span| span.kind == SpanKind::Produce);
    let role = match window.host.thread_name(id) {
        _ if Some(id) == window.trainer => return "Training thread".into(),
        _ if makes_batches => "Loader worker",
        "" => "Thread",
        name => name,
    };
    format!("{role} ({})", thread.tid)
}

/// Puts each slice in the first row that is free. What nests too deeply is left out.
fn rows<'l, 'a>(track: &'l Track<'a>) -> Vec<Vec<&'l Slice<'a>>> {
    let mut rows = vec![Vec::<&Slice>::new(); MOST_ROWS];
    for slice in &track.slices {
        let is_free =
            |row: &&mut Vec<&Slice>| row.last().is_none_or(|last| last.time.end <= slice.time.start);
        if let Some(row) = rows.iter_mut().find(is_free) {
            row.push(slice);
        }
    }
    rows.retain(|row| !row.is_empty());
    rows
}

/// Slices shorter than `grain` that start in the same stretch of that length make one run.
fn runs<'r, 'l, 'a>(row: &'r [&'l Slice<'a>], grain: Ns) -> impl Iterator<Item = &'r [&'l Slice<'a>]> {
    row.chunk_by(move |a, b| {
        a.time.len().max(b.time.len()) < grain
            && a.time.start.ns().div_euclid(grain) == b.time.start.ns().div_euclid(grain)
    })
}

/// A start, a length, a name, a colour's class, and how many more events the run holds.
fn encode(run: &[&Slice], shown: Interval, names: &mut Names) -> Value {
    let longest = run.iter().max_by_key(|slice| slice.time.len()).unwrap_or(&run[0]);
    let (start, end) = (run[0].time.start, run[run.len() - 1].time.end);
    json!([start - shown.start, end - start, names.index(&longest.name), class(longest), run.len() - 1])
}

fn class(slice: &Slice) -> &'static str {
    match slice.category {
        "waiting" if slice.name == Cause::Dataloader.key() => "waiting",
        "fetch" | "produce" | "pin" | "loader_start" => "waiting",
        "waiting" | "sync" | "alloc" | "gc" | "compile" | "checkpoint" | "runnable" | "storage"
        | "network" => "stalled",
        "collective" | "collective_wait" => "communication",
        "pipe" | "lock" | "sleep" | "blocked" => "idle",
        owner @ ("compute" | "communication" | "copy" | "unknown") => owner,
        _ => "host",
    }
}
