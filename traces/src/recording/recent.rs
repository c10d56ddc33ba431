//! The latest events of a running job, which can be read as a timeline at any time.

use super::assemble::Assembler;
use super::definitions::Definitions;
use super::{Event, TextId};
use crate::Timeline;
use crate::{Interval, Ns, SpanKind};
use rustc_hash::FxHashMap;

/// Beyond this many, the older half is forgotten.
const MOST_EVENTS: usize = 1 << 19;

#[derive(Default)]
pub struct Recent {
    start: Ns,
    texts: FxHashMap<TextId, Box<str>>,
    events: Vec<Event>,
}

impl Recent {
    /// For a job that began at `start`.
    pub fn new(start: Ns) -> Self {
        Self { start, ..Self::default() }
    }

    pub fn define_text(&mut self, id: TextId, text: &str) {
        self.texts.insert(id, text.into());
    }

    /// Keeps spans, calls and device operations.
    pub fn push(&mut self, event: Event) {
        if self.events.len() >= MOST_EVENTS {
            let mut index = 0..;
            self.events.retain(|event| index.next() >= Some(MOST_EVENTS / 2) || lasts(event));
            self.events.truncate(MOST_EVENTS * 3 / 4);
        }
        self.events.extend(place(&event).map(|_| event));
    }

    /// Forgets what each pid had begun before `needed_from` it, and all but spans unless `keep_launches`.
    pub fn forget(&mut self, needed_from: impl Fn(u32) -> Ns, keep_launches: bool) {
        self.events.retain(|event| {
            let is_needed = place(event).is_some_and(|(pid, start, _)| start >= needed_from(pid));
            lasts(event) || is_needed && (keep_launches || matches!(event, Event::Span(_)))
        });
    }

    /// It breaks off, as the recording of a running job does.
    pub fn timeline(&self) -> Timeline {
        let (mut timeline, mut definitions) = (Timeline::default(), Definitions::default());
        (timeline.origin.recorded, timeline.origin.epoch_offset) =
            (Interval::new(self.start, self.start), Some(0));
        for (_, _, name) in self.events.iter().filter_map(place) {
            if let Some(text) = self.texts.get(&name).filter(|_| !definitions.has_text(name)) {
                definitions.add_text(name, timeline.names.intern(text));
            }
        }
        let mut assembler = Assembler::new(timeline, definitions);
        self.events.iter().for_each(|&event| assembler.take(event));
        assembler.finish()
    }
}

/// Its pid, start and name.
fn place(event: &Event) -> Option<(u32, Ns, TextId)> {
    let (pid, start, name) = match event {
        Event::Span(span) => (span.pid, span.start, span.name),
        Event::Call(call) => (call.pid, call.start, call.name),
        Event::Correlation(record) => (record.pid, record.start, 0),
        Event::DeviceOp(op) => (op.pid, op.start, op.name),
        _ => return None,
    };
    // The job can write any time into its rings.
    (0..Interval::LIMIT).contains(&start).then_some((pid, start, name))
}

/// Whether it says something of the rest of its process's life.
fn lasts(event: &Event) -> bool {
    matches!(event, Event::Span(span) if span.kind == SpanKind::OptimizerInit)
}
