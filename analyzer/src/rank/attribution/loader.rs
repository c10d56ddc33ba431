//! Splits a wait for a batch by what the batch's producer does meanwhile.

use crate::base::intervals::IntervalMap;
use crate::catalog::owners::{Cause, LoaderCause, Wait};
use crate::rank::index::{Host, StateInterval, frames};
use crate::rank::segments::Sink;
use stepscope_traces::{Interval, Span, SpanKind, ThreadId, ThreadState};

/// How many threads a wait is followed through.
pub(super) const LONGEST_CHAIN: u32 = 4;

/// Covers `time`, in which `consumer` waits as `wait` says, inside `span` if the wait is marked.
pub(super) fn split(
    host: &Host,
    wait: Wait,
    consumer: ThreadId,
    span: Option<&Span>,
    time: Interval,
    out: &mut dyn Sink,
) {
    let mut splitter = Splitter { host, wait, out };
    match span {
        Some(span) => splitter.in_span(consumer, span, time, 0),
        None => splitter.by_state(consumer, time, 0),
    }
}

struct Splitter<'h, 'a> {
    host: &'h Host<'a>,
    wait: Wait,
    out: &'h mut dyn Sink,
}

impl Splitter<'_, '_> {
    fn blame(&mut self, time: Interval, cause: LoaderCause, producer: Option<ThreadId>) {
        self.out.wait(time, Wait { loader: Some(cause), awaited: producer, ..self.wait });
    }

    fn in_span(&mut self, consumer: ThreadId, span: &Span, time: Interval, depth: u32) {
        if span.kind == SpanKind::LoaderStart {
            return self.blame(time, LoaderCause::WorkerStartup, None);
        }
        match self.host.producer(consumer, span) {
            Some((worker, made)) if worker != consumer => self.by_worker(consumer, worker, made, time, depth),
            None if self.stops_workers(consumer, span) => self.blame(time, LoaderCause::WorkerStartup, None),
            _ => self.by_state(consumer, time, depth),
        }
    }

    /// The fetch that finds a loader exhausted waits for its workers to exit, which is part of the cost
    /// of starting them each epoch.
    fn stops_workers(&self, consumer: ThreadId, fetch: &Span) -> bool {
        let fetches = &self.host.view(consumer).fetches;
        let earlier = &fetches[..fetches.partition_point(|other| other.time.start < fetch.time.start)];
        let worker = earlier.last().and_then(|previous| self.host.producer(consumer, previous));
        fetch.id == 0 && worker.is_some_and(|(worker, _)| worker != consumer)
    }

    /// Until it has made the batch, a worker starts up, makes earlier batches, or passes them on.
    fn by_worker(
        &mut self,
        consumer: ThreadId,
        worker: ThreadId,
        made: Interval,
        time: Interval,
        depth: u32,
    ) {
        let producing = &self.host.view(worker).producing;
        let ready = made.end.clamp(time.start, time.end);
        for (time, busy) in producing.pieces(Interval::new(time.start, ready)) {
            match busy {
                Some(()) => self.by_state(worker, time, depth + 1),
                None if producing.start().is_none_or(|first| time.start < first) => {
                    self.blame(time, LoaderCause::WorkerStartup, Some(worker));
                }
                None => self.handing_over(worker, worker, time),
            }
        }
        self.handing_over(consumer, worker, Interval::new(ready, time.end));
    }

    /// `mover` has the next move in passing a batch on. The worker's threads that send it need the GIL, so
    /// a worker that computes its next batch holds the last one up.
    fn handing_over(&mut self, mover: ThreadId, worker: ThreadId, time: Interval) {
        for (time, interval) in self.host.state_intervals(mover, time) {
            match interval.change.state {
                ThreadState::Runnable => self.blame(time, LoaderCause::CpuContention, None),
                ThreadState::Running | ThreadState::Unknown => self.blame(time, LoaderCause::Transfer, None),
                _ => self.behind_next_batch(mover, worker, time),
            }
        }
    }

    fn behind_next_batch(&mut self, consumer: ThreadId, worker: ThreadId, time: Interval) {
        for (time, producing) in self.host.view(worker).producing.pieces(time) {
            for (time, interval) in self.host.state_intervals(worker, time) {
                match (producing, interval.change.state) {
                    (Some(()), ThreadState::Running | ThreadState::Runnable) => {
                        self.by_state(worker, time, 0)
                    }
                    (_, state) => self.by_senders(consumer, worker, producing.map(|()| state), time),
                }
            }
        }
    }

