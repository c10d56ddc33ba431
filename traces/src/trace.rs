//! A capture whose events can be read a window at a time.

use crate::timeline::lists::{Listed, each_list};
use crate::timeline::window;
use crate::{Call, Interval, Name, Span, ThreadId, Timeline};
use rustc_hash::FxHashSet;
use std::fmt::Debug;
use std::io;
use std::sync::Arc;

/// How many events of a list in memory make a block of [`Trace::blocks`].
const BLOCK: usize = 256;

pub(crate) type SpanFilter<'a> = &'a (dyn Fn(&Span) -> bool + Sync);

#[derive(Debug, Default, Clone)]
pub struct Trace {
    /// Its origin, tables, gaps and NVML's readings. It has the events too if the trace [`is_whole`](Self::is_whole).
    pub timeline: Timeline,
    body: Option<Arc<dyn Body>>,
    /// What is done to the spans that `body` gives.
    edit: SpanEdit,
}

/// Events in a file. Each `add_` fills a timeline that has the trace's tables and no events.
pub(crate) trait Body: Debug + Send + Sync {
    fn blocks(&self) -> Vec<(Interval, u64)>;
    fn has_ops(&self, device: usize) -> bool;
    fn add_spans(&self, timeline: &mut Timeline, keep: SpanFilter);
    /// At least those of a window on `time`, sorted and linked.
    fn add_events(&self, timeline: &mut Timeline, time: Interval);
    fn failure(&self) -> Option<&io::Error>;

    fn damage(&self) -> Option<String> {
        None
    }
}

impl From<Timeline> for Trace {
    fn from(timeline: Timeline) -> Self {
        Self { timeline, ..Self::default() }
    }
}

impl Trace {
    pub(crate) fn with_body(timeline: Timeline, body: impl Body + 'static) -> Self {
        Self { body: Some(Arc::new(body)), ..timeline.into() }
    }

    pub fn is_whole(&self) -> bool {
        self.body.is_none()
    }

    /// Where its events are: so many start in each of these intervals, which may overlap.
    pub fn blocks(&self) -> Vec<(Interval, u64)> {
        fn of<T: Listed>(timeline: &Timeline) -> impl Iterator<Item = (Interval, u64)> {
            let time =
                |block: &[T]| Interval::new(block[0].time().start, block[block.len() - 1].time().start);
            let blocks = T::lists(timeline).flat_map(|list| list.chunks(BLOCK));
            blocks.map(move |block| (time(block), block.len() as u64))
        }
        if let Some(body) = &self.body {
            return body.blocks();
        }
        let mut blocks: Vec<_> = of::<Call>(&self.timeline).collect();
        each_list!(T => blocks.extend(of::<T>(&self.timeline)));
        blocks
    }

    /// How many events it has.
    pub fn events(&self) -> u64 {
        self.blocks().iter().map(|&(_, count)| count).sum()
    }

    /// Whether any work of the device with this index was timed.
    pub fn has_ops(&self, device: usize) -> bool {
        self.body.as_ref().map_or(!self.timeline.devices[device].ops.is_empty(), |body| body.has_ops(device))
    }

    /// The timeline with the spans that `keep` accepts, and no other events.
    pub fn spans(&self, keep: &(dyn Fn(&Span) -> bool + Sync)) -> Timeline {
        let mut timeline = self.timeline.without_events();
        if let Some(body) = &self.body {
            body.add_spans(&mut timeline, keep);
            self.edit.apply(&mut timeline, keep);
        } else {
            for (thread, whole) in timeline.threads.iter_mut().zip(&self.timeline.threads) {
                thread.spans = whole.spans.iter().copied().filter(keep).collect();
            }
        }
        (timeline.telemetry, timeline.gpu_users) =
            (self.timeline.telemetry.clone(), self.timeline.gpu_users.clone());
        timeline
    }

    /// The timeline with the events that meet `time`. Its handles are those of every other window.
    ///
    /// - A thread's calls go back, without a hole, to the first that queued one of these operations.
    /// - A thread's states begin with the one that holds at the start. If that is older than [`Timeline::LOOK_BACK`] it
    ///   may be `Unknown`, but it has its waker.
    /// - A state that lasts longer than [`Timeline::LOOK_BACK`] beyond the end may lack its waker.
    /// - Exact stacks begin with the one that holds at the start.
    /// - Where it meets [`damage`](Self::damage), it has more gaps than the trace's own timeline.
    pub fn read(&self, time: Interval) -> Timeline {
        let (whole, mut window) = (&self.timeline, self.timeline.without_events());
        match &self.body {
            Some(body) => body.add_events(&mut window, time),
            None => window::gather(whole, &mut window, time),
        }
        self.edit.apply(&mut window, &|_| true);
        window::cut(&mut window, time);
        window.telemetry = whole.telemetry.iter().copied().filter(|it| time.contains(it.at)).collect();
        window.gpu_users = whole.gpu_users.iter().copied().filter(|it| time.meets(it.time)).collect();
        window
    }

    /// All of it in memory, with a warning of what could not be read.
    pub fn into_timeline(self) -> Timeline {
        if self.is_whole() {
            return self.timeline;
        }
        let mut timeline = self.read(Interval::ALL);
        let failure = self.failure().map(|error| format!("some events could not be read: {error}"));
        timeline.warnings.extend(self.damage().into_iter().chain(failure));
        timeline
    }

    /// Takes the spans with these names out of every read, and puts `added` before all others of their threads.
    pub fn replace_spans(&mut self, removed: impl IntoIterator<Item = Name>, added: Vec<(ThreadId, Span)>) {
        self.edit.removed.extend(removed);
        self.edit.added.extend(added);
        if self.is_whole() {
            std::mem::take(&mut self.edit).apply(&mut self.timeline, &|_| true);
        }
    }

    /// Why a read since the trace was opened lacked events, if one did.
    pub fn failure(&self) -> Option<&io::Error> {
        self.body.as_ref()?.failure()
    }

    /// A warning of the damage that reads have found since the trace was opened. It makes a report incomplete.
    pub fn damage(&self) -> Option<String> {
        self.body.as_ref()?.damage()
    }
}

#[derive(Debug, Default, Clone)]
struct SpanEdit {
    removed: FxHashSet<Name>,
    added: Vec<(ThreadId, Span)>,
}

impl SpanEdit {
    fn apply(&self, timeline: &mut Timeline, keep: SpanFilter) {
        for thread in timeline.threads.iter_mut().filter(|_| !self.removed.is_empty()) {
            thread.spans.retain(|span| !self.removed.contains(&span.name));
        }
        for &(thread, span) in self.added.iter().filter(|(_, span)| keep(span)) {
            timeline.threads[thread.index()].spans.insert(0, span);
        }
    }
}
