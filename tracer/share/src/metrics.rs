//! Counters in Prometheus's text format, with dcgm-exporter's labels for the device and the pod.

use crate::options::Options;
use crate::tenant::Tenant;
use crate::time::nanoseconds;
use crate::watcher::Entry;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::{Duration, Instant};
use stepscope_traces::Ns;
use stepscope_traces::ledger::{Method, Record, Tenancy};

const HOUR: f64 = 3600.0;
/// How late an interval may be before the service counts as stuck.
const PATIENCE: Duration = Duration::from_secs(30);

/// A metric's name, its help, and its value in one record. Names that end in `_total` are summed.
type Family<T> = (&'static str, &'static str, fn(&Record, &T) -> Option<f64>);

const DEVICE: [Family<()>; 7] = [
    ("gpu_watched_seconds_total", "Time for which the device was watched.", |record, ()| {
        seconds(record.time().len())
    }),
    ("gpu_idle_seconds_total", "Time in which no kernel ran.", |record, ()| seconds(record.idle_ns)),
    (
        "gpu_unobserved_seconds_total",
        "Time that is neither idle nor known to be a tenant's.",
        |record, ()| seconds(record.unobserved_ns()),
    ),
    (
        "gpu_unallocated_seconds_total",
        "Time weighted by the part of the device that nobody held.",
        |record, ()| {
            let held: Ns = record.tenants.iter().map(|tenant| tenant.share_ns).sum();
            seconds(if record.billed_by_holding { record.time().len() - held } else { 0 })
        },
    ),
    ("gpu_dropped_samples_total", "Samples that were impossible or of no known process.", |record, ()| {
        Some(record.dropped_samples as f64)
    }),
    ("gpu_cost_total", "What the device cost.", |record, ()| cost(record, record.time().len())),
    ("gpu_tenants", "How many tenants hold the device.", |record, ()| Some(record.tenants.len() as f64)),
];

const TENANT: [Family<Tenancy>; 5] = [
    ("tenant_held_seconds_total", "Time for which the tenant held any part of the device.", |_, tenant| {
        seconds(tenant.held_ns)
    }),
    ("tenant_share_seconds_total", "Time held, weighted by the tenant's part of the device.", |_, tenant| {
        seconds(tenant.share_ns)
    }),
    (
        "tenant_busy_seconds_total",
        "Time in which the tenant's kernels ran. Absent where that is unknown.",
        |_, tenant| seconds(tenant.busy_ns).filter(|_| tenant.method != Method::Holding),
    ),
    ("tenant_cost_total", "What the tenant's holding or use cost, without idle time.", |record, tenant| {
        cost(record, if record.billed_by_holding { tenant.share_ns } else { tenant.busy_ns })
    }),
    ("tenant_memory_bytes", "Device memory that the tenant has.", |_, tenant| {
        tenant.peak_memory_bytes.map(|bytes| bytes as f64)
    }),
];

fn seconds(time: Ns) -> Option<f64> {
    Some(time as f64 / 1e9)
}

fn cost(record: &Record, time: Ns) -> Option<f64> {
    Some(record.price_per_hour? * record.gpu.fraction.unwrap_or(1.0) * seconds(time)? / HOUR)
}

struct Series<const N: usize> {
    labels: String,
    values: [Option<f64>; N],
    seen: Ns,
}

impl<const N: usize> Series<N> {
    fn new(labels: String) -> Self {
        Self { labels, values: [None; N], seen: 0 }
    }

    fn update<T>(&mut self, families: &[Family<T>; N], now: Ns, record: &Record, subject: &T) {
        self.seen = now;
        for ((name, _, value), held) in families.iter().zip(&mut self.values) {
            let value = value(record, subject);
            *held = if is_counter(name) {
                value.map(|value| value + held.unwrap_or(0.0)).or(*held)
            } else {
                value
            };
        }
    }
}

fn is_counter(name: &str) -> bool {
    name.ends_with("_total")
}

struct Device {
    own: Series<{ DEVICE.len() }>,
    tenants: BTreeMap<String, Series<{ TENANT.len() }>>,
}

