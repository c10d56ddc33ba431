//! States from samples of `/proc` alone: each holds until the thread's next sample.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use stepscope_traces::{Ns, ThreadState};

use super::{COST_RATIO, Proc, Schedstat, TREE_PERIOD, jittered};
use crate::journal::{Journal, Task};
use crate::worker::{Source, cpu_time, now};

const PERIOD: Duration = Duration::from_millis(5);
/// How much CPU time a thread can carry over from one sample to the next, beyond the time between them.
/// The kernel adds it up only at its ticks.
const CREDIT_LIMIT: Ns = 20_000_000;

struct Thread {
    sampled_at: Ns,
    totals: Option<Schedstat>,
    is_blocked: bool,
    /// CPU time that the thread has had and that no sample stands for yet.
    credit: Ns,
}

pub struct Sampler {
    proc: Proc,
    threads: FxHashMap<Task, Thread>,
    tree_due: Instant,
}

impl Sampler {
    pub fn start() -> Result<Self, String> {
        Ok(Self { proc: Proc::open()?, threads: FxHashMap::default(), tree_due: Instant::now() })
    }

    fn sample(&mut self, journal: &mut Journal, task: Task) {
        let (at, totals) = (now(), Schedstat::of(task));
        let first = Thread { sampled_at: at, totals, is_blocked: false, credit: 0 };
        let thread = self.threads.entry(task).or_insert(first);
        let elapsed = at - std::mem::replace(&mut thread.sampled_at, at);
        if thread.is_blocked && totals.is_some() && totals == thread.totals {
            return;
        }
        let Some(mut activity) = self.proc.activity(task) else { return journal.end(task, at) };
        thread.is_blocked = activity.state != ThreadState::Running;
        if let Some((before, after)) = std::mem::replace(&mut thread.totals, totals).zip(totals) {
            thread.credit = (thread.credit + after.running - before.running).min(elapsed + CREDIT_LIMIT);
            // A thread that is ready counts as running for as long as it has in fact had a CPU.
            match thread.is_blocked {
                true => {}
                false if thread.credit + CREDIT_LIMIT >= elapsed => thread.credit -= elapsed,
                false => activity.state = ThreadState::Runnable,
            }
        }
        journal.enter(task, at, activity, 0);
    }
}

impl Source for Sampler {
    fn poll(&mut self, journal: &mut Journal) -> Duration {
        let start = cpu_time();
        if self.tree_due <= Instant::now() {
            self.proc.update_tree(journal);
            self.threads.retain(|&task, _| journal.has(task));
            self.tree_due = Instant::now() + TREE_PERIOD;
        }
        if journal.closed_at.is_some() {
            return TREE_PERIOD.max((cpu_time() - start) * COST_RATIO);
        }
        for task in journal.tasks() {
            self.sample(journal, task);
        }
        jittered(PERIOD.max((cpu_time() - start) * COST_RATIO))
    }

    fn open(&mut self, _: &mut Journal) {}

    fn close(&mut self, _: &mut Journal) {
        self.threads.clear();
    }

    fn finish(&mut self, _: &mut Journal) {}
}
