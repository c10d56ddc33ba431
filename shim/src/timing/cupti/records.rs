//! CUPTI's activity records. Each version makes them longer, but the fields read here stay in place.

use crate::library::Name;
use stepscope_wire::record::{ContextSwitch, Correlation, DeviceOp, Direction, OpKind};

pub(super) mod kind {
    pub const MEMCPY: u32 = 1;
    pub const MEMSET: u32 = 2;
    pub const DRIVER: u32 = 4;
    pub const RUNTIME: u32 = 5;
    pub const CONCURRENT_KERNEL: u32 = 10;
    pub const PEER_MEMCPY: u32 = 22;
    /// From CUDA 13.1 on.
    pub const CONTEXT_SWITCH: u32 = 57;
}

const SWITCH_START: u32 = 1;
const MEMORY_PAGEABLE: u8 = 1;
/// From this version on (CUDA 12.8), one record can stand for several copies of a batch.
const VERSION_WITH_COPY_COUNT: u32 = 26;

pub(super) enum Activity {
    /// Its times are zero if it has not finished, or CUPTI had no memory to time it.
    Op(DeviceOp, Name),
    Switch(ContextSwitch),
    Call {
        kind: u32,
        id: u32,
        record: Correlation,
    },
}

/// A record in a buffer that CUPTI has handed back.
pub(super) struct Record(*const u8);

impl Record {
    /// # Safety
    /// `record` is from `cuptiActivityGetNextRecord`, and its buffer outlives the result.
    pub unsafe fn new(record: *const u8) -> Self {
        Self(record)
    }

    fn at<T>(&self, offset: usize) -> T {
        // SAFETY: callers pass the offset and type of a field that this kind of record has.
        unsafe { self.0.add(offset).cast::<T>().read_unaligned() }
    }

    pub fn decode(&self, version: u32) -> Option<Activity> {
        let unnamed = |op| Activity::Op(op, Name::default());
        Some(match self.at(0) {
            kind::CONCURRENT_KERNEL => Activity::Op(self.kernel(), self.at(104)),
            kind::MEMSET => unnamed(self.memory_op(OpKind::MEMSET)),
            kind::MEMCPY if version >= VERSION_WITH_COPY_COUNT => unnamed(DeviceOp {
                count: self.at::<u64>(88).clamp(1, u32::MAX.into()) as u32,
                ..self.copy()
            }),
            kind::MEMCPY => unnamed(self.copy()),
            kind::PEER_MEMCPY => unnamed(DeviceOp { correlation: self.at(60), ..self.copy() }),
            kind::CONTEXT_SWITCH => {
                let resident = (self.at::<u32>(16) == SWITCH_START).into();
                Activity::Switch(ContextSwitch { at: self.at(8), context: self.at(4), resident })
            }
            kind @ (kind::DRIVER | kind::RUNTIME) => {
                let record = Correlation {
                    start: self.at(8),
                    end: self.at(16),
                    tid: self.at(28),
                    correlation: self.at(32),
                };
                Activity::Call { kind, id: self.at(4), record }
            }
            _ => return None,
        })
    }

    fn kernel(&self) -> DeviceOp {
        DeviceOp {
            kind: OpKind::KERNEL,
            start: self.at(16),
            end: self.at(24),
            device: self.at::<u32>(40) as u16,
            stream: self.at(48),
            blocks: self.at::<[u32; 3]>(52).into_iter().fold(1, u32::saturating_mul),
            correlation: self.at(92),
            count: 1,
            ..DeviceOp::default()
        }
    }

    fn memory_op(&self, kind: OpKind) -> DeviceOp {
        DeviceOp {
            kind,
            bytes: self.at(8),
            start: self.at(16),
            end: self.at(24),
            device: self.at::<u32>(32) as u16,
            stream: self.at(40),
            correlation: self.at(44),
            count: 1,
            ..DeviceOp::default()
        }
    }

    fn copy(&self) -> DeviceOp {
        let [copy_kind, source, destination] = self.at::<[u8; 3]>(4);
        // An array is device memory.
        let direction = match copy_kind {
            1 | 3 => Direction::HOST_TO_DEVICE,
            2 | 4 => Direction::DEVICE_TO_HOST,
            5..=8 => Direction::DEVICE_TO_DEVICE,
            9 => Direction::HOST_TO_HOST,
            10 => Direction::PEER_TO_PEER,
            _ => Direction::UNKNOWN,
        };
        let pageable = [source, destination].contains(&MEMORY_PAGEABLE).into();
        DeviceOp { direction, pageable, ..self.memory_op(OpKind::COPY) }
    }
}
