//! Walks the frames of an interpreter that py-spy has found, and names only those that have changed.
//!
//! py-spy reads every name and line table again for each frame of each sample, which is most of its cost.

use super::code::{Codes, is_fleeting};
use super::fields::{Fields, IS_LOCKED, LAST_HOLDER, NEXT_THREAD};
use super::snapshot::Snapshot;
use super::{Trace, is_the_jobs};
use crate::process::Process;
use crate::stacks::Stacks;
use py_spy::PythonSpy;
use rustc_hash::FxHashMap;
use stepscope_cpython::Instruction;

/// Of threads and of frames. A list that changes while it is read may have no end.
const LONGEST_LIST: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
struct Position {
    code: usize,
    /// In bytes.
    offset: i64,
}

/// A frame that has been named, and the numbers of the stacks without it and with it.
struct Link {
    position: Position,
    caller: u32,
    stack: u32,
}

/// Outermost first. `None` for a frame that must be named afresh.
type Chain = Vec<Option<Link>>;

pub(super) struct Walker {
    fields: Fields,
    interpreter: usize,
    /// Zero if py-spy did not find it.
    gil: usize,
    codes: Codes,
    /// Of the last sample, by the address of the thread's state.
    chains: FxHashMap<usize, Chain>,
}

impl Walker {
    /// `None` for a version whose fields are not known.
    pub fn new(spy: &PythonSpy) -> Option<Self> {
        Some(Self {
            fields: Fields::of(spy.version.major, spy.version.minor)?,
            interpreter: spy.addresses.interpreter_address,
            gil: spy.addresses.threadstate_address,
            codes: Codes::default(),
            chains: FxHashMap::default(),
        })
    }

    /// Leaves out a thread whose stack changed too much while it was being read.
    pub fn traces(&mut self, process: &Process, stacks: &mut Stacks) -> Vec<Trace> {
        let memory = &mut Snapshot::of(process);
        let (holder, mut earlier) = (self.gil_holder(memory), std::mem::take(&mut self.chains));
        let mut next = memory.word(self.interpreter, self.fields.first_thread);
        let mut traces = Vec::new();
        for _ in 0..LONGEST_LIST {
            let Some(thread) = next.filter(|&thread| thread != 0) else { break };
            let mut chain = earlier.remove(&thread).unwrap_or_default();
            if let Some(stack) = self.stack(memory, thread, &mut chain, stacks)
                && let Some(pthread) = memory.word(thread, self.fields.layout.thread_id)
            {
                let native_id =
                    self.fields.native_id.and_then(|at| memory.word(thread, at)).map(|id| id as u32);
                traces.push(Trace {
                    pthread: pthread as u64,
                    native_id,
                    holds_gil: holder == Some(thread),
                    stack,
                });
            }
            self.chains.insert(thread, chain);
            next = memory.word(thread, NEXT_THREAD);
        }
        traces
    }

    fn gil_holder(&self, memory: &mut Snapshot) -> Option<usize> {
        match self.fields.finds_gil {
            true => memory.word(self.gil, LAST_HOLDER).filter(|_| memory.int(self.gil, IS_LOCKED) == Some(1)),
            false => memory.word(self.gil, 0),
        }
    }

    fn stack(
        &mut self,
        memory: &mut Snapshot,
        thread: usize,
        chain: &mut Chain,
        stacks: &mut Stacks,
    ) -> Option<u32> {
        let positions = self.positions(memory, thread)?;
        chain.resize_with(positions.len(), || None);
        let mut stack = 0;
        for (position, link) in positions.into_iter().zip(chain) {
            let caller = stack;
            if let Some(known) =
                link.as_ref().filter(|known| (known.position, known.caller) == (position, caller))
            {
                stack = known.stack;
                continue;
            }
            let frame = self.codes.frame(memory, &self.fields, position.code, position.offset)?;
            // The outermost is the script, which lasts.
            let lasts =
                caller == 0 || frame.as_ref().is_none_or(|frame| !is_fleeting(&frame.function, &frame.file));
            stack = frame.filter(is_the_jobs).map_or(caller, |frame| stacks.call(caller, frame));
            *link = lasts.then_some(Link { position, caller, stack });
        }
        Some(stack)
    }

    /// Outermost first.
    fn positions(&self, memory: &mut Snapshot, thread: usize) -> Option<Vec<Position>> {
        let layout = self.fields.layout;
        let mut frame =
            layout.innermost_frame.iter().try_fold(thread, |object, &field| memory.word(object, field))?;
        let mut positions = Vec::new();
        while frame != 0 && positions.len() < LONGEST_LIST {
            // From 3.14 on, the low bits are a tag.
            let code = memory.word(frame, layout.code)? & !3;
            let offset = match layout.instruction {
                Instruction::Index { at, unit } => i64::from(memory.int(frame, at)?) * unit as i64,
                Instruction::Pointer { at } => {
                    memory.word(frame, at)?.wrapping_sub(code).wrapping_sub(self.fields.instructions) as i64
                }
            };
            positions.push(Position { code, offset });
            frame = memory.word(frame, layout.caller)?;
        }
        positions.reverse();
        (frame == 0).then_some(positions)
    }
}
