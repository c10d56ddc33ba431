//! Finds what the current task is blocking on, from the syscall that it is in.

use core::ffi::c_void;

use aya_ebpf::helpers::generated as helper;

use crate::kernel::{self, configured, offset, opaque, read, read_user};
use crate::names;
use crate::records::{header, send};
use crate::scratch::{SCRATCH, Scratch};
use crate::threads::Thread;
use stepscope_ebpf_abi::{
    ABSENT, Block, DESCRIPTORS, MAP_ANONYMOUS, SYSCALLS, TEXT_BYTES, call, kind, target,
};

/// The 64-bit words of an `fd_set`.
const SET_WORDS: u64 = 16;
/// The file system of epolls, timers and the like.
const ANONYMOUS: u32 = 0x0904_1934;

#[inline(always)]
pub fn report(context: *mut c_void, task: u64, thread: &Thread, state: u32, cpu_time: u32) {
    /// `TASK_INTERRUPTIBLE | TASK_UNINTERRUPTIBLE`. A task that is stopped or traced waits on no call.
    const WAITING: u32 = 3;
    let Some(scratch) = SCRATCH.get_ptr_mut(0) else { return };
    // SAFETY: nothing else uses this CPU's value now, and all-zero bytes are a `Block`.
    let (scratch, empty) = unsafe { (&mut *scratch, core::mem::zeroed()) };
    scratch.block = empty;
    scratch.block.header = header(kind::BLOCK, thread, cpu_time);
    if state & WAITING != 0 {
        read_call(scratch, task);
        find_target(scratch, task, thread);
        let is_unexplained = scratch.block.target == target::NONE && scratch.block.in_iowait == 0;
        match opaque(&scratch.block.call) {
            call::SEND_FILE | call::COPY => names::of_stack(scratch, context),
            call::CLOSE | call::FAULT if is_unexplained => names::of_stack(scratch, context),
            _ => {}
        }
    }
    name_and_send(scratch);
    let output = match opaque(&scratch.block.call) {
        call::SEND_FILE => scratch.arguments[0],
        call::COPY => scratch.arguments[2],
        _ => return,
    };
    let block = &mut scratch.block;
    (block.call, block.target, block.text_length) = (call::OUTPUT, target::NONE, block.file_start);
    (block.whole_path, block.port, block.address) = (0, 0, [0; 16]);
    consider_descriptor(scratch, output);
    name_and_send(scratch);
}

#[inline(never)]
fn name_and_send(scratch: &mut Scratch) {
    match opaque(&scratch.block.target) {
        target::FILE => names::of_file(scratch, scratch.path),
        target::NETWORK => names::of_peer(&mut scratch.block, sock_behind(scratch.path)),
        _ => {}
    }
    let text_length = usize::from(opaque(&scratch.block.text_length)).min(TEXT_BYTES);
    send((&raw mut *scratch).cast(), size_of::<Block>() + text_length);
}

#[inline(never)]
fn read_call(scratch: &mut Scratch, task: u64) {
    scratch.block.in_iowait = kernel::read_bit(task, offset!(task_iowait));
    let registers = kernel::user_registers();
    scratch.block.call = match kernel::syscall_number(registers).map(|number| number as usize) {
        None => call::FAULT,
        Some(_) if kernel::is_32_bit(registers) => call::OTHER,
        Some(number @ ..SYSCALLS) => configured(|config| &config.calls[opaque(&number) % SYSCALLS]),
        Some(_) => call::OTHER,
    };
    if !matches!(scratch.block.call, call::LOCK | call::SLEEP) {
        for (index, argument) in scratch.arguments.iter_mut().enumerate() {
            kernel::read_into(argument, registers + offset!(regs_arguments[index]));
        }
        scratch.table = read(read::<u64>(task + offset!(task_files)) + offset!(files_table));
    }
}

