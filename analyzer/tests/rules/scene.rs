//! Builds timelines by hand. All times here are in microseconds.

use serde_json::{Map, Value};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use stepscope_analyzer::{Analysis, Options, Survey};
use stepscope_testkit::assert_consistent;
use stepscope_traces::*;

pub const US: Ns = 1000;
pub const MAIN: ThreadId = ThreadId(0);

pub fn instant(at: Ns) -> Timestamp {
    Timestamp::from_ns(at * US)
}

pub fn interval(time: Range<Ns>) -> Interval {
    Interval::new(instant(time.start), instant(time.end))
}

/// A recording of one process, whose main thread is [`MAIN`].
pub struct Scene(pub Timeline);

impl Scene {
    pub fn new(length: Ns) -> Self {
        let mut scene = Self(Timeline::default());
        scene.0.origin.recorded = interval(0..length);
        scene.process(None);
        scene
    }

    /// Returns its main thread.
    pub fn process(&mut self, parent: Option<ThreadId>) -> ThreadId {
        let pid = 100 * (self.0.processes.len() as i64 + 1);
        let parent = parent.map(|thread| self.0.thread(thread).process);
        let process = self.0.add_process(Process { pid, parent, ..Process::default() });
        self.0.add_thread(Thread { process, tid: pid, ..Thread::default() })
    }

    /// Another thread of the first process.
    pub fn thread(&mut self, name: &str) -> ThreadId {
        let (tid, name) = (100 + self.0.threads.len() as i64, self.0.names.intern(name));
        self.0.add_thread(Thread { tid, name, ..Thread::default() })
    }

    pub fn edit(&mut self, thread: ThreadId) -> &mut Thread {
        &mut self.0.threads[thread.index()]
    }

    /// From `function file line` triples, outermost first.
    pub fn stack(&mut self, frames: &[(&str, &str, u32)]) -> StackId {
        frames.iter().fold(StackId::EMPTY, |caller, &(function, file, line)| {
            let (function, file) = (self.0.names.intern(function), self.0.names.intern(file));
            self.0.stacks.push(caller, Frame { kind: FrameKind::Python, function, file, line })
        })
    }

    pub fn span(&mut self, thread: ThreadId, kind: SpanKind, id: u64, time: Range<Ns>) -> &mut Span {
        self.edit(thread).spans.push(Span { time: interval(time), kind, id, ..Span::default() });
        self.edit(thread).spans.last_mut().unwrap()
    }

    pub fn range(&mut self, name: &str, time: Range<Ns>) {
        let name = self.0.names.intern(name);
        self.span(MAIN, SpanKind::Range, 0, time).name = name;
    }

    /// Makes `time` the one step.
    pub fn step(&mut self, time: Range<Ns>) {
        self.range("ProfilerStep#1", time);
    }

    /// A thread's calls must be added in order of time.
    pub fn call(&mut self, thread: ThreadId, kind: CallKind, time: Range<Ns>, stack: StackId) -> CallRef {
        self.edit(thread).calls.push(Call { time: interval(time), kind, stack, ..Call::default() });
        CallRef { thread, index: self.edit(thread).calls.len() as u32 - 1 }
    }

    pub fn device(&mut self, process: ProcessId, ordinal: u32) -> &mut Device {
        let devices = &mut self.0.devices;
        let known = devices.iter().position(|device| (device.process, device.ordinal) == (process, ordinal));
        let index = known.unwrap_or_else(|| {
            devices.push(Device { process, ordinal, ..Device::default() });
            devices.len() - 1
        });
        &mut devices[index]
    }

    pub fn op(&mut self, name: &str, time: Range<Ns>, launch: Option<CallRef>) -> &mut DeviceOp {
        let name = self.0.names.intern(name);
        let process = launch.map_or(ProcessId(0), |call| self.0.thread(call.thread).process);
        let ops = &mut self.device(process, 0).ops;
        ops.push(DeviceOp { time: interval(time), name, launch, count: 1, ..DeviceOp::default() });
        ops.last_mut().unwrap()
    }

    /// A kernel whose launch call takes the microsecond before `queued`.
    pub fn kernel(&mut self, thread: ThreadId, queued: Ns, time: Range<Ns>) {
        self.kernel_from(thread, StackId::EMPTY, "kernel", queued, time);
    }

    pub fn kernel_from(&mut self, thread: ThreadId, stack: StackId, name: &str, queued: Ns, time: Range<Ns>) {
        let launch = self.call(thread, CallKind::Launch, queued - 1..queued, stack);
        self.op(name, time, Some(launch));
    }

    pub fn state(&mut self, thread: ThreadId, at: Ns, state: ThreadState) -> &mut StateChange {
        self.edit(thread).states.push(StateChange { at: instant(at), state, ..StateChange::default() });
        self.edit(thread).states.last_mut().unwrap()
    }

    pub fn states(&mut self, thread: ThreadId, changes: &[(Ns, ThreadState)]) {
        for &(at, state) in changes {
            self.state(thread, at, state);
        }
    }

