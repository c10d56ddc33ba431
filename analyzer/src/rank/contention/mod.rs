//! What neighbours on the same GPU cost a job.

pub(crate) mod tenants;
mod time_slices;

use crate::base::intervals::IntervalMap;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use stepscope_traces::Interval;
use stepscope_traces::{Device, Timeline, Timestamp};
use tenants::{Tenant, tenants, time_slices_of};
use time_slices::{TimeSlices, parts};

/// One process's dealings with its neighbours, on its own timeline's clock.
#[derive(Default)]
pub(crate) struct Contention {
    /// When its kernels were under way, but another process had the device.
    pub preempted: Vec<Interval>,
    /// When others had the device, whether or not it had work under way.
    pub taken: Vec<Interval>,
}

/// The contention of every device of a job.
pub(crate) struct CoTenants(FxHashMap<usize, Contention>);

impl CoTenants {
    /// `timelines` are the job's and its neighbours', over the same time.
    pub fn new<'a>(timelines: impl Iterator<Item = &'a Timeline>) -> Self {
        let mut all = Vec::new();
        for tenants in tenants(timelines).values() {
            match &tenants[..] {
                [alone] if !alone.is_under_mps() => all.push((alone.device, by_switches(alone))),
                _ => {
                    let slices = time_slices_of(tenants).unwrap_or_default();
                    all.extend(
                        (0..slices.len())
                            .map(|own| (tenants[own].device, by_turns(&tenants[own], own, &slices))),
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
fn by_switches(tenant: &Tenant) -> Contention {
    let contender = tenant.contender();
    let resident = is_time_sliced(tenant).then(|| contender.resident()).flatten();
    let preempted = resident.and_then(|resident| {
        let outside = parts(contender.claimed(), &resident, false);
        (!outside.is_empty() && contender.agrees_with(&resident)).then_some(outside)
    });
    Contention {
        preempted: on_own_clock(tenant, preempted.unwrap_or_default()).collect(),
        taken: switched_out(tenant.device).collect(),
    }
}

/// `own` is the index of the tenant's turns.
fn by_turns(tenant: &Tenant, own: usize, slices: &[TimeSlices]) -> Contention {
    let ran = IntervalMap::union(slices[own].ran.iter().copied());
    let claimed = if is_time_sliced(tenant) { &slices[own].claimed[..] } else { &[] };
    let others = slices.iter().enumerate().filter(|&(other, _)| other != own);
    let taken = on_own_clock(tenant, others.flat_map(|(_, slices)| slices.claimed.iter().copied()));
    Contention {
        preempted: on_own_clock(tenant, parts(claimed.iter().copied(), &ran, false)).collect(),
        taken: taken.chain(switched_out(tenant.device)).collect(),
    }
}

fn on_own_clock(
    tenant: &Tenant,
    times: impl IntoIterator<Item = Interval>,
) -> impl Iterator<Item = Interval> {
    let own = |at: Timestamp| at.saturating_sub(tenant.offset);
    times.into_iter().map(move |time| Interval::new(own(time.start), own(time.end)))
}

/// The simulator runs all processes at once, unless its device's name says otherwise.
fn is_time_sliced(tenant: &Tenant) -> bool {
    !tenant.timeline.origin.simulated
        || tenant.device.name.as_ref().is_some_and(|name| name.contains("time-sliced"))
}

/// The times between a process's turns.
fn switched_out(device: &Device) -> impl Iterator<Item = Interval> {
    device.resident.windows(2).map(|slices| Interval::new(slices[0].end, slices[1].start))
}

/// A warning for each device on which NVML showed processes that none of the timelines has.
pub(crate) fn unrecorded_processes(job: &[&Timeline], neighbours: &[&Timeline]) -> Vec<String> {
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
            let others: Vec<String> = pids.difference(&known).map(i64::to_string).collect();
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
