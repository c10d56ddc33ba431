//! Sends records to the tracer, and counts those that do not fit.

use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, RingBuf};
use stepscope_ebpf_abi::{COMM_BYTES, Header, Totals};

use crate::kernel::{self, read};
use crate::threads::Thread;

#[repr(C)]
struct Named {
    header: Header,
    name: [u8; COMM_BYTES],
}

#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(8 << 20, 0);
#[map]
pub static TOTALS: Array<Totals> = Array::with_max_entries(1, 0);

#[inline(always)]
pub fn count(counter: *mut u64) {
    // SAFETY: the verifier checks the pointer. `core` has no atomic addition for this target.
    unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) 1u64) };
}

#[inline(always)]
pub fn header(kind: u32, thread: &Thread, other: u32) -> Header {
    Header { at: kernel::now(), lost: 0, kind, pid: thread.pid, tid: thread.tid, other }
}

/// Sends the `length` bytes that start with `record`. The tracer polls, so nobody is woken.
#[inline(always)]
pub fn send(record: *mut Header, length: usize) {
    let Some(totals) = TOTALS.get_ptr_mut(0) else { return };
    let ring = (&raw const RECORDS).cast_mut().cast();
    // SAFETY: the verifier checks both pointers and the length.
    unsafe {
        (*record).lost = (*totals).lost;
        if helper::bpf_ringbuf_output(ring, record.cast(), length as u64, BPF_RB_NO_WAKEUP.into()) != 0 {
            count(&raw mut (*totals).lost);
        }
    }
}

#[inline(always)]
pub fn send_plain(kind: u32, thread: &Thread, other: u32) {
    send(&mut header(kind, thread, other), size_of::<Header>());
}

#[inline(always)]
pub fn send_named(kind: u32, thread: &Thread, other: u32, name: u64) {
    let mut record = Named { header: header(kind, thread, other), name: read(name) };
    send((&raw mut record).cast(), size_of::<Named>());
}
