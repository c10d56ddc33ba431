//! Shares from one reading of NVML.

use super::{MPS_NOTE, fit_within, scaled};
use crate::base::intervals::IntervalMap;
use std::collections::BTreeMap;
use stepscope_traces::ledger::{Gpu, Method, Record, Tenancy};
use stepscope_traces::{Interval, Ns};

/// What was seen of one device over one interval.
#[derive(Debug, Default, Clone)]
pub struct Sample<'a> {
    /// `None` where NVML gave no possible figure.
    pub busy_percent: Option<f64>,
    /// Whether NVML has figures for processes.
    pub per_process: bool,
    pub mps: bool,
    pub users: Vec<User<'a>>,
    /// Whether it has processes that may be any holder's.
    pub has_unknown_users: bool,
    /// `None` where no scheduler hands the device out.
    pub allocations: Option<Allocations<'a>>,
}

/// A process that has the device open.
#[derive(Debug, Clone)]
pub struct User<'a> {
    pub tenant: &'a str,
    pub pid: u32,
    /// The part of the interval in which it was seen there.
    pub present: Interval,
    /// `None` where all its samples were impossible.
    pub busy_percent: Option<f64>,
    pub memory_bytes: Option<u64>,
}

#[derive(Debug, Default, Clone)]
pub struct Allocations<'a> {
    /// How many parts the device is handed out in.
    pub replicas: u32,
    pub holders: Vec<Holder<'a>>,
}

#[derive(Debug, Clone)]
pub struct Holder<'a> {
    /// Those who share the allocation equally.
    pub tenants: Vec<&'a str>,
    pub replicas: u32,
}

type Tenants<'a> = BTreeMap<&'a str, Tenancy>;

impl Sample<'_> {
    fn method(&self, gpu: &Gpu) -> Method {
        let has_one_tenant =
            !self.has_unknown_users && self.users.windows(2).all(|two| two[0].tenant == two[1].tenant);
        match self.busy_percent {
            Some(_) if self.mps => Method::Holding,
            Some(_) if self.per_process => Method::Nvml,
            // A MIG instance's counters are of all that ran on it.
            Some(_) if gpu.card.is_some() && has_one_tenant => Method::Gpm,
            _ => Method::Holding,
        }
    }
}

/// The most that processes which were there at the same time had.
fn peak_memory(users: &[&User]) -> Option<u64> {
    let beside = |first: &&User| {
        let together = users.iter().filter(|user| user.present.contains(first.present.start));
        together.filter_map(|user| user.memory_bytes).reduce(u64::saturating_add)
    };
    users.iter().filter_map(beside).max()
}

/// Fills in the tenants, the idle time and the way of billing of a `record` that has its times.
pub fn apportion(sample: &Sample, record: &mut Record) {
    let (time, wall) = (record.time(), record.time().len());
    let part = |percent: f64| ((wall as f64 * percent / 100.0) as Ns).clamp(0, wall);
    let busy = sample.busy_percent.map(part);
    let method = sample.method(&record.gpu);
    let blank = |name: &str| Tenancy { name: name.into(), method, ..Tenancy::default() };

    let mut tenants = Tenants::new();
    for user in &sample.users {
        let tenant = tenants.entry(user.tenant).or_insert_with(|| blank(user.tenant));
        tenant.add_pid(user.pid);
        match (method, user.busy_percent) {
            (Method::Nvml, Some(percent)) => tenant.busy_ns += part(percent),
            (Method::Gpm, _) => tenant.busy_ns = wall,
            _ => tenant.method = Method::Holding,
        }
    }
    tenants
        .values_mut()
        .filter(|tenant| tenant.method == Method::Holding)
        .for_each(|tenant| tenant.busy_ns = 0);
    fit_within(busy.unwrap_or(0), tenants.values_mut().map(|tenant| &mut tenant.busy_ns));
    for (&name, tenant) in &mut tenants {
        let users: Vec<&User> = sample.users.iter().filter(|user| user.tenant == name).collect();
        let present =
            IntervalMap::union(users.iter().map(|user| user.present).filter(|time| !time.is_empty()));
        tenant.held_ns = present.covered(time).max(tenant.busy_ns);
        tenant.peak_memory_bytes = peak_memory(&users);
    }
    tenants.retain(|_, tenant| tenant.held_ns > 0);
    match &sample.allocations {
        Some(allocations) => {
            for &name in allocations.holders.iter().flat_map(|holder| &holder.tenants) {
                let tenant = tenants.entry(name).or_insert_with(|| match sample.has_unknown_users {
                    true => Tenancy { method: Method::Holding, ..blank(name) },
                    false => Tenancy { peak_memory_bytes: Some(0), ..blank(name) },
                });
                tenant.held_ns = wall;
            }
            share_by_replicas(allocations, wall, &mut tenants);
        }
        None => {
            let held =
                tenants.values().map(|tenant| i128::from(tenant.held_ns)).sum::<i128>().max(wall.into());
            tenants.values_mut().for_each(|tenant| tenant.share_ns = scaled(wall, tenant.held_ns, held));
        }
    }

    record.idle_ns = busy.map_or(0, |busy| wall - busy);
    record.billed_by_holding = sample.allocations.is_some() || sample.mps || !sample.per_process;
    record.tenants = tenants.into_values().collect();
    if sample.mps {
        record.notes.push(MPS_NOTE.into());
    } else if !sample.per_process && method != Method::Gpm {
        record
            .notes
            .push("NVML has no per-process figure here, so only holding and memory are reported".into());
    }
}

/// One who uses the device with no allocation gets as much of the unallocated part as it used.
fn share_by_replicas<'a>(allocations: &Allocations<'a>, wall: Ns, tenants: &mut Tenants<'a>) {
    let held: Ns = allocations.holders.iter().map(|holder| Ns::from(holder.replicas)).sum();
    let replicas = held.max(allocations.replicas.into());
    let mut free = wall;
    for holder in &allocations.holders {
        let each = scaled(wall, holder.replicas.into(), replicas) / holder.tenants.len().max(1) as Ns;
        for name in &holder.tenants {
            tenants.entry(name).and_modify(|tenant| tenant.share_ns += each);
            free -= each;
        }
    }
    let outsiders = tenants.values_mut().filter(|tenant| tenant.share_ns == 0);
    fit_within(
        free,
        outsiders.map(|tenant| {
            tenant.share_ns = tenant.busy_ns;
            &mut tenant.share_ns
        }),
    );
}
