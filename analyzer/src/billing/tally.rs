//! Sums ledger records, counting no instant of a device twice.

use super::scaled;
use std::collections::{BTreeMap, BTreeSet};
use stepscope_traces::ledger::{Gpu, Method, Record, Tenancy};
use stepscope_traces::{Interval, Ns, Timestamp};

pub(crate) const HOUR: f64 = 3.6e12;

#[derive(Debug, Clone)]
pub struct Billing {
    /// Since the Unix epoch.
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// In place of the prices in the records.
    pub price_per_hour: Option<f64>,
    pub spread_idle: bool,
    /// A tenant is idle while it uses less than this fraction of its share…
    pub idle_below: f64,
    /// …and has done so for this long.
    pub idle_after: Ns,
}

impl Default for Billing {
    fn default() -> Self {
        let idle_after = 15 * 60 * 1_000_000_000;
        Self {
            since: None,
            until: None,
            price_per_hour: None,
            spread_idle: false,
            idle_below: 0.15,
            idle_after,
        }
    }
}

impl Billing {
    pub fn period(&self) -> Interval {
        Interval::new(self.since.unwrap_or(Timestamp::ZERO), self.until.unwrap_or(Interval::ALL.end))
    }
}

pub struct Tally {
    pub(super) billing: Billing,
    pub(super) devices: BTreeMap<String, DeviceSum>,
    pub(super) warnings: Vec<String>,
}

#[derive(Default)]
pub(super) struct DeviceSum {
    pub gpu: Gpu,
    /// The end of each stretch that has a record, in the period or not, by its start. Dates that a clock
    /// repeats are kept apart, by where it was set back from.
    counted: BTreeMap<Option<i64>, BTreeMap<Timestamp, Timestamp>>,
    /// The dates that a clock was set across, which are no gap: the start of each stretch by its end.
    crossed: BTreeMap<Timestamp, Timestamp>,
    pub idle_ns: Ns,
    pub unallocated_ns: Ns,
    pub dropped_samples: u64,
    pub notes: BTreeSet<String>,
    pub tenants: BTreeMap<String, TenantSum>,
    /// The price of an hour of this device as the period ends, which gaps are charged at.
    pub price: Option<f64>,
    pub unpriced: bool,
    pub idle_cost: f64,
    pub unallocated_cost: f64,
    pub unobserved_cost: f64,
}

#[derive(Default)]
pub(super) struct TenantSum {
    pub total: Tenancy,
    pub methods: BTreeSet<Method>,
    /// The part of the time held for which its use is known.
    pub measured_ns: Ns,
    /// The busy time within that of which the user is unknown, and may have been this tenant.
    pub doubtful_ns: Ns,
    /// The most of the device that it may have used in any record.
    pub peak_use: f64,
    pub long_idle_ns: Ns,
    idle_run: Interval,
    pub cost: f64,
    /// Its share weighted by price, among the records that have idle cost.
    pub idle_weight: f64,
}

impl Tally {
    pub fn new(billing: Billing) -> Self {
        Self { billing, devices: BTreeMap::new(), warnings: Vec::new() }
    }

    /// Of records that overlap, the first counts. One that lies partly outside the period counts in proportion.
    pub fn add(&mut self, record: &Record) {
        let (device, period) =
            (self.devices.entry(record.gpu.uuid.clone()).or_default(), self.billing.period());
        let price = self.billing.price_per_hour.or(record.price_per_hour);
        let price = price.map(|price| price * record.gpu.fraction.unwrap_or(1.0));
        if device.gpu != record.gpu {
            device.gpu = record.gpu.clone();
        }
        let forward = record.clock.set_forward_from.map(|from| (from, record.start_ns));
        let back = record.clock.set_back_from.map(|from| (record.start_ns, from));
        for (start, end) in forward.into_iter().chain(back).filter(|(start, end)| start < end) {
            let [start, end] = [start, end].map(Timestamp::from_ns);
            let known = device.crossed.entry(end).or_insert(start);
            *known = start.min(*known);
        }
        for fresh in claim(device.counted.entry(record.clock.set_back_from).or_default(), record.time()) {
            if fresh.start < period.end {
                device.price = price.or(device.price);
            }
            if let Some(time) = fresh.intersection(period) {
                device.add(record, time, price, &self.billing);
            }
        }
    }

    pub fn warn(&mut self, warning: String) {
        self.warnings.push(warning);
    }
}

