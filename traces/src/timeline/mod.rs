//! What happened in one capture, whichever tool took it.
//!
//! [`Timeline`], [`Thread`] and [`Device`] hold plain `Vec`s, which are the easiest to build and to read.
//! stepscope itself works on their twins in [`crate::packed`].

mod device;
mod host;
mod names;
mod origin;
mod time;

pub use device::{ComputeCapability, Device, DeviceOp, DeviceSample, OpKind, UserSample};
pub use host::{
    Call, CallKind, CallRef, CopyDirection, Process, ProcessId, Span, SpanKind, StackChange, StateChange,
    Thread, ThreadId, ThreadState,
};
pub use names::{Frame, FrameKind, Name, Names, StackId, Stacks};
pub use origin::{Format, Origin, SourceKind, SourceStatus};
pub(crate) use time::disjoint;
pub use time::{Interval, Ns};

use std::collections::BTreeMap;

/// One capture on one clock: a recording or an imported file. A job is a list of timelines.
#[derive(Debug, Default, Clone)]
pub struct Timeline {
    pub origin: Origin,
    /// The state of each source. One that is absent was never part of this kind of capture.
    pub sources: BTreeMap<SourceKind, SourceStatus>,
    pub warnings: Vec<String>,
    pub names: Names,
    pub stacks: Stacks,
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    pub devices: Vec<Device>,
    pub telemetry: Vec<DeviceSample>,
    pub gpu_users: Vec<UserSample>,
}

impl Timeline {
    pub fn process(&self, id: ProcessId) -> &Process {
        &self.processes[id.index()]
    }

    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.threads[id.index()]
    }

    pub fn call(&self, call: CallRef) -> &Call {
        &self.thread(call.thread).calls[call.index as usize]
    }

    pub fn add_process(&mut self, process: Process) -> ProcessId {
        self.processes.push(process);
        ProcessId(self.processes.len() as u32 - 1)
    }

    pub fn add_thread(&mut self, thread: Thread) -> ThreadId {
        self.threads.push(thread);
        ThreadId(self.threads.len() as u32 - 1)
    }

    pub fn threads_of(&self, process: ProcessId) -> impl Iterator<Item = (ThreadId, &Thread)> {
        (0..).map(ThreadId).zip(&self.threads).filter(move |(_, thread)| thread.process == process)
    }
}
