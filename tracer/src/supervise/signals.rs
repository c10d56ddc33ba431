//! Signal masks and dispositions: ours, and those that the job must inherit.

use libc::c_int;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use tokio::io::unix::AsyncFd;

/// The signals that someone may send to a job. Those of job control stop and continue us along with it.
pub fn relayed() -> impl Iterator<Item = c_int> {
    use libc::{SIGABRT, SIGALRM, SIGHUP, SIGINT, SIGPWR, SIGQUIT, SIGTERM, SIGURG, SIGUSR1, SIGUSR2};
    [SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGURG, SIGPWR, libc::SIGXCPU]
        .into_iter()
        .chain(libc::SIGRTMIN()..=libc::SIGRTMAX())
}

pub fn set_of(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: `sigemptyset` initialises the set that `sigaddset` then changes.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Changes this thread's mask, and gives the one before.
pub fn change_mask(how: c_int, set: &libc::sigset_t) -> libc::sigset_t {
    let mut before = set_of([]);
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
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
    mask: libc::sigset_t,
    ignored: [(c_int, bool); 3],
}

impl Inherited {
    /// Blocks every signal that a [`Receiver`] takes. Call before any thread is started.
    pub fn take_over() -> Self {
        Self {
            mask: change_mask(libc::SIG_BLOCK, &received()),
            ignored: [
                (libc::SIGPIPE, PIPE_WAS_IGNORED.load(Ordering::Relaxed)),
                // Ignoring it would discard the job's exit status.
                (libc::SIGCHLD, set_ignored(libc::SIGCHLD, false)),
                // A limit on file size must fail a write, not end us.
                (libc::SIGXFSZ, set_ignored(libc::SIGXFSZ, true)),
            ],
        }
    }

    pub fn restore(&self) {
        for (signal, ignored) in self.ignored {
            set_ignored(signal, ignored);
        }
        change_mask(libc::SIG_SETMASK, &self.mask);
    }
}

fn received() -> libc::sigset_t {
    set_of(relayed().chain([libc::SIGCHLD]))
}

#[derive(Clone, Copy)]
pub struct Signal {
    pub number: c_int,
    /// Typed at the terminal, which sends it to the whole foreground group.
    pub from_keyboard: bool,
}

/// The relayed signals and SIGCHLD, as a stream.
pub struct Receiver(AsyncFd<OwnedFd>);

impl Receiver {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the set is valid.
        let descriptor = unsafe { libc::signalfd(-1, &received(), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) };
        if descriptor < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new and ours, and stays open for as long as it is owned.
        Ok(Self(unsafe { AsyncFd::register(OwnedFd::from_raw_fd(descriptor)) }?))
    }

    pub async fn next(&self) -> io::Result<Signal> {
        let read = |descriptor: &OwnedFd| {
            // SAFETY: all zeroes are a valid `signalfd_siginfo`, and `read` writes no more than its size.
            let (length, info) = unsafe {
                let mut info: libc::signalfd_siginfo = std::mem::zeroed();
                (libc::read(descriptor.as_raw_fd(), (&raw mut info).cast(), size_of_val(&info)), info)
            };
            if length < 0 { Err(io::Error::last_os_error()) } else { Ok(info) }
        };
        let info = self.0.async_io(tokio::io::Interest::READABLE, read).await?;
        let number = info.ssi_signo as c_int;
        let from_keyboard =
            info.ssi_code == libc::SI_KERNEL && matches!(number, libc::SIGINT | libc::SIGQUIT);
        Ok(Signal { number, from_keyboard })
    }
}
