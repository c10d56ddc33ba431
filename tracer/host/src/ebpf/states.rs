//! Turns the kernel's records into each thread's states.

use rustc_hash::FxHashMap;
use stepscope_traces::Ns;
use stepscope_traces::ThreadState::{Blocked, Runnable, Running};

use super::record;
use crate::clock::from_kernel;
use crate::process_table::{Activity, ProcessTable, Task};
use stepscope_ebpf_abi::{Block, Header, kind};

#[derive(Default, Clone, Copy, PartialEq)]
enum Place {
    #[default]
    OnCpu,
    /// On a CPU or waiting for one: `/proc` does not say which.
    Ready,
    Queued,
    Asleep,
}

#[derive(Default)]
struct Thread {
    place: Place,
    since: Ns,
    /// Who woke it while it was still on its way off the CPU.
    early_waker: u32,
    invocation: u64,
    /// When it last left a CPU, as the records count it.
    cpu_time: Option<u32>,
}

#[derive(Default)]
pub struct States {
    /// The threads of which something has been heard since `watched_since`.
    threads: FxHashMap<Task, Thread>,
    /// No record is missing from here on. `None` while the scheduler is not watched.
    watched_since: Option<Ns>,
    last_record: Ns,
    pub lost: u64,
    /// Whether there are threads whose state only `/proc` can tell.
    pub needs_survey: bool,
    /// Processes that the kernel programs have let go of, and that a survey must not find again.
    pub newly_withheld: Vec<u32>,
    has_withheld: bool,
}

impl States {
    pub fn watch(&mut self, since: Option<Ns>) {
        self.threads.clear();
        self.watched_since = since;
    }

    pub fn is_unheard(&self, task: Task) -> bool {
        self.watched_since.is_some() && !self.threads.contains_key(&task)
    }

    /// `lost` records in all have been dropped before `at`, and any thread may have changed unseen.
    pub fn count_losses(&mut self, processes: &mut ProcessTable, lost: u64, at: Ns) {
        if lost > self.lost {
            self.lost = lost;
            processes.lose_sight(self.last_record);
            self.watch(self.watched_since.map(|since| since.max(at)));
            self.needs_survey = true;
        }
    }

    /// No more records will come.
    pub fn go_blind(&mut self, processes: &mut ProcessTable) {
        processes.lose_sight(self.last_record);
        self.watch(None);
    }

    /// A thread that has had no record has been as `/proc` shows it all along.
    pub fn surveyed(&mut self, processes: &mut ProcessTable, task: Task, activity: Activity) {
        if let Some(since) = self.watched_since.filter(|_| self.is_unheard(task)) {
            let place = if activity.state == Running { Place::Ready } else { Place::Asleep };
            self.threads.insert(task, Thread { place, since, ..Thread::default() });
            processes.enter(task, since, activity, 0);
        }
    }

    pub fn record(&mut self, processes: &mut ProcessTable, bytes: &[u8]) {
        let Some((header, text)) = record::split::<Header>(bytes) else { return };
        let (task, at) = (Task { pid: header.pid, tid: header.tid }, from_kernel(header.at));
        self.count_losses(processes, header.lost, at);
        self.last_record = at;
        match header.kind {
            kind::FORK => self.fork(processes, task, at, header.other, &record::thread_name(text)),
            kind::EXEC => self.exec(processes, task, at, &record::thread_name(text)),
            kind::RENAME => processes.name(task, &record::thread_name(text)),
            kind::EXIT => self.exit(processes, task, at),
            kind::WITHHELD => self.withhold(processes, task.pid, at, &record::thread_name(text)),
            _ => self.switch(processes, task, &header, bytes),
        }
    }

    fn fork(&mut self, processes: &mut ProcessTable, task: Task, at: Ns, parent: u32, name: &str) {
        if task.pid == task.tid {
            processes.process(task.pid, parent, at, name);
        }
        processes.name(task, name);
        self.begin(processes, task, at, Place::Queued);
    }

    /// The thread that calls exec takes the leader's id, and the others have ended.
    fn exec(&mut self, processes: &mut ProcessTable, task: Task, at: Ns, name: &str) {
        processes.process(task.pid, 0, at, name);
        for former in processes.tasks_of(task.pid).into_iter().filter(|&former| former != task) {
            self.exit(processes, former, at);
        }
        self.begin(processes, task, at, Place::OnCpu);
    }

