//! Follows the job's threads through the scheduler. Each program is named after its raw tracepoint.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod block;
mod kernel;
mod names;
mod rights;
#[expect(dead_code, reason = "the tracer uses the rest")]
mod shared;

use aya_ebpf::EbpfContext;
use aya_ebpf::bindings::BPF_RB_NO_WAKEUP;
use aya_ebpf::helpers::generated as helper;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use aya_ebpf::programs::RawTracePointContext;

use kernel::{configured, offset, read};
use shared::{COMM_BYTES, Header, Totals, kind};

#[repr(C)]
struct Thread {
    pid: u32,
    tid: u32,
    /// The address of its latest page fault.
    fault: u64,
    /// The [`FAULT_WATCH`] in which that was seen.
    fault_watch: u64,
}

impl Thread {
    /// The address of the fault that it is in, unless the probe may have missed that.
    #[inline(always)]
    fn fault(&self) -> Option<u64> {
        (self.fault_watch != 0 && self.fault_watch == fault_watch()).then_some(self.fault)
    }
}

#[repr(C)]
struct Named {
    header: Header,
    name: [u8; COMM_BYTES],
}

/// The job's live threads, by the address of their task: unlike a tid, it survives an exec.
#[map]
static THREADS: HashMap<u64, Thread> = HashMap::with_max_entries(1 << 16, 0);
#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(8 << 20, 0);
#[map]
static TOTALS: Array<Totals> = Array::with_max_entries(1, 0);
/// A number that is new each time that the probe of page faults is attached, and zero while it is not.
#[map]
static FAULT_WATCH: Array<u64> = Array::with_max_entries(1, 0);

#[inline(always)]
fn fault_watch() -> u64 {
    FAULT_WATCH.get(0).copied().unwrap_or(0)
}

#[inline(always)]
fn followed(task: u64) -> Option<&'static mut Thread> {
    // SAFETY: entries are preallocated, and only the thread itself writes to its own.
    THREADS.get_ptr_mut(task).map(|thread| unsafe { &mut *thread })
}

#[inline(always)]
fn count(counter: *mut u64) {
    // SAFETY: the verifier checks the pointer. `core` has no atomic addition for this target.
    unsafe { core::arch::asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) counter, in(reg) 1u64) };
}

#[inline(always)]
fn header(kind: u32, thread: &Thread, other: u32) -> Header {
    Header { at: kernel::now(), lost: 0, kind, pid: thread.pid, tid: thread.tid, other }
}

/// Sends the `length` bytes that start with `record`. The tracer polls, so nobody is woken.
#[inline(always)]
fn send(record: *mut Header, length: usize) {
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
fn send_plain(kind: u32, thread: &Thread, other: u32) {
    send(&mut header(kind, thread, other), size_of::<Header>());
}

#[inline(always)]
fn send_named(kind: u32, thread: &Thread, other: u32, name: u64) {
    let mut record = Named { header: header(kind, thread, other), name: read(name) };
    send((&raw mut record).cast(), size_of::<Named>());
}

/// `task` under the ids that it has now.
#[inline(always)]
fn thread_of(task: u64) -> Thread {
    Thread { pid: kernel::visible_pid(task), tid: kernel::visible_id(task), fault: 0, fault_watch: 0 }
}

#[inline(always)]
fn follow(task: u64, kind: u32, parent: u32) {
    let thread = thread_of(task);
    if THREADS.insert(task, &thread, 0).is_ok() {
        send_named(kind, &thread, parent, task + offset!(task_comm));
    } else if let Some(totals) = TOTALS.get_ptr_mut(0) {
        // SAFETY: the pointer is to the map's value.
        count(unsafe { &raw mut (*totals).unfollowed });
    }
}

#[inline(always)]
fn claim_as_root(task: u64) -> bool {
    let Some(totals) = TOTALS.get_ptr_mut(0) else { return false };
    // SAFETY: the pointer is to the map's value, and only the root writes this field.
    let found = unsafe { &mut (*totals).root_found };
    let is_root = *found == 0
        && kernel::visible_id(task) == configured(|config| &config.root_pid)
        && rights::may_be_the_job(task);
    if is_root {
        *found = 1;
    }
    is_root
}

#[raw_tracepoint]
fn sched_process_fork(context: RawTracePointContext) -> i32 {
    if let Some(parent) = followed(context.arg(0)) {
        follow(context.arg(1), kind::FORK, parent.pid);
    }
    0
}

#[raw_tracepoint]
fn sched_process_exec(context: RawTracePointContext) -> i32 {
    let task = context.arg(0);
    if followed(task).is_none() && !claim_as_root(task) {
        return 0;
    }
    if rights::may_follow_into(context.arg(2)) {
        follow(task, kind::EXEC, 0);
    } else {
        let _ = THREADS.remove(task);
        send_named(kind::WITHHELD, &thread_of(task), 0, task + offset!(task_comm));
    }
    0
}

#[raw_tracepoint]
fn task_rename(context: RawTracePointContext) -> i32 {
    if let Some(thread) = followed(context.arg(0)) {
        send_named(kind::RENAME, thread, 0, context.arg(1));
    }
    0
}

#[raw_tracepoint]
fn sched_process_exit(context: RawTracePointContext) -> i32 {
    let task: u64 = context.arg(0);
    if let Some(thread) = followed(task) {
        send_plain(kind::EXIT, thread, 0);
        let _ = THREADS.remove(task);
    }
    0
}

#[raw_tracepoint]
fn sched_switch(context: RawTracePointContext) -> i32 {
    let (preempted, previous, next): (u64, u64, u64) = (context.arg(0), context.arg(1), context.arg(2));
    if let Some(thread) = followed(previous) {
        let state: u32 = read(previous + offset!(task_state));
        if preempted as u8 != 0 || state == 0 {
            send_plain(kind::PREEMPT, thread, 0);
        } else {
            block::report(context.as_ptr(), previous, thread, state);
        }
    }
    if let Some(thread) = followed(next) {
        send_plain(kind::RUN, thread, 0);
    }
    0
}

#[raw_tracepoint]
fn sched_waking(context: RawTracePointContext) -> i32 {
    if let Some(thread) = followed(context.arg(0)) {
        let current = kernel::current_task();
        let waker = followed(current).filter(|_| acts_for_itself(current, &context));
        send_plain(kind::WAKE, thread, waker.map_or(0, |waker| waker.tid));
    }
    0
}

/// Whether the code that hit this tracepoint is the task's own syscall and not an interrupt.
///
/// An interrupt of user code is in no syscall, and one of kernel code runs on a stack of its own. The
/// tracepoint's arguments lie on the stack in use, and the user registers at the top of the task's.
#[inline(always)]
fn acts_for_itself(task: u64, context: &RawTracePointContext) -> bool {
    let registers = kernel::user_registers();
    let stack = read::<u64>(task + offset!(task_stack))..registers;
    stack.contains(&kernel::address_of(context.as_ptr())) && kernel::syscall_number(registers).is_some()
}

#[raw_tracepoint]
fn page_fault_user(context: RawTracePointContext) -> i32 {
    if let Some(thread) = followed(kernel::current_task()) {
        (thread.fault, thread.fault_watch) = (context.arg(0), fault_watch());
    }
    0
}

/// The kernel lends its tracing helpers only to programs under a licence that is compatible with its own.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
