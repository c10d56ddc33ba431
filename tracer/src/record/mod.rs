//! Gathers what every source sees into the recording.

mod background_file;
mod clocks;
mod file_writer;
mod gpm;
mod last_timings;
mod live_steps;
mod namespaces;
mod nvml;
mod rings;
mod stops;
mod unreached;
mod window;

pub use file_writer::FileWriter;
pub use nvml::open as open_nvml;
pub use rings::Rings;

use crate::options::{HostMethod, RunOptions};
use crate::terminal::notice;
use background_file::BackgroundFile;
use nvml::Telemetry;
use std::path::PathBuf;
use std::time::Duration;
use stepscope_host::{Collector, Elevated, Method};
use stepscope_stacks::Sampler;
use stepscope_traces::recording::{Event, Job, Sink, TextId, Writer, event};
use stepscope_traces::{FrameKind, Ns, SourceKind, SourceStatus};
use stops::Stops;
use unreached::Unreached;
use window::Window;

/// What a recording loses at most when stepscope is killed.
const FLUSH_INTERVAL: Ns = 500_000_000;

/// A large ring holds over 40 ms of a million launches a second, with their kernels.
pub const BUSY_PAUSE: Duration = Duration::from_millis(10);
/// Each waking takes a core from a job that may be using them all.
const QUIET_PAUSE: Duration = Duration::from_millis(40);
/// Of one drain of the rings: half of a small one.
const MOST_QUIET_RECORDS: usize = 512;

pub fn now() -> Ns {
    stepscope_wire::now() as Ns
}

type RecordingWriter = Writer<BackgroundFile>;

pub struct Recorder {
    writer: RecordingWriter,
    rings: Option<Rings>,
    host: Collector,
    stacks: Option<Sampler>,
    telemetry: Telemetry,
    unreached: Unreached,
    stops: Stops,
    window: Window,
    sources_on: bool,
    /// Whether `--stop-after` has been reached, and the device's last timings have come.
    may_stop_job: bool,
    flushed_at: Ns,
    is_busy: bool,
    failure_told: bool,
}

impl Recorder {
    /// `root` is the job's first process, which has not yet called `exec`.
    pub fn start(
        options: &RunOptions,
        job: Job,
        file: FileWriter,
        root: u32,
        collector: Option<Elevated>,
        rings: anyhow::Result<Rings>,
        simulated_nvml: Option<PathBuf>,
    ) -> Self {
        let (host, host_status) = Collector::start_with(options.host.into(), root, collector);
        let mut stacks = (!options.no_stacks).then(Sampler::start);
        stacks.iter_mut().for_each(|stacks| stacks.watch(root));
        let telemetry = Telemetry::start(simulated_nvml);

        // Loading the probes is no part of the job's time.
        let start = now();
        let mut writer = Writer::new(BackgroundFile::new(file), Job { start, ..job });
        writer.status(SourceKind::Host, &host_status);
        if options.no_stacks {
            writer.status(SourceKind::Stacks, &SourceStatus::off("--no-stacks was given"));
        }
        let rings = rings::announce(rings, &mut writer);
        let unreached = Unreached::start(rings.as_ref().map(|_| root));
        let window = Window::new(options, start);
        let mut recorder = Self {
            writer,
            rings,
            host,
            stacks,
            telemetry,
            unreached,
            stops: Stops::start(),
            window,
            sources_on: true,
            may_stop_job: false,
            flushed_at: start,
            is_busy: false,
            failure_told: false,
        };
        recorder.switch_sources();
        recorder.writer.flush(start);
        recorder
    }

