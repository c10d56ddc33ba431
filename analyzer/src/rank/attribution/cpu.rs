//! A job without a GPU: its device is the training thread and that thread's pools.

use super::launcher::Launchers;
use crate::base::intervals::IntervalMap;
use crate::catalog::owners::Owner;
use crate::rank::index::{Host, StateInterval};
use crate::rank::segments::{Segments, Sink};
use stepscope_traces::{Interval, ThreadId, ThreadState};

pub(super) fn attribute(host: &Host, trainer: ThreadId, window: Interval, out: &mut Segments) {
    let cpu = Cpu::new(host, trainer, window);
    let view = host.view(trainer);
    for (time, mark) in view.marks.pieces(window) {
        match mark {
            Some(mark) if mark.awaits_collective() => out.own(time, Owner::Communication),
            Some(mark) => cpu.launchers.marked(trainer, time, mark, out),
            None => {
                for (time, lost) in view.lost.pieces(time) {
                    match lost {
                        Some(()) => out.own(time, Owner::Unknown),
                        None => cpu.unmarked(time, out),
                    }
                }
            }
        }
    }
}

struct Cpu<'h, 'a> {
    host: &'h Host<'a>,
    trainer: ThreadId,
    launchers: Launchers<'h, 'a>,
    /// When any compute thread runs. OpenMP's spin when idle, so this counts only while the training
    /// thread waits for them or for a CPU.
    pool: IntervalMap,
    /// When a runtime that computes behind the training thread's back does so.
    asynchronous: IntervalMap,
    uses_gloo: bool,
}

pub(crate) fn is_gloo(thread_name: &str) -> bool {
    thread_name.contains("gloo")
}

impl<'h, 'a> Cpu<'h, 'a> {
    fn new(host: &'h Host<'a>, trainer: ThreadId, window: Interval) -> Self {
        let threads = host.threads(host.timeline.thread(trainer).process).map(|(id, _)| id);
        let pool = threads.clone().filter(|&id| {
            let (view, name) = (host.view(id), host.thread_name(id));
            let has_other_work =
                is_gloo(name) || ["data", "stepscope", "tcpstore"].iter().any(|part| name.contains(part));
            id != trainer && !view.runs_python && !view.handles_batches() && !has_other_work
        });
        let xla = pool.clone().filter(|&id| host.thread_name(id).contains("XLA"));
        Self {
            host,
            trainer,
            launchers: Launchers::new(host, trainer),
            pool: IntervalMap::union(pool.flat_map(|id| host.runs(id, window))),
            asynchronous: IntervalMap::union(xla.flat_map(|id| host.runs(id, window))),
            uses_gloo: threads.clone().any(|id| is_gloo(host.thread_name(id))),
        }
    }

    fn unmarked(&self, time: Interval, out: &mut Segments) {
        let thread = self.host.timeline.thread(self.trainer);
        if thread.states.is_empty() {
            // A profiler's operators show that the thread computes; samples of its stack do not.
            let owner = if thread.stacks_sampled { Owner::Unknown } else { Owner::Compute };
            for (time, collective) in self.host.view(self.trainer).collectives.pieces(time) {
                out.own(time, collective.map_or(owner, |()| Owner::Communication));
            }
            return;
        }
        for (time, interval) in self.host.state_intervals(self.trainer, time) {
            match interval.change.state {
                ThreadState::Running => out.own(time, Owner::Compute),
                ThreadState::Unknown => out.own(time, Owner::Unknown),
                _ if self.awaits_collective(time, interval) => out.own(time, Owner::Communication),
                _ => self.off_cpu(time, interval, out),
            }
        }
    }

    fn awaits_collective(&self, time: Interval, interval: StateInterval) -> bool {
        let view = self.host.view(self.trainer);
        let on_gloo = match interval.change.waker {
            Some(waker) => is_gloo(self.host.thread_name(waker)),
            None => {
                self.uses_gloo
                    && view.backward.at(time.start).is_some()
                    && self.pool.covered(time) < time.len() / 2
            }
        };
        let blocked = interval.awaits_a_thread() || interval.change.state == ThreadState::Network;
        blocked && !interval.awaits_gil && (on_gloo || view.collectives.at(time.start).is_some())
    }

    fn off_cpu(&self, time: Interval, interval: StateInterval, out: &mut Segments) {
        let may_await_pool = interval.awaits_a_thread()
            && !interval.awaits_gil
            && self.launchers.stack_shows_input(interval) != Some(true);
        let counts_pool = may_await_pool || interval.change.state == ThreadState::Runnable;
        let pool_waker = interval.change.waker.filter(|&waker| may_await_pool && self.is_sibling(waker));
        for (time, computing) in if counts_pool { &self.pool } else { &self.asynchronous }.pieces(time) {
            if computing.is_some() {
                out.own(time, Owner::Compute);
                continue;
            }
            // A pool that is ready to compute but has no CPU is the cause, not the wait for it.
            let starved =
                pool_waker.filter(|&waker| self.host.state_at(waker, time.start) == ThreadState::Runnable);
            let mut interval = interval;
            if starved.is_some() {
                interval.change.state = ThreadState::Runnable;
            }
            self.launchers.unmarked(self.trainer, time, interval, 0, out);
        }
    }

    fn is_sibling(&self, thread: ThreadId) -> bool {
        let process = |thread| self.host.timeline.thread(thread).process;
        process(thread) == process(self.trainer) && !self.host.view(thread).runs_python
    }
}
