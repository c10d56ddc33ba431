//! The meaning of each distinct slice name, worked out once.

use super::{TimelineBuilder, vocabulary};
use crate::spill::cells;
use crate::{Frame, FrameKind, Limit, Name, SpanKind};
use rustc_hash::FxHashMap;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Category {
    Python,
    Operator,
    Annotation,
    /// From a source that does not tell the two apart.
    OperatorOrAnnotation,
}

/// A handle for the meaning of a slice.
#[derive(Clone, Copy, PartialEq)]
pub struct Label(u32);

cells!(Label { 0 });

impl Label {
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy)]
pub(super) struct Meaning {
    pub frame: Frame,
    pub kind: Option<SpanKind>,
    /// Step markers stay out of stacks, or no two steps would share one.
    pub is_step_marker: bool,
    pub loads_in_process: bool,
    describes_collective: bool,
}

impl Meaning {
    pub fn is_from_pytorch(&self) -> bool {
        self.frame.kind != FrameKind::Annotation || self.is_step_marker
    }
}

#[derive(Default)]
pub(super) struct Labels {
    pub meanings: Vec<Meaning>,
    known: FxHashMap<(Category, Name, Name, u32), Label>,
}

impl Labels {
    pub fn meaning(&self, label: Label) -> &Meaning {
        &self.meanings[label.index()]
    }
}

impl TimelineBuilder {
    pub fn label(&mut self, category: Category, text: &str) -> Result<Label, Limit> {
        let named = |kind, function| Frame { kind, function, file: Name::NONE, line: 0 };
        let frame = match category {
            Category::Python => self.python_frame(text)?,
            Category::Operator if !vocabulary::is_known_annotation(text) => {
                named(FrameKind::Operator, self.name(text)?)
            }
            Category::OperatorOrAnnotation if vocabulary::looks_like_operator(text) => {
                named(FrameKind::Operator, self.name(text)?)
            }
            _ => named(FrameKind::Annotation, self.range_name(text)?),
        };
        let (names, Labels { meanings, known }) = (&self.tables.timeline.names, &mut self.labels);
        let label = known.entry((category, frame.function, frame.file, frame.line)).or_insert_with(|| {
            let function = names.text(frame.function);
            let (text, kind) = match category {
                Category::Python => (text, vocabulary::python_span_kind(names.text(frame.file), function)),
                _ => (function, vocabulary::span_kind(function)),
            };
            meanings.push(Meaning {
                frame,
                kind,
                is_step_marker: vocabulary::is_step_marker(text),
                loads_in_process: vocabulary::loads_in_process(text),
                describes_collective: vocabulary::describes_collective(text),
            });
            Label(meanings.len() as u32 - 1)
        });
        Ok(*label)
    }

    /// Whether the size that a slice carries is that of a collective.
    pub fn is_about_a_collective(&self, label: Label) -> bool {
        let meaning = self.labels.meaning(label);
        meaning.describes_collective || meaning.kind == Some(SpanKind::Collective)
    }

    pub fn python_frame(&mut self, text: &str) -> Result<Frame, Limit> {
        let (file, line, function) = vocabulary::python_frame(text);
        Ok(Frame { kind: FrameKind::Python, function: self.name(&function)?, file: self.name(file)?, line })
    }

    /// One that marks a known activity is never folded into a pattern.
    fn range_name(&mut self, text: &str) -> Result<Name, Limit> {
        let may_fold = text.len() <= Limit::NAME_BYTES && vocabulary::span_kind(text).is_none();
        may_fold.then(|| self.tables.pattern_for(text)).flatten().map_or_else(|| self.name(text), Ok)
    }
}
