//! Maps the parts of the shared memory that a process uses. All of it would take 1 GiB of the job's `ulimit -v`.
//!
//! A process maps the header when it attaches, and a ring when it first needs it. By then it has no descriptor of
//! the file, and may have become a user who cannot get one. But `mremap` with an old size of zero makes a second
//! mapping of a shared file, which starts at the same place and may be longer. So a ring is reached in hops from
//! the header: each maps a few megabytes further, and keeps only its far end for the next.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

/// A multiple of every page size, and a divisor of every ring's offset and size.
pub(crate) const GRAIN: usize = 1 << 16;
const HOP: usize = 8 << 20;

/// A part of the file, which is unmapped when this is dropped.
pub(crate) struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

impl Mapping {
    /// The first `bytes` of the file.
    pub fn of_file(file: &File, bytes: usize) -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_NORESERVE);
        // SAFETY: a new mapping at an address of the kernel's choice.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, flags, file.as_raw_fd(), 0) };
        let mapping = Self::checked(start, bytes)?;
        // SAFETY: advice on the mapping just made. Those that are made from it inherit it.
        unsafe { libc::madvise(start, bytes, libc::MADV_DONTDUMP) };
        Ok(mapping)
    }

    /// The `bytes` of the file that lie `offset` after what is mapped at `known`.
    ///
    /// # Safety
    /// `known` is a page of a mapping of the file.
    pub unsafe fn beyond(known: NonNull<u8>, mut offset: usize, bytes: usize) -> io::Result<Self> {
        let mut reached: Option<Self> = None;
        loop {
            let hop = offset.min(HOP);
            offset -= hop;
            let (from, kept) =
                (reached.as_ref().map_or(known, Self::start), if offset == 0 { bytes } else { GRAIN });
            // SAFETY: with an old size of zero it changes no mapping, and adds one where the kernel chooses.
            let start = unsafe { libc::mremap(from.as_ptr().cast(), 0, hop + kept, libc::MREMAP_MAYMOVE) };
            let far_end = Self::checked(start, hop + kept)?.without_first(hop);
            if offset == 0 {
                return Ok(far_end);
            }
            reached = Some(far_end);
        }
    }

    fn checked(start: *mut libc::c_void, bytes: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        start.map(|start| Self { start, bytes }).ok_or_else(io::Error::last_os_error)
    }

    fn without_first(mut self, bytes: usize) -> Self {
        // SAFETY: the caller leaves part of the mapping, and nothing has borrowed from it.
        let rest = Self { start: unsafe { self.start.add(bytes) }, bytes: self.bytes - bytes };
        self.bytes = bytes;
        rest
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// Keeps it for the life of the process.
    pub fn leak(self) -> NonNull<u8> {
        std::mem::ManuallyDrop::new(self).start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.bytes > 0 {
            // SAFETY: the range is ours, and only what has been leaked is ever used.
            unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
        }
    }
}
