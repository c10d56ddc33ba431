//! Activity records, laid out as in CUDA 13.2.

use stepscope_sim_core::tool::{End, Memory, Placed, Work};

pub const MEMCPY: u32 = 1;
pub const MEMSET: u32 = 2;
pub const KERNEL: u32 = 3;
pub const DRIVER: u32 = 4;
pub const RUNTIME: u32 = 5;
pub const CONCURRENT_KERNEL: u32 = 10;
pub const PEER_MEMCPY: u32 = 22;
pub const CONTEXT_SWITCH: u32 = 57;

const KERNEL_BYTES: usize = 224;

/// Where every record of device work has its start, followed by its end.
pub const DEVICE_TIMES: usize = 16;

pub fn size(kind: u32) -> Option<usize> {
    match kind {
        KERNEL | CONCURRENT_KERNEL => Some(KERNEL_BYTES),
        MEMCPY | PEER_MEMCPY => Some(96),
        MEMSET => Some(88),
        DRIVER | RUNTIME => Some(40),
        CONTEXT_SWITCH => Some(24),
        _ => None,
    }
}

/// Fields that the simulator has no value for are zero.
pub struct Record {
    bytes: [u8; KERNEL_BYTES],
    size: usize,
}

/// `CUpti_ActivityAPI`.
pub struct ApiCall {
    pub callback: u32,
    pub start: u64,
    pub end: u64,
    pub process: u32,
    pub thread: u32,
    pub correlation: u32,
    pub result: u32,
}

impl Record {
    fn new(kind: u32) -> Self {
        Self { bytes: [0; KERNEL_BYTES], size: size(kind).unwrap_or(0) }.words(0, &[kind])
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn words(self, offset: usize, words: &[u32]) -> Self {
        (offset..).step_by(4).zip(words).fold(self, |record, (at, word)| record.with(at, &word.to_ne_bytes()))
    }

    fn long(self, offset: usize, value: u64) -> Self {
        self.with(offset, &value.to_ne_bytes())
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.size]
    }

    pub fn of_call(kind: u32, call: &ApiCall) -> Self {
        let record = Self::new(kind).words(4, &[call.callback]).long(8, call.start).long(16, call.end);
        record.words(24, &[call.process, call.thread, call.correlation, call.result])
    }

    /// `CUpti_ActivityComputeEngineCtxSwitch`.
    pub fn of_switch(context: u32, at: u64, resident: bool) -> Self {
        Self::new(CONTEXT_SWITCH).words(4, &[context]).long(8, at).words(16, &[if resident { 1 } else { 2 }])
    }

    /// Its times stay zero until the buffer is delivered.
    pub fn of_work(kind: u32, work: &Work, placed: &Placed) -> Self {
        let &Placed { device, context, stream, correlation, graph, node, .. } = placed;
        let node = if graph == 0 { 0 } else { u64::from(graph) << 32 | u64::from(node) };
        let record = Self::new(kind);
        match *work {
            // `CUpti_ActivityKernel11`
            Work::Kernel { name, grid, block, shared_bytes } => {
                let record = record.words(40, &[device, context, stream]).words(52, &grid).words(64, &block);
                let record = record.words(80, &[shared_bytes]).words(92, &[correlation]);
                record.long(104, name as u64).long(144, node).words(156, &[graph])
            }
            Work::Copy { from, to, bytes, asynchronous } => {
                let kinds = [copy_kind(from, to), from.memory as u8, to.memory as u8, asynchronous.into()];
                let record = record.with(4, &kinds).long(8, bytes).words(32, &[device, context, stream]);
                if kind == PEER_MEMCPY {
                    // `CUpti_ActivityMemcpyPtoP4`
                    record
                        .words(44, &[from.device, 0, to.device, 0, correlation])
                        .long(72, node)
                        .words(80, &[graph])
                } else {
                    // `CUpti_ActivityMemcpy6`, which ends with the number of copies that it stands for
                    record.words(44, &[correlation]).long(64, node).words(72, &[graph]).long(88, 1)
                }
            }
            // `CUpti_ActivityMemset4`
            Work::Memset { memory, value, bytes, asynchronous } => {
                let record = record
                    .words(4, &[value])
                    .long(8, bytes)
                    .words(32, &[device, context, stream, correlation]);
                record.with(48, &[asynchronous.into(), 0, memory as u8, 0]).long(64, node).words(72, &[graph])
            }
        }
    }
}

/// `CUpti_ActivityMemcpyKind`.
fn copy_kind(from: End, to: End) -> u8 {
    use Memory::{Array, Pageable, Pinned};
    match (from.memory, to.memory) {
        _ if from.is_peer_of(to) => 10,
        (Pageable | Pinned, Pageable | Pinned) => 9,
        (Pageable | Pinned, Array) => 3,
        (Pageable | Pinned, _) => 1,
        (Array, Pageable | Pinned) => 4,
        (_, Pageable | Pinned) => 2,
        (Array, Array) => 5,
        (Array, _) => 6,
        (_, Array) => 7,
        _ => 8,
    }
}
