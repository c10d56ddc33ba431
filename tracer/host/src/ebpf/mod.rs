//! Exact states, reasons and wakers, from programs on the scheduler's tracepoints.

mod batch;
mod btf;
mod config;
mod programs;
mod record;
mod stacks;
mod states;

use std::time::Duration;

use crate::journal::{Journal, Task};
use crate::procfs::Proc;
use crate::worker::{Source, now};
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
    fn read_records(&mut self, journal: &mut Journal) -> bool {
        let Some(feed) = &mut self.feed else { return true };
        if let Err(reason) = feed.read(&mut self.batch) {
            self.fail(journal, &reason);
            return true;
        }
        let Some((totals, counted_at, records)) = self.batch.open() else { return true };
        records.for_each(|record| self.states.record(journal, record));
        for pid in self.states.newly_withheld.drain(..) {
            self.proc.iter_mut().for_each(|proc| proc.leave_out(pid));
        }
        if !self.batch.is_full() {
            self.totals = totals;
            self.states.count_losses(journal, totals.lost, counted_at);
        }
        !self.batch.is_full()
    }

    fn watch_scheduler(&mut self, journal: &mut Journal, on: bool) {
        if let Some(Err(reason)) = self.feed.as_mut().map(|feed| feed.watch_scheduler(on)) {
            self.fail(journal, &reason);
        }
    }

    fn fail(&mut self, journal: &mut Journal, reason: &str) {
        journal.warn(format!("from some point on, what threads did is unknown: {reason}"));
        self.states.go_blind(journal);
        (self.feed, self.proc) = (None, None);
    }

    /// Asks `/proc` about the threads that have had no record since the window opened or records were lost.
    fn survey(&mut self, journal: &mut Journal) {
        let Some(proc) = &mut self.proc else { return self.unsurveyed.clear() };
        if std::mem::take(&mut self.states.needs_survey) {
            proc.update_tree(journal);
            self.unsurveyed = journal.tasks();
        }
        let batch = self.unsurveyed.split_off(self.unsurveyed.len().saturating_sub(SURVEYS_PER_POLL));
        let unheard = batch.iter().filter(|&&task| self.states.is_unheard(task));
        let seen: Vec<_> = unheard.filter_map(|&task| Some((task, proc.look_at(task)?.activity))).collect();
        // What `/proc` showed holds only for the threads that still have no record.
        if !self.read_records(journal) || self.states.needs_survey {
            return self.unsurveyed.extend(batch);
        }
        for (task, activity) in seen {
            if journal.has(task) {
                self.states.surveyed(journal, task, activity);
            }
        }
    }
}

impl Source for Probes {
    fn poll(&mut self, journal: &mut Journal) -> Duration {
        if !self.read_records(journal) {
            return Duration::ZERO;
        }
        let is_filling_fast = self.batch.0.len() > Batch::FULL_BYTES / 8;
        if self.states.needs_survey || !self.unsurveyed.is_empty() {
            self.survey(journal);
        }
        if is_filling_fast || !self.unsurveyed.is_empty() { SHORT_PERIOD } else { PERIOD }
    }

    fn open(&mut self, journal: &mut Journal) {
        self.watch_scheduler(journal, true);
        if self.feed.is_some() {
            self.states.watch(Some(now()));
            self.states.needs_survey = true;
        }
    }

    fn close(&mut self, journal: &mut Journal) {
        self.watch_scheduler(journal, false);
        while !self.read_records(journal) {}
        self.states.watch(None);
    }

    fn finish(&mut self, journal: &mut Journal) {
        while !self.read_records(journal) {}
        if self.states.lost > 0 {
            journal.warn_of_loss(self.states.lost);
        }
        if let count @ 1.. = self.totals.unfollowed {
            journal.warn(format!("{count} threads were not followed, because the job had too many at once"));
        }
    }
}
