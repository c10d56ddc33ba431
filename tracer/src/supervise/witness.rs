//! Tells a signal sent to stepscope alone from one that the job got too.
//!
//! The job shares our process group and cgroup, so the terminal, `kill -- -PGID`, Slurm and systemd reach it
//! without us, and relaying would deliver those twice. Nothing in a signal says how it was addressed, so an
//! idle process beside the job is asked whether it got the same one. Its arguments are the job's, for the
//! sake of `pkill -f`.

use super::signals;
use libc::c_int;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const NAME: &str = "signal-witness";

/// Slurm and systemd signal a job's processes one by one.
const PATIENCE: Duration = Duration::from_millis(50);

pub struct Witness {
    process: Child,
    socket: UnixStream,
}

impl Witness {
    pub fn spawn(job: &[OsString]) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(NAME).args(job).stdout(Stdio::null()).stderr(Stdio::null()).stdin(OwnedFd::from(theirs));
        let relayed = signals::set_of(signals::relayed());
        let block = move || Ok(relayed.thread_block()?);
        // SAFETY: changing the signal mask is async-signal-safe.
        Ok(Self { process: unsafe { command.pre_exec(block) }.spawn()?, socket })
    }

    pub fn also_got(&mut self, signal: c_int) -> io::Result<bool> {
        let mut answer = [0];
        self.socket.write_all(&[signal as u8])?;
        self.socket.read_exact(&mut answer)?;
        Ok(answer != [0])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// In the witness process, answers until stepscope is gone and then exits.
pub fn serve_if_witness() {
    if std::env::args_os().next().is_none_or(|name| name != NAME) {
        return;
    }
    // Starting this binary again gave back whatever capabilities its file has.
    let _ = crate::privileges::drop_privileges();
    let patience = libc::timespec { tv_sec: 0, tv_nsec: PATIENCE.subsec_nanos().into() };
    for signal in io::stdin().lock().bytes().map_while(Result::ok) {
        let wanted = signals::set_of([signal.into()]);
        // SAFETY: the set and the timeout are valid, and the details of the signal may be left out.
        let got = unsafe { libc::sigtimedwait(wanted.as_ref(), std::ptr::null_mut(), &patience) } > 0;
        // It is our socket.
        let _ = nix::unistd::write(io::stdin(), &[got.into()]);
    }
    std::process::exit(0);
}
