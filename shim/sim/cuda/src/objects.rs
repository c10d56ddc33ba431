//! What the driver keeps of each object that the job makes.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stepscope_sim_core::machine;
use stepscope_sim_core::usage::Usage;

use crate::group::Group;
use crate::handle::Handle;
use crate::moment::Moment;
use crate::work::Graph;

pub const NON_BLOCKING: u32 = 1;

#[derive(Default)]
pub struct Device {
    /// Its place in the machine, which `CUDA_VISIBLE_DEVICES` does not change.
    pub index: u32,
    pub primary_context: Handle,
    pub primary_users: u32,
    pub primary_flags: u32,
    pub contexts: u64,
    pub allocated_bytes: u64,
    pub usage: Option<Usage>,
}

impl Device {
    pub fn new(index: u32) -> Self {
        Self { index, ..Self::default() }
    }

    /// Lets NVML see the contexts and the memory held now.
    pub fn publish(&mut self) {
        if self.usage.is_none() {
            self.usage = machine::folder().and_then(|folder| Usage::create(&folder, self.index).ok());
        }
        if let Some(usage) = &self.usage {
            usage.set_held(self.contexts, self.allocated_bytes);
        }
    }
}

#[derive(Default)]
pub struct Context {
    pub id: u32,
    pub device: u32,
    pub legacy_stream: Handle,
    /// By thread.
    pub per_thread_streams: FxHashMap<Handle, Handle>,
    /// When all work queued so far ends: in the legacy stream, in the streams that it waits for, and in any.
    pub legacy_done: Moment,
    pub blocking_done: Moment,
    pub all_done: Moment,
}

#[derive(Default)]
pub struct Stream {
    pub id: u32,
    pub context: Handle,
    pub flags: u32,
    pub priority: i32,
    /// When the work queued so far ends.
    pub done: Moment,
    /// The ends of the launches that may not have finished, oldest first.
    pub unfinished: VecDeque<Moment>,
    pub capturing: Option<Capturing>,
}

impl Stream {
    /// Whether it and the legacy stream wait for each other.
    pub fn is_blocking(&self) -> bool {
        self.flags & NON_BLOCKING == 0
    }
}

pub struct Event {
    pub context: Handle,
    pub timed: bool,
    pub last: Recorded,
}

#[derive(Clone)]
pub enum Recorded {
    Never,
    At(Moment),
    InCapture(Capturing),
}

pub struct Capture {
    pub graph: Handle,
    pub origin: Handle,
    pub thread: Handle,
    pub mode: u32,
    pub invalidated: bool,
}

/// A stream's or an event's place in a capture.
#[derive(Clone)]
pub struct Capturing {
    pub capture: Handle,
    /// The nodes that the next one depends on.
    pub tails: Vec<Handle>,
}

pub struct Module {
    pub functions: Vec<Handle>,
    /// A binary is not read, and has whatever name is asked of it.
    pub binary: bool,
}

#[derive(Clone)]
pub struct Executable {
    pub id: u32,
    pub graph: Arc<Graph>,
    /// When its last replay ends. Replays of one graph never overlap.
    pub done: Moment,
}

pub struct Membership {
    pub group: &'static Group,
    /// When its last collective ends. As in NCCL, those of one group never overlap, whatever their streams.
    pub done: Moment,
}
