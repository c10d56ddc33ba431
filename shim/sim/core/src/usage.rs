//! What each process does with each device, in a file that the driver writes and NVML reads.
//!
//! Like real hardware, it samples: one bit for each tick says whether a kernel is running then.
//! The bits of streams and of processes combine by OR.

use crate::shared_file;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const TICK_NS: u64 = 1 << 15;
const TICKS_PER_WORD: u64 = 32;
const WORDS: u64 = 1 << 17;

/// How much time, past and planned together, a file remembers: over two minutes.
pub const SPAN_NS: u64 = WORDS * TICKS_PER_WORD * TICK_NS;

#[repr(C)]
struct Shared {
    contexts: AtomicU64,
    memory_bytes: AtomicU64,
    /// A ring. Each word holds its number in the high half, so that an old lap reads as idle.
    words: [AtomicU64; WORDS as usize],
}

/// One process's use of one device.
pub struct Usage {
    pub pid: u32,
    shared: NonNull<Shared>,
}

// SAFETY: the mapping holds only atomics and belongs to no thread.
unsafe impl Send for Usage {}

impl Usage {
    /// Starts this process's file for `device`.
    pub fn create(folder: &Path, device: u32) -> io::Result<Self> {
        let pid = std::process::id();
        let path = folder.join(format!("{pid}.{device}.usage"));
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(&path)?;
        shared_file::allocate(&file, size_of::<Shared>())
            .inspect_err(|_| drop(std::fs::remove_file(path)))?;
        Self::map(&file, pid, libc::PROT_READ | libc::PROT_WRITE)
    }

    /// Every process that has used `device`, to be read only.
    pub fn all(folder: &Path, device: u32) -> Vec<Self> {
        let suffix = format!(".{device}.usage");
        let open = |entry: std::fs::DirEntry| {
            let pid = entry.file_name().to_str()?.strip_suffix(&suffix)?.parse().ok()?;
            let file = File::open(entry.path()).ok()?;
            let whole = file.metadata().ok()?.len() == size_of::<Shared>() as u64;
            whole.then(|| Self::map(&file, pid, libc::PROT_READ).ok())?
        };
        std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(open).collect()
    }

    fn map(file: &File, pid: u32, access: i32) -> io::Result<Self> {
        let (bytes, fd) = (size_of::<Shared>(), file.as_raw_fd());
        // SAFETY: a new mapping, of a file that is as long.
        let address = unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, fd, 0) };
        let shared = NonNull::new(address.cast()).filter(|_| address != libc::MAP_FAILED);
        let shared = shared.ok_or_else(io::Error::last_os_error)?;
        // SAFETY: advice on our own mapping. Reading ahead would stall a launch for milliseconds.
        unsafe { libc::madvise(address, bytes, libc::MADV_RANDOM) };
        Ok(Self { pid, shared })
    }

    fn shared(&self) -> &Shared {
        // SAFETY: it is mapped until `drop`, and any bytes are valid atomics.
        unsafe { self.shared.as_ref() }
    }

    pub fn set_held(&self, contexts: u64, memory_bytes: u64) {
        self.shared().contexts.store(contexts, Relaxed);
        self.shared().memory_bytes.store(memory_bytes, Relaxed);
    }

    /// The memory that the process holds, if it is alive and has a context.
    pub fn held_bytes(&self) -> Option<u64> {
        let alive = Path::new("/proc").join(self.pid.to_string()).join("exe").symlink_metadata().is_ok();
        let holds = alive && self.shared().contexts.load(Relaxed) > 0;
        holds.then(|| self.shared().memory_bytes.load(Relaxed))
    }

    /// Notes that a kernel runs during `time`. One thread at a time may call it.
    pub fn mark(&self, time: Range<u64>) {
        for (word, ticks) in words(time) {
            let value = word << 32 | u64::from(self.ticks(word) | ticks);
            self.shared().words[(word % WORDS) as usize].store(value, Relaxed);
        }
    }

    fn ticks(&self, word: u64) -> u32 {
        let value = self.shared().words[(word % WORDS) as usize].load(Relaxed);
        if (value >> 32) as u32 == word as u32 { value as u32 } else { 0 }
    }
}

impl Drop for Usage {
    fn drop(&mut self) {
        // SAFETY: it is our mapping, and nothing borrows from it now.
        unsafe { libc::munmap(self.shared.as_ptr().cast(), size_of::<Shared>()) };
    }
}

/// For how much of `time` any of `users` ran a kernel.
pub fn busy_ns(users: &[Usage], time: Range<u64>) -> u64 {
    let busy = |(word, ticks)| users.iter().fold(0, |any, user| any | user.ticks(word)) & ticks;
    words(time).map(|word| u64::from(u32::count_ones(busy(word))) * TICK_NS).sum()
}

/// The ticks that fall in `time`, as the number of each word and its bits.
fn words(time: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
    let (first, end) = (time.start.div_ceil(TICK_NS), time.end.div_ceil(TICK_NS));
    let below = |tick: u64, word: u64| (1_u64 << tick.saturating_sub(word * TICKS_PER_WORD).min(32)) - 1;
    (first / TICKS_PER_WORD..end.div_ceil(TICKS_PER_WORD))
        .map(move |word| (word, (below(end, word) & !below(first, word)) as u32))
        .filter(|&(_, ticks)| ticks != 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlapping_kernels_count_once_and_an_old_lap_not_at_all() {
        let folder = tempfile::tempdir().unwrap();
        let usage = Usage::create(folder.path(), 3).unwrap();
        let ticks = |range: Range<u64>| range.start * TICK_NS..range.end * TICK_NS;
        usage.mark(ticks(10..100));
        usage.mark(ticks(90..130));
        let users = Usage::all(folder.path(), 3);
        assert_eq!(busy_ns(&users, ticks(0..1000)), 120 * TICK_NS);
        assert_eq!(busy_ns(&users, ticks(33..35)), 2 * TICK_NS);
        assert_eq!(busy_ns(&users, SPAN_NS..SPAN_NS + 1000 * TICK_NS), 0);
        assert!(Usage::all(folder.path(), 0).is_empty());
    }
}