/// Marks `time` as counted, and gives the parts of it that were not.
fn claim(counted: &mut BTreeMap<Timestamp, Timestamp>, time: Interval) -> Vec<Interval> {
    let (mut fresh, mut merged, mut until) = (Vec::new(), time, time.end);
    while let Some((&start, &end)) =
        counted.range(..=time.end).next_back().filter(|&(_, &end)| end >= time.start)
    {
        counted.remove(&start);
        merged = merged.hull(Interval::new(start, end));
        fresh.push(Interval::new(end, until));
        until = start;
    }
    fresh.push(Interval::new(time.start, until));
    counted.insert(merged.start, merged.end);
    fresh.into_iter().rev().filter(|part| !part.is_empty()).collect()
}

impl DeviceSum {
    pub fn recorded(&self) -> impl Iterator<Item = Interval> {
        self.counted.values().flatten().map(|(&start, &end)| Interval::new(start, end))
    }

    pub fn crossed(&self) -> impl Iterator<Item = Interval> {
        self.crossed.iter().map(|(&end, &start)| Interval::new(start, end))
    }

    pub fn card(&self) -> &str {
        self.gpu.card.as_ref().unwrap_or(&self.gpu.uuid)
    }

    fn add(&mut self, record: &Record, time: Interval, price: Option<f64>, billing: &Billing) {
        let part = |amount: Ns| scaled(amount, time.len(), record.time().len());
        let rate = price.unwrap_or(0.0) / HOUR;
        self.unpriced |= price.is_none();
        self.idle_ns += part(record.idle_ns);
        self.dropped_samples = self.dropped_samples.saturating_add(record.dropped_samples);
        self.notes.extend(record.notes.iter().cloned());

        // A tenant whose use is unknown explains the busy time that is nobody's. Otherwise it may be anyone's.
        let is_explained = record.tenants.iter().any(|tenant| tenant.method == Method::Holding);
        let doubtful_ns = if is_explained { 0 } else { part(record.unobserved_ns()) };
        let mut unbilled = time.len();
        for tenant in &record.tenants {
            if !self.tenants.contains_key(&tenant.name) {
                self.tenants.insert(tenant.name.clone(), TenantSum::default());
            }
            let Some(sum) = self.tenants.get_mut(&tenant.name) else { continue };
            sum.add(tenant, time, doubtful_ns, &part, billing);
            let billed = part(if record.billed_by_holding { tenant.share_ns } else { tenant.busy_ns });
            sum.cost += billed as f64 * rate;
            unbilled -= billed;
            if !record.billed_by_holding {
                sum.idle_weight += part(tenant.share_ns) as f64 * rate;
            }
        }
        if record.billed_by_holding {
            self.unallocated_ns += unbilled;
            self.unallocated_cost += unbilled as f64 * rate;
        } else {
            self.idle_cost += part(record.idle_ns) as f64 * rate;
            self.unobserved_cost += (unbilled - part(record.idle_ns)) as f64 * rate;
        }
    }
}

impl TenantSum {
    fn add(
        &mut self,
        tenant: &Tenancy,
        time: Interval,
        doubtful_ns: Ns,
        part: &impl Fn(Ns) -> Ns,
        billing: &Billing,
    ) {
        let (held_ns, share_ns, busy_ns) =
            (part(tenant.held_ns), part(tenant.share_ns), part(tenant.busy_ns));
        let peak_memory_bytes = tenant.peak_memory_bytes;
        self.total.absorb(&Tenancy { held_ns, share_ns, busy_ns, peak_memory_bytes, ..Tenancy::default() });
        tenant.pids.iter().for_each(|&pid| self.total.add_pid(pid));
        self.methods.insert(tenant.method);
        if tenant.method == Method::Holding {
            return;
        }
        self.measured_ns += held_ns;
        let doubtful_ns = doubtful_ns.min(held_ns - busy_ns).max(0);
        self.doubtful_ns += doubtful_ns;
        let most_ns = (busy_ns + doubtful_ns) as f64;
        self.peak_use = self.peak_use.max(most_ns / held_ns.max(1) as f64);
        if most_ns < billing.idle_below * share_ns as f64 {
            let start =
                if self.idle_run.end == time.start { self.idle_run.start } else { time.end - held_ns };
            self.idle_run = Interval::new(start, time.end);
            let beyond = self.idle_run.len().saturating_sub(billing.idle_after).clamp(0, held_ns);
            self.long_idle_ns += scaled(share_ns, beyond, held_ns);
        }
    }
}
