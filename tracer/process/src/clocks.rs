//! CPU-time clocks.

use nix::time::ClockId;
use nix::unistd::Pid;
use std::time::{Duration, Instant};

pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// Of all its threads. What one that is running has used since the last tick may be missing.
pub fn cpu_time_of(pid: u32) -> Option<Duration> {
    ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32)).and_then(ClockId::now).ok().map(Duration::from)
}

#[derive(Debug, Clone, Copy)]
pub struct Lap {
    /// The thread's CPU time, which includes what waking up took.
    pub cost: Duration,
    pub elapsed: Duration,
}

/// For one thread, which must take every lap. The first has all that the thread has used.
pub struct Stopwatch {
    used: Duration,
    at: Instant,
}

impl Default for Stopwatch {
    fn default() -> Self {
        Self { used: Duration::ZERO, at: Instant::now() }
    }
}

impl Stopwatch {
    pub fn lap(&mut self) -> Lap {
        let before = std::mem::replace(self, Self { used: thread_cpu_time(), at: Instant::now() });
        Lap { cost: self.used.saturating_sub(before.used), elapsed: self.at - before.at }
    }
}
