//! A thread's recent switches, held back until samples have explained its blocks.

use std::collections::VecDeque;

use stepscope_traces::Ns;
use stepscope_traces::ThreadState::{self, Blocked, Runnable, Running, Storage, Unknown};

use super::pace::MOST_DOUBT;
use super::votes::Votes;
use crate::process_table::{Activity, ProcessTable, Task};
use crate::procfs::Schedstat;

/// A major fault that ends within this much running after a block was the reason for it.
const FAULT_TAIL: Ns = 200_000;
/// The kernel's total for a thread that is on a CPU lags by up to a tick.
const LONGEST_TICK: Ns = 10_000_000;

/// Lasts until the next span starts.
struct Span {
    start: Ns,
    /// `Running`, `Runnable`, `Blocked`, or `Unknown` before the first switch.
    state: ThreadState,
    /// What a sample or a fault showed.
    seen: Option<Activity>,
    /// Whether a sample found the thread in a page fault.
    is_in_fault: bool,
    /// How much of a block's end was spent woken and waiting for a CPU.
    queued: Ns,
}

/// What the kernel's totals would be if no part of a block counted in them.
struct Account {
    queued: Ns,
    running: Ns,
    /// Those that have ended since the totals were last read.
    blocks: usize,
}

#[derive(Default)]
pub struct History {
    spans: VecDeque<Span>,
    votes: Votes,
    account: Option<Account>,
    /// Whether the thread is in the line of those to be sampled.
    pub is_in_line: bool,
    pub sampled_at: Ns,
    pub totals_read_at: Ns,
    /// Whether a block has ended unseen since it was last sampled blindly, and when that was.
    pub has_missed_blocks: bool,
    pub probed_at: Ns,
    /// Whether it may have moved on from the file or peer that its blocks are put down to.
    pub wants_name: bool,
    /// What its last block added to the doubt.
    doubt: Ns,
}

fn contradicts(seen: &Activity, expected: &Activity) -> bool {
    seen.state != expected.state || expected.resource.is_some() && seen.resource != expected.resource
}

impl History {
    pub fn unseen_since(start: Ns) -> Self {
        let mut history = Self::default();
        history.push(start, Unknown);
        history
    }

    fn push(&mut self, start: Ns, state: ThreadState) {
        self.spans.push_back(Span { start, state, seen: None, is_in_fault: false, queued: 0 });
    }

    pub fn wants_sample(&self) -> bool {
        self.spans.back().is_some_and(|span| matches!(span.state, Blocked | Unknown) && span.seen.is_none())
    }

    pub fn wants_totals(&self) -> bool {
        !self.is_unseen() && self.account.as_ref().is_none_or(|account| account.blocks > 0)
    }

    fn is_unseen(&self) -> bool {
        self.spans.back().is_some_and(|span| span.state == Unknown)
    }

    /// Gives the doubt that a block which ends here leaves: its length, if nothing explains it.
    pub fn switch(&mut self, at: Ns, state: ThreadState) -> Ns {
        let mut doubt = 0;
        if let Some(last) = self.spans.back_mut() {
            let length = at - last.start;
            match (last.state, &last.seen, &mut self.account) {
                (Unknown, ..) if state != Running => (last.state, last.seen) = (Running, None),
                (Unknown, Some(seen), _) if seen.state == Running => {
                    (last.state, last.seen) = (Runnable, None)
                }
                (Runnable, _, Some(account)) => account.queued += length,
                (Running, _, Some(account)) => account.running += length,
                (Blocked, seen, account) => {
                    account.iter_mut().for_each(|account| account.blocks += 1);
                    doubt = match (seen, self.votes.verdict(length)) {
                        (None, None) => length,
                        (None, Some(expected)) if self.votes.may_name(&expected) => length,
                        (Some(seen), Some(expected)) if !last.is_in_fault && contradicts(seen, &expected) => {
                            MOST_DOUBT
                        }
                        _ => 0,
                    };
                    self.doubt = doubt;
                    self.has_missed_blocks |= seen.is_none();
                    self.wants_name = seen.is_none() && self.votes.is_name_stale(length, at);
                    // Every major fault is reported, so the blocks that need a vote are none.
                    seen.iter()
                        .filter(|_| !last.is_in_fault)
                        .for_each(|seen| self.votes.add(at, length, seen.clone()));
                }
                _ => {}
            }
        }
        self.push(at, state);
        doubt
    }

    /// Marks the blocks of a major fault that has just ended, and gives back the doubt that they left.
    ///
    /// They are the last block if it ended just before, and those up to it in which a sample found a fault.
    pub fn major_fault(&mut self, at: Ns) -> Ns {
        let (mut end, mut ran, mut is_last, mut settled) = (at, 0, true, 0);
        for span in self.spans.iter_mut().rev() {
            let length = std::mem::replace(&mut end, span.start) - span.start;
            match span.state {
                Running => ran += length,
                Runnable => {}
                Blocked if span.is_in_fault || is_last && span.seen.is_none() && ran < FAULT_TAIL => {
                    (span.seen, span.is_in_fault, is_last) = (Some(Storage.into()), false, false);
                    settled += std::mem::take(&mut self.doubt);
                }
                _ => break,
            }
        }
        settled
    }

