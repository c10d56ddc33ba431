//! The job's processes and threads as known so far, and the updates that tell the recording of each change.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stepscope_traces::recording::{Sink, event};
use stepscope_traces::{Ns, ThreadState};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
}

impl Task {
    pub fn leader(pid: u32) -> Self {
        Self { pid, tid: pid }
    }
}

/// What a thread does, and what it waits on.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Activity {
    pub state: ThreadState,
    pub resource: Option<Arc<str>>,
    pub mount: Option<Arc<str>>,
    pub bytes: u64,
}

impl From<ThreadState> for Activity {
    fn from(state: ThreadState) -> Self {
        Self { state, ..Self::default() }
    }
}

/// An event whose texts the sink has not seen yet.
#[derive(Debug)]
pub enum Update {
    Process { at: Ns, pid: u32, parent: u32, name: Arc<str> },
    ThreadName { task: Task, name: Arc<str> },
    State { task: Task, at: Ns, activity: Activity, waker: u32 },
    Warning(String),
}

impl Update {
    pub fn write(self, sink: &mut dyn Sink) {
        let event = match self {
            Self::Process { at, pid, parent, name } => {
                event::Process { at, pid, parent, name: sink.text(&name), rank: None, world_size: None }
                    .into()
            }
            Self::ThreadName { task: Task { pid, tid }, name } => {
                event::ThreadName { pid, tid, name: sink.text(&name) }.into()
            }
            Self::State { task: Task { pid, tid }, at, activity, waker } => {
                let Activity { state, resource, mount, bytes } = activity;
                let [resource, mount] = [resource, mount].map(|name| name.map_or(0, |name| sink.text(&name)));
                event::State { pid, tid, at, state, waker, resource, mount, bytes }.into()
            }
            Self::Warning(message) => return sink.warning(&message),
        };
        sink.event(event);
    }
}

#[derive(Default)]
struct Thread {
    name: Option<Arc<str>>,
    activity: Activity,
    since: Ns,
}

#[derive(Default)]
struct Process {
    /// As last noted.
    name: Option<Arc<str>>,
    threads: FxHashMap<u32, Thread>,
}

/// Holds live threads only, so its size does not grow with the run.
#[derive(Default)]
pub struct ProcessTable {
    pub updates: Vec<Update>,
    /// When the window closed, if it is closed.
    pub closed_at: Option<Ns>,
    processes: FxHashMap<u32, Process>,
}

impl ProcessTable {
    pub fn has_process(&self, pid: u32) -> bool {
        self.processes.contains_key(&pid)
    }

    pub fn has(&self, task: Task) -> bool {
        self.processes.get(&task.pid).is_some_and(|process| process.threads.contains_key(&task.tid))
    }

    pub fn process_name(&self, pid: u32) -> Option<&str> {
        self.processes.get(&pid)?.name.as_deref()
    }

    pub fn thread_name(&self, task: Task) -> Option<Arc<str>> {
        self.processes.get(&task.pid)?.threads.get(&task.tid)?.name.clone()
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        self.processes.keys().copied()
    }

    pub fn tasks_of(&self, pid: u32) -> Vec<Task> {
        let threads = self.processes.get(&pid).into_iter().flat_map(|process| process.threads.keys());
        threads.map(|&tid| Task { pid, tid }).collect()
    }

    pub fn tasks(&self) -> Vec<Task> {
        self.processes.keys().flat_map(|&pid| self.tasks_of(pid)).collect()
    }

    pub fn add(&mut self, task: Task) {
        self.thread(task);
    }

    fn thread(&mut self, task: Task) -> &mut Thread {
        self.processes.entry(task.pid).or_default().threads.entry(task.tid).or_default()
    }

    /// The process was forked by `parent`, or with a `parent` of zero ran a new program.
    pub fn process(&mut self, pid: u32, parent: u32, at: Ns, name: &str) {
        self.processes.entry(pid).or_default().name = Some(name.into());
        self.updates.push(Update::Process { at, pid, parent, name: name.into() });
        self.name(Task::leader(pid), name);
    }

    pub fn name(&mut self, task: Task, name: &str) {
        let thread = self.thread(task);
        if thread.name.as_deref() != Some(name) {
            let name = thread.name.insert(name.into()).clone();
            self.updates.push(Update::ThreadName { task, name });
        }
    }

    /// Each thread's changes get rising times, so that sorting them cannot change their order.
    pub fn enter(&mut self, task: Task, at: Ns, activity: impl Into<Activity>, waker: u32) {
        let mut activity = activity.into();
        let mut at = at;
        if let Some(closed_at) = self.closed_at.filter(|&closed_at| at >= closed_at) {
            (at, activity) = (closed_at, Activity::default());
        }
        let thread = self.thread(task);
        if thread.activity == activity && activity.bytes == 0 {
            return;
        }
        thread.since = at.max(thread.since + 1);
        thread.activity = activity.clone();
        let at = thread.since;
        self.updates.push(Update::State { task, at, activity, waker });
    }

    pub fn end(&mut self, task: Task, at: Ns) {
        self.enter(task, at, ThreadState::Unknown, 0);
        if let Some(process) = self.processes.get_mut(&task.pid) {
            process.threads.remove(&task.tid);
            if process.threads.is_empty() {
                self.processes.remove(&task.pid);
            }
        }
    }

    /// Nothing is known of any thread from `at` on.
    pub fn lose_sight(&mut self, at: Ns) {
        for task in self.tasks() {
            self.enter(task, at, ThreadState::Unknown, 0);
        }
    }

    pub fn warn(&mut self, message: String) {
        self.updates.push(Update::Warning(message));
    }

    pub fn warn_of_loss(&mut self, records: impl std::fmt::Display) {
        self.warn(format!(
            "{records} scheduler records were lost because the job switched threads faster than they were \
             read; what its threads did meanwhile is unknown"
        ));
    }
}
