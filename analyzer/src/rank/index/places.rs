//! Which frame of a stack the user can act on.
//!
//! That is the innermost frame of their own code, unless that frame only sets a library going. A call such as
//! `trainer.fit()` holds the whole loop, and shows as a line that nearly every stack of the training thread passes
//! through. The line that iterates over a loader is likewise outside all that a library's dataset does. Under such
//! a line, the place is the library's function that the user chose: a transform, a module, a callback.

use super::frames::{self, file_name, is_own_code, unqualified};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::RefCell;
use stepscope_traces::Timeline;
use stepscope_traces::{Frame, FrameKind, Interval, StackId, ThreadId};

/// How many stacks of each kind are looked at.
const MOST_STACKS: usize = 400;

/// A library that runs the training loop, and has settings of its own for what a finding advises.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Framework {
    HuggingFace,
    Lightning,
}

pub(crate) struct Places<'a> {
    timeline: &'a Timeline,
    /// The frames that hold the whole loop.
    around_the_loop: FxHashSet<Frame>,
    is_own: RefCell<FxHashMap<Frame, bool>>,
}

impl<'a> Places<'a> {
    /// `trainer` runs the loop during `time`.
    pub fn new(timeline: &'a Timeline, trainer: Option<ThreadId>, time: Option<Interval>) -> Self {
        let around = |(trainer, time): (ThreadId, Interval)| {
            let thread = timeline.thread(trainer);
            let [first, end] =
                [time.start, time.end].map(|at| thread.calls.partition_point(|it| it.time.start < at));
            let calls = spread(end - first).map(|index| thread.calls[first + index].stack);
            let spans = thread.spans.iter().filter(|span| time.encloses(span.time)).map(|span| span.stack);
            let [first, end] =
                [time.start, time.end].map(|at| thread.stacks.partition_point(|it| it.at < at));
            let samples = spread(end - first).map(|index| thread.stacks[first + index].stack);
            // One line can take nearly all of the time, or make nearly all launches. Only the loop does both.
            let [calls, spans, samples] = [
                common(timeline, calls),
                common(timeline, spans.take(MOST_STACKS)),
                common(timeline, samples),
            ];
            let kinds: Vec<_> = [calls, spans, samples].into_iter().flatten().collect();
            let [first, others @ ..] = &kinds[..] else { return None };
            let is_in_all = |frame: &Frame| !others.is_empty() && others.iter().all(|it| it.contains(frame));
            Some(first.iter().copied().filter(is_in_all).collect())
        };
        Self {
            timeline,
            around_the_loop: trainer.zip(time).and_then(around).unwrap_or_default(),
            is_own: RefCell::default(),
        }
    }

    pub fn framework(&self) -> Option<Framework> {
        let has = |part| self.around_the_loop.iter().any(|frame| self.file(*frame).contains(part));
        let known = [
            ("transformers/trainer.py", Framework::HuggingFace),
            ("/loops/fit_loop.py", Framework::Lightning),
        ];
        known.into_iter().find(|&(part, _)| has(part)).map(|(_, framework)| framework)
    }

    /// The frame to act on, and its name in a sentence.
    pub fn of(&self, stack: StackId) -> Option<(Frame, String)> {
        let frames = || self.timeline.stacks.innermost_first(stack);
        let is_own = |frame| {
            *self.is_own.borrow_mut().entry(frame).or_insert_with(|| is_own_code(self.timeline, frame))
        };
        let library: Vec<Frame> = frames().take_while(|&frame| !is_own(frame)).collect();
        let own = frames().nth(library.len());
        let makes_a_batch =
            library.iter().any(|&frame| self.file(frame).ends_with("utils/data/_utils/fetch.py"));
        let only_starts_it = makes_a_batch || own.is_none_or(|own| self.around_the_loop.contains(&own));
        only_starts_it.then(|| self.in_library(&library)).flatten().or_else(|| {
            // With nothing else to go by, the name that the job gave to a range is the place.
            let is_named = |frame: &Frame| !frames::names_a_fetch(self.timeline.names.text(frame.function));
            let frame = own
                .or_else(|| frames().find(|frame| frame.kind != FrameKind::Annotation))
                .or_else(|| frames().next().filter(is_named))?;
            Some((frame, frames::label(self.timeline, frame)))
        })
    }

