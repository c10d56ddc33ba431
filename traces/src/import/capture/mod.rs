//! What the importers share: events come in any order, and leave as a sorted and linked timeline.

mod aliases;
mod derived;
mod labels;
mod links;
mod losses;
mod nesting;
mod unstamped;

pub(super) use labels::{Category, Label};

use crate::{
    Call, DeviceOp, Interval, Limit, Name, Process, ProcessId, Producer, SourceKind, SourceStatus, StackId,
    ThreadId,
};
use crate::{Device, Thread, Timeline};
use labels::Meaning;
use rustc_hash::FxHashMap;

/// What ties device work to the call that queued it. It is unique only within a process; zero is none.
pub(super) type Correlation = u64;

/// A stretch of a thread's time inside a function, an operator or an annotation.
#[derive(Clone, Copy)]
struct Slice {
    time: Interval,
    label: Label,
    /// One more than an index into `Capture::details`, or zero.
    detail: u32,
}

/// What few slices have.
#[derive(Default, Clone, Copy, PartialEq)]
pub(super) struct Detail {
    /// The frames that called an operator, where they come with it and not as slices.
    pub callers: StackId,
    /// The size of a collective.
    pub bytes: u64,
    pub ranks: u32,
}

/// A thread's events, in the file's order.
#[derive(Default)]
struct Track {
    slices: Vec<Slice>,
    calls: Vec<(Call, Correlation)>,
}

/// A device's work, in the file's order.
#[derive(Default)]
struct Lane {
    /// `None` where the source does not say whose work it is.
    process: Option<ProcessId>,
    ordinal: u32,
    ops: Vec<DeviceOp>,
    correlations: Vec<Correlation>,
}

/// Where a call or a device operation is kept.
#[derive(Clone, Copy)]
pub(super) enum Handle {
    Call { track: usize, index: usize },
    Op { lane: usize, index: usize },
}

#[derive(Default)]
pub(super) struct Capture {
    pub timeline: Timeline,
    /// The GPUs of the machine, as devices without work.
    pub cards: Vec<Device>,
    /// Whether records of device work are known to be missing, though the file is whole.
    pub lacks_device_work: bool,
    /// Whether the file ends before its last event.
    pub cut_short: bool,
    watched: Option<Interval>,
    meanings: Vec<Meaning>,
    labels: FxHashMap<(Category, Name, Name, u32), Label>,
    name_bytes: usize,
    details: Vec<Detail>,
    tracks: Vec<Track>,
    lanes: Vec<Lane>,
    process_ids: FxHashMap<i64, ProcessId>,
    thread_ids: FxHashMap<(i64, i64), ThreadId>,
    lane_ids: FxHashMap<(Option<ProcessId>, u32), usize>,
}

impl Capture {
    pub fn name(&mut self, text: &str) -> Result<Name, Limit> {
        if let Some(name) = self.timeline.names.find(text) {
            return Ok(name);
        }
        self.name_bytes += text.len();
        if text.len() > Limit::NAME_BYTES {
            Err(Limit::Name)
        } else if self.name_bytes > Limit::ALL_NAMES_BYTES {
            Err(Limit::AllNames)
        } else {
            Ok(self.timeline.names.intern(text))
        }
    }

    pub fn process(&mut self, pid: i64) -> ProcessId {
        let add = || self.timeline.add_process(Process { pid, ..Process::default() });
        *self.process_ids.entry(pid).or_insert_with(add)
    }

    pub fn find_process(&mut self, pid: i64) -> Option<&mut Process> {
        self.process_ids.get(&pid).map(|id| &mut self.timeline.processes[id.index()])
    }

    pub fn thread(&mut self, pid: i64, tid: i64) -> ThreadId {
        if let Some(&thread) = self.thread_ids.get(&(pid, tid)) {
            return thread;
        }
        let process = self.process(pid);
        let thread = self.timeline.add_thread(Thread { process, tid, ..Thread::default() });
        self.tracks.push(Track::default());
        self.thread_ids.insert((pid, tid), thread);
        thread
    }

    pub fn find_thread(&mut self, pid: i64, tid: i64) -> Option<&mut Thread> {
        self.thread_ids.get(&(pid, tid)).map(|id| &mut self.timeline.threads[id.index()])
    }

    /// Notes that the profiler was watching during `time`.
    pub fn watch(&mut self, time: Interval) {
        self.watched = Some(self.watched.map_or(time, |watched| watched.hull(time)));
    }

    pub fn add_slice(&mut self, thread: ThreadId, time: Interval, label: Label, detail: Detail) {
        self.watch(time);
        let has_detail = detail != Detail::default();
        if has_detail && self.details.last() != Some(&detail) {
            self.details.push(detail);
        }
        let detail = if has_detail { self.details.len() as u32 } else { 0 };
        self.tracks[thread.index()].slices.push(Slice { time, label, detail });
    }

