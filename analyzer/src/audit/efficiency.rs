//! How much a busy GPU gets done.

use super::Terms;
use super::usage::{Accounts, card_of, mean};
use crate::catalog::owners::accumulate;
use crate::catalog::peaks::{Precision, peak_tflops};
use crate::rank::telemetry::Readings;
use crate::rank::trace::Rank;
use crate::report::Report;
use crate::report::rank::RankReport;
use serde::Serialize;
use std::collections::BTreeMap;
use stepscope_traces::{DeviceSample, Ns};

/// All but the energy is of the steady steps. Fractions run from zero to one.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Efficiency {
    pub steps_per_second: Option<f64>,
    pub samples_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub mfu: Option<f64>,
    pub precision: Option<Precision>,
    pub peak_tflops: Option<f64>,
    pub nvml_utilisation: Option<f64>,
    pub sm_activity: Option<f64>,
    pub occupancy: Option<f64>,
    pub tensor_activity: Option<f64>,
    pub memory_bandwidth: Option<f64>,
    /// Of one GPU.
    pub power_watts: Option<f64>,
    /// Of all recorded GPUs, over the recording.
    pub energy_joules: Option<f64>,
}

impl Efficiency {
    pub(super) fn new(ranks: &[Rank], report: &Report, accounts: &Accounts, terms: &Terms) -> Self {
        let gpus = f64::from(accounts.gpus);
        let per_second = |per_step: Option<f64>| Some(per_step? * accounts.steps_per_second?);
        let precision = terms.precision.or_else(|| main_precision(&report.ranks));
        let peak_tflops = terms.peak_tflops.or_else(|| mean_peak(&report.ranks, precision?));

        let cards: BTreeMap<_, _> =
            ranks.iter().enumerate().map(|(place, rank)| (card_of(rank, place), rank)).collect();
        let readings: Vec<Readings> = cards.into_values().map(Readings::of).collect();
        let fraction = |field: fn(&DeviceSample) -> Option<u32>| {
            mean(readings.iter().filter_map(|card| card.fraction(field)))
        };
        let milliwatts = mean(readings.iter().filter_map(|card| card.mean(|sample| sample.power_milliwatts)));
        Self {
            steps_per_second: accounts.steps_per_second,
            samples_per_second: per_second(terms.samples_per_step).or(report.throughput.samples_per_second),
            tokens_per_second: per_second(terms.tokens_per_step).or(report.throughput.tokens_per_second),
            mfu: per_second(terms.flops_per_step)
                .zip(peak_tflops)
                .map(|(flops, peak)| flops / (peak * 1e12 * gpus)),
            precision,
            peak_tflops,
            nvml_utilisation: fraction(|sample| sample.utilisation_percent),
            sm_activity: fraction(|sample| sample.sm_activity_percent),
            occupancy: fraction(|sample| sample.occupancy_percent),
            tensor_activity: fraction(|sample| sample.tensor_percent),
            memory_bandwidth: fraction(|sample| sample.memory_bandwidth_percent),
            power_watts: milliwatts.map(|milliwatts| milliwatts / 1e3),
            energy_joules: readings.iter().filter_map(Readings::joules).reduce(|sum, card| sum + card),
        }
    }
}

/// The precision in which matrix kernels spend most time.
fn main_precision(ranks: &[RankReport]) -> Option<Precision> {
    let mut times = BTreeMap::<Precision, Ns>::new();
    for (&precision, &time) in ranks.iter().flat_map(|rank| &rank.precisions) {
        accumulate(times.entry(precision).or_default(), time);
    }
    times.into_iter().max_by_key(|&(_, time)| time).map(|(precision, _)| precision)
}

fn mean_peak(reports: &[RankReport], precision: Precision) -> Option<f64> {
    let gpus = reports.iter().filter(|report| !report.is_on_cpu());
    let peaks: Option<Vec<f64>> =
        gpus.map(|report| peak_tflops(report.device_name.as_deref()?, precision)).collect();
    mean(peaks?.into_iter())
}
