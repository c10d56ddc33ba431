//! Exact switches from perf events, which need no privilege, with reasons from samples of `/proc`.

mod history;
mod pace;
mod rings;
mod votes;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::FxHashMap;
use stepscope_process::thread_cpu_time;
use stepscope_traces::Ns;
use stepscope_traces::ThreadState::{self, Blocked, Runnable, Running};

use crate::journal::{Activity, Journal, Task};
use crate::procfs::{COST_RATIO, Proc, Schedstat, jittered};
use crate::worker::{Source, now};
use history::History;
use pace::Pace;
use rings::{Change, Entry, Rings};

const PERIOD: Duration = Duration::from_millis(2);
/// Rings that fill fast must be emptied this often, however much sampling costs.
const LONGEST_PERIOD: Duration = Duration::from_millis(10);
/// While blocks are not sampled closely and the rings fill slowly.
const RESTING_PERIOD: Duration = Duration::from_millis(40);
/// How often each thread is sampled then. Its queued time is found only within [`HELD_FOR`].
const RESTING_GAP: Ns = 120_000_000;
/// How often the totals of a thread that keeps blocking are read, at most.
const TOTALS_GAP: Ns = 20_000_000;
const SAMPLES_PER_POLL: usize = 32;
/// How long a block waits for later samples to explain it.
const HELD_FOR: Ns = 300_000_000;
const RELEASE_PERIOD: Ns = 50_000_000;

/// Something read from `/proc` between two instants.
struct Sample {
    task: Task,
    start: Ns,
    end: Ns,
    reading: Reading,
}

enum Reading {
    Activity { activity: Activity, is_in_fault: bool },
    Totals(Schedstat),
}

pub struct Switches {
    rings: Rings,
    proc: Option<Proc>,
    threads: FxHashMap<Task, History>,
    /// Threads that have blocked since they were last sampled.
    line: VecDeque<Task>,
    /// Taken since the rings were last read.
    samples: VecDeque<Sample>,
    /// No record is missing from here on. `Ns::MAX` outside the window.
    watched_since: Ns,
    /// Whether there may be threads, or ends of threads, that no record has told of.
    needs_survey: bool,
    released_at: Ns,
    pace: Pace,
    /// Switches that came while another CPU's ring was full, and so cannot be trusted. `None` if none has been.
    discarded: Option<u64>,
}

impl Switches {
    /// The error is the cause and the fix.
    pub fn start(root_pid: u32) -> Result<Self, String> {
        Ok(Self {
            rings: Rings::open(root_pid)?,
            proc: Proc::open().ok(),
            threads: FxHashMap::default(),
            line: VecDeque::new(),
            samples: VecDeque::new(),
            watched_since: now(),
            needs_survey: false,
            released_at: 0,
            pace: Pace::default(),
            discarded: None,
        })
    }

    /// Says whether the rings fill fast.
    fn read_records(&mut self, journal: &mut Journal) -> bool {
        let entries = self.rings.read();
        let are_crowded = self.rings.are_crowded_by(entries.len());
        for entry in entries {
            self.apply_samples(entry.at);
            self.record(journal, entry);
        }
        self.apply_samples(Ns::MAX);
        are_crowded
    }

    fn apply_samples(&mut self, before: Ns) {
        while let Some(sample) = self.samples.pop_front_if(|sample| sample.end < before) {
            match (self.threads.get_mut(&sample.task), sample.reading) {
                (Some(history), Reading::Activity { activity, is_in_fault }) => {
                    history.sample(sample.start, activity, is_in_fault)
                }
                (Some(history), Reading::Totals(totals)) => history.totals(sample.end, totals),
                (None, _) => {}
            }
        }
    }

    fn record(&mut self, journal: &mut Journal, Entry { at, task, change }: Entry) {
        match change {
            Change::Fork { parent } => self.fork(journal, task, parent, at),
            Change::Name { name, by_exec: true } => self.exec(journal, task, at, &name),
            Change::Name { name, by_exec: false } => journal.name(task, &name),
            Change::Exit => self.exit(journal, task, at),
            Change::Run => self.switch(journal, task, at, Running),
            Change::Preempt => self.switch(journal, task, at, Runnable),
            Change::Block => self.switch(journal, task, at, Blocked),
            Change::MajorFault => {
                let settled = self.threads.get_mut(&task).map_or(0, |thread| thread.major_fault(at));
                self.pace.add_doubt(-settled);
            }
            Change::Overflow { until } => {
                self.release_all(journal);
                journal.lose_sight(at);
                self.watched_since = self.watched_since.max(until);
                self.needs_survey = true;
                self.discarded.get_or_insert(0);
            }
        }
    }

    fn fork(&mut self, journal: &mut Journal, task: Task, parent: Task, at: Ns) {
        let name = journal.thread_name(parent).unwrap_or_default();
        if task.pid == task.tid {
            journal.process(task.pid, parent.pid, at, &name);
        }
        journal.name(task, &name);
        self.begin(journal, task, at, Runnable);
    }

    /// The thread that calls exec takes the leader's id, and the others have ended.
    fn exec(&mut self, journal: &mut Journal, task: Task, at: Ns, name: &str) {
        journal.process(task.pid, 0, at, name);
        for former in journal.tasks_of(task.pid).into_iter().filter(|&former| former != task) {
            self.exit(journal, former, at);
        }
        self.begin(journal, task, at, Running);
    }

    fn begin(&mut self, journal: &mut Journal, task: Task, at: Ns, state: ThreadState) {
        if at >= self.watched_since {
            self.threads.entry(task).or_default();
            self.switch(journal, task, at, state);
        }
    }

