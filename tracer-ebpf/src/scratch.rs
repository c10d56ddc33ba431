//! Each CPU's working memory, since a program's stack has only 512 bytes.

use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use stepscope_ebpf_abi::{Block, DESCRIPTORS, TEXT_BYTES};

/// The longest name in a path, with its zero byte.
pub const NAME_BYTES: usize = 256;
/// Of the kernel's stack: as many as one call can print.
pub const FRAMES: usize = 12;

/// The record being built, and the state of loops: the verifier does not track values in a map, so it
/// finds that the paths through a loop meet again.
#[repr(C)]
pub struct Scratch {
    pub block: Block,
    pub text: [u8; TEXT_BYTES + NAME_BYTES],
    pub mount: u64,
    pub dentry: u64,
    pub frames: [u64; FRAMES],
    pub arguments: [u64; 5],
    /// The address of the `struct path` behind `block.target`.
    pub path: u64,
    pub table: u64,
    /// The next word of the sets of a `select`, or the end of the queue of an `epoll`'s nodes.
    pub cursor: u64,
    pub bits: u64,
    pub nodes: [u64; DESCRIPTORS],
}

/// One is enough for a CPU, since the scheduler switches with interrupts off.
#[map]
pub static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);
