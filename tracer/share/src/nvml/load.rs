//! What ran on one device over one interval, less what cannot be true.

use super::processes::{self, Kind};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::NvmlError;
use std::collections::BTreeMap;
use stepscope_traces::Interval;

/// The driver makes a sample at least this often, so an older one is not carried on.
const STALE_AFTER_US: u64 = 2_000_000;
/// The samples of a device's processes may fall this far short of its own through rounding.
const UNEXPLAINED_PERCENT: f64 = 10.0;

#[derive(Debug, Default, Clone)]
pub struct Load {
    pub busy_percent: Option<f64>,
    /// Whether NVML has figures for processes on this device.
    pub per_process: bool,
    /// Whether NVML lists clients of MPS.
    pub mps: bool,
    /// Whether NVML failed to say.
    pub mps_unknown: bool,
    pub processes: BTreeMap<u32, ProcessLoad>,
    pub dropped_samples: u64,
    /// In microseconds since the Unix epoch, when the newest sample was made.
    until_us: u64,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct ProcessLoad {
    /// Whether it has the device open now. If not, only a sample or a poll names it.
    pub listed: bool,
    pub is_mps_client: bool,
    pub busy_percent: f64,
    /// Whether it had samples, all of them impossible.
    pub unreadable: bool,
    pub memory_bytes: Option<u64>,
    /// The fraction of the interval before it was first listed…
    pub absent_before: f64,
    /// …and after it was last listed.
    pub absent_after: f64,
}

impl Load {
    /// What happened on `device` since the `last` reading, or else in `time`, which is on the wall clock.
    pub fn read(device: &Device, time: Interval, last: Option<&Self>) -> Result<Self, NvmlError> {
        let (start_us, end_us) = (time.start.ns() as u64 / 1000, time.end.ns() as u64 / 1000);
        let last = last.filter(|last| last.until_us.abs_diff(start_us) < STALE_AFTER_US);
        let since_us = last.map_or(start_us, |last| last.until_us);
        let mut load = Self { until_us: end_us, ..Self::default() };
        load.list_processes(device)?;
        let mut samples = device.samples(Sampling::GpuUtilization, since_us);
        // After the clock was set back, the driver still has samples from what is now the future.
        let is_past = |timestamp: u64| timestamp < end_us + STALE_AFTER_US;
        samples.iter_mut().for_each(|samples| samples.retain(|sample| is_past(sample.timestamp)));
        match (samples, last) {
            (Ok(samples), _) if !samples.is_empty() => {
                load.until_us = samples.iter().map(|sample| sample.timestamp).max().unwrap_or(end_us);
                load.average(samples.iter().map(|sample| match sample.value {
                    SampleValue::U32(percent) => percent,
                    _ => u32::MAX,
                }));
            }
            (Ok(_) | Err(NvmlError::NotFound), Some(last)) if last.until_us < start_us => {
                return Ok(load.carrying_on(last));
            }
            _ => match device.utilization_rates() {
                Ok(rates) => load.average([rates.gpu].into_iter()),
                Err(error) => unless_absent(error)?,
            },
        }
        load.sample_processes(device, since_us)?;
        Ok(load)
    }

    pub(super) fn list_processes(&mut self, device: &Device) -> Result<(), NvmlError> {
        let clients = processes::list(device, Kind::MpsClient);
        self.mps_unknown = clients.is_err();
        let clients = clients.unwrap_or_default();
        self.mps = !clients.is_empty();
        let compute = processes::list(device, Kind::Compute)
            .or_else(|error| unless_absent(error).map(|()| Vec::new()))?;
        let graphics = processes::list(device, Kind::Graphics).unwrap_or_default();
        let total = device.memory_info().map_or(u64::MAX - 1, |memory| memory.total);
        for &(pid, bytes) in compute.iter().chain(&clients).chain(&graphics) {
            self.processes.entry(pid).or_insert(ProcessLoad {
                listed: true,
                is_mps_client: clients.iter().any(|&(client, _)| client == pid),
                memory_bytes: (bytes <= total).then_some(bytes),
                ..ProcessLoad::default()
            });
        }
        Ok(())
    }