    fn withhold(&mut self, processes: &mut ProcessTable, pid: u32, at: Ns, name: &str) {
        processes.process(pid, 0, at, name);
        processes.tasks_of(pid).into_iter().for_each(|task| self.exit(processes, task, at));
        self.newly_withheld.push(pid);
        if !std::mem::replace(&mut self.has_withheld, true) {
            processes.warn(format!(
                "the threads of {name} and of what it started are not followed: it is set-uid, has \
                 capabilities or cannot be read, and only root may look into such programs"
            ));
        }
    }

    fn begin(&mut self, processes: &mut ProcessTable, task: Task, at: Ns, place: Place) {
        if self.watched_since.is_some_and(|since| since <= at) {
            self.threads.insert(task, Thread { place, since: at, ..Thread::default() });
            processes.enter(task, at, if place == Place::OnCpu { Running } else { Runnable }, 0);
        }
    }

    fn exit(&mut self, processes: &mut ProcessTable, task: Task, at: Ns) {
        self.threads.remove(&task);
        processes.end(task, at);
    }

    fn switch(&mut self, processes: &mut ProcessTable, task: Task, header: &Header, bytes: &[u8]) {
        let at = from_kernel(header.at);
        let Some(since) = self.watched_since.filter(|&since| since <= at) else { return };
        let thread = self.threads.entry(task).or_insert_with(|| {
            // A thread's first record shows what it was doing until then.
            let (place, state) = match header.kind {
                kind::RUN => (Place::Queued, Runnable),
                kind::WAKE => (Place::Asleep, Blocked),
                _ => (Place::OnCpu, Running),
            };
            processes.enter(task, since, state, 0);
            Thread { place, since, ..Thread::default() }
        });
        if matches!(header.kind, kind::BLOCK | kind::PREEMPT) {
            thread.leave_cpu(processes, task, at, header.other);
        }
        let (place, activity, waker) = match (header.kind, thread.place) {
            (kind::WAKE, Place::Asleep) => (Place::Queued, Runnable.into(), header.other),
            (kind::WAKE, _) => return thread.early_waker = header.other,
            (kind::RUN, place) => {
                if matches!(place, Place::Asleep | Place::Ready) {
                    processes.enter(task, thread.since, Runnable, thread.early_waker);
                }
                thread.early_waker = 0;
                (Place::OnCpu, Running.into(), 0)
            }
            (kind::BLOCK, _) => (Place::Asleep, thread.block(bytes), 0),
            _ => (Place::Queued, Runnable.into(), 0),
        };
        (thread.place, thread.since) = (place, at);
        processes.enter(task, at, activity, waker);
    }
}

impl Thread {
    /// Some kernels do not run the probe at every switch. A thread that leaves a CPU without having been seen to get
    /// one has run since its CPU time says.
    fn leave_cpu(&mut self, processes: &mut ProcessTable, task: Task, at: Ns, cpu_time: u32) {
        let ran = self.cpu_time.replace(cpu_time).map(|before| Ns::from(cpu_time.wrapping_sub(before)) << 10);
        if let Some(ran) = ran.filter(|_| matches!(self.place, Place::Queued | Place::Asleep)) {
            processes.enter(task, (at - ran).max(self.since), Running, 0);
        }
    }

    fn block(&mut self, bytes: &[u8]) -> Activity {
        let Some((block, text)) = record::split::<Block>(bytes) else { return Blocked.into() };
        let mut activity = record::activity(&block, text);
        if block.invocation != 0
            && std::mem::replace(&mut self.invocation, block.invocation) == block.invocation
        {
            activity.bytes = 0;
        }
        activity
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process_table::Update;

    #[test]
    fn a_thread_whose_return_to_a_cpu_was_not_reported_ran_for_its_cpu_time() {
        let (mut states, mut processes) = (States::default(), ProcessTable::default());
        states.watch(Some(0));
        // It waits for 1,024 µs, and then runs for 10,240 µs.
        for (at, cpu_time) in [(1_000_000, u32::MAX - 99), (12_264_000, 9900)] {
            let header = Header { at, lost: 0, kind: kind::PREEMPT, pid: 7, tid: 7, other: cpu_time };
            states.record(&mut processes, bytemuck::bytes_of(&header));
        }
        let change = |update: &Update| match update {
            Update::State { at, activity, .. } => Some((at - from_kernel(0), activity.state)),
            _ => None,
        };
        let changes: Vec<_> = processes.updates.iter().filter_map(change).collect();
        assert_eq!(changes[1..], [(1_000_000, Runnable), (2_024_000, Running), (12_264_000, Runnable)]);
    }
}
