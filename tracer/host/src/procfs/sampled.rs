//! States from samples of `/proc` alone: each holds until the thread's next sample.
//!
//! A sample rarely falls into a block of some tens of microseconds, but the kernel's totals show the time, and its
//! count of major faults the reason for most.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use stepscope_process::{Budget, Stopwatch, thread_cpu_time};
use stepscope_traces::Ns;
use stepscope_traces::ThreadState::{self, Blocked, Runnable, Running, Storage};

use super::{COST_RATIO, Proc, Schedstat, ThreadSample, jittered};
use crate::process_table::{ProcessTable, Task};
use crate::source_thread::{Source, now};

const PERIOD: Duration = Duration::from_millis(5);
/// Beside a job that needs its CPUs: the share of one that sampling takes, as far as the longest period allows.
const BUSY_SHARE: f64 = 0.003;
const BUSY_BURST: Duration = Duration::from_millis(20);
const LONGEST_BUSY_PERIOD: Duration = Duration::from_millis(100);
/// How far the samples may stray from the kernel's totals, which lag by a tick or a time slice.
const SLACK: Ns = 10_000_000;
/// For how long a sampled block also explains the blocks that fall between samples.
const REASON_HOLDS: Ns = 100_000_000;

/// On a busy machine the sampler gets a CPU at some moments of the job more than at others. So the kernel's
/// totals decide how many samples count as running and as runnable.
#[derive(Default)]
struct Thread {
    sampled_at: Ns,
    totals: Option<Schedstat>,
    /// Time that the kernel has counted and that no sample stands for yet. Negative if the samples are ahead.
    owed_running: Ns,
    owed_queued: Ns,
    /// What the last sample stands for.
    state: ThreadState,
    /// The latest block that a sample saw, and when.
    block: Option<(ThreadSample, Ns)>,
    /// At the last sample, and whether that was recorded as a page fault of unknown cause.
    major_faults: Option<u64>,
    was_in_fault: bool,
    /// When a sample last found that major faults were behind most of its switches.
    faulted_at: Option<Ns>,
}

impl Thread {
    /// Whether it was blocked at the last sample and has not run since.
    fn is_still_blocked(&self, totals: Option<Schedstat>) -> bool {
        totals.is_some()
            && totals == self.totals
            && self.block.as_ref().is_some_and(|(_, at)| *at == self.sampled_at)
    }

    /// Says whether a major fault has ended since the last sample.
    fn count_faults(&mut self, at: Ns, major_faults: u64, totals: Option<Schedstat>) -> bool {
        let faults =
            self.major_faults.replace(major_faults).map_or(0, |before| major_faults.saturating_sub(before));
        let timeslices =
            self.totals.zip(totals).map_or(0, |(before, after)| after.timeslices - before.timeslices);
        if faults > 0 && faults as i64 * 2 > timeslices {
            self.faulted_at = Some(at);
        }
        faults > 0
    }

    /// The state that a sample stands for, where `Blocked` has any reason.
    fn settle(&mut self, is_ready: bool, elapsed: Ns, totals: Option<Schedstat>) -> ThreadState {
        let Some((before, after)) = std::mem::replace(&mut self.totals, totals).zip(totals) else {
            self.state = if is_ready { Running } else { Blocked };
            return self.state;
        };
        let stood = |state| if self.state == state { elapsed } else { 0 };
        let running = self.owed_running + after.running - before.running - stood(Running);
        let queued = self.owed_queued + after.queued - before.queued - stood(Runnable);
        let slack = SLACK + elapsed / 2;
        [self.owed_running, self.owed_queued] =
            [running, queued].map(|owed| owed.clamp(-REASON_HOLDS - slack, 3 * slack));
        let owed = self.owed_running + self.owed_queued;
        let ready = if self.owed_queued > self.owed_running.max(0) { Runnable } else { Running };
        // What the sample saw counts, unless the samples have strayed from the totals in that direction.
        self.state = match is_ready {
            true if owed >= -slack => ready,
            // A wait for a CPU enters the totals only when it ends.
            true if before.timeslices == after.timeslices && before.running == after.running => Runnable,
            false if owed > slack && before != after => ready,
            _ => Blocked,
        };
        self.state
    }
}

pub struct Sampler {
    proc: Proc,
    threads: FxHashMap<Task, Thread>,
    tree_due: Instant,
    stopwatch: Stopwatch,
    while_busy: Budget,
}

impl Sampler {
    pub fn start() -> Result<Self, String> {
        Ok(Self {
            proc: Proc::open()?,
            threads: FxHashMap::default(),
            tree_due: Instant::now(),
            stopwatch: Stopwatch::default(),
            while_busy: Budget::new(BUSY_SHARE, BUSY_BURST),
        })
    }

    fn sample(&mut self, processes: &mut ProcessTable, task: Task) {
        let (at, totals) = (now(), Schedstat::of(task));
        let thread = self.threads.entry(task).or_default();
        let unchanged = thread.is_still_blocked(totals).then(|| thread.block.take()).flatten();
        let Some(seen) = unchanged.map(|(block, _)| block).or_else(|| self.proc.sample_thread(task)) else {
            return processes.end(task, at);
        };
        let last = std::mem::replace(&mut thread.sampled_at, at);
        if thread.count_faults(at, seen.major_faults, totals) && thread.was_in_fault {
            // The kernel counts a fault when it ends, wherever the thread slept in it. This replaces the last state.
            processes.enter(task, 0, Storage, 0);
        }
        let is_ready = seen.activity.state == Running;
        let is_in_fault = seen.is_in_fault && seen.activity.state == Blocked;
        if !is_ready {
            thread.block = Some((seen, at));
        }
        let is_recent = |seen_at: Ns| at - seen_at < REASON_HOLDS;
        let activity = match (thread.settle(is_ready, at - last, totals), &thread.block) {
            (Blocked, _)
                if (is_ready || is_in_fault) && thread.faulted_at.is_some_and(|faulted| faulted >= last) =>
            {
                Storage.into()
            }
            (Blocked, Some((block, seen_at))) if is_recent(*seen_at) => block.activity.clone(),
            (Blocked, _) if thread.faulted_at.is_some_and(is_recent) => Storage.into(),
            (state, _) => state.into(),
        };
        thread.was_in_fault = is_in_fault && activity.state == Blocked;
        processes.enter(task, at, activity, 0);
    }
}

impl Source for Sampler {
    fn poll(&mut self, processes: &mut ProcessTable) -> Duration {
        if self.tree_due <= Instant::now() {
            self.tree_due = Instant::now() + self.proc.update_tree(processes);
            self.threads.retain(|&task, _| processes.has(task));
        }
        if processes.closed_at.is_some() {
            return self.tree_due.saturating_duration_since(Instant::now());
        }
        let start = thread_cpu_time();
        for task in processes.tasks() {
            self.sample(processes, task);
        }
        let period = PERIOD.max((thread_cpu_time() - start) * COST_RATIO);
        let is_busy = self.proc.is_job_busy(processes);
        jittered(period.max(self.while_busy.spend_if(is_busy, self.stopwatch.lap(), LONGEST_BUSY_PERIOD)))
    }

    fn open(&mut self, _: &mut ProcessTable) {}

    fn close(&mut self, _: &mut ProcessTable) {
        self.threads.clear();
    }

    fn finish(&mut self, _: &mut ProcessTable) {}
}
