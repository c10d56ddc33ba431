//! What the kernel programs and the tracer exchange.

#![no_std]

use bytemuck::{Pod, Zeroable};

/// Raised with any change to what the collector sends, since an installed one may be of another release.
pub const VERSION: u32 = 2;
/// Stands for a field that this kernel does not have.
pub const ABSENT: u32 = u32::MAX;
pub const SYSCALLS: usize = 512;
/// The most bytes of text after a [`Block`].
pub const TEXT_BYTES: usize = 1024;
pub const COMM_BYTES: usize = 16;
/// The flag of `mmap` with which it ignores its descriptor.
pub const MAP_ANONYMOUS: u64 = 0x20;
/// How many descriptors of one `poll`, `select` or `epoll` are looked at.
pub const DESCRIPTORS: usize = 32;

/// Set by the tracer before loading, so that one object serves every kernel and architecture.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Config {
    pub offsets: Offsets,
    /// The inode of the tracer's pid namespace.
    pub pid_namespace: u32,
    pub root_pid: u32,
    /// All zero where the tracer may see every process.
    pub caller: Caller,
    /// Whether the kernel has `bpf_find_vma`.
    pub finds_mappings: u32,
    /// The [`call`] of each syscall number.
    pub calls: [u8; SYSCALLS],
}

/// The unprivileged process that a collector works for. Only its child can be the job.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Caller {
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
}

/// Where the kernel keeps each field, in bytes from the start of the struct that its name begins with.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Offsets {
    pub task_state: u32,
    pub task_stack: u32,
    pub task_comm: u32,
    pub task_cpu_time: u32,
    pub task_files: u32,
    pub task_leader: u32,
    pub task_parent: u32,
    pub task_credentials: u32,
    pub task_pid: u32,
    pub task_lookup: u32,
    /// In bits.
    pub task_iowait: u32,
    /// The count of finished reads, which that of writes follows. May be [`ABSENT`].
    pub task_io_calls: u32,
    pub credentials_uid: u32,
    pub credentials_gid: u32,
    /// In bits.
    pub exec_is_secure: u32,
    pub exec_flags: u32,
    pub regs_syscall: u32,
    pub regs_code_segment: u32,
    pub regs_arguments: [u32; 5],
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub upid_size: u32,
    pub upid_number: u32,
    pub upid_namespace: u32,
    pub namespace_inode: u32,
    pub files_table: u32,
    pub table_length: u32,
    pub table_files: u32,
    pub file_path: u32,
    pub file_private: u32,
    pub lookup_path: u32,
    pub mapping_file: u32,
    pub path_mount: u32,
    pub path_dentry: u32,
    pub dentry_parent: u32,
    pub dentry_name: u32,
    pub dentry_inode: u32,
    pub inode_mode: u32,
    pub inode_superblock: u32,
    pub superblock_magic: u32,
    pub mount_public: u32,
    pub mount_root: u32,
    pub mount_parent: u32,
    pub mount_point: u32,
    pub socket_sock: u32,
    pub sock_family: u32,
    pub sock_port: u32,
    pub sock_address: u32,
    /// May be [`ABSENT`].
    pub sock_address6: u32,
    pub epoll_root: u32,
    pub item_left: u32,
    pub item_right: u32,
    pub item_node: u32,
    pub item_file: u32,
}

/// How a syscall says what it waits for.
pub mod call {
    pub const OTHER: u8 = 0;
    /// Not in a syscall: a page fault.
    pub const FAULT: u8 = 1;
    /// A descriptor, a buffer and its length.
    pub const TRANSFER: u8 = 2;
    /// The same, then flags.
    pub const RECEIVE: u8 = 3;
    /// A descriptor first.
    pub const DESCRIPTOR: u8 = 4;
    /// A path first.
    pub const PATH: u8 = 5;
    /// A folder's descriptor, then a path.
    pub const PATH_AT: u8 = 6;
    pub const POLL: u8 = 7;
    pub const SELECT: u8 = 8;
    pub const EPOLL: u8 = 9;
    pub const LOCK: u8 = 10;
    pub const SLEEP: u8 = 11;
    pub const STORAGE: u8 = 12;
    /// Closes a descriptor, which is out of the table by the time that it blocks.
    pub const CLOSE: u8 = 13;
    /// Flags fourth and a descriptor fifth.
    pub const MAP: u8 = 14;
    /// Copies from the descriptor that is second to the first.
    pub const SEND_FILE: u8 = 15;
    /// Copies from the first to the third.
    pub const COPY: u8 = 16;
    /// No syscall's kind. The block of a copy is reported for its input, and then with this for its output.
    pub const OUTPUT: u8 = 17;
}

/// What a descriptor or path refers to. Of several waited on at once, the greatest counts.
pub mod target {
    pub const NONE: u8 = 0;
    pub const OTHER: u8 = 1;
    pub const FILE: u8 = 2;
    pub const PIPE: u8 = 3;
    pub const NETWORK: u8 = 4;
}

/// What happened to the thread of a [`Header`].
pub mod kind {
    /// `other` is the pid of the parent, and the thread's name follows.
    pub const FORK: u32 = 1;
    /// The thread's name follows.
    pub const EXEC: u32 = 2;
    /// The thread's name follows.
    pub const RENAME: u32 = 3;
    pub const EXIT: u32 = 4;
    pub const RUN: u32 = 5;
    pub const PREEMPT: u32 = 6;
    /// The record is a [`Block`](super::Block).
    pub const BLOCK: u32 = 7;
    /// `other` is the tid of the waker, or zero.
    pub const WAKE: u32 = 8;
    /// The process now runs a program that its user may not look into, and is followed no further.
    pub const WITHHELD: u32 = 9;
}

/// The start of every record.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    pub at: u64,
    /// [`Totals::lost`] when this was written.
    pub lost: u64,
    pub kind: u32,
    pub pid: u32,
    pub tid: u32,
    /// The parent of a fork, or the waker. When a thread leaves its CPU, its CPU time so far in units of 1,024 ns.
    pub other: u32,
}

/// Text follows: the path that the call was given, then the file's names from the file up to the root, each
/// ended by a zero byte. Where a call's arguments do not tell what it waits for, the kernel functions that it is in
/// take the place of the path.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Block {
    pub header: Header,
    pub bytes: u64,
    /// Equal for the blocks of one call; zero if the call blocks only once.
    pub invocation: u64,
    /// The peer, with IPv4 mapped into IPv6.
    pub address: [u8; 16],
    /// In network order; zero without a peer.
    pub port: u16,
    /// Where in the text the file's names start.
    pub file_start: u16,
    /// Where the names of its mount point start.
    pub mount_start: u16,
    pub text_length: u16,
    pub call: u8,
    pub target: u8,
    pub in_iowait: u8,
    /// Whether the names reach the root.
    pub whole_path: u8,
    pub reserved: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Totals {
    /// Records that found the ring full.
    pub lost: u64,
    /// Threads that found the table full.
    pub unfollowed: u64,
    /// Whether the job's first process has been seen, after which its pid may be anyone's.
    pub root_found: u64,
}
