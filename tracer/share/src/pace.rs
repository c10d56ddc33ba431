//! The intervals of a watch, which SIGINT, SIGTERM or SIGHUP ends.

use crate::time::{Calendar, Tick, clock_offset, nanoseconds, steady_clock};
use nix::sys::signal::{SigSet, Signal};
use std::time::{Duration, Instant};
use stepscope_traces::{Interval, Timestamp};

/// An interval that lasts this much longer than planned was not watched: the process was stopped, or the
/// machine slept.
const OVERSLEPT: Duration = Duration::from_secs(10);
/// CUDA takes longer than this to start, so every process that uses it is seen.
const POLL_PERIOD: Duration = Duration::from_millis(100);

pub struct Pace {
    interval: Duration,
    due: Instant,
    end: Option<Instant>,
    last: Timestamp,
    calendar: Calendar,
    signals: SigSet,
    over: bool,
}

impl Pace {
    /// It blocks the signals, so call it before any thread is started.
    pub fn new(interval: Duration) -> Self {
        let mut signals = Signal::SIGINT | Signal::SIGTERM;
        if !is_ignored(Signal::SIGHUP) {
            signals.add(Signal::SIGHUP);
        }
        let _ = signals.thread_block();
        let calendar = Calendar::new(clock_offset());
        Self {
            interval,
            due: Instant::now(),
            end: None,
            last: Timestamp::from_ns(steady_clock()),
            calendar,
            signals,
            over: false,
        }
    }

    /// The first interval starts now.
    pub fn start(&mut self, duration: Option<Duration>) {
        (self.due, self.last, self.calendar) =
            (Instant::now(), Timestamp::from_ns(steady_clock()), Calendar::new(clock_offset()));
        self.end = duration.and_then(|duration| self.due.checked_add(duration));
    }

    /// Says whether a signal came first.
    fn sleep_until(&self, due: Instant) -> bool {
        while let Some(left) = due.checked_duration_since(Instant::now()) {
            let left = libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() };
            // SAFETY: both arguments are valid, and the details of the signal may be left out.
            if unsafe { libc::sigtimedwait(self.signals.as_ref(), std::ptr::null_mut(), &left) } > 0 {
                return true;
            }
        }
        false
    }

    /// Waits for the end of the next interval. Meanwhile it calls `poll` at even steps, if there is one.
    pub fn next_tick(&mut self, mut poll: Option<impl FnMut()>) -> Option<Tick> {
        while !self.over {
            self.due = (self.due + self.interval).max(Instant::now() + self.interval / 4);
            let ends = self.end.filter(|&end| end <= self.due + self.interval / 4);
            let due = ends.unwrap_or(self.due);
            if let Some(poll) = &mut poll {
                while !self.over && Instant::now() + POLL_PERIOD * 3 / 2 < due {
                    self.over = self.sleep_until(Instant::now() + POLL_PERIOD);
                    poll();
                }
            }
            self.over = self.over || self.sleep_until(due) || ends.is_some();
            let now = Timestamp::from_ns(steady_clock());
            let time = Interval::new(std::mem::replace(&mut self.last, now), now);
            if !time.is_empty() && time.len() <= nanoseconds(self.interval * 2 + OVERSLEPT) {
                return Some(self.calendar.date(time, clock_offset()));
            }
        }
        None
    }
}

/// As under `nohup`.
fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes are a valid `sigaction`, and without a new action the call only reads the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as libc::c_int, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
