//! Samples the GPUs through NVML, on a thread of its own, since a call can take milliseconds.

use super::gpm::Counters;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;
use stepscope_share::{Load, ProcessLoad, wall_clock};
use stepscope_traces::recording::{Sink, event};
use stepscope_traces::{Interval, Ns, SourceKind, SourceStatus};

/// The driver itself refreshes utilisation no more than six times a second.
const INTERVAL: Duration = Duration::from_millis(200);
/// Processes are dearer to ask for, so they are read every other time.
const USERS_INTERVAL: Ns = 350_000_000;

enum Request {
    Follow(String),
    Recording(bool),
}

enum Reading {
    Status(SourceStatus),
    Sample { uuid: String, sample: event::DeviceSample },
    User { uuid: String, sample: event::UserSample },
}

pub struct Telemetry {
    requests: Sender<Request>,
    readings: Receiver<Reading>,
    answered: bool,
}

impl Telemetry {
    /// `library` replaces the driver's NVML.
    pub fn start(library: Option<PathBuf>) -> Self {
        let ((requests, requested), (report, readings)) = (channel(), channel());
        // It is never joined: a driver that hangs must not keep us from ending.
        let _ =
            std::thread::Builder::new().name("nvml".into()).spawn(move || match open(library.as_deref()) {
                Ok(nvml) => sample_until_dropped(&nvml, &requested, &report),
                Err(reason) => drop(report.send(Reading::Status(SourceStatus::off(reason)))),
            });
        Self { requests, readings, answered: false }
    }

    /// Every GPU is sampled until the job is seen to use some, and from then on only those.
    pub fn follow(&self, uuid: String) {
        let _ = self.requests.send(Request::Follow(uuid));
    }

    pub fn set_recording(&self, on: bool) {
        let _ = self.requests.send(Request::Recording(on));
    }

    pub fn drain(&mut self, sink: &mut dyn Sink) {
        while let Ok(reading) = self.readings.try_recv() {
            self.record(reading, sink);
        }
    }

    pub fn finish(mut self, sink: &mut dyn Sink) {
        if !self.answered {
            let silence = Reading::Status(SourceStatus::off("the job ended before NVML had started"));
            self.record(self.readings.recv_timeout(Duration::from_millis(50)).unwrap_or(silence), sink);
        }
    }

    fn record(&mut self, reading: Reading, sink: &mut dyn Sink) {
        self.answered = true;
        match reading {
            Reading::Status(status) => sink.status(SourceKind::Nvml, &status),
            Reading::Sample { uuid, sample } => {
                let uuid = sink.text(&uuid);
                sink.event(event::DeviceSample { uuid, ..sample }.into());
            }
            Reading::User { uuid, sample } => {
                let uuid = sink.text(&uuid);
                sink.event(event::UserSample { uuid, ..sample }.into());
            }
        }
    }
}

/// The error says what to do about it.
pub fn open(library: Option<&Path>) -> Result<Nvml, String> {
    let library = library.unwrap_or(Path::new("libnvidia-ml.so.1"));
    Nvml::builder().lib_path(library.as_os_str()).init().map_err(|error| match error {
        NvmlError::LibloadingError(_) => {
            "libnvidia-ml.so.1 is not installed: it comes with NVIDIA's driver, and \
            in a container with the driver capability `utility`"
                .to_owned()
        }
        error => format!("NVML does not start: {error}"),
    })
}

fn sample_until_dropped(nvml: &Nvml, requests: &Receiver<Request>, report: &Sender<Reading>) {
    let devices: Vec<(String, Device)> = (0..nvml.device_count().unwrap_or(0))
        .filter_map(|index| nvml.device_by_index(index).and_then(|device| Ok((device.uuid()?, device))).ok())
        .collect();
    let status =
        if devices.is_empty() { SourceStatus::off("NVML lists no GPU") } else { SourceStatus::on(None) };
    let _ = report.send(Reading::Status(status));
    let (mut followed, mut recording) = (Vec::new(), true);
    let mut users: Vec<Users> = devices.iter().map(|_| Users { since: wall_clock(), last: None }).collect();
    let mut counters: Vec<Counters> = devices.iter().map(|(_, device)| Counters::new(device)).collect();
    loop {
        match requests.recv_timeout(INTERVAL) {
            // A MIG instance has a UUID of its own, which is none of these.
            Ok(Request::Follow(uuid)) => {
                followed.extend(devices.iter().position(|(known, _)| *known == uuid))
            }
            Ok(Request::Recording(on)) => recording = on,
            Err(RecvTimeoutError::Timeout) if recording => {
                for (index, (uuid, device)) in devices.iter().enumerate() {
                    if followed.is_empty() || followed.contains(&index) {
                        let sample = counters[index].add_to(sample(device), device);
                        let _ = report.send(Reading::Sample { uuid: uuid.clone(), sample });
                    }
                    let users = followed.contains(&index).then_some(&mut users[index]);
                    for sample in users.into_iter().flat_map(|users| users.sample(device)) {
                        let _ = report.send(Reading::User { uuid: uuid.clone(), sample });
                    }
                }
            }
            Err(RecvTimeoutError::Timeout) => counters.iter_mut().for_each(Counters::pause),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// The processes on one device, the job's or not.
struct Users {
    /// On the wall clock, as NVML's samples are.
    since: Ns,
    last: Option<Load>,
}

impl Users {
    fn sample(&mut self, device: &Device) -> Vec<event::UserSample> {
        let time = Interval::new(self.since, wall_clock());
        if time.len() < USERS_INTERVAL && self.last.is_some() {
            return Vec::new();
        }
        (self.since, self.last) = (time.end, Load::read(device, time, self.last.as_ref()).ok());
        let Some(load) = &self.last else { return Vec::new() };
        let start = super::now() - time.len();
        let sample = |(&pid, process): (&u32, &ProcessLoad)| event::UserSample {
            start,
            duration: time.len() as u64,
            uuid: 0,
            pid,
            busy_percent: load.per_process.then_some(process.busy_percent.round() as u32),
            memory_bytes: process.memory_bytes,
            mps: load.mps,
        };
        let was_there = |(_, process): &(&u32, &ProcessLoad)| process.listed || process.busy_percent > 0.0;
        load.processes.iter().filter(was_there).map(sample).collect()
    }
}

fn sample(device: &Device) -> event::DeviceSample {
    event::DeviceSample {
        at: super::now(),
        uuid: 0,
        utilisation_percent: device
            .utilization_rates()
            .ok()
            .map(|rates| rates.gpu)
            .filter(|&percent| percent <= 100),
        memory_used_bytes: device
            .memory_info()
            .ok()
            .filter(|memory| memory.used <= memory.total)
            .map(|memory| memory.used),
        power_milliwatts: device.power_usage().ok(),
        energy_millijoules: device.total_energy_consumption().ok(),
        sm_clock_mhz: device.clock_info(Clock::SM).ok(),
        memory_clock_mhz: device.clock_info(Clock::Memory).ok(),
        temperature_celsius: device.temperature(TemperatureSensor::Gpu).ok(),
        throttle_reasons: device.current_throttle_reasons().ok().map(|reasons| reasons.bits()),
        ..Default::default()
    }
}
