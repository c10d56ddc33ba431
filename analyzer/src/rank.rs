//! A job's ranks: the processes and devices that did work.

use stepscope_traces::{Device, DeviceOp, Interval, ProcessId, Timeline};

/// One process's work on one device, across the timelines that saw it.
pub(crate) struct Rank<'a> {
    pub number: u32,
    /// In order of time; never empty.
    pub captures: Vec<Capture<'a>>,
}

/// What one timeline saw of a rank.
pub(crate) struct Capture<'a> {
    pub timeline: &'a Timeline,
    pub process: ProcessId,
    /// `None` for a job on the CPU, whose collectives are `Collective` and `CollectiveWait` spans.
    pub device: Option<&'a Device>,
    /// Sorted and disjoint; empty where none were found.
    pub steps: Vec<Step>,
    /// The device's communication kernels, by start.
    pub collectives: Vec<&'a DeviceOp>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Step {
    pub time: Interval,
    pub warmup: bool,
}
