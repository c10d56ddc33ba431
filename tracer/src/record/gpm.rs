//! NVML's performance counters, which Hopper and later cards have.

use nvml_wrapper::Device;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::{GpmSample, gpm_metrics_get};
use stepscope_traces::recording::event::DeviceSample;

const METRICS: [GpmMetricId; 4] =
    [GpmMetricId::SmUtil, GpmMetricId::SmOccupancy, GpmMetricId::AnyTensorUtil, GpmMetricId::DramBwUtil];

pub struct Counters<'nvml> {
    card: Device<'nvml>,
    /// The id of the GPU instance, if only that part of the card is meant.
    instance: Option<u32>,
    is_supported: bool,
    last: Option<GpmSample<'nvml>>,
}

impl<'nvml> Counters<'nvml> {
    pub fn new(card: Device<'nvml>, instance: Option<u32>) -> Self {
        Self { is_supported: card.gpm_support().unwrap_or(false), card, instance, last: None }
    }

    /// The next reading has nothing to be compared with.
    pub fn pause(&mut self) {
        self.last = None;
    }

    /// Adds the means since the last call, which NVML wants over 100 ms ago.
    pub fn add_to(&mut self, sample: DeviceSample) -> DeviceSample {
        let take = || self.instance.map_or_else(|| self.card.gpm_sample(), |id| self.card.gpm_mig_sample(id));
        let now = self.is_supported.then(take).and_then(Result::ok);
        let before = std::mem::replace(&mut self.last, now);
        let pair = before.as_ref().zip(self.last.as_ref());
        let metrics =
            pair.and_then(|(before, now)| gpm_metrics_get(self.card.nvml(), before, now, &METRICS).ok());
        let percent = |index: usize| {
            let value = metrics.as_ref()?.get(index)?.as_ref().ok()?.value.round();
            (0.0..=100.0).contains(&value).then_some(value as u32)
        };
        DeviceSample {
            sm_activity_percent: percent(0),
            occupancy_percent: percent(1),
            tensor_percent: percent(2),
            memory_bandwidth_percent: percent(3),
            ..sample
        }
    }
}
