//! Sorts a recording's events into the processes, threads and devices of a timeline.

use super::blocks::Block;
use super::coverage::Coverage;
use super::definitions::Definitions;
use super::event::{self, Event};
use super::links::Links;
use super::op_names::OpNames;
use super::sources::Statuses;
use crate::ordered::{Finger, sort_nearly_sorted};
use crate::*;
use crate::{Device, Thread, Timeline};
use rustc_hash::{FxHashMap, FxHashSet};

pub struct Assembler {
    pub timeline: Timeline,
    definitions: Definitions,
    processes: FxHashMap<u32, ProcessId>,
    threads: FxHashMap<(u32, u32), ThreadId>,
    /// By pid and ordinal.
    devices: FxHashMap<(u32, u32), usize>,
    /// Those of the last event, which are mostly the next one's too.
    recent_thread: Option<((u32, u32), ThreadId)>,
    recent_device: Option<((u32, u32), usize)>,
    /// When a process was seen to have a parent, and that one's pid.
    parents: Vec<(Ns, ProcessId, u32)>,
    switches: Vec<event::ContextSwitch>,
    links: Links,
    op_names: OpNames,
    statuses: Statuses,
    warned: FxHashSet<Name>,
    coverage: Coverage,
}

fn interval(start: Ns, duration: u64) -> Interval {
    Interval::new(start, start.saturating_add_unsigned(duration).min(Interval::LIMIT))
}

impl Assembler {
    pub fn new(timeline: Timeline, definitions: Definitions) -> Self {
        Self {
            timeline,
            definitions,
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            devices: FxHashMap::default(),
            recent_thread: None,
            recent_device: None,
            parents: Vec::new(),
            switches: Vec::new(),
            links: Links::default(),
            op_names: OpNames::default(),
            statuses: Statuses::default(),
            warned: FxHashSet::default(),
            coverage: Coverage::default(),
        }
    }

    pub fn take_block(&mut self, block: &Block) {
        // Inlined into the loop over each kind, an event never takes shape in memory.
        block.for_each_event(
            #[inline(always)]
            |event| self.take(event),
        );
    }

    #[inline(always)]
    pub fn take(&mut self, event: Event) {
        match event {
            Event::Frame(_) => {}
            Event::Process(process) => self.take_process(process),
            Event::ThreadName(event) => {
                self.thread(event.pid, event.tid).name = self.definitions.name(event.name)
            }
            Event::State(state) => self.take_state(state),
            Event::StackSample(event::StackSample { pid, tid, at, stack, holds_gil }) => {
                let stack = self.definitions.stack(stack);
                self.thread(pid, tid).stacks.push(StackChange { at, stack, holds_gil });
            }
            Event::Call(call) => self.take_call(call),
            Event::Correlation(event) => {
                let thread = self.thread_id(event.pid, event.tid);
                self.links.add_api_record(thread, interval(event.start, event.duration), event.correlation);
            }
            Event::DeviceOp(op) => self.take_op(op),
            Event::DeviceGap(gap) => {
                let process = self.count_lost(gap.pid, gap.lost);
                let time = interval(gap.start, gap.duration.unwrap_or(u64::MAX));
                self.coverage.add_device_gap(process, gap.device, time);
            }
            Event::ThreadGap(gap) => {
                self.count_lost(gap.pid, gap.lost);
                self.thread(gap.pid, gap.tid).gaps.push(interval(gap.start, gap.duration));
            }
            Event::Span(span) => self.take_span(span),
            Event::Device(device) => self.take_device(device),
            Event::DeviceSample(sample) => self.take_device_sample(sample),
            Event::ContextSwitch(switch) => self.switches.push(switch),
            Event::UserSample(sample) => self.take_user_sample(sample),
            Event::Status(event::Status { pid, source, on, method, reason }) => {
                self.statuses.add(
                    pid,
                    source,
                    SourceStatus { on, method: self.text(method), reason: self.text(reason) },
                );
            }
            Event::Warning(warning) => {
                // Every rank and worker says the same thing.
                if self.warned.insert(self.definitions.name(warning.message)) {
                    self.timeline.warnings.extend(self.text(warning.message));
                }
            }
            Event::Window(window) => self.coverage.add_window(window),
            Event::Progress(progress) => self.coverage.reach(progress.at),
            Event::End(end) => self.coverage.end(end),
        }
    }

    /// Notes that this many bytes could not be read at this point of the file.
    pub fn damage(&mut self, bytes: usize) {
        self.coverage.damage(bytes);
    }