    fn exit(&mut self, journal: &mut Journal, task: Task, at: Ns) {
        if let Some(mut history) = self.threads.remove(&task) {
            history.release(journal, task, Ns::MAX);
        }
        journal.end(task, at);
    }

    fn switch(&mut self, journal: &mut Journal, task: Task, at: Ns, state: ThreadState) {
        if at >= self.watched_since {
            let doubt = self.history(journal, task).switch(at, state);
            self.pace.add_doubt(doubt);
            self.line_up(task);
        } else if let Some(discarded) = &mut self.discarded {
            *discarded += 1;
        }
    }

    fn history(&mut self, journal: &mut Journal, task: Task) -> &mut History {
        self.threads.entry(task).or_insert_with(|| {
            journal.add(task);
            History::unseen_since(self.watched_since)
        })
    }

    fn line_up(&mut self, task: Task) {
        if let Some(history) = self.threads.get_mut(&task)
            && self.proc.is_some()
            && (history.wants_sample() || history.wants_totals())
            && !std::mem::replace(&mut history.is_in_line, true)
        {
            self.line.push_back(task);
        }
    }

    fn survey(&mut self, journal: &mut Journal) {
        self.update_tree(journal);
        for task in journal.tasks() {
            self.history(journal, task);
            self.line_up(task);
        }
    }

    fn update_tree(&mut self, journal: &mut Journal) -> Duration {
        self.proc.as_mut().map_or(LONGEST_PERIOD, |proc| proc.update_tree(journal))
    }

    /// Each block is sampled at most once, so a thread that stays asleep costs nothing.
    fn sample_blocked_threads(&mut self, least_gap: Ns) {
        let Some(proc) = &mut self.proc else { return };
        let (mut waits, mut unsettled, mut not_due, polled_at) = (Vec::new(), Vec::new(), Vec::new(), now());
        while waits.len().max(unsettled.len()) < SAMPLES_PER_POLL
            && let Some(task) = self.line.pop_front()
        {
            let Some(history) = self.threads.get_mut(&task) else { continue };
            let (wants_sample, wants_totals) = (history.wants_sample(), history.wants_totals());
            let takes_sample = wants_sample && polled_at - history.sampled_at >= least_gap;
            let takes_totals =
                wants_totals && polled_at - history.totals_read_at >= least_gap.max(TOTALS_GAP);
            if takes_sample {
                history.sampled_at = now();
                waits.push((task, history.sampled_at, proc.wait(task), now()));
            }
            if takes_totals {
                history.totals_read_at = polled_at;
                unsettled.push(task);
            }
            history.is_in_line = (wants_sample, wants_totals) != (takes_sample, takes_totals);
            not_due.extend(history.is_in_line.then_some(task));
        }
        self.line.extend(not_due);
        for (task, start, wait, end) in waits {
            let (is_in_fault, activity) = (wait.is_in_fault(), proc.describe(task, wait));
            self.samples.push_back(Sample {
                task,
                start,
                end,
                reading: Reading::Activity { activity, is_in_fault },
            });
        }
        for task in unsettled {
            let (start, totals, end) = (now(), Schedstat::of(task), now());
            self.samples.extend(totals.map(|totals| Sample {
                task,
                start,
                end,
                reading: Reading::Totals(totals),
            }));
        }
    }

    fn release_all(&mut self, journal: &mut Journal) {
        self.line.clear();
        for (task, mut history) in self.threads.drain() {
            history.release(journal, task, Ns::MAX);
        }
    }
}

impl Source for Switches {
    fn poll(&mut self, journal: &mut Journal) -> Duration {
        let are_rings_crowded = self.read_records(journal);
        if journal.closed_at.is_some() {
            return self.update_tree(journal);
        }
        let start = thread_cpu_time();
        if std::mem::take(&mut self.needs_survey) {
            self.survey(journal);
        }
        let is_close =
            self.proc.as_mut().is_some_and(|proc| self.pace.is_close(proc.is_job_busy(journal), now()));
        self.sample_blocked_threads(if is_close { 0 } else { RESTING_GAP });
        let pause = match (is_close, are_rings_crowded) {
            (true, _) => ((thread_cpu_time() - start) * COST_RATIO).clamp(PERIOD, LONGEST_PERIOD),
            (false, true) => LONGEST_PERIOD,
            (false, false) => RESTING_PERIOD,
        };
        if now() - self.released_at > RELEASE_PERIOD {
            self.released_at = now();
            for (&task, history) in &mut self.threads {
                history.release(journal, task, self.released_at - HELD_FOR);
            }
        }
        jittered(pause)
    }

    fn open(&mut self, journal: &mut Journal) {
        match self.rings.set_enabled(true) {
            Ok(()) => (self.watched_since, self.needs_survey) = (now(), true),
            Err(error) => journal.warn(format!("what threads did is unknown: perf events failed: {error}")),
        }
    }

    fn close(&mut self, journal: &mut Journal) {
        self.read_records(journal);
        // If the events stay on, their switches are ignored and only cost time.
        let _ = self.rings.set_enabled(false);
        self.read_records(journal);
        self.release_all(journal);
        self.watched_since = Ns::MAX;
    }

    fn finish(&mut self, journal: &mut Journal) {
        match self.rings.lost + self.discarded.unwrap_or(0) {
            0 if self.discarded.is_some() => journal.warn_of_loss("some"),
            0 => {}
            lost => journal.warn_of_loss(format_args!("at least {lost}")),
        }
    }
}
