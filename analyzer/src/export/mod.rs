//! A job in the formats of other tools.

mod csv;
mod parquet;
mod perfetto;
mod pprof;
mod tables;

pub use tables::Table;

use crate::Analysis;
use crate::lanes::{self, Lane};
use crate::rank::{Capture, Rank};
use crate::track::hull;
use std::io::{self, Write};
use std::sync::Arc;
use stepscope_traces::Timeline;
use stepscope_traces::{CallRef, Interval, ProcessId, ThreadId};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Export {
    Perfetto,
    Pprof,
    Parquet(Table),
    Csv(Table),
}

impl Analysis<'_> {
    pub fn export(&self, format: Export, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Export::Perfetto => perfetto::write(self, out),
            Export::Pprof => pprof::write(self, out),
            Export::Parquet(table) => parquet::write(self, table, out),
            Export::Csv(table) => csv::write(self, table, out),
        }
    }
}

/// Whose lane it is: a rank's device, or a thread.
#[derive(Clone, Copy)]
struct Place<'r, 'a> {
    timeline: &'a Timeline,
    /// The place of `timeline` among the job's.
    source: usize,
    process: ProcessId,
    thread: Option<ThreadId>,
    /// For a thread, the rank of its process or of the nearest ancestor.
    rank: Option<Member<'r, 'a>>,
}

impl Place<'_, '_> {
    /// One number for a call and the work that it queued, which no other call of the job has.
    fn launch_id(&self, call: CallRef) -> u64 {
        ((self.source as u64) << 52) + (u64::from(call.thread.0) << 32) + u64::from(call.index) + 1
    }
}

#[derive(Clone, Copy)]
struct Member<'r, 'a> {
    number: u32,
    capture: &'r Capture<'a>,
    /// The index of the capture's first step among its rank's.
    first_step: usize,
}

fn members<'r, 'a>(ranks: &'r [Rank<'a>]) -> impl Iterator<Item = Member<'r, 'a>> {
    ranks.iter().flat_map(|rank| {
        rank.captures.iter().scan(0, |steps, capture| {
            let first_step = std::mem::replace(steps, *steps + capture.steps.len());
            Some(Member { number: rank.number, capture, first_step })
        })
    })
}

/// The members of each timeline.
fn by_timeline<'r, 'a>(ranks: &'r [Rank<'a>]) -> Vec<Vec<Member<'r, 'a>>> {
    let mut groups = Vec::<Vec<Member>>::new();
    for member in members(ranks) {
        match groups.iter_mut().find(|group| Arc::ptr_eq(&group[0].capture.host, &member.capture.host)) {
            Some(group) => group.push(member),
            None => groups.push(vec![member]),
        }
    }
    groups
}

/// All that a timeline holds. A thread's last state has no end of its own, and ends with it.
fn extent(members: &[Member]) -> Interval {
    let timeline = members[0].capture.timeline;
    let threads = timeline.threads.iter().flat_map(|thread| {
        thread.calls.iter().map(|call| call.time).chain(thread.spans.iter().map(|span| span.time))
    });
    let ranks = members.iter().flat_map(|member| {
        member.capture.steps.iter().map(|step| step.time).chain([member.capture.activity])
    });
    let recorded = Some(timeline.origin.recorded).filter(|time| !time.is_empty());
    hull(threads.chain(ranks).chain(recorded)).unwrap_or_default()
}

/// Makes one device's or thread's lanes at a time, since all of them can be far larger than the job.
fn each_lane<'r, 'a>(
    ranks: &'r [Rank<'a>],
    mut visit: impl FnMut(Place<'r, 'a>, Lane<'a>) -> io::Result<()>,
) -> io::Result<()> {
    for (source, members) in by_timeline(ranks).iter().enumerate() {
        let (host, window) = (&members[0].capture.host, extent(members));
        let timeline = host.timeline;
        for &member @ Member { capture, first_step, .. } in members {
            let place =
                Place { timeline, source, process: capture.process, thread: None, rank: Some(member) };
            let mut lanes = lanes::steps(capture, first_step, window)
                .into_iter()
                .chain(lanes::of_device(capture, window));
            lanes.try_for_each(|lane| visit(place, lane))?;
        }
        for process in host.process_ids() {
            let of_process = |id| members.iter().copied().find(|member| member.capture.process == id);
            let rank = host.lineage(process).find_map(of_process);
            for (thread, _) in host.threads(process) {
                let place = Place { timeline, source, process, thread: Some(thread), rank };
                lanes::of_thread(host, thread, window).into_iter().try_for_each(|lane| visit(place, lane))?;
            }
        }
    }
    Ok(())
}
