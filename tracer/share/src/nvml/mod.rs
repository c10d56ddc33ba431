//! Reads the node's devices through NVML.
//!
//! NVML names a process by its pid alone, which says nothing once it has ended. So on a card whose processes
//! come and go, the list of them is also polled between readings.

mod gpm;
mod load;
mod processes;

pub use load::{Load, ProcessLoad};

use gpm::Meters;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::nvmlGpuInstanceInfo_t;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};
use stepscope_traces::Interval;
use stepscope_traces::ledger::Gpu;

/// After an error NVML is started again, since a GPU that comes back is not seen otherwise; but no more often.
const RESTART_AFTER: Duration = Duration::from_secs(30);
/// For how long a card is polled after a sign that its processes come and go…
const POLL_FOR: Duration = Duration::from_secs(60);
/// …and at first, before there can have been one.
const POLL_AT_FIRST: Duration = Duration::from_secs(2);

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
    /// NVML counts in the order of the PCI bus.
    pub index: u32,
    /// The `N` of `/dev/nvidiaN`.
    pub minor: u32,
    /// The id of the GPU instance.
    pub mig_instance: Option<u32>,
    /// The instance's first slice of memory, which NVML tells only a privileged user.
    pub mig_placement: Option<u32>,
}

/// The node's GPUs and MIG instances.
pub struct Gpus<Open> {
    open: Open,
    nvml: Result<Nvml, String>,
    opened: Instant,
    failed: bool,
    meters: Meters,
    /// By UUID, as are the polls since.
    last: BTreeMap<String, Load>,
    polls: BTreeMap<String, Vec<Load>>,
    /// Until when to poll each card, by its index.
    poll_until: BTreeMap<u32, Instant>,
}

impl<Open: Fn() -> Result<Nvml, String>> Gpus<Open> {
    pub fn new(open: Open) -> Self {
        let (nvml, opened, mut meters) = (open(), Instant::now(), Meters::default());
        let mut poll_until = BTreeMap::new();
        for nvml in nvml.iter() {
            for index in 0..nvml.device_count().unwrap_or(0) {
                poll_until.insert(index, opened + POLL_AT_FIRST);
                // The first interval needs a sample to be compared with.
                let devices = devices(nvml, index).unwrap_or_default();
                devices.iter().for_each(|(_, reading)| _ = metered(&mut meters, nvml, reading, &devices));
            }
        }
        let (last, polls) = Default::default();
        Self { open, failed: nvml.is_err(), nvml, opened, meters, last, polls, poll_until }
    }

    /// Why NVML did not start.
    pub fn failure(&self) -> Option<&str> {
        self.nvml.as_ref().err().map(String::as_str)
    }

    pub fn wants_polls(&self) -> bool {
        !self.poll_until.is_empty()
    }

    /// The pids that are now on the cards whose processes come and go.
    pub fn poll(&mut self) -> Vec<u32> {
        let (Ok(nvml), mut pids) = (&self.nvml, Vec::new()) else { return Vec::new() };
        let cards = self.poll_until.range(..nvml.device_count().unwrap_or(0));
        for (device, reading) in cards.flat_map(|(&index, _)| devices(nvml, index).unwrap_or_default()) {
            let mut load = Load::default();
            if load.list_processes(&device).is_ok() {
                pids.extend(load.processes.keys());
                self.polls.entry(reading.gpu.uuid).or_default().push(load);
            }
        }
        pids
    }

    /// `time` is on the wall clock, as NVML's samples are.
    pub fn read(&mut self, time: Interval, problems: &mut Vec<String>) -> Vec<Reading> {
        if self.failed && self.opened.elapsed() > RESTART_AFTER {
            self.nvml.iter().for_each(|nvml| self.meters.retain(nvml, |_| false));
            // NVML starts afresh only once it has been shut down.
            self.nvml = Err(String::new());
            (self.nvml, self.opened) = ((self.open)(), Instant::now());
        }
        let known_problems = problems.len();
        self.poll_until.retain(|_, until| *until > Instant::now());
        let readings = self.read_all(time, problems);
        self.failed = problems.len() > known_problems;
        self.last = readings
            .iter()
            .filter_map(|reading| Some((reading.gpu.uuid.clone(), reading.load.clone()?)))
            .collect();
        self.polls.clear();
        self.nvml.iter().for_each(|nvml| self.meters.retain(nvml, |uuid| self.last.contains_key(uuid)));
        readings
    }

