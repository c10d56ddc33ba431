//! Signal masks and dispositions: ours, and those that the job must inherit.

use libc::c_int;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::io::unix::AsyncFd;

/// The signals that someone may send to a job. Those of job control stop and continue us along with it.
pub fn relayed() -> impl Iterator<Item = c_int> {
    use libc::{SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2};
    [SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGPWR, libc::SIGXCPU]
        .into_iter()
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

/// By number, since nix has no names for the real-time signals.
pub fn set_of(signals: impl IntoIterator<Item = c_int>) -> SigSet {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: the set is initialised, and `sigaddset` checks each number.
    unsafe {
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        SigSet::from_sigset_t_unchecked(set)
    }
}

/// Ignores a signal or restores its default, and says whether it was ignored.
pub fn set_ignored(signal: c_int, ignored: bool) -> bool {
    // SAFETY: neither disposition runs code of ours.
    unsafe { libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) == libc::SIG_IGN }
}

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

/// Rust's runtime ignores SIGPIPE before `main`, so what the parent chose is read earlier.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_PIPE_DISPOSITION: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_WAS_IGNORED.store(set_ignored(libc::SIGPIPE, true), Ordering::Relaxed);
    }
    note
};

/// The state of signals that the job would have started with.
#[derive(Clone, Copy)]
pub struct Inherited {
    mask: SigSet,
    ignored: [(c_int, bool); 3],
}

impl Inherited {
    /// Blocks every signal that a [`Receiver`] takes. Call before any thread is started.
    pub fn take_over() -> io::Result<Self> {
        Ok(Self {
            mask: received().thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            ignored: [
                (libc::SIGPIPE, PIPE_WAS_IGNORED.load(Ordering::Relaxed)),
                // Ignoring it would discard the job's exit status.
                (libc::SIGCHLD, set_ignored(libc::SIGCHLD, false)),
                // A limit on file size must fail a write, not end us.
                (libc::SIGXFSZ, set_ignored(libc::SIGXFSZ, true)),
            ],
        })
    }

    pub fn restore(&self) -> io::Result<()> {
        for (signal, ignored) in self.ignored {
            set_ignored(signal, ignored);
        }
        Ok(self.mask.thread_set_mask()?)
    }
}

fn received() -> SigSet {
    set_of(relayed().chain([libc::SIGCHLD]))
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub number: c_int,
    /// Typed at the terminal, which sends it to the whole foreground group.
    pub from_keyboard: bool,
}

/// The relayed signals and SIGCHLD, as a stream.
pub struct Receiver(AsyncFd<SignalFd>);

impl Receiver {
    pub fn new() -> io::Result<Self> {
        let signals = SignalFd::with_flags(&received(), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        // SAFETY: the descriptor stays open for as long as it is owned.
        Ok(Self(unsafe { AsyncFd::register(signals) }?))
    }

    pub async fn next(&self) -> io::Result<Signal> {
        let read = |signals: &SignalFd| signals.read_signal()?.ok_or(io::ErrorKind::WouldBlock.into());
        let info = self.0.async_io(tokio::io::Interest::READABLE, read).await?;
        let number = info.ssi_signo as c_int;
        let from_keyboard =
            info.ssi_code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
        Ok(Signal { number, from_keyboard })
    }
}
