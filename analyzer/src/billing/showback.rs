//! The statement of a period: usage, and costs that add up to the cent.

use super::tally::{Billing, DeviceSum, HOUR, Tally, TenantSum};
use crate::base::intervals::{IntervalMap, hull};
use crate::catalog::gpus::GpuSpec;
use serde::{Serialize, Serializer};
use std::collections::BTreeMap;
use stepscope_traces::{Interval, Ns, Timestamp};

/// A smaller profile must leave this much more memory and compute than the tenant's peaks.
const HEADROOM: f64 = 1.1;
/// A tenant's average use is unknown if unobserved time could add more than this to it.
const MOST_DOUBT: f64 = 0.05;
/// A profile is suggested only if its use is known for this much of the time that it held the device…
const LEAST_MEASURED: f64 = 0.9;
/// …and if it stayed throughout or this long: readings blur when it came and went.
const SHORTEST_STAY: Ns = 3_000_000_000;

#[derive(Debug, Serialize)]
pub struct Showback {
    schema: u32,
    pub(crate) simulated: bool,
    pub(crate) warnings: Vec<String>,
    pub(crate) devices: Vec<DeviceLine>,
    /// Each tenant over all devices.
    pub(crate) tenants: Vec<TenantTotal>,
    pub(crate) cost: Option<Cents>,
}

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Cents(pub i64);

#[derive(Debug, Serialize)]
pub(crate) struct DeviceLine {
    pub uuid: String,
    pub name: String,
    pub host: String,
    pub start_ns: i64,
    pub end_ns: i64,
    pub wall_ns: Ns,
    pub idle_ns: Ns,
    pub unobserved_ns: Ns,
    pub unallocated_ns: Ns,
    pub dropped_samples: u64,
    pub cost: Option<Cents>,
    pub idle_cost: Option<Cents>,
    pub unallocated_cost: Option<Cents>,
    pub unobserved_cost: Option<Cents>,
    pub notes: Vec<String>,
    pub tenants: Vec<TenantLine>,
}

