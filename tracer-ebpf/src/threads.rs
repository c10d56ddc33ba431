//! The table of the job's threads.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap};

use crate::kernel;

#[repr(C)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    /// The address of its latest page fault.
    pub fault: u64,
    /// The [`FAULT_WATCH`] in which that was seen.
    pub fault_watch: u64,
}

impl Thread {
    /// The address of the fault that it is in, unless the probe may have missed that.
    #[inline(always)]
    pub fn fault(&self) -> Option<u64> {
        (self.fault_watch != 0 && self.fault_watch == fault_watch()).then_some(self.fault)
    }
}

/// The job's live threads, by the address of their task: unlike a tid, it survives an exec.
#[map]
pub static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(1 << 16, 0);
/// A number that is new each time that the probe of page faults is attached, and zero while it is not.
#[map]
static FAULT_WATCH: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn fault_watch() -> u64 {
    FAULT_WATCH.get(0).copied().unwrap_or(0)
}

#[inline(always)]
pub fn followed(task: u64) -> Option<&'static mut Thread> {
    // SAFETY: entries are preallocated, and only the thread itself writes to its own.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

/// `task` under the ids that it has now.
#[inline(always)]
pub fn thread_of(task: u64) -> Thread {
    Thread { pid: kernel::visible_pid(task), tid: kernel::visible_id(task), fault: 0, fault_watch: 0 }
}
