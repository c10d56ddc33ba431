//! The ranks of a collective, which meet in a file that they all map.
//!
//! A group's collectives run one after another, so the file needs only a count of arrivals and the latest start:
//! round `n` is complete once `(n + 1) × ranks` have arrived.

use std::fs::OpenOptions;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use stepscope_sim_core::machine;

#[repr(C)]
struct Shared {
    arrivals: AtomicU32,
    /// For even and odd rounds: a rank may start the next round before another has read this one.
    last_starts: [AtomicU64; 2],
}

pub struct Group {
    shared: &'static Shared,
    ranks: u32,
    /// How many rounds this process has started.
    rounds: AtomicU32,
}

impl Group {
    /// Joins for good. A thread calls `on_arrival` after any rank has started a collective.
    pub fn join(id: u64, ranks: u32, on_arrival: fn()) -> Option<&'static Self> {
        let path = machine::folder()?.join(format!("{id}.group"));
        let file = OpenOptions::new().read(true).write(true).create(true).truncate(false).open(path).ok()?;
        let (bytes, access) = (size_of::<Shared>(), libc::PROT_READ | libc::PROT_WRITE);
        file.set_len(bytes as u64).ok()?;
        // SAFETY: a new mapping, of a file that is as long.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        // SAFETY: it is never unmapped, and any bytes are valid atomics.
        let shared = (address != libc::MAP_FAILED).then(|| unsafe { &*address.cast::<Shared>() })?;
        let watch = move || loop {
            let seen = shared.arrivals.load(Acquire);
            on_arrival();
            futex(&shared.arrivals, libc::FUTEX_WAIT, seen);
        };
        std::thread::Builder::new().name("simulated-link".into()).spawn(watch).ok()?;
        Some(Box::leak(Box::new(Self { shared, ranks, rounds: AtomicU32::new(0) })))
    }

    pub fn next_round(&self) -> u32 {
        self.rounds.fetch_add(1, Relaxed)
    }

    pub fn arrive(&self, round: u32, start: u64) {
        self.shared.last_starts[round as usize % 2].fetch_max(start, Relaxed);
        self.shared.arrivals.fetch_add(1, AcqRel);
        futex(&self.shared.arrivals, libc::FUTEX_WAKE, i32::MAX as u32);
    }

    /// When the last rank started `round`, once all have.
    pub fn last_start(&self, round: u32) -> Option<u64> {
        let is_complete = self.shared.arrivals.load(Acquire) / self.ranks > round;
        is_complete.then(|| self.shared.last_starts[round as usize % 2].load(Relaxed))
    }
}

fn futex(word: &AtomicU32, operation: i32, value: u32) {
    // SAFETY: the word is valid, and a null timeout is none.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, std::ptr::null::<libc::timespec>())
    };
}