    /// Takes what the sources hold. It never waits.
    pub fn collect(&mut self) {
        let now = now();
        self.drain_sources();
        self.window.advance(now, &mut self.writer);
        if self.writer.failure().is_some() && !self.failure_told {
            self.failure_told = true;
            self.writer
                .failure()
                .inspect(|error| notice(format_args!("recording stops, and the job runs on: {error}")));
        }
        self.switch_sources();
        self.may_stop_job = self.window.wants_job_stopped()
            && self.rings.as_mut().is_none_or(|rings| rings.has_last_timings(now));
        if now - self.flushed_at >= FLUSH_INTERVAL && self.sources_on {
            self.writer.flush(now);
            self.flushed_at = now;
        }
    }

    /// How long until the next [`Self::collect`].
    pub fn pause(&self) -> Duration {
        if self.is_busy || self.window.is_counting() { BUSY_PAUSE } else { QUIET_PAUSE }
    }

    pub fn wants_job_stopped(&self) -> bool {
        self.may_stop_job
    }

    pub fn finish(mut self, killed: bool) {
        let at = now();
        self.drain_sources();
        let mut writer = self.writer;
        self.window.finish(at, &mut writer);
        self.unreached.finish(&mut writer);
        self.stops.finish(&mut writer);
        self.rings.into_iter().for_each(|rings| rings.finish(&mut writer));
        self.host.finish(&mut writer);
        self.stacks.into_iter().for_each(|stacks| stacks.finish(&mut writer));
        self.telemetry.finish(&mut writer);
        let closed = writer.finish(event::End { at, killed }).and_then(BackgroundFile::close);
        if let Some(error) = closed.err().filter(|_| !self.failure_told) {
            notice(format_args!("the end of the recording is lost: {error}"));
        }
    }

    fn drain_sources(&mut self) {
        let mut sink = ObservedSink {
            writer: &mut self.writer,
            stacks: &mut self.stacks,
            telemetry: &self.telemetry,
            unreached: &mut self.unreached,
            stops: &mut self.stops,
        };
        self.host.drain(&mut sink);
        if let Some(rings) = &mut self.rings {
            self.is_busy = rings.drain(&mut sink, &mut self.window) > MOST_QUIET_RECORDS;
        }
        if let Some(stacks) = &mut self.stacks {
            stacks.drain(&mut self.writer);
        }
        self.telemetry.drain(&mut self.writer);
        self.unreached.drain(&mut self.writer);
        self.stops.drain(&mut self.writer);
    }

    fn switch_sources(&mut self) {
        let on = self.window.wants_sources_on() && !self.failure_told;
        let launches = self.window.wants_launches() && !self.failure_told;
        self.rings.iter().for_each(|rings| rings.set_recording(launches));
        if on != self.sources_on {
            self.sources_on = on;
            self.host.set_recording(on);
            self.stacks.iter_mut().for_each(|stacks| stacks.set_recording(on));
            self.telemetry.set_recording(on);
            self.writer.flush(now());
        }
    }
}

/// The writer, seen through what the samplers need to know: which processes and GPUs are the job's.
struct ObservedSink<'a> {
    writer: &'a mut RecordingWriter,
    stacks: &'a mut Option<Sampler>,
    telemetry: &'a Telemetry,
    unreached: &'a mut Unreached,
    stops: &'a mut Stops,
}

impl Sink for ObservedSink<'_> {
    fn event(&mut self, event: Event) {
        if let (Event::Process(process), Some(stacks)) = (&event, &mut self.stacks) {
            stacks.watch(process.pid);
        }
        self.unreached.note(&event);
        self.stops.note(&event);
        self.writer.event(event);
    }

    fn text(&mut self, text: &str) -> TextId {
        self.writer.text(text)
    }

    fn frame(&mut self, caller: u32, kind: FrameKind, function: &str, file: &str, line: u32) -> u32 {
        self.writer.frame(caller, kind, function, file, line)
    }
}

impl From<HostMethod> for Method {
    fn from(method: HostMethod) -> Self {
        match method {
            HostMethod::Auto => Self::Auto,
            HostMethod::Ebpf => Self::Ebpf,
            HostMethod::Perf => Self::Perf,
            HostMethod::Off => Self::Off,
        }
    }
}
