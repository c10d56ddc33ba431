//! A thread's slices, turned into its stack over time and its spans.
//!
//! Slices need not nest: an annotation starts inside `__enter__` and ends inside `__exit__`. The stack at
//! an instant is every slice that is open then, in the order of their starts.

use super::labels::Meaning;
use super::{Detail, Slice};
use crate::Thread;
use crate::import::counted;
use crate::{FrameKind, Limit, Ns, Span, SpanKind, StackChange, StackId, Stacks};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

const MAX_DEPTH: usize = Limit::STACK_DEPTH;
/// How many slices may outlive one that they started in. It keeps the work linear.
const MAX_SURVIVORS: usize = 16;

#[derive(Clone, Copy)]
struct Open {
    slice: Slice,
    stack: StackId,
    /// The earliest end of this slice and those around it.
    first_end: Ns,
    /// Whether this slice or one around it is code, not an annotation.
    in_code: bool,
}

pub(super) struct Nester<'a> {
    stacks: &'a mut Stacks,
    meanings: &'a [Meaning],
    details: &'a [Detail],
    open: Vec<Open>,
    grafts: FxHashMap<(StackId, StackId), StackId>,
    too_deep: u64,
    has_too_many: bool,
}

impl<'a> Nester<'a> {
    pub fn new(stacks: &'a mut Stacks, meanings: &'a [Meaning], details: &'a [Detail]) -> Self {
        let (open, grafts) = Default::default();
        Self { stacks, meanings, details, open, grafts, too_deep: 0, has_too_many: false }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let deep = (self.too_deep > 0).then(|| {
            let frames = counted(self.too_deep, "frame");
            format!("Stacks are cut at a depth of {MAX_DEPTH}, which leaves out {frames}.")
        });
        let many = self
            .has_too_many
            .then(|| format!("Call sites beyond {} distinct stacks are left out.", Limit::STACKS));
        deep.into_iter().chain(many)
    }

    /// Fills in the stacks and spans of `thread`, and the stacks of its calls.
    pub fn fill(&mut self, thread: &mut Thread, mut slices: Vec<Slice>) {
        slices.sort_by_key(|slice| (slice.time.start, Reverse(slice.time.end)));
        let mut last_ends = FxHashMap::default();
        for slice in slices {
            self.close_until(slice.time.start, &mut thread.stacks);
            let meaning = self.meanings[slice.label.index()];
            if self.open.len() == MAX_DEPTH {
                self.too_deep += 1;
            } else if !meaning.is_step_marker {
                self.enter(slice);
                note_change(&mut thread.stacks, slice.time.start, self.current());
            }
            self.add_spans(slice, meaning, &mut last_ends, &mut thread.spans);
        }
        self.close_until(Ns::MAX, &mut thread.stacks);
        thread.stacks.shrink_to_fit();

        let mut changes = thread.stacks.iter().peekable();
        let mut current = StackId::EMPTY;
        for call in &mut thread.calls {
            while let Some(change) = changes.next_if(|change| change.at <= call.time.start) {
                current = change.stack;
            }
            call.stack = self.graft(current, call.stack);
        }
    }

    fn current(&self) -> StackId {
        self.open.last().map_or(StackId::EMPTY, |open| open.stack)
    }

    fn detail(&self, slice: Slice) -> Detail {
        (slice.detail as usize).checked_sub(1).map_or_else(Detail::default, |index| self.details[index])
    }

    fn enter(&mut self, slice: Slice) {
        let frame = self.meanings[slice.label.index()].frame;
        let (first_end, was_in_code) =
            self.open.last().map_or((Ns::MAX, false), |open| (open.first_end, open.in_code));
        let is_code = frame.kind != FrameKind::Annotation;
        let mut caller = self.current();
        if is_code && !was_in_code {
            caller = self.graft(caller, self.detail(slice).callers);
        }
        let stack = self.stacks.push(caller, frame);
        let first_end = first_end.min(slice.time.end);
        self.open.push(Open { slice, stack, first_end, in_code: is_code || was_in_code });
    }

    fn close_until(&mut self, now: Ns, changes: &mut Vec<StackChange>) {
        while let Some(at) = self.open.last().map(|open| open.first_end).filter(|&at| at <= now) {
            let kept = self.open.iter().rposition(|open| open.first_end > at).map_or(0, |index| index + 1);
            let closed = self.open.drain(kept..).map(|open| open.slice);
            let survivors: Vec<Slice> =
                closed.filter(|slice| slice.time.end > at).take(MAX_SURVIVORS).collect();
            for slice in survivors {
                self.enter(slice);
            }
            note_change(changes, at, self.current());
        }
    }

    /// The frames of `inner`, called from `outer`.
    fn graft(&mut self, outer: StackId, inner: StackId) -> StackId {
        if inner == StackId::EMPTY || self.has_too_many {
            return outer;
        }
        *self.grafts.entry((outer, inner)).or_insert_with(|| {
            let frames = self.stacks.outermost_first(inner);
            self.too_deep += frames.len().saturating_sub(MAX_DEPTH) as u64;
            let frames = frames.into_iter().take(MAX_DEPTH);
            let grafted = frames.fold(outer, |caller, frame| self.stacks.push(caller, frame));
            self.has_too_many = grafted.index() > Limit::STACKS;
            grafted
        })
    }

    /// Of nested slices of one kind, such as `Tensor.backward` and `autograd.backward`, the outermost counts.
    fn add_spans(
        &self,
        slice: Slice,
        meaning: Meaning,
        last_ends: &mut FxHashMap<SpanKind, Ns>,
        spans: &mut Vec<Span>,
    ) {
        let span =
            Span { time: slice.time, name: meaning.frame.function, stack: self.current(), ..Span::default() };
        if meaning.frame.kind == FrameKind::Annotation {
            spans.push(span);
        }
        let Some(kind) = meaning.kind else { return };
        let last_end = last_ends.entry(kind).or_insert(Ns::MIN);
        if slice.time.end <= *last_end {
            return;
        }
        *last_end = slice.time.end;
        let (amount, id) = if kind == SpanKind::Collective { self.collective_size() } else { (0, 0) };
        spans.push(Span { kind, id, amount, ..span });
        if meaning.loads_in_process {
            spans.push(Span { kind: SpanKind::Produce, ..span });
        }
    }

    /// The bytes and ranks of the collective just entered: the operator around it knows them best.
    fn collective_size(&self) -> (u64, u64) {
        let details =
            || self.open[self.open.len().saturating_sub(2)..].iter().map(|open| self.detail(open.slice));
        let bytes = details().map(|detail| detail.bytes).find(|&bytes| bytes > 0);
        let ranks = details().map(|detail| detail.ranks).find(|&ranks| ranks > 0);
        (bytes.unwrap_or(0), ranks.unwrap_or(0).into())
    }
}

fn note_change(changes: &mut Vec<StackChange>, at: Ns, stack: StackId) {
    changes.pop_if(|last| last.at == at);
    if changes.last().map_or(StackId::EMPTY, |last| last.stack) != stack {
        changes.push(StackChange { at, stack, holds_gil: false });
    }
}
