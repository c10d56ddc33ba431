//! The private interface between the driver and CUPTI, reached like NVIDIA's through `cuGetExportTable`.

use std::ffi::c_char;

/// The id under which the driver exports its [`Table`].
pub const TABLE_ID: [u8; 16] = *b"stepscope-tool-1";

/// Between an operation and one that waits for it.
pub const GAP_NS: u64 = 1_000;

#[repr(C)]
pub struct Table {
    pub attach: extern "C" fn(&'static Tool),
    /// The clock that work is planned on, which stands still while the process waits for its turn.
    pub now: extern "C" fn() -> u64,
    /// When, by `CLOCK_MONOTONIC`, work that was planned to start or to end at a time has done so.
    pub real_start: extern "C" fn(u64) -> u64,
    pub real_end: extern "C" fn(u64) -> u64,
    /// The start and end of one of those waits, if it is over.
    pub finished_pause: extern "C" fn(index: u64, times: &mut [u64; 2]) -> bool,
}

/// What the driver tells an attached tool.
#[repr(C)]
pub struct Tool {
    pub enter: extern "C" fn(callback: u32) -> Entered,
    pub exit: extern "C" fn(callback: u32, entered: Entered, result: u32),
    pub queued: extern "C" fn(work: &Work, placed: &Placed),
    /// Gives its times to work that was deferred.
    pub settled: extern "C" fn(placed: &Placed),
    /// Between these two, the thread is in a call of the runtime, with that callback id.
    pub enter_runtime: extern "C" fn(callback: u32),
    pub exit_runtime: extern "C" fn(result: u32),
}

/// The tool's note of a call, which the driver only hands back.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Entered {
    pub start: u64,
    pub correlation: u32,
    pub traced: bool,
}

/// Kinds of memory, numbered as CUPTI numbers them.
#[repr(u8)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Pageable = 1,
    Pinned = 2,
    Device = 3,
    Array = 4,
    Managed = 5,
}

impl Memory {
    pub fn on_host(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned)
    }
}

/// One end of a copy.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct End {
    pub memory: Memory,
    /// The ordinal of the device that owns it, if it is not on the host.
    pub device: u32,
}

impl End {
    pub fn is_peer_of(self, other: Self) -> bool {
        !self.memory.on_host() && !other.memory.on_host() && self.device != other.device
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub enum Work {
    /// `name` lives as long as the process.
    Kernel {
        name: *const c_char,
        grid: [u32; 3],
        block: [u32; 3],
        shared_bytes: u32,
    },
    Copy {
        from: End,
        to: End,
        bytes: u64,
        asynchronous: bool,
    },
    Memset {
        memory: Memory,
        value: u32,
        bytes: u64,
        asynchronous: bool,
    },
}

/// Where and when, by [`Table::now`], a piece of work runs.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Placed {
    pub queued: u64,
    pub start: u64,
    pub end: u64,
    pub device: u32,
    pub context: u32,
    pub stream: u32,
    pub correlation: u32,
    /// Zero outside a graph.
    pub graph: u32,
    pub node: u32,
    /// Not zero for work whose times were unknown when it was queued, as it waited for another rank.
    pub deferred_id: u64,
}

impl Placed {
    /// The same, but starting after something that ends at `end`.
    pub fn after(self, end: u64) -> Self {
        Self { start: self.start.max(end + GAP_NS), ..self }
    }
}
