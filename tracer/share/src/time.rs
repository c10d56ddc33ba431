//! Time as the ledger counts it: as long as it really was, and dated by a wall clock that may be set.

use std::time::{Duration, UNIX_EPOCH};
use stepscope_traces::ledger::ClockSteps;
use stepscope_traces::{Interval, Ns, Timestamp};

/// The wall clock has been set if it moves this far against the steady one. Slewing moves both alike.
const LEAST_STEP: Ns = 100_000_000;

/// One interval of a watch.
#[derive(Debug, Default, Clone, Copy)]
pub struct Tick {
    /// On the wall clock.
    pub time: Interval,
    pub clock: ClockSteps,
    /// Its end on a clock that nobody sets.
    pub steady: Ns,
}

impl From<Interval> for Tick {
    fn from(time: Interval) -> Self {
        Self { time, clock: ClockSteps::default(), steady: time.end.ns() }
    }
}

/// Dates stretches of the steady clock.
pub(crate) struct Calendar {
    /// What the wall clock is ahead by.
    offset: Ns,
    /// The latest date that has been given.
    latest: Timestamp,
    steps: ClockSteps,
}

impl Calendar {
    pub fn new(offset: Ns) -> Self {
        Self { offset, latest: Timestamp::ZERO, steps: ClockSteps::default() }
    }

    /// `offset` is what the wall clock is now ahead by.
    pub fn date(&mut self, steady: Interval, offset: Ns) -> Tick {
        let unset = (steady.start + self.offset).ns();
        self.steps.set_forward_from = (offset - self.offset >= LEAST_STEP).then_some(unset);
        if self.offset - offset >= LEAST_STEP {
            self.steps.set_back_from = Some(unset);
        }
        if (offset - self.offset).abs() >= LEAST_STEP {
            self.offset = offset;
        }
        let time = Interval::new(steady.start + self.offset, steady.end + self.offset);
        self.steps.set_back_from = self.steps.set_back_from.filter(|_| time.start < self.latest);
        self.latest = self.latest.max(time.end);
        Tick { time, clock: self.steps, steady: steady.end.ns() }
    }
}

/// Nanoseconds since the Unix epoch.
pub fn wall_clock() -> Ns {
    UNIX_EPOCH.elapsed().map_or(0, nanoseconds)
}

/// Nanoseconds since boot, with the time that the machine slept.
pub(crate) fn steady_clock() -> Ns {
    nix::time::ClockId::CLOCK_BOOTTIME.now().map_or(0, |time| nanoseconds(time.into()))
}

/// What the wall clock is ahead of the steady one by. Being preempted between the two makes it look less.
pub(crate) fn clock_offset() -> Ns {
    let read = || wall_clock() - steady_clock();
    read().max(read()).max(read())
}

pub(crate) fn nanoseconds(duration: Duration) -> Ns {
    duration.as_nanos().min(Interval::LIMIT as u128) as Ns
}