    /// By the threads that send and pin batches. If none of them can run, a worker that is `producing` from
    /// storage holds them up: it keeps the GIL through a page fault.
    fn by_senders(
        &mut self,
        consumer: ThreadId,
        worker: ThreadId,
        producing: Option<ThreadState>,
        time: Interval,
    ) {
        let host = self.host;
        let others = |thread| {
            host.threads(host.timeline.thread(thread).process)
                .map(|(id, _)| id)
                .filter(move |&id| id != thread)
        };
        let senders = others(worker).chain(others(consumer).filter(|&id| !host.view(id).pinning.is_empty()));
        let state_intervals = senders
            .flat_map(|sender| host.state_intervals(sender, time))
            .map(|(time, interval)| (time, interval.change.state));
        let ready = state_intervals
            .filter(|(_, state)| matches!(state, ThreadState::Running | ThreadState::Runnable));
        for (time, state) in
            IntervalMap::topmost(ready.collect(), |&state| state == ThreadState::Running).pieces(time)
        {
            match (state, producing) {
                (Some(ThreadState::Runnable), _) => self.blame(time, LoaderCause::CpuContention, None),
                (None, Some(ThreadState::Storage)) => self.by_state(worker, time, 0),
                _ => self.blame(time, LoaderCause::Transfer, None),
            }
        }
    }

    fn by_state(&mut self, thread: ThreadId, time: Interval, depth: u32) {
        let view = self.host.view(thread);
        // A consumer whose loader makes batches elsewhere runs only to take them over.
        let receives = view.producing.is_empty()
            && view.fetches.first().is_some_and(|fetch| fetch.kind == SpanKind::Fetch);
        let running = if receives { LoaderCause::Transfer } else { LoaderCause::WorkerCpu };
        for (time, interval) in self.host.state_intervals(thread, time) {
            let cause = match interval.change.state {
                ThreadState::Running => {
                    for (time, pinning) in view.pinning.pieces(time) {
                        self.blame(time, pinning.map_or(running, |()| LoaderCause::Transfer), Some(thread));
                    }
                    continue;
                }
                ThreadState::Runnable => LoaderCause::CpuContention,
                ThreadState::Storage => LoaderCause::Storage,
                ThreadState::Network => LoaderCause::Network,
                ThreadState::Sleep => LoaderCause::Sleep,
                ThreadState::Unknown => {
                    for (time, active) in view.active().pieces(time) {
                        self.blame(time, active.map_or(LoaderCause::Other, |()| running), Some(thread));
                    }
                    continue;
                }
                ThreadState::Lock | ThreadState::Pipe | ThreadState::Blocked => {
                    self.by_waker(thread, interval, time, depth);
                    continue;
                }
            };
            self.blame(time, cause, Some(thread));
        }
    }

    /// Whoever holds the GIL that a thread needs to make its own batch is no producer.
    fn awaits_gil(&self, thread: ThreadId, interval: StateInterval) -> bool {
        let host = self.host;
        let woken_by_holder = || {
            host.view(thread).producing.at(interval.time.start).is_some()
                && host
                    .gil_holder(thread, interval.time)
                    .is_some_and(|holder| interval.change.waker.is_none_or(|waker| waker == holder))
                && frames::awaits_an_item(host.timeline, host.stack_during(thread, interval.time))
                    != Some(true)
        };
        interval.awaits_gil || (interval.change.state == ThreadState::Lock && woken_by_holder())
    }

    fn by_waker(&mut self, thread: ThreadId, interval: StateInterval, time: Interval, depth: u32) {
        if Some(thread) == self.wait.thread && self.awaits_gil(thread, interval) {
            return self.blame(time, LoaderCause::Other, Some(thread));
        }
        let guess = || {
            self.host
                .likely_waker(thread, interval.time.end)
                .filter(|_| interval.change.state != ThreadState::Blocked)
        };
        let Some(waker) = interval.change.waker.or_else(guess).filter(|_| depth < LONGEST_CHAIN) else {
            return self.blame(time, LoaderCause::Other, Some(thread));
        };
        if Some(waker) == self.wait.thread {
            // The producer waits for its consumer: to be asked, or to have a batch taken off its hands.
            return self.blame(time, LoaderCause::Transfer, Some(thread));
        }
        // A thread that prefetches has fetches of its own.
        for (time, mark) in self.host.view(waker).marks.pieces(time) {
            match mark.filter(|mark| mark.cause == Cause::Dataloader).and_then(|mark| mark.span) {
                Some(span) => self.in_span(waker, span, time, depth + 1),
                None => self.by_state(waker, time, depth + 1),
            }
        }
    }
}