    pub fn finish(mut self) -> Timeline {
        for thread in &mut self.timeline.threads {
            thread.spans.sort_by_key(|span| (span.time.start, -span.time.end));
            sort_nearly_sorted(&mut thread.states, |change| change.at);
            thread.stacks.sort_by_key(|sample| sample.at);
            thread.stacks_sampled = true;
        }
        self.name_wakers();
        self.name_parents();
        self.pair_switches();
        let mut timeline = self.timeline;
        timeline.telemetry.sort_by_key(|sample| sample.at);
        timeline.sources = self.statuses.merge();
        self.links.apply(&mut timeline);
        self.coverage.apply(&mut timeline);
        timeline
    }

    fn name_wakers(&mut self) {
        let by_tid: FxHashMap<u32, ThreadId> =
            self.threads.iter().map(|(&(_, tid), &id)| (tid, id)).collect();
        for Thread { states, .. } in &mut self.timeline.threads {
            let finger = Finger::default();
            for index in 0..states.len() {
                let Some(ThreadId(tid)) = states[index].waker.take() else { continue };
                if let Some(block) =
                    finger.search(states, |change| change.at < states[index].at).checked_sub(1)
                {
                    states[block].waker = by_tid.get(&tid).copied();
                }
            }
        }
    }

    /// The first parent counts, since an orphan gets another. Reused pids could make a cycle, which is left open.
    fn name_parents(&mut self) {
        self.parents.sort_unstable();
        let processes = &mut self.timeline.processes;
        for &(_, child, parent) in &self.parents {
            let parent = self.processes.get(&parent).copied();
            let mut ancestors = std::iter::successors(parent, |ancestor| processes[ancestor.index()].parent);
            if processes[child.index()].parent.is_none() && !ancestors.any(|ancestor| ancestor == child) {
                processes[child.index()].parent = parent;
            }
        }
    }

    /// A switch does not name its device, so only a process with one device gets its turns.
    fn pair_switches(&mut self) {
        self.switches.sort_by_key(|switch| (switch.pid, switch.context, switch.at, switch.resident));
        for switches in self.switches.chunk_by(|a, b| (a.pid, a.context) == (b.pid, b.context)) {
            let process = self.processes.get(&switches[0].pid).copied();
            let mut own = self.timeline.devices.iter_mut().filter(|device| Some(device.process) == process);
            let (Some(device), None) = (own.next(), own.next()) else { continue };
            let ends = switches[1..].iter().map(|next| (!next.resident).then_some(next.at));
            let turns = switches.iter().zip(ends.chain([Some(Interval::LIMIT)]));
            let turns = turns.filter(|(switch, _)| switch.resident);
            device.resident.extend(turns.filter_map(|(switch, end)| Some(Interval::new(switch.at, end?))));
            device.resident.sort_unstable();
        }
    }

    fn take_user_sample(&mut self, sample: event::UserSample) {
        let event::UserSample { start, duration, uuid, pid, busy_percent, memory_bytes, mps } = sample;
        let (time, uuid) = (interval(start, duration), self.definitions.name(uuid));
        self.timeline.gpu_users.push(UserSample { time, uuid, pid, busy_percent, memory_bytes, mps });
    }

    fn take_process(&mut self, event: event::Process) {
        let id = self.process_id(event.pid);
        if event.parent != 0 {
            self.parents.push((event.at, id, event.parent));
        }
        let name = self.definitions.name(event.name);
        let process = &mut self.timeline.processes[id.index()];
        process.rank = event.rank.or(process.rank);
        process.world_size = event.world_size.or(process.world_size);
        if name != Name::NONE {
            process.name = name;
        }
    }

    #[inline(always)]
    fn take_state(&mut self, event: event::State) {
        let event::State { pid, tid, at, state, waker, resource, mount, bytes } = event;
        let (resource, mount) = (self.definitions.name(resource), self.definitions.name(mount));
        let thread = self.thread_id(pid, tid);
        // Until `name_wakers`, it is a tid, and is on the change that ends the block.
        let waker = (waker != 0).then_some(ThreadId(waker));
        let change = StateChange { at, state, waker, resource, mount, bytes };
        self.timeline.threads[thread.index()].states.push(change);
    }

    #[inline(always)]
    fn take_call(&mut self, event: event::Call) {
        let thread = self.thread_id(event.pid, event.tid);
        let call = Call {
            time: interval(event.start, event.duration),
            kind: event.kind,
            name: self.definitions.name(event.name),
            stack: self.definitions.stack(event.stack),
            device: event.device.and_then(|ordinal| ordinal.try_into().ok()),
            bytes: event.bytes,
        };
        self.links.add_call(thread, call);
        if event.correlation != 0 {
            self.links.add_api_record(thread, interval(event.start, event.duration), event.correlation);
        }
    }