#[inline(always)]
fn find_target(scratch: &mut Scratch, task: u64, thread: &Thread) {
    let [first, second, _, fourth, fifth] = scratch.arguments;
    match opaque(&scratch.block.call) {
        call::TRANSFER | call::RECEIVE => {
            measure_transfer(scratch, task);
            consider_descriptor(scratch, first);
        }
        call::DESCRIPTOR | call::COPY => consider_descriptor(scratch, first),
        call::SEND_FILE => consider_descriptor(scratch, second),
        call::MAP if fourth & MAP_ANONYMOUS == 0 => consider_descriptor(scratch, fifth),
        call::PATH => consider_lookup(scratch, task, first),
        call::PATH_AT => consider_lookup(scratch, task, second),
        call::POLL => consider_poll(scratch),
        call::SELECT => consider_select(scratch),
        call::EPOLL => consider_epoll(scratch),
        call::FAULT => consider_mapping(scratch, thread),
        _ => {}
    }
}

#[inline(always)]
fn measure_transfer(scratch: &mut Scratch, task: u64) {
    const MSG_WAITALL: u64 = 0x100;
    let [descriptor, buffer, length, flags, _] = scratch.arguments;
    scratch.block.bytes = length;
    if scratch.block.call == call::TRANSFER || flags & MSG_WAITALL != 0 {
        let counters = offset!(task_io_calls);
        let [reads, writes] = if counters == u64::from(ABSENT) { [0u64; 2] } else { read(task + counters) };
        let arguments = buffer ^ length.rotate_left(20) ^ descriptor.rotate_left(48);
        scratch.block.invocation = arguments.wrapping_add((reads + writes) << 1) | 1;
    }
}

#[inline(always)]
fn file_of(scratch: &Scratch, descriptor: u64) -> u64 {
    let descriptor = u64::from(descriptor as u32);
    if descriptor >= u64::from(read::<u32>(scratch.table + offset!(table_length))) {
        return 0;
    }
    read(read::<u64>(scratch.table + offset!(table_files)) + descriptor * 8)
}

#[inline(always)]
fn consider_descriptor(scratch: &mut Scratch, descriptor: u64) {
    consider(scratch, file_of(scratch, descriptor) + offset!(file_path));
}

#[inline(never)]
fn consider(scratch: &mut Scratch, path: u64) {
    let found = target_of(path);
    if found > scratch.block.target {
        scratch.block.target = found;
        scratch.path = path;
    }
}

#[inline(always)]
fn target_of(path: u64) -> u8 {
    const TYPE: u16 = 0o170000;
    const FIFO: u16 = 0o010000;
    const FOLDER: u16 = 0o040000;
    const DISK: u16 = 0o060000;
    const REGULAR: u16 = 0o100000;
    const SOCKET: u16 = 0o140000;
    const SOCKETS: u32 = 0x534f_434b;
    let inode: u64 = read(read::<u64>(path + offset!(path_dentry)) + offset!(dentry_inode));
    match read::<u16>(inode + offset!(inode_mode)) & TYPE {
        FIFO => target::PIPE,
        DISK => target::FILE,
        FOLDER | REGULAR if is_stored(inode) => target::FILE,
        // The name of a socket in a folder has no socket behind it.
        SOCKET if file_system(inode) == SOCKETS => {
            match read::<u16>(sock_behind(path) + offset!(sock_family)) {
                names::AF_UNIX => target::PIPE,
                names::AF_INET | names::AF_INET6 => target::NETWORK,
                _ => target::OTHER,
            }
        }
        _ => target::OTHER,
    }
}

/// Whether the file system keeps its files anywhere but in memory.
#[inline(always)]
fn is_stored(inode: u64) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const PROC: u32 = 0x9fa0;
    const SYSFS: u32 = 0x6265_6572;
    const PIDFS: u32 = 0x5049_4446;
    !matches!(file_system(inode), TMPFS | PROC | SYSFS | ANONYMOUS | PIDFS)
}

#[inline(always)]
fn file_system(inode: u64) -> u32 {
    read(read::<u64>(inode + offset!(inode_superblock)) + offset!(superblock_magic))
}

#[inline(always)]
fn sock_behind(path: u64) -> u64 {
    let file = path.wrapping_sub(offset!(file_path));
    read(read::<u64>(file + offset!(file_private)) + offset!(socket_sock))
}

