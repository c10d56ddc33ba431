//! Reads NVML, and drops what cannot be true.

use nvml_wrapper::enum_wrappers::device::Sampling;
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use std::collections::BTreeMap;
use stepscope_traces::ledger::Gpu;
use stepscope_traces::{Interval, Ns};

/// After an error NVML is started again, since a GPU that comes back is not seen otherwise; but no more often.
const RESTART_AFTER: Ns = 30_000_000_000;
/// The driver makes a sample at least this often, so an older one is not carried on.
const STALE_AFTER_US: u64 = 2_000_000;

/// One device over one interval.
#[derive(Debug, Default, Clone)]
pub struct Reading {
    pub gpu: Gpu,
    pub(crate) card: Card,
    /// `None` if NVML failed.
    pub load: Option<Load>,
}

/// How schedulers and dcgm-exporter know the card that a device is, or is part of.
#[derive(Debug, Default, Clone)]
pub(crate) struct Card {
    pub uuid: String,
    pub index: u32,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    pub mig_instance: Option<u32>,
}

#[derive(Debug, Default, Clone)]
pub struct Load {
    pub busy_percent: Option<f64>,
    /// Whether NVML has figures for processes on this device.
    pub per_process: bool,
    pub mps: bool,
    pub processes: BTreeMap<u32, ProcessLoad>,
    pub dropped_samples: u64,
    /// In microseconds since the Unix epoch, when the newest sample was made.
    until_us: u64,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct ProcessLoad {
    /// Whether it has the device open now. If not, only a sample names it.
    pub listed: bool,
    pub busy_percent: f64,
    /// Whether it had samples, all of them impossible.
    pub unreadable: bool,
    pub memory_bytes: Option<u64>,
}

/// The node's GPUs and MIG instances.
pub struct Gpus<Open> {
    open: Open,
    nvml: Result<Nvml, String>,
    opened: Ns,
    failed: bool,
    last: BTreeMap<String, Load>,
}

impl<Open: Fn() -> Result<Nvml, String>> Gpus<Open> {
    pub fn new(open: Open) -> Self {
        let nvml = open();
        Self { open, failed: nvml.is_err(), nvml, opened: crate::wall_clock(), last: BTreeMap::new() }
    }

    /// Why NVML did not start.
    pub fn failure(&self) -> Option<&str> {
        self.nvml.as_ref().err().map(String::as_str)
    }

    pub fn read(&mut self, time: Interval, problems: &mut Vec<String>) -> Vec<Reading> {
        if self.failed && time.end.abs_diff(self.opened) > RESTART_AFTER as u64 {
            // NVML starts afresh only once it has been shut down.
            self.nvml = Err(String::new());
            (self.nvml, self.opened) = ((self.open)(), time.end);
        }
        let known_problems = problems.len();
        let readings = match &self.nvml {
            Ok(nvml) => self.read_all(nvml, time, problems),
            Err(reason) => {
                problems.push(reason.clone());
                Vec::new()
            }
        };
        self.failed = problems.len() > known_problems;
        self.last = readings
            .iter()
            .filter_map(|reading| Some((reading.gpu.uuid.clone(), reading.load.clone()?)))
            .collect();
        readings
    }

