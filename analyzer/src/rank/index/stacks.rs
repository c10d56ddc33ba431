//! Where in its code a thread was.

use super::{Host, frames};
use crate::base::intervals::holding;
use stepscope_traces::{Frame, FrameKind, Interval, StackChange, StackId, ThreadId, ThreadState, Timestamp};

/// A stack with the named ranges that were open around it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    thread: ThreadId,
    ranges: Option<u32>,
    pub stack: StackId,
}

impl Host<'_> {
    /// Cuts all of `time` by the thread's stack. Samples inside `time` share it; where there is none,
    /// one from nearby that found the thread doing the same stands in.
    pub fn stacks(&self, thread: ThreadId, time: Interval, mut visit: impl FnMut(Interval, StackId)) {
        let changes = &self.timeline.thread(thread).stacks;
        let hint = &self.hints[thread.index()].stacks;
        if !self.timeline.thread(thread).stacks_sampled {
            for (piece, index) in holding(changes, hint, |change| change.at, time) {
                visit(piece, index.map_or(StackId::EMPTY, |index| changes[index].stack));
            }
            return;
        }
        let first = hint.search(changes, |sample| sample.at < time.start);
        let inside = changes[first..].iter().take_while(|sample| sample.at < time.end).count();
        if inside == 0 {
            return visit(
                time,
                self.nearby_sample(thread, time.start, first).map_or(StackId::EMPTY, |sample| sample.stack),
            );
        }
        let samples = &changes[first..first + inside];
        let mut start = time.start;
        for (index, sample) in samples.iter().enumerate() {
            let end = samples.get(index + 1).map_or(time.end, |next| next.at.midpoint(sample.at)).max(start);
            visit(Interval::new(start, end), sample.stack);
            start = end;
        }
    }

    /// `site`, or where that is unknown the thread's stack during `time`.
    pub fn site_or_stack(&self, site: StackId, thread: ThreadId, time: Interval) -> StackId {
        if site == StackId::EMPTY { self.stack_during(thread, time) } else { site }
    }

    /// One stack for a state interval of time: the one at its middle, or the sample nearest to that.
    pub fn stack_during(&self, thread: ThreadId, time: Interval) -> StackId {
        let middle = time.start.midpoint(time.end);
        let mut found = StackId::EMPTY;
        self.stacks(thread, Interval::new(middle, middle + 1), |_, stack| found = stack);
        found
    }

    /// `next` is the index of the first sample after `at`.
    fn nearby_sample(&self, thread: ThreadId, at: Timestamp, next: usize) -> Option<&StackChange> {
        const CANDIDATES: usize = 8;
        let samples = &self.timeline.thread(thread).stacks;
        // Where the CPUs are full, the sampler takes the thread's own, and so never finds it running.
        let state = |at| match self.state_at(thread, at) {
            ThreadState::Runnable => ThreadState::Running,
            state => state,
        };
        let doing = |at| (state(at), self.view(thread).marks.at(at).map(|mark| mark.cause));
        (!samples.is_empty()).then_some(())?;
        let all = || samples.iter().map(|sample| doing(sample.at)).collect();
        let (sampled_doing, wanted) = (self.view(thread).sampled_doing.get_or_init(all), doing(at));
        let (mut before, mut after) = (0..next, next..samples.len());
        let nearest_first =
            std::iter::from_fn(|| match (samples[before.clone()].last(), samples.get(after.start)) {
                (Some(earlier), later) if later.is_none_or(|later| at - earlier.at <= later.at - at) => {
                    before.next_back()
                }
                _ => after.next(),
            });
        nearest_first
            .take(CANDIDATES)
            .find(|&index| sampled_doing[index] == wanted)
            .map(|index| &samples[index])
    }

    #[inline]
    pub fn path(&self, thread: ThreadId, at: Timestamp, stack: StackId) -> Path {
        Path { thread, ranges: self.view(thread).ranges().at(at), stack }
    }

    /// Outermost first. Ranges become frames unless the stack has its own.
    pub fn labels(&self, path: Path) -> Vec<String> {
        let stack = self.timeline.stacks.outermost_first(path.stack);
        let ranges = path.ranges.filter(|_| stack.iter().all(|frame| frame.kind != FrameKind::Annotation));
        let ranges = ranges.map(|nesting| self.view(path.thread).ranges().outermost_first(nesting));
        // The C and Rust runtimes put the same dozen frames under everything.
        let is_own =
            |&frame: &Frame| frame.kind != FrameKind::Native || frames::is_own_code(self.timeline, frame);
        let innermost_own = stack.iter().rposition(is_own).unwrap_or(0);
        let shown = |(depth, frame): &(usize, Frame)| *depth >= innermost_own || is_own(frame);
        let frames =
            stack.into_iter().enumerate().filter(shown).map(|(_, frame)| frames::label(self.timeline, frame));
        ranges.into_iter().flatten().map(String::from).chain(frames).collect()
    }
}