#[derive(Debug, Serialize)]
pub(crate) struct TenantLine {
    pub name: String,
    pub pids: Vec<u32>,
    pub method: String,
    pub held_ns: Ns,
    pub share_ns: Ns,
    pub busy_ns: Option<Ns>,
    pub gpu_hours_held: f64,
    pub average_use: Option<f64>,
    pub idle_gpu_hours: Option<f64>,
    pub peak_memory_bytes: Option<u64>,
    pub cost: Option<Cents>,
    pub mig_profile: Option<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct TenantTotal {
    pub name: String,
    pub gpu_hours_held: f64,
    pub gpu_hours_used: Option<f64>,
    pub idle_gpu_hours: Option<f64>,
    pub cost: Option<Cents>,
}

impl Tally {
    pub fn showback(&self) -> Showback {
        Showback::new(self)
    }
}

impl Showback {
    pub(super) fn new(tally: &Tally) -> Self {
        let mut cards = BTreeMap::<&str, Vec<Interval>>::new();
        tally
            .devices
            .values()
            .for_each(|sum| cards.entry(sum.card()).or_default().extend(sum.recorded().chain(sum.crossed())));
        let cards: BTreeMap<_, _> =
            cards.into_iter().map(|(card, times)| (card, IntervalMap::union(times))).collect();
        let line = |sum: &DeviceSum| DeviceLine::new(sum, &cards[sum.card()], &tally.billing);
        let mut devices: Vec<_> = tally.devices.values().filter_map(line).collect();
        devices.sort_by(|a, b| a.host.cmp(&b.host));
        let mut by_name = BTreeMap::<&str, Vec<_>>::new();
        for (device, line) in
            devices.iter().flat_map(|device| device.tenants.iter().map(move |line| (device, line)))
        {
            let fraction = tally.devices[&device.uuid].gpu.fraction.unwrap_or(1.0);
            by_name.entry(&line.name).or_default().push((fraction, line));
        }
        Self {
            schema: 1,
            simulated: devices.iter().any(|device| tally.devices[&device.uuid].gpu.simulated),
            warnings: tally.warnings.clone(),
            tenants: by_name.into_iter().map(|(name, lines)| TenantTotal::new(name, &lines)).collect(),
            cost: total(devices.iter().map(|device| device.cost)).filter(|_| !devices.is_empty()),
            devices,
        }
    }
}

impl DeviceLine {
    /// `watched` is when any device of its card has a record. `None` if it has no time in the period.
    fn new(sum: &DeviceSum, watched: &IntervalMap, billing: &Billing) -> Option<Self> {
        let in_period = |time: Interval| time.intersection(billing.period());
        let recorded = || sum.recorded().filter_map(in_period);
        let missed = || sum.recorded().filter_map(|time| gap_at(time.end, watched)).filter_map(in_period);
        let span = hull(recorded().chain(missed()))?;
        let gaps: Ns = missed().map(Interval::len).sum();
        let recorded_ns: Ns = recorded().map(Interval::len).sum();
        let wall_ns = gaps + recorded_ns;
        let cents =
            (!sum.unpriced && sum.price.is_some()).then(|| to_cents(&costs(sum, gaps, billing.spread_idle)));
        let cost = |line: usize| cents.as_ref().map(|cents| cents[line]);
        let card = GpuSpec::find(&sum.gpu.name, sum.gpu.memory_bytes);
        let fraction = sum.gpu.fraction.unwrap_or(1.0);
        let tenant = |(line, (name, tenant)): (usize, (&String, &TenantSum))| {
            let card = card.filter(|_| tenant.total.held_ns >= recorded_ns.min(SHORTEST_STAY));
            TenantLine::new(name, tenant, fraction, card, cost(line))
        };
        let mut notes: Vec<String> = sum.notes.iter().cloned().collect();
        if sum.unpriced && sum.price.is_some() {
            notes.push("part of the period has no price: give one with --price-per-hour".into());
        }
        Some(Self {
            uuid: sum.gpu.uuid.clone(),
            name: sum.gpu.name.clone(),
            host: sum.gpu.host.clone(),
            start_ns: span.start.ns(),
            end_ns: span.end.ns(),
            wall_ns,
            idle_ns: sum.idle_ns,
            unobserved_ns: wall_ns
                - sum.idle_ns
                - sum.tenants.values().map(|tenant| tenant.total.busy_ns).sum::<Ns>(),
            unallocated_ns: sum.unallocated_ns,
            dropped_samples: sum.dropped_samples,
            cost: cents.as_ref().and_then(|cents| total(cents.iter().copied().map(Some))),
            idle_cost: cost(0),
            unallocated_cost: cost(1),
            unobserved_cost: cost(2),
            notes,
            tenants: (3..).zip(&sum.tenants).map(tenant).collect(),
        })
    }
}

/// A gap belongs to the devices that were there when it began, so that a card costs the same however often it
/// is partitioned. There is none after the last record: the card may be gone.
fn gap_at(start: Timestamp, watched: &IntervalMap) -> Option<Interval> {
    let (time, recorded) = watched.pieces(Interval::new(start, Timestamp::MAX)).next()?;
    (recorded.is_none() && time.end < Timestamp::MAX).then_some(time)
}

/// Idle, unallocated, unobserved, then each tenant.
fn costs(sum: &DeviceSum, gaps: Ns, spread_idle: bool) -> Vec<f64> {
    let weight: f64 = sum.tenants.values().map(|tenant| tenant.idle_weight).sum();
    let spread = if spread_idle && weight > 0.0 { sum.idle_cost } else { 0.0 };
    let unobserved = sum.unobserved_cost + gaps as f64 / HOUR * sum.price.unwrap_or(0.0);
    let tenants = sum
        .tenants
        .values()
        .map(|tenant| tenant.cost + spread * tenant.idle_weight / weight.max(f64::MIN_POSITIVE));
    [sum.idle_cost - spread, sum.unallocated_cost, unobserved].into_iter().chain(tenants).collect()
}

/// Rounds so that the lines sum to their rounded total: spare cents go to the largest remainders.
fn to_cents(costs: &[f64]) -> Vec<Cents> {
    let exact: Vec<f64> = costs.iter().map(|cost| cost * 100.0).collect();
    let mut cents: Vec<Cents> = exact.iter().map(|&cost| Cents(cost as i64)).collect();
    let spare = exact.iter().map(|cost| cost.fract()).sum::<f64>().round() as usize;
    let mut lines: Vec<usize> = (0..exact.len()).collect();
    lines.sort_by(|&a, &b| exact[b].fract().total_cmp(&exact[a].fract()));
    lines.into_iter().take(spare).for_each(|line| cents[line].0 += 1);
    cents
}

fn total(mut costs: impl Iterator<Item = Option<Cents>>) -> Option<Cents> {
    costs.try_fold(0, |sum: i64, cost| sum.checked_add(cost?.0)).map(Cents)
}

impl TenantLine {
    fn new(name: &str, sum: &TenantSum, fraction: f64, card: Option<&GpuSpec>, cost: Option<Cents>) -> Self {
        let (total, measured) = (&sum.total, sum.measured_ns > 0);
        let is_certain = measured && sum.doubtful_ns as f64 <= MOST_DOUBT * sum.measured_ns as f64;
        let profile = || {
            let is_known = is_certain && sum.measured_ns as f64 >= LEAST_MEASURED * total.held_ns as f64;
            let memory = total.peak_memory_bytes.filter(|_| is_known && total.busy_ns > 0)?;
            card?.smaller_profile((memory as f64 * HEADROOM) as u64, sum.peak_use * HEADROOM)
        };
        Self {
            name: name.into(),
            pids: total.pids.clone(),
            method: sum.methods.iter().map(|method| method.name()).collect::<Vec<_>>().join("+"),
            held_ns: total.held_ns,
            share_ns: total.share_ns,
            busy_ns: (measured || total.busy_ns > 0).then_some(total.busy_ns),
            gpu_hours_held: total.share_ns as f64 / HOUR * fraction,
            average_use: is_certain.then(|| total.busy_ns as f64 / sum.measured_ns as f64),
            idle_gpu_hours: measured.then_some(sum.long_idle_ns as f64 / HOUR * fraction),
            peak_memory_bytes: total.peak_memory_bytes,
            cost,
            mig_profile: profile().map(|profile| profile.to_string()),
        }
    }
}

impl TenantTotal {
    /// Each line comes with the fraction of a card that its device is.
    fn new(name: &str, lines: &[(f64, &TenantLine)]) -> Self {
        Self {
            name: name.into(),
            gpu_hours_held: lines.iter().map(|(_, line)| line.gpu_hours_held).sum(),
            gpu_hours_used: lines
                .iter()
                .map(|(fraction, line)| Some(line.busy_ns? as f64 / HOUR * fraction))
                .sum(),
            idle_gpu_hours: lines.iter().map(|(_, line)| line.idle_gpu_hours).sum(),
            cost: total(lines.iter().map(|(_, line)| line.cost)),
        }
    }
}

impl Serialize for Cents {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0 as f64 / 100.0)
    }
}

impl std::fmt::Display for Cents {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}.{:02}", self.0 / 100, self.0 % 100)
    }
}
