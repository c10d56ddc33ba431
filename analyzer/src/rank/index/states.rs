//! A thread's scheduler states as state intervals of time.

use super::Host;
use crate::base::intervals::holding;
use stepscope_traces::{Interval, StateChange, ThreadId, ThreadState, Timestamp};

/// One state from its start to its end.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct StateInterval {
    pub time: Interval,
    pub change: StateChange,
    /// Whether its length gives it away as a wait for the GIL.
    pub awaits_gil: bool,
}

impl StateInterval {
    /// Whether only another thread can end it.
    pub fn awaits_a_thread(&self) -> bool {
        matches!(self.change.state, ThreadState::Lock | ThreadState::Pipe | ThreadState::Blocked)
    }

    #[inline]
    fn at(states: &[StateChange], index: usize, open_end: Timestamp) -> Self {
        let end = states.get(index + 1).map_or(open_end, |next| next.at);
        let mut interval =
            Self { time: Interval::new(states[index].at, end), change: states[index], awaits_gil: false };
        // After the timeout it has yet to ask the holder to let go, so it still waits for the GIL.
        let blocked =
            if interval.change.state == ThreadState::Runnable { index.saturating_sub(1) } else { index };
        if states.get(blocked + 1).is_some_and(|woken| is_gil_timeout(&states[blocked], woken.at)) {
            (interval.awaits_gil, interval.change.state) = (true, ThreadState::Lock);
        }
        interval
    }
}

/// A thread that wants the GIL waits for CPython's switch interval, 5 ms, and then wakes itself.
fn is_gil_timeout(block: &StateChange, end: Timestamp) -> bool {
    block.state == ThreadState::Lock
        && block.waker.is_none()
        && (4_950_000..5_500_000).contains(&(end - block.at))
}

impl Host<'_> {
    /// Cuts all of `time` by the thread's states. What was not observed has the state `Unknown`.
    #[inline]
    pub fn state_intervals(
        &self,
        thread: ThreadId,
        time: Interval,
    ) -> impl Iterator<Item = (Interval, StateInterval)> {
        let states = &self.timeline.thread(thread).states;
        holding(states, &self.hints[thread.index()].states, |change| change.at, time).map(
            move |(piece, index)| {
                (piece, index.map(|index| StateInterval::at(states, index, piece.end)).unwrap_or_default())
            },
        )
    }

    #[inline]
    pub fn state_at(&self, thread: ThreadId, at: Timestamp) -> ThreadState {
        let states = &self.timeline.thread(thread).states;
        let earlier = &states[..self.hints[thread.index()].states.search(states, |change| change.at <= at)];
        earlier.last().map_or(ThreadState::Unknown, |change| change.state)
    }

    pub fn runs(&self, thread: ThreadId, time: Interval) -> impl Iterator<Item = Interval> {
        let state_intervals = self.state_intervals(thread, time);
        state_intervals
            .filter(|(_, interval)| interval.change.state == ThreadState::Running)
            .map(|(piece, _)| piece)
    }
}