    /// `library` is innermost first.
    fn in_library(&self, library: &[Frame]) -> Option<(Frame, String)> {
        let python = || library.iter().copied().filter(|&frame| frame.kind == FrameKind::Python);
        if let Some(decoder) = python().rfind(|&frame| self.decodes_an_image(frame)) {
            return Some((Frame { line: 0, ..decoder }, format!("{} decoding", self.image_format())));
        }
        let telling = || python().filter(|&frame| !self.is_plumbing(frame));
        // All the lines of such a function add up to one place.
        let chosen =
            telling().find(|&frame| self.is_chosen_by_users(frame)).map(|it| Frame { line: 0, ..it });
        let frame = chosen.or_else(|| telling().next())?;
        Some((frame, frames::label(self.timeline, frame)))
    }

    /// Whether it is the entry of a part that users put together: a module, a transform, a collator, a callback.
    fn is_chosen_by_users(&self, frame: Frame) -> bool {
        let function = unqualified(self.timeline.names.text(frame.function));
        let is_callable_part =
            ["transform", "collat", "tokeniz"].iter().any(|it| self.file(frame).contains(it));
        let is_entry = matches!(function, "forward" | "default_collate")
            || (function == "__call__" && is_callable_part)
            || function.starts_with("on_");
        is_entry && !self.around_the_loop.contains(&frame)
    }

    /// Whether it only passes a call on, or belongs to Python itself.
    fn is_plumbing(&self, frame: Frame) -> bool {
        const FILES: [&str; 5] = [
            "torch/nn/modules/module.py",
            "torch/nn/modules/container.py",
            "torch/_ops.py",
            "torch/_tensor.py",
            "contextlib.py",
        ];
        let file = self.file(frame);
        let is_standard = file.contains("/lib/python") && !file.contains("-packages/");
        file.is_empty()
            || file.starts_with('<')
            || is_standard
            || file.contains("_stepscope/")
            || FILES.iter().any(|end| file.ends_with(end))
            || self.timeline.names.text(frame.function) == "Compose.__call__"
    }

    /// Pillow opens an image lazily, and decodes it in whichever method first needs its pixels.
    fn decodes_an_image(&self, frame: Frame) -> bool {
        let (file, function) = (self.file(frame), unqualified(self.timeline.names.text(frame.function)));
        (file.ends_with("PIL/ImageFile.py") && function == "load")
            || (file.ends_with("torchvision/io/image.py") && function.starts_with("decode_"))
    }

    /// By the only one of Pillow's plug-ins that was seen reading pixels.
    fn image_format(&self) -> &'static str {
        let was_seen = |function: &str| self.timeline.names.find(function).is_some();
        let has_files =
            |end: &str| self.timeline.names.iter().any(|(_, name)| file_name(name).ends_with(end));
        let is_jpeg =
            was_seen("JpegImageFile.load_read") || was_seen("JpegImageFile._open") || has_files(".jpg");
        if is_jpeg && !was_seen("PngImageFile.load_read") { "JPEG" } else { "image" }
    }

    fn file(&self, frame: Frame) -> &'a str {
        self.timeline.names.text(frame.file)
    }
}

/// Indices below `count`, far enough apart to keep to the limit.
fn spread(count: usize) -> impl Iterator<Item = usize> {
    // A prime stride does not fall in with the period of a loop.
    const STRIDE: usize = 1_000_003;
    (0..count.min(MOST_STACKS))
        .map(move |index| if count <= MOST_STACKS { index } else { index * STRIDE % count })
}

/// The frames that nine in ten of the stacks have; `None` if all are empty.
fn common(timeline: &Timeline, stacks: impl Iterator<Item = StackId>) -> Option<FxHashSet<Frame>> {
    let mut distinct = FxHashMap::<StackId, usize>::default();
    stacks
        .filter(|&stack| stack != StackId::EMPTY)
        .for_each(|stack| *distinct.entry(stack).or_default() += 1);
    let (mut counts, all) = (FxHashMap::<Frame, usize>::default(), distinct.values().sum::<usize>());
    for (stack, count) in distinct {
        let frames: FxHashSet<Frame> = timeline.stacks.innermost_first(stack).collect();
        frames.into_iter().for_each(|frame| *counts.entry(frame).or_default() += count);
    }
    (all > 0).then(|| counts.into_iter().filter(|&(_, count)| count * 10 >= all * 9).map(|it| it.0).collect())
}
