//! What a ledger says of one device over one stretch of time.

use crate::{Interval, Ns, Timestamp};
use serde::{Deserialize, Serialize};

/// Enough to find a tenant's processes, and few enough that one which starts thousands stays small.
const MOST_PIDS: usize = 64;

/// A whole GPU or a MIG instance.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub name: String,
    pub host: String,
    pub memory_bytes: Option<u64>,
    /// The UUID of the card that a MIG instance is part of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub card: Option<String>,
    /// How much of its card a MIG instance is, by memory.
    pub fraction: Option<f64>,
    pub simulated: bool,
}

/// The tenants' `busy_ns`, `idle_ns` and [`Record::unobserved_ns`] sum to the stretch.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub gpu: Gpu,
    /// Since the Unix epoch.
    pub start_ns: i64,
    pub end_ns: i64,
    #[serde(default, skip_serializing_if = "ClockSteps::is_none")]
    pub clock: ClockSteps,
    pub idle_ns: Ns,
    /// Whether cost follows the tenants' `share_ns`, not their `busy_ns`.
    pub billed_by_holding: bool,
    /// Of the whole card.
    pub price_per_hour: Option<f64>,
    pub dropped_samples: u64,
    pub notes: Vec<String>,
    /// Sorted by name.
    pub tenants: Vec<Tenancy>,
}

/// How the wall clock was set during the watch. Each field is the date that it showed until then.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockSteps {
    /// In the record after the step. The dates that were skipped never were, and are no gap.
    pub set_forward_from: Option<i64>,
    /// In each record until the clock has caught up. Its dates come round again, but its time is new.
    pub set_back_from: Option<i64>,
}

impl ClockSteps {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Tenancy {
    pub name: String,
    pub pids: Vec<u32>,
    pub method: Method,
    /// For how long it held any part of the device.
    pub held_ns: Ns,
    /// That time, weighted by its part.
    pub share_ns: Ns,
    /// Zero, and unknown, with [`Method::Holding`].
    pub busy_ns: Ns,
    pub peak_memory_bytes: Option<u64>,
}

/// How a tenant's use was measured.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Method {
    ContextSwitches,
    KernelBoundaries,
    Nvml,
    Gpm,
    /// It was not.
    #[default]
    Holding,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::ContextSwitches => "context_switches",
            Self::KernelBoundaries => "kernel_boundaries",
            Self::Nvml => "nvml",
            Self::Gpm => "gpm",
            Self::Holding => "holding",
        }
    }
}

impl Record {
    pub fn time(&self) -> Interval {
        Interval::new(Timestamp::from_ns(self.start_ns), Timestamp::from_ns(self.end_ns))
    }

    pub fn unobserved_ns(&self) -> Ns {
        self.time().len() - self.idle_ns - self.tenants.iter().map(|tenant| tenant.busy_ns).sum::<Ns>()
    }

    /// Takes in the record that directly follows, if it was measured and is billed alike.
    pub fn absorb(&mut self, next: &Self) -> bool {
        let place =
            |tenants: &[Tenancy], name: &str| tenants.binary_search_by(|known| known.name.as_str().cmp(name));
        let same_method = |tenant: &Tenancy| {
            place(&self.tenants, &tenant.name).ok().is_none_or(|at| self.tenants[at].method == tenant.method)
        };
        let alike = self.end_ns == next.start_ns
            && next.clock == ClockSteps { set_forward_from: None, ..self.clock }
            && (&self.gpu, self.billed_by_holding, self.price_per_hour)
                == (&next.gpu, next.billed_by_holding, next.price_per_hour)
            && next.tenants.iter().all(same_method);
        if !alike {
            return false;
        }
        self.end_ns = next.end_ns;
        self.idle_ns += next.idle_ns;
        self.dropped_samples = self.dropped_samples.saturating_add(next.dropped_samples);
        for note in &next.notes {
            if !self.notes.contains(note) {
                self.notes.push(note.clone());
            }
        }
        for tenant in &next.tenants {
            match place(&self.tenants, &tenant.name) {
                Ok(at) => self.tenants[at].absorb(tenant),
                Err(at) => self.tenants.insert(at, tenant.clone()),
            }
        }
        true
    }

    /// Whether its figures can all be true, so that sums of them neither overflow nor go below zero.
    pub(super) fn is_possible(&self) -> bool {
        if !(0 <= self.start_ns && self.start_ns < self.end_ns && self.end_ns <= Interval::LIMIT) {
            return false;
        }
        let (wall, take) =
            (self.time().len(), |left: Ns, time: Ns| (0..=left).contains(&time).then(|| left - time));
        self.tenants.iter().map(|tenant| tenant.busy_ns).chain([self.idle_ns]).try_fold(wall, take).is_some()
            && self.tenants.iter().map(|tenant| tenant.share_ns).try_fold(wall, take).is_some()
            && self.tenants.iter().all(|tenant| (0..=wall).contains(&tenant.held_ns))
            && self.tenants.iter().all(|tenant| tenant.method != Method::Holding || tenant.busy_ns == 0)
            && self.clock.set_forward_from.is_none_or(|from| (0..self.start_ns).contains(&from))
            && self.clock.set_back_from.is_none_or(|from| (0..=Interval::LIMIT).contains(&from))
            && self.tenants.is_sorted_by(|a, b| a.name < b.name)
            && self.price_per_hour.is_none_or(|price| (0.0..=Self::HIGHEST_PRICE).contains(&price))
            && self.gpu.fraction.is_none_or(|fraction| (0.0..=1.0).contains(&fraction))
    }

    /// High enough for any currency, and low enough that cents stay exact.
    pub const HIGHEST_PRICE: f64 = 1e9;
}

impl Tenancy {
    /// Adds another stretch of the same tenant.
    pub fn absorb(&mut self, other: &Self) {
        self.held_ns += other.held_ns;
        self.share_ns += other.share_ns;
        self.busy_ns += other.busy_ns;
        self.peak_memory_bytes = self.peak_memory_bytes.max(other.peak_memory_bytes);
        other.pids.iter().for_each(|&pid| self.add_pid(pid));
    }

    pub fn add_pid(&mut self, pid: u32) {
        if let (Err(at), true) = (self.pids.binary_search(&pid), self.pids.len() < MOST_PIDS) {
            self.pids.insert(at, pid);
        }
    }
}