    /// Takes a sample that was begun at `start` and ended after the last switch so far. It counts only if the
    /// thread stood still throughout.
    pub fn sample(&mut self, start: Ns, activity: Activity, is_in_fault: bool) {
        self.votes.add_name(start, &activity);
        if self.wants_sample()
            && let Some(span) = self.spans.back_mut().filter(|span| span.start <= start)
            && (activity.state != Running || span.state == Unknown)
        {
            (span.seen, span.is_in_fault) = (Some(activity), is_in_fault);
        }
    }

    /// Takes the kernel's `totals`, read at `at`, which is after the last switch so far.
    ///
    /// The kernel does not say when a thread is woken. But from then until its switch it counts the thread as
    /// queued, or as running if its CPU was idle. So what the totals have beyond the switches' own times is shared
    /// among the blocks since the last reading.
    pub fn totals(&mut self, at: Ns, totals: Schedstat) {
        let Some(last) = self.spans.back().filter(|span| span.state != Unknown && span.start <= at) else {
            return;
        };
        let running = totals.running - if last.state == Running { at - last.start } else { 0 };
        let settled = Account { queued: totals.queued, running, blocks: 0 };
        let Some(account) = self.account.replace(settled) else { return };
        let [queued, waking] = [totals.queued - account.queued, running - account.running];
        // A total that lags catches up by the next reading.
        self.account.iter_mut().for_each(|next| next.running -= waking.clamp(-LONGEST_TICK, 0));
        let ended = (0..self.spans.len() - 1).rev().filter(|&index| self.spans[index].state == Blocked);
        let blocks: Vec<usize> = ended.take(account.blocks).collect();
        // Some blocks may be gone already, and take their part with them.
        let held = |total: Ns| total.max(0) * blocks.len() as Ns / account.blocks.max(1) as Ns;
        // One wait in a queue may be all of it, but waking takes each block about as long.
        self.share_out(&blocks, held(queued), Ns::MAX);
        self.share_out(&blocks, held(waking), 2 * waking.max(0) / account.blocks.max(1) as Ns);
    }

    /// Takes `time` off the ends of `blocks`, in proportion to how much of it each could hold.
    fn share_out(&mut self, blocks: &[usize], time: Ns, most: Ns) {
        let left =
            |index: usize| self.spans[index + 1].start - self.spans[index].start - self.spans[index].queued;
        let rooms: Vec<Ns> = blocks.iter().map(|&index| left(index).min(time).min(most)).collect();
        let part = (time as f64 / rooms.iter().sum::<Ns>().max(1) as f64).min(1.0);
        for (&index, room) in blocks.iter().zip(rooms) {
            self.spans[index].queued += (room as f64 * part) as Ns;
        }
    }

    /// Notes the spans that started before `horizon`, and drops those that ended before it.
    pub fn release(&mut self, processes: &mut ProcessTable, task: Task, horizon: Ns) {
        while let Some(span) = self.spans.front().filter(|span| span.start < horizon) {
            let end = self.spans.get(1).map(|next| next.start);
            let activity = match (&span.seen, span.state, end) {
                (Some(seen), ..) => Some(seen.clone()),
                (None, Blocked, Some(end)) => self.votes.verdict(end - span.start),
                _ => None,
            };
            processes.enter(task, span.start, activity.unwrap_or(span.state.into()), 0);
            let Some(end) = end.filter(|&end| end < horizon) else { break };
            if span.queued > 0 {
                processes.enter(task, end - span.queued, Runnable, 0);
            }
            self.spans.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process_table::Update;
    use stepscope_traces::ThreadState::Sleep;

    const MS: Ns = 1_000_000;

    #[test]
    fn every_block_of_a_major_fault_is_storage_wherever_it_slept() {
        let mut history = History::default();
        for (at, seen, is_in_fault) in
            [(1, Sleep, false), (3, Blocked, true), (5, Blocked, true), (9, Blocked, true)]
        {
            history.switch(at * MS, Blocked);
            history.sample(at * MS, seen.into(), is_in_fault);
            history.switch((at + 1) * MS, Running);
            if at == 5 {
                history.major_fault(8 * MS);
            }
        }
        let mut processes = ProcessTable::default();
        history.release(&mut processes, Task::leader(1), Ns::MAX);
        let blocks = processes.updates.iter().filter_map(|note| match note {
            Update::State { activity, .. } if activity.state != Running => Some(activity.state),
            _ => None,
        });
        assert_eq!(Vec::from_iter(blocks), [Sleep, Storage, Storage, Blocked]);
    }
}