    #[inline(always)]
    fn take_op(&mut self, event: event::DeviceOp) {
        let event::DeviceOp { kind, stream, count, blocks, bytes, pageable, .. } = event;
        let time = interval(event.start, event.duration);
        let device = self.device_index(event.pid, event.device);
        let recorded_name = self.definitions.name(event.name);
        if event.name != 0 && recorded_name == Name::NONE {
            // Without its name, a kernel may be compute or communication.
            self.timeline.devices[device].gaps.push(time);
            self.count_lost(event.pid, 1);
            return;
        }
        let name = self.op_names.of(kind, recorded_name, pageable, &mut self.timeline.names);
        let op = DeviceOp { time, kind, name, stream, launch: None, count, blocks, bytes, pageable };
        self.links.add_op(device, op, event.correlation);
    }

    fn take_span(&mut self, event: event::Span) {
        let event::Span { pid, tid, start, duration, kind, name, stack, id, amount } = event;
        let (name, stack) = (self.definitions.name(name), self.definitions.stack(stack));
        self.thread(pid, tid).spans.push(Span {
            time: interval(start, duration),
            kind,
            name,
            stack,
            id,
            amount,
        });
    }

    fn take_device(&mut self, event: event::Device) {
        let (name, uuid) = (self.text(event.name), self.text(event.uuid));
        let index = self.device_index(event.pid, event.ordinal);
        let device = &mut self.timeline.devices[index];
        (device.name, device.uuid) = (name, uuid);
        (device.multiprocessors, device.memory_bytes) = (event.multiprocessors, event.memory_bytes);
        device.compute_capability = crate::ComputeCapability::new(event.compute_major, event.compute_minor);
    }

    fn take_device_sample(&mut self, sample: event::DeviceSample) {
        self.timeline.telemetry.push(DeviceSample {
            at: sample.at,
            uuid: self.definitions.name(sample.uuid),
            utilisation_percent: sample.utilisation_percent,
            memory_used_bytes: sample.memory_used_bytes,
            power_milliwatts: sample.power_milliwatts,
            energy_millijoules: sample.energy_millijoules,
            sm_clock_mhz: sample.sm_clock_mhz,
            memory_clock_mhz: sample.memory_clock_mhz,
            temperature_celsius: sample.temperature_celsius,
            throttle_reasons: sample.throttle_reasons,
            sm_activity_percent: sample.sm_activity_percent,
            occupancy_percent: sample.occupancy_percent,
            tensor_percent: sample.tensor_percent,
            memory_bandwidth_percent: sample.memory_bandwidth_percent,
        });
    }

    fn count_lost(&mut self, pid: u32, records: u64) -> ProcessId {
        let id = self.process_id(pid);
        let lost = &mut self.timeline.processes[id.index()].lost;
        *lost = lost.saturating_add(records);
        id
    }

    /// Cut short, since any number of events can each ask for a copy.
    fn text(&self, id: super::TextId) -> Option<String> {
        let text = self.timeline.names.text(self.definitions.name(id));
        (!text.is_empty()).then(|| text[..text.floor_char_boundary(4096)].to_owned())
    }

    fn process_id(&mut self, pid: u32) -> ProcessId {
        let new = || self.timeline.add_process(Process { pid: pid.into(), ..Process::default() });
        *self.processes.entry(pid).or_insert_with(new)
    }

    #[inline]
    fn thread_id(&mut self, pid: u32, tid: u32) -> ThreadId {
        match self.recent_thread {
            Some((recent, id)) if recent == (pid, tid) => id,
            _ => {
                let id = self.threads.get(&(pid, tid)).copied().unwrap_or_else(|| self.add_thread(pid, tid));
                self.recent_thread.insert(((pid, tid), id)).1
            }
        }
    }

    #[cold]
    fn add_thread(&mut self, pid: u32, tid: u32) -> ThreadId {
        let process = self.process_id(pid);
        let id = self.timeline.add_thread(Thread { process, tid: tid.into(), ..Thread::default() });
        self.threads.insert((pid, tid), id);
        id
    }

    fn thread(&mut self, pid: u32, tid: u32) -> &mut Thread {
        let id = self.thread_id(pid, tid);
        &mut self.timeline.threads[id.index()]
    }

    #[inline]
    fn device_index(&mut self, pid: u32, ordinal: u32) -> usize {
        match self.recent_device {
            Some((recent, index)) if recent == (pid, ordinal) => index,
            _ => {
                let index = self
                    .devices
                    .get(&(pid, ordinal))
                    .copied()
                    .unwrap_or_else(|| self.add_device(pid, ordinal));
                self.recent_device.insert(((pid, ordinal), index)).1
            }
        }
    }

    #[cold]
    fn add_device(&mut self, pid: u32, ordinal: u32) -> usize {
        let (process, index) = (self.process_id(pid), self.timeline.devices.len());
        self.timeline.devices.push(Device { process, ordinal, ..Device::default() });
        self.devices.insert((pid, ordinal), index);
        index
    }
}
