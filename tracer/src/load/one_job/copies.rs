//! One capture is often in a folder twice: gzipped and unpacked, merged with other ranks', or annotated by a tool.

use super::capture::{Capture, Participant};
use crate::terminal::notice;
use std::cmp::Reverse;
use stepscope_analyzer::collective_ends;

/// Leaves out each file whose processes are all in the files that remain. Merged files are tried first, since
/// their parts know their own ranks and hosts, and then those with the fewest events.
pub fn without_copies(mut captures: Vec<Capture>) -> Vec<Capture> {
    captures.sort_by_cached_key(|it| (Reverse(it.processes.len()), it.events(), Reverse(it.label().len())));
    let mut index = 0;
    while let Some(capture) = captures.get(index) {
        let original = |process| {
            let mut others = captures.iter().filter(|other| other.place != capture.place);
            others.find(|other| holds(other, capture, process))
        };
        let originals: Option<Vec<&Capture>> = capture.processes.iter().map(original).collect();
        match originals.filter(|all| !all.is_empty()) {
            Some(mut originals) => {
                originals.dedup_by_key(|original| original.place);
                let names = super::listed(originals.iter().map(|it| it.label().to_owned()), ", ");
                notice(format_args!("skipped {}: what it holds is also in {names}", capture.label()));
                captures.remove(index);
            }
            None => index += 1,
        }
    }
    captures.sort_by_key(|capture| capture.place);
    captures
}

/// Whether `other` is a capture of this process of `own`, at the same time.
fn holds(other: &Capture, own: &Capture, process: &Participant) -> bool {
    if own.producer() != other.producer() || !own.producer().is_window || !are_simultaneous(own, other) {
        return false;
    }
    other.processes.iter().any(|theirs| {
        let (same_pid, same_work) = (process.pid == theirs.pid, process.work == theirs.work);
        let communicate = || [own, other].iter().all(|it| !collective_ends(it.first()).is_empty());
        match process.rank.zip(theirs.rank) {
            Some((rank, their_rank)) if rank != their_rank => false,
            // Some tools renumber the processes as they merge.
            _ if own.is_merged() || other.is_merged() => same_pid || (same_work && process.work.is_some()),
            _ if !same_pid || !own.may_share_host_with(other) => false,
            Some(_) => true,
            // Ranks in containers of their own may all have one pid.
            None => same_work || !communicate(),
        }
    })
}

/// A tool that merges traces may drop the base from which their timestamps count.
fn are_simultaneous(a: &Capture, b: &Capture) -> bool {
    let [first, second] = [a, b].map(|capture| &capture.first().origin);
    let (a, b) = match first.epoch_offset.and(second.epoch_offset) {
        Some(_) => (a.time, b.time),
        None => (first.recorded, second.recorded),
    };
    // The last kernels of one capture may run on into the next.
    a.intersection(b).is_some_and(|both| both.len() > a.len().min(b.len()) / 2)
}