pub(crate) struct Metrics {
    devices: BTreeMap<String, Device>,
    problems: usize,
    updated: Instant,
    now: Ns,
    interval: Duration,
    expire_after: Ns,
}

impl Metrics {
    pub fn new(options: &Options) -> Self {
        let (interval, expire_after) = (options.interval, nanoseconds(options.expire_after));
        Self {
            devices: BTreeMap::new(),
            problems: 0,
            updated: Instant::now(),
            now: 0,
            interval,
            expire_after,
        }
    }

    pub fn update(&mut self, now: Ns, entries: &[Entry], problems: usize) {
        (self.problems, self.updated, self.now) = (problems, Instant::now(), now);
        for entry @ Entry { record, .. } in entries {
            let new = || Device { own: Series::new(device_labels(entry)), tenants: BTreeMap::new() };
            let Device { own, tenants } = self.devices.entry(record.gpu.uuid.clone()).or_insert_with(new);
            own.update(&DEVICE, now, record, &());
            for tenancy in &record.tenants {
                let tenant = || entry.tenants.iter().find(|tenant| tenant.name == tenancy.name);
                let new = || {
                    Series::new(tenant().map(|tenant| tenant_labels(&own.labels, tenant)).unwrap_or_default())
                };
                tenants.entry(tenancy.name.clone()).or_insert_with(new).update(&TENANT, now, record, tenancy);
            }
        }
        let is_recent = |seen: Ns| now - seen <= self.expire_after;
        self.devices.retain(|_, device| is_recent(device.own.seen));
        self.devices
            .values_mut()
            .for_each(|device| device.tenants.retain(|_, series| is_recent(series.seen)));
    }

    /// Whether intervals still end. A GPU that fails does not count against it: a restart would not help.
    pub fn is_healthy(&self) -> bool {
        self.updated.elapsed() < self.interval * 2 + PATIENCE
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        self.write(&mut text, &DEVICE, self.devices.values().map(|device| &device.own));
        self.write(&mut text, &TENANT, self.devices.values().flat_map(|device| device.tenants.values()));
        heading(
            &mut text,
            "share_problems",
            "How many of NVML, the kubelet, Slurm and the ledger failed in the last interval.",
        );
        text + &format!("stepscope_share_problems {}\n", self.problems)
    }

    fn write<'a, T, const N: usize>(
        &self,
        text: &mut String,
        families: &[Family<T>; N],
        all: impl Iterator<Item = &'a Series<N>> + Clone,
    ) {
        for (index, (name, help, _)) in families.iter().enumerate() {
            heading(text, name, help);
            // A counter stays until it expires, so that its last value is scraped.
            for series in all.clone().filter(|series| is_counter(name) || series.seen == self.now) {
                if let Some(value) = series.values[index] {
                    let _ = writeln!(text, "stepscope_{name}{{{}}} {value}", series.labels);
                }
            }
        }
    }
}

fn heading(text: &mut String, name: &str, help: &str) {
    let kind = if is_counter(name) { "counter" } else { "gauge" };
    let _ = writeln!(text, "# HELP stepscope_{name} {help}\n# TYPE stepscope_{name} {kind}");
}

fn device_labels(Entry { record, card, .. }: &Entry) -> String {
    let instance = card.mig_instance.map(|id| id.to_string()).unwrap_or_default();
    labels(&[
        ("gpu", &card.index.to_string()),
        ("UUID", &card.uuid),
        ("GPU_I_ID", &instance),
        ("mig_uuid", if instance.is_empty() { "" } else { &record.gpu.uuid }),
        // dcgm-exporter changed from the first spelling to the second.
        ("Hostname", &record.gpu.host),
        ("hostname", &record.gpu.host),
        ("simulated", if record.gpu.simulated { "true" } else { "" }),
    ])
}

fn tenant_labels(device: &str, Tenant { name, namespace, pod, container }: &Tenant) -> String {
    format!(
        "{device},{}",
        labels(&[("tenant", name), ("namespace", namespace), ("pod", pod), ("container", container)])
    )
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let label = |(name, value): &(&str, &str)| {
        format!("{name}=\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
    };
    pairs.iter().filter(|(_, value)| !value.is_empty()).map(label).collect::<Vec<_>>().join(",")
}
