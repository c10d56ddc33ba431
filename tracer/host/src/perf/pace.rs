//! How often to sample the reasons of blocked threads.
//!
//! Sampling takes CPU time from a job that needs its CPUs. Beside such a job it is frequent only while the samples so
//! far (`votes`) leave the reasons of blocks in doubt.

use std::time::Duration;

use stepscope_process::{Budget, Stopwatch};
use stepscope_traces::Ns;

/// The share of the time that may go unexplained without raising doubt.
const TOLERATED: f64 = 0.05;
const SOME_DOUBT: Ns = 2_000_000;
/// Also what a sample counts for that goes against the votes.
pub const MOST_DOUBT: Ns = 10_000_000;
/// What settling doubts may take of a CPU, and at once.
const SHARE: f64 = 0.001;
const BURST: Duration = Duration::from_millis(20);
/// Once that is spent, enough is saved first for a run of samples.
const REST: Ns = 1_000_000_000;

pub struct Pace {
    /// The time in blocks that had no reason, less what is tolerated.
    doubt: Ns,
    is_paying: bool,
    rests_until: Ns,
    stopwatch: Stopwatch,
    budget: Budget,
}

impl Default for Pace {
    fn default() -> Self {
        let (stopwatch, budget) = (Stopwatch::default(), Budget::new(SHARE, BURST));
        Self { doubt: 0, is_paying: false, rests_until: 0, stopwatch, budget }
    }
}

impl Pace {
    pub fn add_doubt(&mut self, unexplained: Ns) {
        self.doubt += unexplained;
    }

    /// Whether to sample every block that can be caught, and not each thread now and then.
    pub fn is_close(&mut self, is_job_busy: bool, now: Ns) -> bool {
        let lap = self.stopwatch.lap();
        self.doubt = (self.doubt - lap.elapsed.mul_f64(TOLERATED).as_nanos() as Ns).clamp(0, MOST_DOUBT);
        if !self.budget.spend_if(self.is_paying, lap, Duration::from_nanos(REST as u64)).is_zero() {
            self.rests_until = now + REST;
        }
        self.is_paying = is_job_busy && self.doubt > SOME_DOUBT && now >= self.rests_until;
        self.is_paying || !is_job_busy
    }
}