    fn read_all(&mut self, time: Interval, problems: &mut Vec<String>) -> Vec<Reading> {
        let Ok(nvml) = self.nvml.as_ref().inspect_err(|&reason| problems.push(reason.clone())) else {
            return Vec::new();
        };
        let count =
            nvml.device_count().inspect_err(|error| problems.push(format!("NVML lists no GPU: {error}")));
        let mut readings = Vec::new();
        for index in 0..count.unwrap_or(0) {
            let mut report_error =
                |error: &NvmlError| problems.push(format!("NVML cannot read GPU {index}: {error}"));
            let devices = devices(nvml, index).inspect_err(&mut report_error).unwrap_or_default();
            for (device, reading) in &devices {
                let last = self.last.get(&reading.gpu.uuid);
                let mut load = Load::read(device, time, last).inspect_err(&mut report_error).ok();
                if let Some(load) = &mut load {
                    load.add_polls(self.polls.get(&reading.gpu.uuid).map_or(&[], Vec::as_slice));
                    load.busy_percent =
                        metered(&mut self.meters, nvml, reading, &devices).or(load.busy_percent);
                    if load.has_turnover(last) {
                        self.poll_until.insert(index, Instant::now() + POLL_FOR);
                    }
                }
                readings.push(Reading { load, ..reading.clone() });
            }
        }
        readings
    }
}

/// How busy a MIG device was. The counters are its GPU instance's, so it must be the only one of `all` there.
fn metered(meters: &mut Meters, nvml: &Nvml, reading: &Reading, all: &[(Device, Reading)]) -> Option<f64> {
    let id = reading.card.mig_instance?;
    let is_alone = all.iter().filter(|(_, other)| other.card.mig_instance == Some(id)).count() == 1;
    let card = nvml.device_by_index(reading.card.index).ok().filter(|_| is_alone)?;
    meters.busy_percent(&card, id, &reading.gpu.uuid)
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
    let card = Card { uuid: whole.uuid.clone(), index, minor, ..Card::default() };
    let Some(partitions) = mig_instances(&device)? else {
        return Ok(vec![(device, Reading { gpu: whole, card, load: None })]);
    };
    let mut instances = Vec::new();
    for (id, instance) in partitions {
        let card = Card { mig_instance: Some(id), mig_placement: placement(&device, id), ..card.clone() };
        let gpu = Gpu { card: Some(whole.uuid.clone()), ..describe(&instance)? };
        instances.push((instance, Reading { gpu, card, load: None }));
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

/// The MIG devices of a `card`, each with the id of its GPU instance. `None` if it is not partitioned.
pub fn mig_instances<'nvml>(card: &Device<'nvml>) -> Result<Option<Vec<(u32, Device<'nvml>)>>, NvmlError> {
    if !card.mig_mode().is_ok_and(|mode| mode.current == 1) {
        return Ok(None);
    }
    let mut instances = Vec::new();
    for slot in 0..card.mig_device_count()? {
        match card.mig_device_by_index(slot) {
            Ok(instance) => instances.push((instance_id(&instance).unwrap_or(slot), instance)),
            // In a container, or under Slurm, other jobs' instances are out of reach.
            Err(NvmlError::NotFound | NvmlError::NoPermission) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Some(instances))
}

fn instance_id(instance: &Device) -> Option<u32> {
    let (function, mut id) = (instance.nvml().lib().nvmlDeviceGetGpuInstanceId.as_ref().ok()?, 0);
    // SAFETY: the handle is this NVML's, and `id` has room for the answer.
    (unsafe { function(instance.handle(), &mut id) } == 0).then_some(id)
}

fn placement(card: &Device, id: u32) -> Option<u32> {
    let lib = card.nvml().lib();
    let (find, describe) =
        (lib.nvmlDeviceGetGpuInstanceById.as_ref().ok()?, lib.nvmlGpuInstanceGetInfo.as_ref().ok()?);
    // SAFETY: the handles are this NVML's, all zeroes are a valid description, and each answer has its room.
    unsafe {
        let (mut instance, mut info): (_, nvmlGpuInstanceInfo_t) = (std::ptr::null_mut(), std::mem::zeroed());
        (find(card.handle(), id, &mut instance) == 0 && describe(instance, &mut info) == 0)
            .then_some(info.placement.start)
    }
}
