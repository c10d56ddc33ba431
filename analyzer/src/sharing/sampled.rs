//! Shares from one reading of NVML.

use super::{MPS_NOTE, fit_within, scaled};
use std::collections::BTreeMap;
use stepscope_traces::Ns;
use stepscope_traces::ledger::{Method, Record, Tenancy};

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

/// Fills in the tenants, the idle time and the way of billing of a `record` that has its times.
pub fn apportion(sample: &Sample, record: &mut Record) {
    let wall = record.time().len();
    let part = |percent: f64| ((wall as f64 * percent / 100.0) as Ns).clamp(0, wall);
    let busy = sample.busy_percent.map(part);
    let measured = sample.per_process && !sample.mps && busy.is_some();
    let method = if measured { Method::Nvml } else { Method::Holding };
    let blank = |name: &str| Tenancy { name: name.into(), method, held_ns: wall, ..Tenancy::default() };

    let mut tenants = Tenants::new();
    for user in &sample.users {
        let tenant = tenants.entry(user.tenant).or_insert_with(|| blank(user.tenant));
        tenant.add_pid(user.pid);
        match user.busy_percent {
            Some(percent) if measured => tenant.busy_ns += part(percent),
            _ => tenant.method = Method::Holding,
        }
        if let Some(bytes) = user.memory_bytes {
            tenant.peak_memory_bytes = Some(bytes.saturating_add(tenant.peak_memory_bytes.unwrap_or(0)));
        }
    }
    tenants
        .values_mut()
        .filter(|tenant| tenant.method == Method::Holding)
        .for_each(|tenant| tenant.busy_ns = 0);
    fit_within(busy.unwrap_or(0), tenants.values_mut().map(|tenant| &mut tenant.busy_ns));
    match &sample.allocations {
        Some(allocations) => {
            for &name in allocations.holders.iter().flat_map(|holder| &holder.tenants) {
                tenants.entry(name).or_insert_with(|| match sample.has_unknown_users {
                    true => Tenancy { method: Method::Holding, ..blank(name) },
                    false => Tenancy { peak_memory_bytes: Some(0), ..blank(name) },
                });
            }
            share_by_replicas(allocations, wall, &mut tenants);
        }
        None => {
            let each = wall / tenants.len().max(1) as Ns;
            tenants.values_mut().for_each(|tenant| tenant.share_ns = each);
        }
    }

    record.idle_ns = busy.map_or(0, |busy| wall - busy);
    record.billed_by_holding = sample.allocations.is_some() || sample.mps || !sample.per_process;
    record.tenants = tenants.into_values().collect();
    if sample.mps {
        record.notes.push(MPS_NOTE.into());
    } else if !sample.per_process {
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
