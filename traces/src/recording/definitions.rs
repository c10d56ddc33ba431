//! A recording's ids of strings and stacks, as a timeline's handles.

use super::TextId;
use super::event::{self, Event};
use crate::{Frame, Name, StackId, Timeline};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Definitions {
    names: FxHashMap<TextId, Name>,
    stacks: FxHashMap<u32, StackId>,
    frames: Vec<event::Frame>,
}

impl Definitions {
    pub fn add_text(&mut self, id: TextId, name: Name) {
        self.names.insert(id, name);
    }

    pub fn add_frame(&mut self, event: Event) {
        if let Event::Frame(frame) = event {
            self.frames.push(frame);
        }
    }

    /// Call once every definition has been added.
    pub fn resolve_stacks(&mut self, timeline: &mut Timeline) {
        let mut frames = std::mem::take(&mut self.frames);
        // A caller's id is always the smaller.
        frames.sort_unstable_by_key(|frame| frame.id);
        for event::Frame { id, caller, kind, function, file, line } in frames {
            let frame = Frame { kind, function: self.name(function), file: self.name(file), line };
            self.stacks.insert(id, timeline.stacks.push(self.stack(caller), frame));
        }
    }

    /// Empty if its definition was lost.
    pub fn name(&self, id: TextId) -> Name {
        self.names.get(&id).copied().unwrap_or_default()
    }

    pub fn stack(&self, id: u32) -> StackId {
        self.stacks.get(&id).copied().unwrap_or_default()
    }
}
