//! Strings and stacks, each stored once behind a small handle.

use rustc_hash::FxHashMap;
use std::sync::Arc;

/// A string in a timeline's [`Names`]. The default is the empty string.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name(u32);

impl Name {
    pub const NONE: Self = Self(0);

    /// Dense from zero, for tables with one entry a name.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug, Clone)]
pub struct Names {
    texts: Vec<Arc<str>>,
    by_text: FxHashMap<Arc<str>, Name>,
}

impl Default for Names {
    fn default() -> Self {
        let mut names = Self { texts: Vec::new(), by_text: FxHashMap::default() };
        names.intern("");
        names
    }
}

impl Names {
    pub fn intern(&mut self, text: &str) -> Name {
        if let Some(name) = self.find(text) {
            return name;
        }
        let name = Name(self.texts.len() as u32);
        let text: Arc<str> = text.into();
        self.texts.push(text.clone());
        self.by_text.insert(text, name);
        name
    }

    pub fn find(&self, text: &str) -> Option<Name> {
        self.by_text.get(text).copied()
    }

    pub fn text(&self, name: Name) -> &str {
        &self.texts[name.index()]
    }

    /// Every name, in the order of [`Name::index`].
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (Name, &str)> {
        self.texts.iter().enumerate().map(|(index, text)| (Name(index as u32), &**text))
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub enum FrameKind {
    #[default]
    Python,
    Native,
    /// A framework's operator, such as `aten::mm`.
    Operator,
    /// A range that the program named: NVTX, `record_function`.
    Annotation,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Frame {
    pub kind: FrameKind,
    pub function: Name,
    /// The source file, or a native frame's library; empty if unknown.
    pub file: Name,
    /// Zero if unknown.
    pub line: u32,
}

/// A stack in a timeline's [`Stacks`]. The default is the empty stack.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StackId(u32);

impl StackId {
    pub const EMPTY: Self = Self(0);

    /// Dense from zero, and greater than the index of the stack's caller.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A tree of frames, in which a stack is a path from the root.
#[derive(Debug, Default, Clone)]
pub struct Stacks {
    nodes: Vec<(StackId, Frame)>,
    by_node: FxHashMap<(StackId, Frame), StackId>,
}

impl Stacks {
    /// The stack of `frame` called from `caller`.
    pub fn push(&mut self, caller: StackId, frame: Frame) -> StackId {
        *self.by_node.entry((caller, frame)).or_insert_with(|| {
            self.nodes.push((caller, frame));
            StackId(self.nodes.len() as u32)
        })
    }

    /// The innermost frame and its caller.
    pub fn pop(&self, stack: StackId) -> Option<(StackId, Frame)> {
        stack.index().checked_sub(1).map(|index| self.nodes[index])
    }

    pub fn innermost_first(&self, stack: StackId) -> impl Iterator<Item = Frame> {
        std::iter::successors(self.pop(stack), |&(caller, _)| self.pop(caller)).map(|(_, frame)| frame)
    }

    pub fn outermost_first(&self, stack: StackId) -> Vec<Frame> {
        let mut frames: Vec<Frame> = self.innermost_first(stack).collect();
        frames.reverse();
        frames
    }
}
