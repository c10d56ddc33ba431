//! A thread's scheduler states as spells of time.

use super::Host;
use crate::track::holding;
use stepscope_traces::{Interval, Ns, StateChange, ThreadId, ThreadState};

/// One state from its start to its end.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Spell {
    pub time: Interval,
    pub change: StateChange,
}

impl Spell {
    /// Whether only another thread can end it.
    pub fn awaits_a_thread(&self) -> bool {
        matches!(self.change.state, ThreadState::Lock | ThreadState::Pipe | ThreadState::Blocked)
    }

    /// A thread that wants the GIL waits for CPython's switch interval, 5 ms, and then wakes itself.
    pub fn is_gil_timeout(&self) -> bool {
        self.change.state == ThreadState::Lock
            && self.change.waker.is_none()
            && (4_950_000..5_500_000).contains(&self.time.len())
    }
}

impl Host<'_> {
    /// Cuts all of `time` by the thread's states. What was not observed has the state `Unknown`.
    pub fn spells(&self, thread: ThreadId, time: Interval) -> impl Iterator<Item = (Interval, Spell)> {
        let states = &self.timeline.thread(thread).states;
        holding(states, |change| change.at, time).map(move |(piece, index)| {
            let spell = index.map(|index| {
                let end = states.get(index + 1).map_or(piece.end, |next| next.at);
                Spell { time: Interval::new(states[index].at, end), change: states[index] }
            });
            (piece, spell.unwrap_or_default())
        })
    }

    pub fn state_at(&self, thread: ThreadId, at: Ns) -> ThreadState {
        let states = &self.timeline.thread(thread).states;
        let earlier = &states[..states.partition_point(|change| change.at <= at)];
        earlier.last().map_or(ThreadState::Unknown, |change| change.state)
    }

    pub fn runs(&self, thread: ThreadId, time: Interval) -> impl Iterator<Item = Interval> {
        let spells = self.spells(thread, time);
        spells.filter(|(_, spell)| spell.change.state == ThreadState::Running).map(|(piece, _)| piece)
    }
}
