//! The timeline as stepscope works on it, with calls and operations packed. The fields are documented on the
//! plain twins in [`crate::timeline`], and `From` converts both ways.

mod narrow;
mod plain;
mod rows;

pub use rows::{Row, Rows};

use crate::{
    Call, CallRef, DeviceOp, DeviceSample, Interval, Name, Names, Origin, Process, ProcessId, SourceKind,
    SourceStatus, Span, StackChange, Stacks, StateChange, ThreadId, UserSample,
};
use std::collections::BTreeMap;

#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct Timeline {
    pub origin: Origin,
    /// How often the scheduler had restarted the job, where that is known.
    pub restart: u32,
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

#[derive(Debug, Default, Clone, PartialEq)]
#[non_exhaustive]
pub struct Thread {
    pub process: ProcessId,
    pub tid: i64,
    pub name: Name,
    pub calls: Rows<Call>,
    pub spans: Vec<Span>,
    pub states: Vec<StateChange>,
    pub stacks: Vec<StackChange>,
    pub stacks_sampled: bool,
    pub gaps: Vec<Interval>,
}

#[derive(Debug, Default, Clone, PartialEq)]
#[non_exhaustive]
pub struct Device {
    pub process: ProcessId,
    pub ordinal: u32,
    pub name: Option<String>,
    pub uuid: Option<String>,
    pub multiprocessors: Option<u32>,
    pub compute_capability: Option<crate::ComputeCapability>,
    pub memory_bytes: Option<u64>,
    pub ops: Rows<DeviceOp>,
    pub gaps: Vec<Interval>,
    pub resident: Vec<Interval>,
    pub timing_stopped: Option<crate::Ns>,
}

impl Timeline {
    pub fn process(&self, id: ProcessId) -> &Process {
        &self.processes[id.index()]
    }

    #[inline]
    pub fn thread(&self, id: ThreadId) -> &Thread {
        &self.threads[id.index()]
    }

    #[inline(always)]
    pub fn call(&self, call: CallRef) -> Call {
        self.thread(call.thread).calls.value(call.index as usize)
    }

    pub(crate) fn add_process(&mut self, process: Process) -> ProcessId {
        self.processes.push(process);
        ProcessId(self.processes.len() as u32 - 1)
    }

    pub(crate) fn add_thread(&mut self, thread: Thread) -> ThreadId {
        self.threads.push(thread);
        ThreadId(self.threads.len() as u32 - 1)
    }

    pub fn threads_of(&self, process: ProcessId) -> impl Iterator<Item = (ThreadId, &Thread)> {
        (0..).map(ThreadId).zip(&self.threads).filter(move |(_, thread)| thread.process == process)
    }
}