    /// Adds what the `polls` since the last reading saw. Each look stands for the time since the one before.
    pub(super) fn add_polls(&mut self, polls: &[Self]) {
        for (&pid, seen) in polls.iter().flat_map(|poll| &poll.processes) {
            let process = self.processes.entry(pid).or_default();
            process.memory_bytes = process.memory_bytes.max(seen.memory_bytes);
            process.is_mps_client |= seen.is_mps_client;
        }
        self.mps |= polls.iter().any(|poll| poll.mps);
        for (pid, process) in &mut self.processes {
            let looks = polls.iter().map(|poll| poll.processes.contains_key(pid));
            let looks: Vec<bool> = looks.chain([process.listed]).collect();
            let unseen = |count: usize| count as f64 / looks.len() as f64;
            process.absent_before = unseen(looks.iter().take_while(|&&seen| !seen).count());
            process.absent_after = unseen(looks.iter().rev().take_while(|&&seen| !seen).count());
        }
    }

    /// Whether a process has left, or part of the busy time is no process's: others may come and go unseen.
    pub(super) fn has_turnover(&self, last: Option<&Self>) -> bool {
        let sampled: f64 = self.processes.values().map(|process| process.busy_percent).sum();
        let unexplained =
            self.busy_percent.filter(|_| self.per_process && !self.mps).map(|busy| busy - sampled);
        self.processes.values().any(|process| !process.listed)
            || last.is_some_and(|last| last.processes.keys().any(|pid| !self.processes.contains_key(pid)))
            || unexplained.is_some_and(|percent| percent > UNEXPLAINED_PERCENT)
    }

    fn average(&mut self, percents: impl Iterator<Item = u32>) {
        let (possible, impossible): (Vec<u32>, Vec<u32>) = percents.partition(|&percent| percent <= 100);
        self.dropped_samples += impossible.len() as u64;
        let sum: f64 = possible.iter().copied().map(f64::from).sum();
        self.busy_percent = (!possible.is_empty()).then(|| sum / possible.len() as f64);
    }

    /// For an interval in which the driver made no sample.
    fn carrying_on(mut self, last: &Self) -> Self {
        for (pid, process) in &mut self.processes {
            let last = last.processes.get(pid).copied().unwrap_or_default();
            (process.busy_percent, process.unreadable) = (last.busy_percent, last.unreadable);
        }
        Self {
            busy_percent: last.busy_percent,
            per_process: last.per_process,
            until_us: last.until_us,
            ..self
        }
    }

    /// A driver may give one mean for each process, or a sample for each period in which it was busy.
    fn sample_processes(&mut self, device: &Device, since_us: u64) -> Result<(), NvmlError> {
        let ask = || device.process_utilization_stats(since_us);
        // One that starts between counting the samples and fetching them leaves too little room.
        let answer = ask().or_else(|error| match error {
            NvmlError::InsufficientSize(_) => ask(),
            error => Err(error),
        });
        let samples = match answer {
            Ok(samples) => samples,
            Err(NvmlError::NotFound) => Vec::new(),
            Err(error) => return unless_absent(error),
        };
        self.per_process = true;
        let mut counts = BTreeMap::<u32, u32>::new();
        // Some drivers pad the list with zeroes.
        for sample in samples.iter().filter(|sample| sample.pid != 0) {
            *counts.entry(sample.pid).or_default() += 1;
            match sample.sm_util {
                0..=100 => {
                    self.processes.entry(sample.pid).or_default().busy_percent += f64::from(sample.sm_util)
                }
                _ => self.dropped_samples += 1,
            }
        }
        for (pid, process) in self.processes.iter_mut().filter(|(pid, _)| counts.contains_key(pid)) {
            process.unreadable = samples.iter().all(|sample| sample.pid != *pid || sample.sm_util > 100);
        }
        let periods = f64::from(counts.into_values().max().unwrap_or(1));
        self.processes.values_mut().for_each(|process| process.busy_percent /= periods);
        Ok(())
    }
}

/// A figure that this device, driver or user never gets is no failure.
fn unless_absent(error: NvmlError) -> Result<(), NvmlError> {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoPermission, NotSupported};
    match error {
        NotSupported | NoPermission | InvalidArg | FunctionNotFound | FailedToLoadSymbol(_) => Ok(()),
        error => Err(error),
    }
}