/// During a look-up the task points to the folder or file that it has reached.
#[inline(always)]
fn consider_lookup(scratch: &mut Scratch, task: u64, given: u64) {
    names::as_given(scratch, given);
    let lookup: u64 = read(task + offset!(task_lookup));
    if lookup != 0 {
        consider(scratch, lookup + offset!(lookup_path));
    }
}

#[inline(never)]
fn consider_poll(scratch: &mut Scratch) {
    for index in 0..DESCRIPTORS as u64 {
        if index >= u64::from(opaque(&scratch.arguments[1]) as u32) {
            break;
        }
        let descriptor = read_user::<i32>(scratch.arguments[0] + index * 8).unwrap_or(i32::MAX);
        if descriptor >= 0 {
            consider_descriptor(scratch, descriptor as u64);
        }
    }
}

#[inline(never)]
fn consider_select(scratch: &mut Scratch) {
    (scratch.cursor, scratch.bits) = (0, 0);
    for _ in 0..SET_WORDS + DESCRIPTORS as u64 {
        let (word, bits) = (opaque(&scratch.cursor), opaque(&scratch.bits));
        if bits != 0 {
            scratch.bits = bits & (bits - 1);
            consider_descriptor(scratch, (word - 1) * 64 + u64::from(bits.trailing_zeros()));
        } else if word * 64 < u64::from(scratch.arguments[0] as u32) {
            let set = |address: u64| read_user::<u64>(address + word * 8).unwrap_or(0);
            scratch.bits = set(scratch.arguments[1]) | set(scratch.arguments[2]);
            scratch.cursor = word + 1;
        } else {
            break;
        }
    }
}

/// Walks the tree of watched files, level by level.
#[inline(never)]
fn consider_epoll(scratch: &mut Scratch) {
    let file = file_of(scratch, scratch.arguments[0]);
    if !is_epoll(file) {
        return;
    }
    let epoll: u64 = read(file + offset!(file_private));
    scratch.cursor = 0;
    enqueue(scratch, read(epoll + offset!(epoll_root)));
    for index in 0..DESCRIPTORS {
        if index as u64 >= opaque(&scratch.cursor) {
            break;
        }
        let item = scratch.nodes[index].wrapping_sub(offset!(item_node));
        consider(scratch, read::<u64>(item + offset!(item_file)) + offset!(file_path));
        enqueue(scratch, read(item + offset!(item_left)));
        enqueue(scratch, read(item + offset!(item_right)));
    }
}

/// Another thread may have put any file under the descriptor, whose contents must not be taken for pointers.
#[inline(always)]
fn is_epoll(file: u64) -> bool {
    let dentry: u64 = read(file + offset!(file_path) + offset!(path_dentry));
    file_system(read(dentry + offset!(dentry_inode))) == ANONYMOUS
        && read::<u64>(read(dentry + offset!(dentry_name))) == u64::from_ne_bytes(*b"[eventpo")
}

#[inline(never)]
fn enqueue(scratch: &mut Scratch, node: u64) {
    if node != 0 && scratch.cursor < DESCRIPTORS as u64 {
        scratch.nodes[opaque(&scratch.cursor) as usize % DESCRIPTORS] = node;
        scratch.cursor += 1;
    }
}

#[inline(always)]
fn consider_mapping(scratch: &mut Scratch, thread: &Thread) {
    extern "C" fn take_file(_task: u64, mapping: *const u8, file: &mut u64) -> i64 {
        *file = read(kernel::address_of(mapping) + offset!(mapping_file));
        0
    }
    if configured(|config| &config.finds_mappings) == 0 {
        return;
    }
    let Some(address) = thread.fault() else { return };
    let mut file = 0u64;
    // SAFETY: the callback has the signature that the helper expects, and `file` outlives the call.
    unsafe {
        let task = helper::bpf_get_current_task_btf();
        helper::bpf_find_vma(task, address, take_file as *mut _, (&raw mut file).cast(), 0);
    }
    if file != 0 {
        consider(scratch, file + offset!(file_path));
    }
}