    /// `call.stack` holds the frames that came with the call, if any; those of the thread are added.
    pub fn add_call(&mut self, thread: ThreadId, call: Call, correlation: Correlation) -> Handle {
        self.watch(call.time);
        let calls = &mut self.tracks[thread.index()].calls;
        calls.push((call, correlation));
        Handle::Call { track: thread.index(), index: calls.len() - 1 }
    }

    pub fn add_op(
        &mut self,
        process: Option<ProcessId>,
        ordinal: u32,
        op: DeviceOp,
        correlation: Correlation,
    ) -> Handle {
        if op.time.start != 0 {
            self.watch(op.time);
        }
        let lane = *self.lane_ids.entry((process, ordinal)).or_insert_with(|| {
            self.lanes.push(Lane { process, ordinal, ..Lane::default() });
            self.lanes.len() - 1
        });
        self.lanes[lane].ops.push(op);
        self.lanes[lane].correlations.push(correlation);
        Handle::Op { lane, index: self.lanes[lane].ops.len() - 1 }
    }

    pub fn correlate(&mut self, handle: Handle, correlation: Correlation) {
        match handle {
            Handle::Call { track, index } => self.tracks[track].calls[index].1 = correlation,
            Handle::Op { lane, index } => self.lanes[lane].correlations[index] = correlation,
        }
    }

    /// Notes that part of the file could not be read.
    pub fn report_damage(&mut self, warning: String) {
        self.timeline.origin.incomplete = true;
        self.timeline.warnings.push(warning);
    }

    pub fn is_empty(&self) -> bool {
        self.tracks.is_empty() && self.lanes.is_empty()
    }

    /// `gpu_method` names what timed the device.
    pub fn finish(mut self, producer: Producer, gpu_method: &str) -> Timeline {
        self.drop_unstamped_work();
        let origin = &mut self.timeline.origin;
        (origin.producer, origin.recorded) = (producer, self.watched.unwrap_or_default());
        (origin.starts_late, origin.ends_early) = (true, true);

        let has_operators = self.meanings.iter().any(Meaning::is_from_pytorch);
        let index = self.build_threads();
        let timeline = &mut self.timeline;
        links::attach(timeline, self.lanes, index);
        derived::add_spans(timeline);
        let lacks_work = self.lacks_device_work || timeline.origin.incomplete;
        losses::account(timeline, lacks_work, self.cut_short);
        describe_devices(&mut timeline.devices, &self.cards);

        let timed = timeline.devices.iter().any(|device| !device.ops.is_empty());
        let gpu = if timed {
            SourceStatus::on(Some(gpu_method))
        } else {
            SourceStatus::off("no GPU events in the trace")
        };
        timeline.sources.insert(SourceKind::Gpu, gpu);
        if has_operators {
            timeline.sources.insert(SourceKind::Python, SourceStatus::on(None));
        }
        self.timeline
    }

    /// Gives each thread its calls, spans and stacks.
    fn build_threads(&mut self) -> links::CallIndex {
        let mut index = links::CallIndex::default();
        let mut nester = nesting::Nester::new(&mut self.timeline.stacks, &self.meanings, &self.details);
        let tracks = std::mem::take(&mut self.tracks);
        for ((id, thread), track) in (0..).map(ThreadId).zip(&mut self.timeline.threads).zip(tracks) {
            thread.calls = index.add_thread(id, track.calls);
            nester.fill(thread, track.slices);
        }
        self.timeline.warnings.extend(nester.warnings());
        index
    }
}

fn describe_devices(devices: &mut [Device], cards: &[Device]) {
    // Every device gets its own copy.
    let short = |text: &Option<String>| text.as_ref().map(|text| text.chars().take(256).collect::<String>());
    let model = |card: &Device| (short(&card.name), card.multiprocessors);
    // ROCm numbers GPUs after the CPUs in events, and from zero in the header.
    let only_model = cards.first().filter(|first| cards.iter().all(|card| model(card) == model(first)));
    let cards: FxHashMap<u32, &Device> = cards.iter().map(|card| (card.ordinal, card)).collect();
    for device in devices {
        let own = cards.get(&device.ordinal).copied();
        if let Some(card) = own.or(only_model) {
            (device.name, device.multiprocessors) = model(card);
            device.compute_capability = card.compute_capability;
            (device.uuid, device.memory_bytes) = (own.and_then(|card| short(&card.uuid)), card.memory_bytes);
        }
    }
}

/// The interval of an event, unless it runs backwards or lies beyond what a timeline can hold.
pub(super) fn valid_interval(start: i64, end: i64) -> Option<Interval> {
    (-Interval::LIMIT <= start && start <= end && end <= Interval::LIMIT).then_some(Interval { start, end })
}
