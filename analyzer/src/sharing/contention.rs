//! What neighbours on the same GPU cost a job.

use super::recorded::{Seat, seats, turns_of};
use super::turns::{Turns, parts};
use crate::track::Track;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use stepscope_traces::{Device, Timeline};
use stepscope_traces::{Interval, Ns};

/// One process's dealings with its neighbours, on its own timeline's clock.
#[derive(Default)]
pub(crate) struct Contention {
    /// When its kernels were under way, but another process had the device.
    pub preempted: Vec<Interval>,
    /// When others had the device, whether or not it had work under way.
    pub taken: Vec<Interval>,
}

/// The contention of every device of a job.
pub(crate) struct Neighbourhood(FxHashMap<usize, Contention>);

impl Neighbourhood {
    /// `timelines` are the job's and its neighbours', over the same time.
    pub fn new<'a>(timelines: impl Iterator<Item = &'a Timeline>) -> Self {
        let mut all = Vec::new();
        for seats in seats(timelines).values() {
            match &seats[..] {
                [alone] if !alone.is_under_mps() => all.push((alone.device, by_switches(alone))),
                _ => {
                    let turns = turns_of(seats).unwrap_or_default();
                    all.extend(
                        (0..turns.len()).map(|own| (seats[own].device, by_turns(&seats[own], own, &turns))),
                    );
                }
            }
        }
        Self(all.into_iter().map(|(device, contention)| (address(device), contention)).collect())
    }

    pub fn take(&mut self, device: Option<&Device>) -> Contention {
        device.and_then(|device| self.0.remove(&address(device))).unwrap_or_default()
    }
}

fn address(device: &Device) -> usize {
    std::ptr::from_ref(device).addr()
}

/// Of neighbours that were not recorded, only context switches tell.
fn by_switches(seat: &Seat) -> Contention {
    let contender = seat.contender();
    let resident = is_time_sliced(seat).then(|| contender.resident()).flatten();
    let preempted = resident.and_then(|resident| {
        let outside = parts(contender.claimed(), &resident, false);
        (!outside.is_empty() && contender.agrees_with(&resident)).then_some(outside)
    });
    Contention {
        preempted: on_own_clock(seat, preempted.unwrap_or_default()).collect(),
        taken: switched_out(seat.device).collect(),
    }
}

/// `own` is the index of the seat's turns.
fn by_turns(seat: &Seat, own: usize, turns: &[Turns]) -> Contention {
    let ran = Track::union(turns[own].ran.iter().copied());
    let claimed = if is_time_sliced(seat) { &turns[own].claimed[..] } else { &[] };
    let others = turns.iter().enumerate().filter(|&(other, _)| other != own);
    let taken = on_own_clock(seat, others.flat_map(|(_, turns)| turns.claimed.iter().copied()));
    Contention {
        preempted: on_own_clock(seat, parts(claimed.iter().copied(), &ran, false)).collect(),
        taken: taken.chain(switched_out(seat.device)).collect(),
    }
}

fn on_own_clock(seat: &Seat, times: impl IntoIterator<Item = Interval>) -> impl Iterator<Item = Interval> {
    let own = |at: Ns| at.saturating_sub(seat.offset);
    times.into_iter().map(move |time| Interval::new(own(time.start), own(time.end)))
}

/// The simulator runs all processes at once, unless its device's name says otherwise.
fn is_time_sliced(seat: &Seat) -> bool {
    !seat.timeline.origin.simulated
        || seat.device.name.as_ref().is_some_and(|name| name.contains("time-sliced"))
}

/// The times between a process's turns.
fn switched_out(device: &Device) -> impl Iterator<Item = Interval> {
    device.resident.windows(2).map(|turns| Interval::new(turns[0].end, turns[1].start))
}

/// A warning for each device on which NVML showed processes that none of the timelines has.
pub(crate) fn strangers(job: &[&Timeline], neighbours: &[&Timeline]) -> Vec<String> {
    let known: BTreeSet<i64> = job
        .iter()
        .chain(neighbours)
        .flat_map(|timeline| &timeline.processes)
        .map(|process| process.pid)
        .collect();
    let mut warnings = Vec::new();
    for timeline in job {
        let uuids: BTreeSet<&str> =
            timeline.devices.iter().filter_map(|device| device.uuid.as_deref()).collect();
        for uuid in uuids {
            let samples =
                || timeline.gpu_users.iter().filter(|sample| timeline.names.text(sample.uuid) == uuid);
            let pids: BTreeSet<i64> = samples().map(|sample| sample.pid.into()).collect();
            let others: Vec<String> = pids.difference(&known).map(Ns::to_string).collect();
            // In a pid namespace, NVML shows the job's own processes under other numbers.
            let own = timeline.devices.iter().filter(|device| device.uuid.as_deref() == Some(uuid));
            let disguised = if others.len() == pids.len() { own.count() } else { 0 };
            if samples().any(|sample| sample.mps) {
                warnings.push(format!("{uuid} runs under MPS: other processes may slow this job's kernels, by how much is unknown"));
            } else if others.len() > disguised {
                warnings.push(format!(
                    "another process uses {uuid} (NVML shows pid {}), so this job's kernels may be timed with its \
                     slices in them; record it too and name it with --beside",
                    others[..others.len().min(4)].join(", ")
                ));
            }
        }
    }
    warnings
}
