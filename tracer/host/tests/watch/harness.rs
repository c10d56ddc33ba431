//! Runs the subject under a collector, and keeps what both said.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde_json::Value;
use stepscope_host::{Collector, Elevated, Method};
use stepscope_testkit::{Disturbance, ORDINARY_USER, Watch, as_ordinary_user};
use stepscope_traces::recording::{Event, Sink, TextId, event};
use stepscope_traces::{FrameKind, Interval, Ns, SourceStatus, ThreadState, Timestamp};

const DEADLINE: Duration = Duration::from_secs(120);
const DRAIN_PERIOD: Duration = Duration::from_millis(10);

/// One line of the subject's output.
#[derive(Clone, Debug)]
pub struct Mark(pub Value);

impl Mark {
    pub fn number(&self, key: &str) -> i64 {
        self.0[key].as_i64().unwrap_or_else(|| panic!("no {key} in {self:?}"))
    }

    pub fn id(&self, key: &str) -> u32 {
        self.number(key) as u32
    }

    pub fn time(&self) -> Interval {
        nanos(self.number("start"), self.number("end"))
    }

    pub fn blocked(&self) -> Ns {
        self.time().len() - self.number("cpu") - self.number("queued")
    }
}

#[derive(Default)]
pub struct Seen {
    texts: Vec<String>,
    pub processes: Vec<event::Process>,
    pub names: Vec<event::ThreadName>,
    /// By tid.
    pub states: BTreeMap<u32, Vec<event::State>>,
    pub warnings: Vec<String>,
    pub disturbance: Disturbance,
    marks: Vec<Mark>,
}

impl Sink for Seen {
    fn event(&mut self, event: Event) {
        match event {
            Event::Process(process) => self.processes.push(process),
            Event::ThreadName(name) => self.names.push(name),
            Event::State(state) => {
                let states = self.states.entry(state.tid).or_default();
                states.insert(states.partition_point(|earlier| earlier.at <= state.at), state);
            }
            Event::Warning(warning) => self.warnings.push(self.text_of(warning.message).into()),
            other => panic!("unexpected {other:?}"),
        }
    }

    fn text(&mut self, text: &str) -> TextId {
        self.texts.push(text.into());
        self.texts.len() as TextId
    }

    fn frame(&mut self, _: u32, _: FrameKind, _: &str, _: &str, _: u32) -> u32 {
        panic!("the collector has no stacks")
    }
}

impl Seen {
    pub fn text_of(&self, id: TextId) -> &str {
        id.checked_sub(1).map_or("", |index| &self.texts[index as usize])
    }

    pub fn mark(&self, name: &str) -> Mark {
        self.marks.iter().find(|mark| mark.0["name"] == name).unwrap_or_else(|| panic!("no {name}")).clone()
    }

    /// Each state of the thread, its length within `time`, and the event that ended it.
    pub fn spans(
        &self,
        tid: u32,
        time: Interval,
    ) -> impl Iterator<Item = (&event::State, Ns, &event::State)> {
        self.states.get(&tid).into_iter().flat_map(|states| states.windows(2)).filter_map(move |pair| {
            Some((&pair[0], nanos(pair[0].at, pair[1].at).intersection(time)?.len(), &pair[1]))
        })
    }

    pub fn time_in(&self, tid: u32, time: Interval, state: ThreadState) -> Ns {
        self.spans(tid, time).filter(|(span, ..)| span.state == state).map(|(_, length, _)| length).sum()
    }

    pub fn time_of(&self, mark: &Mark, state: ThreadState) -> Ns {
        self.time_in(mark.id("tid"), mark.time(), state)
    }
}

pub struct Job {
    pub collector: Collector,
    pub status: SourceStatus,
    pub seen: Seen,
    pub root: Child,
    marks: Receiver<Mark>,
    _folder: tempfile::TempDir,
}

impl Job {
    /// The subject is held before its exec until `resume`.
    pub fn held(method: Method, plants: &[&str]) -> Option<Self> {
        Self::start(method, plants, None)
    }

    /// An ordinary user's job, and a collector that works for that user.
    pub fn held_for_a_user(plants: &[&str]) -> Option<Self> {
        Self::start(Method::Ebpf, plants, Some(Elevated::fork(ORDINARY_USER, ORDINARY_USER)))
    }

    fn start(method: Method, plants: &[&str], elevated: Option<Elevated>) -> Option<Self> {
        // Not in `/tmp`, which may be in memory.
        let folder = tempfile::tempdir_in("/var/tmp").unwrap();
        let mut command = Command::new("sh");
        if elevated.is_some() {
            std::os::unix::fs::chown(&folder, Some(ORDINARY_USER), None).unwrap();
            as_ordinary_user(&mut command);
        }
        let mut root = command
            .args(["-c", r#"echo && read go && exec "$@""#, "sh"])
            .arg(stepscope_testkit::python()?)
            .args(["-S", "-c", include_str!("subject.py")])
            .args(plants)
            .current_dir(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(root.stdout.take().unwrap()).lines().map_while(Result::ok);
        lines.next().unwrap();
        let (sender, marks) = mpsc::channel();
        std::thread::spawn(move || lines.try_for_each(|line| sender.send(Mark(line.parse().unwrap()))));
        let (collector, status) = Collector::start_with(method, root.id(), elevated);
        Some(Self { collector, status, seen: Seen::default(), root, marks, _folder: folder })
    }

    pub fn resume(&mut self) {
        writeln!(self.root.stdin.as_ref().unwrap()).unwrap();
    }

    /// Waits for the subject's next mark without draining.
    pub fn next_mark(&mut self) -> Mark {
        self.marks.recv_timeout(DEADLINE).unwrap()
    }

    pub fn drain_until(&mut self, done: impl Fn(&Seen) -> bool) {
        let start = Instant::now();
        while !done(&self.seen) {
            assert!(start.elapsed() < DEADLINE, "the collector never reported what the test waits for");
            std::thread::sleep(DRAIN_PERIOD);
            self.collector.drain(&mut self.seen);
        }
    }

    /// Lets the subject run to its end.
    pub fn finish(mut self) -> Seen {
        let watch = Watch::start();
        self.resume();
        loop {
            match self.marks.recv_timeout(DRAIN_PERIOD) {
                Ok(mark) => self.seen.marks.push(mark),
                Err(RecvTimeoutError::Timeout) => self.collector.drain(&mut self.seen),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        assert!(self.root.wait().unwrap().success());
        self.seen.disturbance = watch.stop();
        self.collector.finish(&mut self.seen);
        let ends_unknown =
            |states: &Vec<event::State>| states[states.len() - 1].state == ThreadState::Unknown;
        assert!(self.seen.states.values().all(ends_unknown));
        self.seen
    }
}

pub fn nanos(start: i64, end: i64) -> Interval {
    Interval::new(Timestamp::from_ns(start), Timestamp::from_ns(end))
}

pub fn now() -> Ns {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}
