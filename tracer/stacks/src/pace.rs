//! How often to sample: at uneven times, less often in a long job, and within a budget of CPU time.

use std::time::Duration;

pub(crate) const SHORTEST_PERIOD: Duration = Duration::from_millis(10);
const LONGEST_PERIOD: Duration = Duration::from_millis(100);
/// The period grows so that this many rounds would cover the time recorded so far.
const ROUNDS: u32 = 6000;
/// Seconds of CPU that may be spent at once, on opening processes, without slowing the rounds.
const BURST: f64 = 0.5;

pub(crate) struct Pace {
    /// The part of one CPU that sampling may take.
    share: f64,
    credit: f64,
    recorded: Duration,
}

impl Pace {
    pub fn new(cpus: usize) -> Self {
        Self { share: (cpus as f64 * 0.01).clamp(0.04, 0.25), credit: BURST, recorded: Duration::ZERO }
    }

    /// The pause after a round that took `cost` of CPU time. `jitter` is uniform in `0..1`.
    pub fn pause(&mut self, cost: Duration, jitter: f64) -> Duration {
        let period = (self.recorded / ROUNDS).clamp(SHORTEST_PERIOD, LONGEST_PERIOD).as_secs_f64();
        self.credit -= cost.as_secs_f64();
        let pause = period.max(-self.credit / self.share) * (0.5 + jitter);
        self.credit = (self.credit + pause * self.share).min(BURST);
        self.recorded += Duration::from_secs_f64(pause);
        Duration::from_secs_f64(pause)
    }
}

/// What a CPU-time clock reads.
pub(crate) fn cpu_time(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    let failed = unsafe { libc::clock_gettime(clock, &mut time) } != 0;
    (!failed).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn total_pause(pace: &mut Pace, rounds: u32, cost: Duration) -> f64 {
        (0..rounds).map(|round| pace.pause(cost, f64::from(round % 11) / 10.0).as_secs_f64()).sum()
    }

    #[test]
    fn cheap_rounds_come_a_hundred_times_a_second() {
        let seconds = total_pause(&mut Pace::new(2), 1100, Duration::from_micros(100));
        assert!((seconds - 11.0).abs() < 0.01, "{seconds}");
    }

    #[test]
    fn costly_rounds_keep_to_the_budget() {
        for (cpus, share) in [(1, 0.04), (16, 0.16), (256, 0.25)] {
            let seconds = total_pause(&mut Pace::new(cpus), 2000, Duration::from_millis(50));
            assert!((100.0 / seconds / share - 1.0).abs() < 0.01, "{cpus} CPUs: {seconds}");
        }
    }

    #[test]
    fn a_long_job_is_sampled_ten_times_a_second() {
        let mut pace = Pace::new(2);
        total_pause(&mut pace, 30_000, Duration::ZERO);
        assert!((total_pause(&mut pace, 110, Duration::ZERO) - 11.0).abs() < 0.01);
    }
}
