//! Limits the CPU time that a sampler takes.
//!
//! A sampler costs the job nothing on an idle CPU, and all of its own time on a busy one. [`Load`] says which is the
//! case, and a [`Budget`] how long the sampler must rest to stay within its share.

use crate::{Lap, cpu_time_of};
use std::collections::HashMap;
use std::time::{Duration, Instant};

/// Long beside a tick, by which the clocks may lag.
const LOAD_PERIOD: Duration = Duration::from_millis(100);
/// A gap this long means that the sampler was suspended, and most likely the job too.
const SUSPENSION: Duration = Duration::from_secs(1);
/// A job that leaves less than this on average has moments with no CPU to spare.
const SPARE_CPUS: f64 = 1.25;
/// A job that uses less than this mostly waits, even on a single CPU.
const LIGHT_USE: f64 = 0.75;

/// Whether the job needs the CPUs that it has.
pub struct Load {
    cpus: usize,
    used: HashMap<u32, Duration>,
    measured_at: Instant,
    is_busy: bool,
}

impl Default for Load {
    fn default() -> Self {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self { cpus, used: HashMap::new(), measured_at: Instant::now(), is_busy: false }
    }
}

impl Load {
    pub fn cpus(&self) -> usize {
        self.cpus
    }

    /// Measures the job's processes again, if that is due.
    pub fn update(&mut self, pids: impl IntoIterator<Item = u32>) {
        let elapsed = self.measured_at.elapsed();
        if elapsed < LOAD_PERIOD {
            return;
        }
        let used: HashMap<_, _> = pids.into_iter().filter_map(|pid| Some((pid, cpu_time_of(pid)?))).collect();
        let since = |(pid, &total): (_, &Duration)| {
            total.saturating_sub(self.used.get(pid).copied().unwrap_or_default())
        };
        let in_use = used.iter().map(since).sum::<Duration>().div_duration_f64(elapsed);
        if elapsed < SUSPENSION {
            self.is_busy = in_use > LIGHT_USE.max(self.cpus as f64 - SPARE_CPUS);
        }
        (self.used, self.measured_at) = (used, Instant::now());
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }
}

/// A share of one CPU, of which what is not used is saved up to a limit.
pub struct Budget {
    share: f64,
    /// In seconds of CPU time, as is the credit.
    most_saved: f64,
    credit: f64,
}

impl Budget {
    pub fn new(share: f64, most_saved: Duration) -> Self {
        Self { share, most_saved: most_saved.as_secs_f64(), credit: most_saved.as_secs_f64() }
    }

    /// Says how long to rest until all is paid for.
    pub fn spend(&mut self, Lap { cost, elapsed }: Lap) -> Duration {
        self.credit = (self.credit + elapsed.as_secs_f64() * self.share).min(self.most_saved);
        self.credit -= cost.as_secs_f64();
        Duration::from_secs_f64((-self.credit / self.share).max(0.0))
    }

    /// The same where the budget applies only at times, and debts beyond `longest_rest` are forgiven.
    pub fn spend_if(&mut self, applies: bool, lap: Lap, longest_rest: Duration) -> Duration {
        let cost = if applies { lap.cost } else { Duration::ZERO };
        let elapsed = if lap.elapsed < SUSPENSION { lap.elapsed } else { Duration::ZERO };
        let rest = self.spend(Lap { cost, elapsed });
        self.credit = self.credit.max(-longest_rest.as_secs_f64() * self.share);
        if applies { rest.min(longest_rest) } else { Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lap(cost: u64, elapsed: u64) -> Lap {
        Lap { cost: Duration::from_millis(cost), elapsed: Duration::from_millis(elapsed) }
    }

    fn milliseconds(rest: Duration) -> f64 {
        (rest.as_secs_f64() * 1e3).round()
    }

    #[test]
    fn savings_are_spent_first_and_do_not_grow_without_end() {
        let mut budget = Budget::new(0.01, Duration::from_millis(5));
        let rests = [lap(4, 3_600_000), lap(4, 0), lap(1, 300)].map(|lap| milliseconds(budget.spend(lap)));
        assert_eq!(rests, [0.0, 300.0, 100.0]);
    }

    #[test]
    fn one_costly_moment_is_forgiven_and_free_ones_are_not_booked() {
        let mut budget = Budget::new(0.01, Duration::ZERO);
        let laps = [(true, lap(900, 0)), (false, lap(900, 30)), (true, lap(0, 0))];
        let rest = |(applies, lap)| milliseconds(budget.spend_if(applies, lap, Duration::from_millis(50)));
        assert_eq!(laps.map(rest), [50.0, 0.0, 20.0]);
    }
}
