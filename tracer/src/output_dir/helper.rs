//! Processes that touch the output folder for us.
//!
//! A thread that waits for a frozen file system cannot be killed, and its process cannot end until it wakes. So
//! once the job may run, only helpers write, and stepscope leaves behind one that does not answer.

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{self, ForkResult, Pid};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

/// For how long a helper may make no progress.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Helper {
    pub pid: Pid,
    /// It closes when the helper ends.
    pub socket: UnixStream,
}

impl Helper {
    /// Runs `work` in a copy of this process, with the other end of the socket and with all signals blocked. Of our
    /// descriptors it has only `kept`, so that one which is left behind holds open no pipe that our caller reads.
    ///
    /// # Safety
    /// No other thread holds a lock that `work` takes, and `work` uses no descriptor of ours but `kept`.
    pub unsafe fn fork(kept: Option<RawFd>, work: impl FnOnce(&UnixStream)) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the caller's promise. The copy ends without running destructors or the exit handlers of
        // libraries, which are the parent's.
        let forked = unsafe {
            match unistd::fork() {
                Ok(ForkResult::Child) => {
                    drop(socket);
                    close_all_but([kept, Some(theirs.as_raw_fd())]);
                    let _ = catch_unwind(AssertUnwindSafe(|| work(&theirs)));
                    libc::_exit(0);
                }
                Ok(ForkResult::Parent { child }) => Ok(Self { pid: child, socket }),
                Err(error) => Err(error.into()),
            }
        };
        before.thread_set_mask()?;
        forked
    }

    /// Waits for a helper whose socket has closed, and says whether it ended by itself.
    pub fn reap(self) -> bool {
        waitpid(self.pid, None) == Ok(WaitStatus::Exited(self.pid, 0))
    }
}

/// The standard streams become `/dev/null`, so that no file takes their numbers.
///
/// # Safety
/// Nothing uses the other descriptors again.
unsafe fn close_all_but(kept: [Option<RawFd>; 2]) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    let is_kept = |descriptor| kept.contains(&Some(descriptor));
    for descriptor in open.into_iter().filter(|&it| it > libc::STDERR_FILENO && !is_kept(it)) {
        let _ = unistd::close(descriptor);
    }
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
    let redirections = [unistd::dup2_stdin, unistd::dup2_stdout, unistd::dup2_stderr];
    for (_, redirect) in (0..).zip(redirections).filter(|&(stream, _)| !is_kept(stream)) {
        let _ = redirect(&null);
    }
}
