//! Reads `CLOCK_MONOTONIC` more cheaply, for calls that come microseconds apart.
//!
//! The tracer measures how long a tick of the processor's time-stamp counter (TSC) is, and publishes that. A thread
//! reads the real clock once, and for the next 100 µs adds the ticks since then.

use crate::monotonic::now;
use crate::shared_memory::SharedMemory;
use std::cell::Cell;
use std::ops::Range;

/// How long a thread counts on from one true reading. NTP's steepest slew moves the clock 50 ns in it.
const EXTRAPOLATED_NS: u64 = 100_000;
/// A pair of readings that took more ticks than this was interrupted.
const WIDEST_PAIR: u64 = 512;
const CALIBRATION_NS: u64 = 5_000_000;
/// A tick's length is in nanoseconds, with this many bits after the point.
const FRACTION_BITS: u32 = 32;
/// From 8 GHz to 500 MHz. The job can overwrite the length, and a tiny one would stop the clock for hours.
const TICK_LENGTHS: Range<u64> = 1 << (FRACTION_BITS - 3)..2 << FRACTION_BITS;

#[inline]
fn ticks() -> u64 {
    std::cfg_select! {
        // SAFETY: it is called only where the kernel's own clock reads this counter in every process.
        target_arch = "x86_64" => { unsafe { std::arch::x86_64::_rdtsc() } }
        _ => { 0 }
    }
}

#[derive(Clone, Copy)]
struct Reading {
    time: u64,
    /// Read just after the time, so what is counted from here is never ahead of the clock.
    ticks: u64,
}

impl Reading {
    /// Fails with just the time if the thread was held up between the two.
    fn take() -> Result<Self, u64> {
        let (before, time, ticks) = (ticks(), now(), ticks());
        if ticks.wrapping_sub(before) <= WIDEST_PAIR { Ok(Self { time, ticks }) } else { Err(time) }
    }
}

/// One thread's [`now`], at under half its cost and within 0.3 µs of it.
pub struct TscClock {
    anchor: Cell<Reading>,
    tick_length: Cell<u64>,
    /// For how many ticks the anchor serves; zero without one.
    reach: Cell<u64>,
}

impl TscClock {
    #[expect(clippy::new_without_default, reason = "it is made in `const` thread-locals")]
    pub const fn new() -> Self {
        Self {
            anchor: Cell::new(Reading { time: 0, ticks: 0 }),
            tick_length: Cell::new(0),
            reach: Cell::new(0),
        }
    }

    #[inline]
    pub fn now(&self, shm: SharedMemory) -> u64 {
        if self.reach.get() != 0 {
            let anchor = self.anchor.get();
            let elapsed = ticks().wrapping_sub(anchor.ticks);
            if elapsed < self.reach.get() {
                return anchor.time + ((elapsed * self.tick_length.get()) >> FRACTION_BITS);
            }
        }
        self.anchor_anew(shm)
    }

    #[cold]
    fn anchor_anew(&self, shm: SharedMemory) -> u64 {
        self.reach.set(0);
        let tick_length = shm.tick_length();
        if !TICK_LENGTHS.contains(&tick_length) {
            return now();
        }
        let anchor = match Reading::take() {
            Ok(anchor) => anchor,
            Err(time) => return time,
        };
        self.anchor.set(anchor);
        self.tick_length.set(tick_length);
        self.reach.set((EXTRAPOLATED_NS << FRACTION_BITS) / tick_length);
        anchor.time
    }
}

/// The tracer's running measurement of a tick.
pub(crate) struct Calibration {
    since: Option<Reading>,
    last_length: u64,
}

impl Calibration {
    /// `None` unless the kernel trusts the counter to be steady and the same on every CPU.
    pub fn start() -> Option<Self> {
        let source =
            std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource").ok()?;
        (source == b"tsc\n").then_some(Self { since: None, last_length: 0 })
    }

    /// Publishes a length only while two measurements in a row agree: a suspended machine's do not.
    pub fn advance(&mut self, shm: SharedMemory) {
        // The first try is slow, as this thread has just woken.
        let Some(reading) = (0..4).find_map(|_| Reading::take().ok()) else { return };
        let since = *self.since.get_or_insert(reading);
        if reading.time - since.time < CALIBRATION_NS {
            return;
        }
        let ticks = reading.ticks.wrapping_sub(since.ticks).max(1);
        let length = ((u128::from(reading.time - since.time) << FRACTION_BITS) / u128::from(ticks)) as u64;
        shm.set_tick_length(if length.abs_diff(self.last_length) <= length / 1000 { length } else { 0 });
        (self.since, self.last_length) = (Some(reading), length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Reader, Settings};

    #[test]
    fn an_absurd_length_of_a_tick_does_not_stop_the_clock() {
        let reader = Reader::create(Settings::default()).unwrap();
        for length in [1, 1000, u64::MAX] {
            reader.shared_memory().set_tick_length(length);
            let clock = TscClock::new();
            for _ in 0..100 {
                let (before, quick, after) = (now(), clock.now(reader.shared_memory()), now());
                assert!((before..=after).contains(&quick), "with a length of {length}");
            }
        }
    }
}
