//! Performance counters. No kernel executes, so a setting says what they show while one runs.

use std::ffi::c_char;

use stepscope_sim_core::now;

use crate::{NOT_SUPPORTED, Result, given, sensors};

/// NVML's numbers for SM activity, occupancy, tensor activity and memory bandwidth.
const METRICS: [u32; 4] = [2, 3, 5, 10];
/// The time in which any kernel ran.
const GRAPHICS_UTILISATION: u32 = 1;

#[derive(Default)]
pub struct Sample {
    device: u32,
    at: u64,
}

#[repr(C)]
pub struct Request<'a> {
    version: u32,
    count: u32,
    samples: [Option<&'a Sample>; 2],
    /// As many as the oldest `nvml.h` with counters has room for.
    metrics: [Metric; 98],
}

#[repr(C)]
struct Metric {
    id: u32,
    code: u32,
    value: f64,
    names: [*const c_char; 3],
}

/// The percentages for `METRICS`, if the device has counters.
pub fn while_busy() -> Option<Vec<f64>> {
    std::env::var("STEPSCOPE_SIM_GPM").ok()?.split(',').map(|percent| percent.parse().ok()).collect()
}

impl Sample {
    pub fn take(device: u32) -> Result<Self> {
        while_busy().map(|_| Self { device, at: now() }).ok_or(NOT_SUPPORTED)
    }
}

impl Request<'_> {
    pub fn answer(&mut self) -> Result {
        let (first, second) = given(self.samples[0].zip(self.samples[1]).filter(|(a, b)| a.at < b.at))?;
        let busy = sensors::busy_fraction(first.device, first.at..second.at);
        let percents = while_busy().ok_or(NOT_SUPPORTED)?;
        for metric in given(self.metrics.get_mut(..self.count as usize))? {
            let mut all = METRICS.iter().zip(&percents).chain([(&GRAPHICS_UTILISATION, &100.0)]);
            let percent = all.find(|&(&id, _)| id == metric.id);
            (metric.code, metric.value) =
                percent.map_or((NOT_SUPPORTED, 0.0), |(_, percent)| (0, percent * busy));
        }
        Ok(())
    }
}
