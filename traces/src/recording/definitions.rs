//! A recording's ids of strings and stacks, as a timeline's handles.

use super::TextId;
use super::event::{self, Event};
use crate::Timeline;
use crate::{Frame, Limit, Name, StackId};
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

    pub fn has_text(&self, id: TextId) -> bool {
        self.names.contains_key(&id)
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
        let (mut depths, mut cut) = (FxHashMap::<u32, usize>::default(), false);
        for event::Frame { id, caller, kind, function, file, line } in frames {
            let depth = depths.get(&caller).map_or(1, |above| above + 1);
            depths.insert(id, depth);
            if depth > Limit::STACK_DEPTH {
                cut = true;
                self.stacks.insert(id, self.stack(caller));
                continue;
            }
            let frame = Frame { kind, function: self.name(function), file: self.name(file), line };
            self.stacks.insert(id, timeline.stacks.push(self.stack(caller), frame));
        }
        timeline.warnings.extend(cut.then(|| format!("stacks are cut at a depth of {}", Limit::STACK_DEPTH)));
    }

    /// Empty if its definition was lost.
    #[inline]
    pub fn name(&self, id: TextId) -> Name {
        self.names.get(&id).copied().unwrap_or_default()
    }

    #[inline]
    pub fn stack(&self, id: u32) -> StackId {
        self.stacks.get(&id).copied().unwrap_or_default()
    }
}
