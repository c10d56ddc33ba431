//! Copies the names of files and peers, which may be gone before the tracer could look.

use core::ffi::c_void;

use aya_ebpf::helpers::generated as helper;

use crate::kernel::{self, offset, opaque, read};
use crate::scratch::{FRAMES, NAME_BYTES, Scratch};
use stepscope_ebpf_abi::{ABSENT, Block, TEXT_BYTES};

pub const AF_UNIX: u16 = 1;
pub const AF_INET: u16 = 2;
pub const AF_INET6: u16 = 10;

/// The most folders and mounts between a file and the root.
const DEPTH: usize = 40;

/// Starts the text with the path that the job passed, if it leaves room for the file's names.
#[inline(always)]
pub fn as_given(scratch: &mut Scratch, address: u64) {
    const ROOM: u32 = TEXT_BYTES as u32 / 2;
    // SAFETY: the text has `ROOM` bytes, and the helper checks the source.
    let length =
        unsafe { helper::bpf_probe_read_user_str(scratch.text.as_mut_ptr().cast(), ROOM, address as _) };
    if (1..ROOM.into()).contains(&length) {
        scratch.block.text_length = length as u16;
        scratch.block.file_start = length as u16;
    }
}

/// Starts the text with the kernel functions that the task is in, innermost first.
#[inline(never)]
pub fn of_stack(scratch: &mut Scratch, context: *mut c_void) {
    static FORMAT: [u8; 4 * FRAMES] = *b"%ps %ps %ps %ps %ps %ps %ps %ps %ps %ps %ps %ps\0";
    /// This program, the tracepoint and the scheduler.
    const SKIPPED: u64 = 3;
    const BYTES: u32 = size_of::<[u64; FRAMES]>() as u32;
    const ROOM: u32 = TEXT_BYTES as u32 / 2;
    let (frames, text) = (scratch.frames.as_mut_ptr(), scratch.text.as_mut_ptr().cast());
    // SAFETY: the frames have `BYTES` and the text `ROOM`, and the format ends in a zero byte.
    let length = unsafe {
        helper::bpf_get_stack(context, frames.cast(), BYTES, SKIPPED);
        helper::bpf_snprintf(text, ROOM, FORMAT.as_ptr().cast(), frames, BYTES)
    };
    if length > 0 {
        scratch.block.text_length = length.min(ROOM.into()) as u16;
        scratch.block.file_start = scratch.block.text_length;
    }
}

/// Adds the names from the `struct path` at `path` up to the root.
#[inline(never)]
pub fn of_file(scratch: &mut Scratch, path: u64) {
    scratch.mount = read::<u64>(path + offset!(path_mount)).wrapping_sub(offset!(mount_public));
    scratch.dentry = read(path + offset!(path_dentry));
    scratch.block.mount_start = u16::MAX;
    for _ in 0..DEPTH {
        if !climb(scratch) {
            break;
        }
    }
}

/// Goes up by one folder or mount, and says whether to go on.
#[inline(never)]
fn climb(scratch: &mut Scratch) -> bool {
    let (mount, dentry) = (scratch.mount, scratch.dentry);
    if dentry == read(mount + offset!(mount_root)) {
        scratch.block.mount_start = scratch.block.mount_start.min(scratch.block.text_length);
        scratch.mount = read(mount + offset!(mount_parent));
        scratch.dentry = read(mount + offset!(mount_point));
        scratch.block.whole_path = u8::from(scratch.mount == mount);
        return scratch.mount != mount;
    }
    scratch.dentry = read(dentry + offset!(dentry_parent));
    scratch.dentry != dentry && append(scratch, read(dentry + offset!(dentry_name)))
}

#[inline(always)]
fn append(scratch: &mut Scratch, name: u64) -> bool {
    let start = usize::from(opaque(&scratch.block.text_length)) % TEXT_BYTES;
    let free = scratch.text[start..].as_mut_ptr().cast();
    // SAFETY: the text has `NAME_BYTES` to spare after `TEXT_BYTES`, and the helper checks the source.
    let length = unsafe { helper::bpf_probe_read_kernel_str(free, NAME_BYTES as u32, name as _) };
    let end = start as i64 + length;
    let fits = length > 0 && end < TEXT_BYTES as i64;
    if fits {
        scratch.block.text_length = end as u16;
    }
    fits
}

#[inline(always)]
pub fn of_peer(block: &mut Block, sock: u64) {
    if read::<u16>(sock + offset!(sock_family)) == AF_INET {
        [block.address[10], block.address[11]] = [0xff; 2];
        kernel::read_into(block.address[12..].as_mut_ptr().cast::<[u8; 4]>(), sock + offset!(sock_address));
    } else if offset!(sock_address6) != u64::from(ABSENT) {
        kernel::read_into(&mut block.address, sock + offset!(sock_address6));
    }
    block.port = read(sock + offset!(sock_port));
}
