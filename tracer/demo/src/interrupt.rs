//! Puts off dying by a signal until the temporary files are gone.

use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use nix::sys::signal::{Signal, raise};

static RECEIVED: AtomicI32 = AtomicI32::new(0);

fn handle_with(handler: libc::sighandler_t) {
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler is the default one, or only stores to an atomic.
        unsafe {
            if libc::signal(signal, handler) == libc::SIG_IGN {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
    }
}

/// Runs `job`, which calls [`check`] now and then, and only afterwards dies of any signal that came.
pub fn defer(job: impl FnOnce() -> Result<()>) -> Result<()> {
    extern "C" fn note(signal: i32) {
        RECEIVED.store(signal, Relaxed);
    }
    handle_with(note as *const () as libc::sighandler_t);
    let result = job();
    handle_with(libc::SIG_DFL);
    if let Ok(signal) = Signal::try_from(RECEIVED.load(Relaxed)) {
        raise(signal)?;
    }
    result
}

pub fn check() -> Result<()> {
    ensure!(RECEIVED.load(Relaxed) == 0, "interrupted");
    Ok(())
}
