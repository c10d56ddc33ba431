//! The busy time of MIG instances, which only the performance counters of Hopper and later cards give.

use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlGpmSample_t;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// NVML wants two samples to be further apart than this.
const SHORTEST_SPAN: Duration = Duration::from_millis(100);

struct Meter {
    /// A bare handle, since a `GpmSample` would borrow the NVML that lies beside it.
    sample: nvmlGpmSample_t,
    taken: Instant,
    busy_percent: Option<f64>,
}

/// The latest sample of each instance, by its UUID. Every call must be given the same NVML.
#[derive(Default)]
pub(super) struct Meters(BTreeMap<String, Meter>);

impl Meters {
    /// For how much of the time since the last call some kernel ran on the `card`'s GPU instance `id`.
    pub fn busy_percent(&mut self, card: &Device, id: u32, uuid: &str) -> Option<f64> {
        if let Some(meter) = self.0.get(uuid).filter(|meter| meter.taken.elapsed() <= SHORTEST_SPAN) {
            return meter.busy_percent;
        }
        let nvml = card.nvml();
        let before = self.0.remove(uuid).map(|meter| meter.into_sample(nvml));
        let now = card.gpm_support().unwrap_or(false).then(|| card.gpm_mig_sample(id).ok())??;
        let metrics =
            before.and_then(|before| gpm_metrics_get(nvml, &before, &now, &[GpmMetricId::GraphicsUtil]).ok());
        let busy_percent = metrics
            .and_then(|metrics| Some(metrics.first()?.as_ref().ok()?.value))
            .filter(|percent| (0.0..=100.0).contains(percent));
        self.0.insert(uuid.into(), Meter { sample: now.into_handle(), taken: Instant::now(), busy_percent });
        busy_percent
    }

    /// Frees the samples of the other instances.
    pub fn retain(&mut self, nvml: &Nvml, keeps: impl Fn(&str) -> bool) {
        self.0.extract_if(.., |uuid, _| !keeps(uuid)).for_each(|(_, meter)| drop(meter.into_sample(nvml)));
    }
}

impl Meter {
    fn into_sample(self, nvml: &Nvml) -> GpmSample<'_> {
        // SAFETY: this NVML made the sample, and the meter, which is consumed, was its only owner.
        unsafe { GpmSample::from_handle(nvml, self.sample) }
    }
}