    fn read_all(&self, nvml: &Nvml, time: Interval, problems: &mut Vec<String>) -> Vec<Reading> {
        let count =
            nvml.device_count().inspect_err(|error| problems.push(format!("NVML lists no GPU: {error}")));
        let mut readings = Vec::new();
        for index in 0..count.unwrap_or(0) {
            let mut complain =
                |error: &NvmlError| problems.push(format!("NVML cannot read GPU {index}: {error}"));
            for (device, mut reading) in devices(nvml, index).inspect_err(&mut complain).unwrap_or_default() {
                let load = Load::read(&device, time, self.last.get(&reading.gpu.uuid));
                reading.load = load.inspect_err(&mut complain).ok();
                readings.push(reading);
            }
        }
        readings
    }
}

/// The card, or else its MIG instances.
fn devices(nvml: &Nvml, index: u32) -> Result<Vec<(Device<'_>, Reading)>, NvmlError> {
    let device = nvml.device_by_index(index)?;
    let simulated = nvml.sys_driver_version().is_ok_and(|version| version == "simulated");
    let describe = |device: &Device| -> Result<Gpu, NvmlError> {
        let memory_bytes = device.memory_info().ok().map(|memory| memory.total);
        Ok(Gpu { uuid: device.uuid()?, name: device.name()?, memory_bytes, simulated, ..Gpu::default() })
    };
    let whole = describe(&device)?;
    let minor = device.minor_number().unwrap_or(index);
    let card = Card { uuid: whole.uuid.clone(), index, minor, mig_instance: None };
    if !device.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(vec![(device, Reading { gpu: whole, card, load: None })]);
    }
    let mut instances = Vec::new();
    for slot in 0..device.mig_device_count()? {
        let instance = match device.mig_device_by_index(slot) {
            Err(NvmlError::NotFound) => continue,
            instance => instance?,
        };
        let card = Card { mig_instance: Some(instance_id(nvml, &instance).unwrap_or(slot)), ..card.clone() };
        let gpu = Gpu { card: Some(whole.uuid.clone()), ..describe(&instance)? };
        let reading = Reading { gpu, card, load: None };
        instances.push((instance, reading));
    }
    // Compute instances of one GPU instance each report all of its memory.
    let ids: Vec<_> = instances.iter().map(|(_, reading)| reading.card.mig_instance).collect();
    // Without privileges NVML does not give a partitioned card's own memory.
    let by_id: BTreeMap<_, _> =
        instances.iter().map(|(_, reading)| (reading.card.mig_instance, reading.gpu.memory_bytes)).collect();
    let all = whole
        .memory_bytes
        .or_else(|| by_id.into_values().try_fold(0, |sum: u64, bytes| sum.checked_add(bytes?)));
    for (_, Reading { gpu, card, .. }) in &mut instances {
        let siblings = ids.iter().filter(|&&id| id == card.mig_instance).count() as f64;
        let fraction = gpu.memory_bytes.zip(all).map(|(part, all)| part as f64 / all.max(1) as f64);
        gpu.fraction = Some(fraction.map_or(1.0 / ids.len() as f64, |fraction| fraction.min(1.0) / siblings));
    }
    Ok(instances)
}

fn instance_id(nvml: &Nvml, instance: &Device) -> Option<u32> {
    let (function, mut id) = (nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref().ok()?, 0);
    // SAFETY: the handle is this NVML's, and `id` has room for the answer.
    (unsafe { function(instance.handle(), &mut id) } == 0).then_some(id)
}

impl Load {
    /// What happened on `device` since the `last` reading, or else in `time`, which is on the wall clock.
    pub fn read(device: &Device, time: Interval, last: Option<&Self>) -> Result<Self, NvmlError> {
        let (start_us, end_us) = (time.start as u64 / 1000, time.end as u64 / 1000);
        let last = last.filter(|last| last.until_us.abs_diff(start_us) < STALE_AFTER_US);
        let since_us = last.map_or(start_us, |last| last.until_us);
        let mut load = Self { until_us: end_us, ..Self::default() };
        load.list_processes(device)?;
        match (device.samples(Sampling::GpuUtilization, since_us), last) {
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

    fn list_processes(&mut self, device: &Device) -> Result<(), NvmlError> {
        let clients = device.mps_running_compute_processes().unwrap_or_default();
        self.mps = !clients.is_empty();
        let compute =
            device.running_compute_processes().or_else(|error| unless_absent(error).map(|()| Vec::new()))?;
        let total = device.memory_info().map_or(u64::MAX, |memory| memory.total);
        for process in
            compute.into_iter().chain(clients).chain(device.running_graphics_processes().unwrap_or_default())
        {
            let memory_bytes = match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) if bytes <= total => Some(bytes),
                _ => None,
            };
            self.processes.entry(process.pid).or_insert(ProcessLoad {
                listed: true,
                memory_bytes,
                ..ProcessLoad::default()
            });
        }
        Ok(())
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
        let samples = match device.process_utilization_stats(since_us) {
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
