//! Feeds the step counter while the job runs, within a share of one CPU.

use stepscope_analyzer::StepCounter;
use stepscope_traces::recording::{Event, Recent, TextId};
use stepscope_traces::{Ns, SpanKind, Timestamp};

/// The next look waits this many times as long as the last one took.
const REST: Ns = 20;

pub(super) struct LiveSteps {
    recent: Recent,
    counter: StepCounter,
    needs_launches: bool,
    has_news: bool,
    next_look: Ns,
}

impl LiveSteps {
    pub fn new(step_on: Option<&str>, start: Ns) -> Self {
        let counter = StepCounter::new(step_on);
        let needs_launches = counter.needs_launches();
        Self { recent: Recent::new(start), counter, needs_launches, has_news: false, next_look: start }
    }

    pub fn define_text(&mut self, id: TextId, text: &str) {
        self.recent.define_text(id, text);
    }

    pub fn observe(&mut self, event: Event) {
        let is_needed = match event {
            Event::Span(span) => !matches!(span.kind, SpanKind::Produce | SpanKind::Pin | SpanKind::Gc),
            _ => self.needs_launches,
        };
        if is_needed {
            self.recent.push(event);
            self.has_news = true;
        }
    }

    pub fn needs_launches(&self) -> bool {
        self.needs_launches
    }

    pub fn look_if_due(&mut self, now: Ns) {
        if now >= self.next_look {
            self.look();
        }
    }

    pub fn look(&mut self) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        let began = super::now();
        self.counter.look(&self.recent.timeline());
        self.needs_launches = self.counter.needs_launches();
        self.recent.forget(self.counter.needed_from(), self.needs_launches);
        let ended = super::now();
        self.next_look = ended + (ended - began) * REST;
    }

    /// The ends of the steps of the process that is furthest on.
    pub fn leader(&self) -> &[Timestamp] {
        self.counter.ends().max_by_key(|ends| ends.len()).unwrap_or_default()
    }

    /// When each process ended its step of this number, counted from one, if it has.
    pub fn ends_of(&self, number: usize) -> impl Iterator<Item = Option<Timestamp>> {
        self.counter.ends().map(move |ends| ends.get(number.checked_sub(1)?).copied())
    }
}
