//! Keeps `fork` and our walks over the loader's list apart.
//!
//! `dl_iterate_phdr` holds a lock that glibc does not release in a child. One forked during a walk of ours
//! would hang in its first `dlopen`, C++ exception or hooked call.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::{Duration, Instant};

/// Either side may be the very thread that the other waits for, in a signal handler or a fork handler.
const PATIENCE: Duration = Duration::from_secs(1);

static WALKS: AtomicI32 = AtomicI32::new(0);
static FORKS: AtomicI32 = AtomicI32::new(0);
static REGISTERED: AtomicBool = AtomicBool::new(false);

pub(super) fn without_forks(walk: impl FnOnce()) {
    // Threads that race here each register, which does no harm.
    if !REGISTERED.load(SeqCst) {
        // SAFETY: the handlers stay loaded for as long as they are registered.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        REGISTERED.store(true, SeqCst);
    }
    let started = Instant::now();
    WALKS.fetch_add(1, SeqCst);
    while FORKS.load(SeqCst) > 0 && started.elapsed() < PATIENCE {
        WALKS.fetch_sub(1, SeqCst);
        wait_for_none(&FORKS, started);
        WALKS.fetch_add(1, SeqCst);
    }
    walk();
    WALKS.fetch_sub(1, SeqCst);
}

fn wait_for_none(count: &AtomicI32, started: Instant) {
    while count.load(SeqCst) > 0 && started.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
}

extern "C" fn before_fork() {
    FORKS.fetch_add(1, SeqCst);
    wait_for_none(&WALKS, Instant::now());
}

extern "C" fn in_parent() {
    FORKS.fetch_sub(1, SeqCst);
}

extern "C" fn in_child() {
    FORKS.store(0, SeqCst);
    WALKS.store(0, SeqCst);
}
