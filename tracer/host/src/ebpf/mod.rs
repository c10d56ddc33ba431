//! Exact states, reasons and wakers, from programs on the scheduler's tracepoints.

mod batch;
mod btf;
mod config;
mod programs;
mod record;
mod stacks;
mod states;

use std::time::Duration;

use crate::process_table::{ProcessTable, Task};
use crate::procfs::Proc;
use crate::source_thread::{Source, now};
pub use batch::{Batch, Feed};
pub use btf::Btf;
pub use programs::Programs;
use states::States;
use stepscope_ebpf_abi::Totals;

/// Each wake-up costs as much as some hundreds of records.
const PERIOD: Duration = Duration::from_millis(50);
/// While the ring fills fast, or threads wait to be surveyed.
const SHORT_PERIOD: Duration = Duration::from_millis(10);
const SURVEYS_PER_POLL: usize = 256;

pub struct Probes {
    /// `None` once it has failed.
    feed: Option<Box<dyn Feed>>,
    batch: Batch,
    totals: Totals,
    states: States,
    proc: Option<Proc>,
    unsurveyed: Vec<Task>,
}

impl Probes {
    pub fn new(feed: Box<dyn Feed>) -> Self {
        let mut states = States::default();
        states.watch(Some(now()));
        Self {
            feed: Some(feed),
            batch: Batch::default(),
            totals: Totals::default(),
            states,
            proc: Proc::open().ok(),
            unsurveyed: Vec::new(),
        }
    }

    /// Says whether it reached the end of the ring.
    fn read_records(&mut self, processes: &mut ProcessTable) -> bool {
        let Some(feed) = &mut self.feed else { return true };
        if let Err(reason) = feed.read(&mut self.batch) {
            self.fail(processes, &reason);
            return true;
        }
        let Some((totals, counted_at, records)) = self.batch.open() else { return true };
        records.for_each(|record| self.states.record(processes, record));
        for pid in self.states.newly_withheld.drain(..) {
            self.proc.iter_mut().for_each(|proc| proc.leave_out(pid));
        }
        if !self.batch.is_full() {
            self.totals = totals;
            self.states.count_losses(processes, totals.lost, counted_at);
        }
        !self.batch.is_full()
    }

    fn watch_scheduler(&mut self, processes: &mut ProcessTable, on: bool) {
        if let Some(Err(reason)) = self.feed.as_mut().map(|feed| feed.watch_scheduler(on)) {
            self.fail(processes, &reason);
        }
    }

    fn fail(&mut self, processes: &mut ProcessTable, reason: &str) {
        processes.warn(format!("from some point on, what threads did is unknown: {reason}"));
        self.states.go_blind(processes);
        (self.feed, self.proc) = (None, None);
    }

    /// Asks `/proc` about the threads that have had no record since the window opened or records were lost.
    fn survey(&mut self, processes: &mut ProcessTable) {
        let Some(proc) = &mut self.proc else { return self.unsurveyed.clear() };
        if std::mem::take(&mut self.states.needs_survey) {
            proc.update_tree(processes);
            self.unsurveyed = processes.tasks();
        }
        let batch = self.unsurveyed.split_off(self.unsurveyed.len().saturating_sub(SURVEYS_PER_POLL));
        let unheard = batch.iter().filter(|&&task| self.states.is_unheard(task));
        let seen: Vec<_> =
            unheard.filter_map(|&task| Some((task, proc.sample_thread(task)?.activity))).collect();
        // What `/proc` showed holds only for the threads that still have no record.
        if !self.read_records(processes) || self.states.needs_survey {
            return self.unsurveyed.extend(batch);
        }
        for (task, activity) in seen {
            if processes.has(task) {
                self.states.surveyed(processes, task, activity);
            }
        }
    }
}

impl Source for Probes {
    fn poll(&mut self, processes: &mut ProcessTable) -> Duration {
        if !self.read_records(processes) {
            return Duration::ZERO;
        }
        let is_filling_fast = self.batch.0.len() > Batch::FULL_BYTES / 8;
        if self.states.needs_survey || !self.unsurveyed.is_empty() {
            self.survey(processes);
        }
        if is_filling_fast || !self.unsurveyed.is_empty() { SHORT_PERIOD } else { PERIOD }
    }

    fn open(&mut self, processes: &mut ProcessTable) {
        self.watch_scheduler(processes, true);
        if self.feed.is_some() {
            self.states.watch(Some(now()));
            self.states.needs_survey = true;
        }
    }

    fn close(&mut self, processes: &mut ProcessTable) {
        self.watch_scheduler(processes, false);
        while !self.read_records(processes) {}
        self.states.watch(None);
    }

    fn finish(&mut self, processes: &mut ProcessTable) {
        while !self.read_records(processes) {}
        if self.states.lost > 0 {
            processes.warn_of_loss(self.states.lost);
        }
        if let count @ 1.. = self.totals.unfollowed {
            processes
                .warn(format!("{count} threads were not followed, because the job had too many at once"));
        }
    }
}
