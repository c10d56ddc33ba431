//! Follows the job's threads through the scheduler. Each program is named after its raw tracepoint.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod block;
mod kernel;
mod names;
mod records;
mod rights;
mod scratch;
mod threads;

use aya_ebpf::EbpfContext;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use stepscope_ebpf_abi::kind;

use kernel::{configured, offset, read};
use records::{TOTALS, count, send_named, send_plain};
use threads::{THREADS, fault_watch, followed, thread_of};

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
        let cpu_time = (read::<u64>(previous + offset!(task_cpu_time)) >> 10) as u32;
        if preempted as u8 != 0 || state == 0 {
            send_plain(kind::PREEMPT, thread, cpu_time);
        } else {
            block::report(context.as_ptr(), previous, thread, state, cpu_time);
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