    /// The thread runs from zero on, but for `time`.
    pub fn block(&mut self, thread: ThreadId, time: Range<Ns>, state: ThreadState, waker: Option<ThreadId>) {
        self.state(thread, 0, ThreadState::Running);
        self.state(thread, time.start, state).waker = waker;
        self.state(thread, time.end, ThreadState::Running);
    }

    pub fn sample(&mut self, thread: ThreadId, at: Ns, frames: &[(&str, &str, u32)], holds_gil: bool) {
        let stack = self.stack(frames);
        self.edit(thread).stacks_sampled = true;
        self.edit(thread).stacks.push(StackChange { at: instant(at), stack, holds_gil });
    }

    pub fn timeline(&self) -> Timeline {
        let mut timeline = self.0.clone();
        for thread in &mut timeline.threads {
            thread.spans.sort_by_key(|span| (span.time.start, Reverse(span.time.end)));
            thread.states.sort_by_key(|change| change.at);
            thread.stacks.sort_by_key(|change| change.at);
        }
        timeline.devices.iter_mut().for_each(|device| device.ops.sort_by_key(|op| op.time.start));
        timeline
    }

    pub fn report(&self) -> Value {
        report(&[self.timeline()], &Options::default())
    }

    /// The only rank.
    pub fn rank(&self) -> Value {
        let [rank] = <[Value; 1]>::try_from(self.report()["ranks"].as_array().unwrap().clone()).unwrap();
        rank
    }

    pub fn steps(&self) -> Vec<Range<Ns>> {
        steps(&self.rank())
    }

    /// The causes of waiting in the summary.
    pub fn waiting(&self) -> Value {
        microseconds(&self.rank()["summary"]["waiting"])
    }

    pub fn dataloader(&self) -> Value {
        microseconds(&self.rank()["summary"]["dataloader"])
    }

    pub fn warns(&self, words: &str) -> bool {
        self.report()["warnings"].to_string().contains(words)
    }

    pub fn text(&self, colour: bool) -> String {
        let mut text = Vec::new();
        Survey::new([self.timeline()], &Options::default())
            .unwrap()
            .analyze()
            .unwrap()
            .report()
            .write_text(&mut text, colour)
            .unwrap();
        String::from_utf8(text).unwrap()
    }

    /// Widths in nanoseconds.
    pub fn folded(&self, options: &Options) -> BTreeMap<String, Ns> {
        let mut text = Vec::new();
        let graph =
            Survey::new([self.timeline()], options).unwrap().analyze().unwrap().flame_graph().unwrap();
        graph.write_folded(&mut text).unwrap();
        let parse =
            |line: &str| line.rsplit_once(' ').map(|(stack, width)| (stack.into(), width.parse().unwrap()));
        String::from_utf8(text).unwrap().lines().map(|line| parse(line).unwrap()).collect()
    }

    pub fn svg(&self) -> String {
        let mut svg = Vec::new();
        let graph =
            Survey::new([self.timeline()], &Options::default()).unwrap().analyze().unwrap().flame_graph();
        graph.unwrap().write_svg(&mut svg).unwrap();
        String::from_utf8(svg).unwrap()
    }
}

/// One step of 10 ms in which the GPU idles from 1 ms to 9 ms, when `launcher` queues a kernel.
pub fn idle_for_8_ms(launcher: impl FnOnce(&mut Scene) -> ThreadId) -> Scene {
    let mut scene = Scene::new(10_000);
    scene.step(0..10_000);
    scene.kernel(MAIN, 1, 0..1000);
    let launcher = launcher(&mut scene);
    scene.kernel(launcher, 9000, 9000..10_000);
    scene
}

/// It must be the same if the job is analysed a few events at a time.
pub fn report(job: &[Timeline], options: &Options) -> Value {
    let whole = checked(&Survey::new(job.to_vec(), options).unwrap().analyze().unwrap());
    crate::windows::assert_same_in_windows(job, options, &whole);
    whole
}

/// Its report, which must agree with itself whatever the scene.
pub fn checked(analysis: &Analysis) -> Value {
    let (mut json, mut text) = (Vec::new(), Vec::new());
    analysis.report().write_json(&mut json).unwrap();
    analysis.report().write_text(&mut text, false).unwrap();
    let report = serde_json::from_slice(&json).unwrap();
    assert_consistent(&report, &String::from_utf8(text).unwrap());
    report
}

pub fn ns(value: &Value) -> Ns {
    value.as_i64().unwrap()
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

pub fn steps(rank: &Value) -> Vec<Range<Ns>> {
    let time = |step: &Value| ns(&step["start_ns"]) / US..(ns(&step["start_ns"]) + ns(&step["wall_ns"])) / US;
    list(&rank["steps"]).iter().map(time).collect()
}

/// A map of nanoseconds in microseconds, without its zeros and the `_ns` of its keys.
pub fn microseconds(times: &Value) -> Value {
    let entries = times.as_object().unwrap().iter().filter(|(_, time)| ns(time) != 0);
    Value::Object(Map::from_iter(entries.map(|(key, time)| (key.replace("_ns", ""), (ns(time) / US).into()))))
}
