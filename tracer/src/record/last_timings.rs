//! Waits for the device's last timings before `--stop-after` ends the job, since TERM runs no exit handler.

use rustc_hash::FxHashSet;
use stepscope_process::Stat;
use stepscope_traces::Ns;

/// A device that takes longer than this over its queue is taken to be stuck.
const PATIENCE: Ns = 120_000_000_000;

#[derive(Default)]
pub(super) struct LastTimings {
    /// The processes that time a device and have not handed over its last timings.
    awaited: FxHashSet<u32>,
    asked_at: Option<Ns>,
}

impl LastTimings {
    pub fn note_timing(&mut self, pid: u32, goes_on: bool) {
        match goes_on {
            true => self.awaited.insert(pid),
            false => self.awaited.remove(&pid),
        };
    }

    /// Whether there is nothing more to wait for. The first call starts the wait.
    pub fn have_come(&mut self, now: Ns) -> bool {
        let asked_at = *self.asked_at.get_or_insert(now);
        self.awaited.retain(|&pid| Stat::of_process(pid).is_some_and(|stat| !stat.is_ending()));
        self.awaited.is_empty() || now > asked_at + PATIENCE
    }
}
