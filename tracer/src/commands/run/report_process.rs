//! Makes the reports in a [helper](crate::output_dir::helper), since their memory grows with the recording.
//!
//! Running out of it must not change how we end, nor have the kernel kill anything in the job's name.

use crate::output_dir::helper::{Helper, PATIENCE};
use crate::terminal::notice;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use stepscope_process::{kilobytes_in, spare_memory};

#[derive(PartialEq)]
pub enum Outcome {
    Ended,
    /// It has stopped running, as it does on a frozen file system.
    Stuck,
}

/// Returns when `report` has, has died or is stuck. That process is killed when the calling thread ends.
pub fn make_reports(report: impl FnOnce()) -> Outcome {
    let spare = spare_memory();
    // Nobody waits for a terminal to be closed. What goes to any other stderr is passed on by us.
    let terminal = io::stderr().is_terminal().then_some(libc::STDERR_FILENO);
    let work = |socket: &UnixStream| {
        // SAFETY: it replaces a descriptor that is only ever written to by its number.
        unsafe { libc::dup2(terminal.unwrap_or(socket.as_raw_fd()), libc::STDERR_FILENO) };
        confine(spare);
        report();
    };
    // SAFETY: our other threads have ended or only sleep and ask NVML, and glibc's allocator survives a fork.
    let mut helper = match unsafe { Helper::fork(terminal, work) } {
        Ok(helper) => helper,
        Err(error) => {
            notice(format_args!(
                "cannot start making the reports: {error}. `stepscope report` reads the recording"
            ));
            return Outcome::Ended;
        }
    };
    let outcome = relay_until_it_ends(&mut helper);
    if outcome == Outcome::Ended && !helper.reap() {
        let spare = spare.map(|bytes| format!(" ({} MB were free)", bytes >> 20)).unwrap_or_default();
        notice(format_args!(
            "the reports could not be made, most likely for want of memory{spare}. The recording is whole: \
             give it to `stepscope report` on a larger machine, or record less with --max-steps"
        ));
    }
    outcome
}

fn relay_until_it_ends(helper: &mut Helper) -> Outcome {
    const LOOKS: u32 = 10;
    let _ = helper.socket.set_read_timeout(Some(PATIENCE / LOOKS));
    let (mut buffer, mut used, mut idle_looks) = ([0; 4096], None, 0);
    while idle_looks < LOOKS {
        match helper.socket.read(&mut buffer) {
            Ok(length @ 1..) => drop(io::stderr().write_all(&buffer[..length])),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                let before = std::mem::replace(&mut used, cpu_time(helper.pid));
                idle_looks = if used.is_some() && used == before { idle_looks + 1 } else { 0 };
            }
            _ => return Outcome::Ended,
        }
    }
    Outcome::Stuck
}

fn cpu_time(pid: libc::pid_t) -> Option<(i64, i64)> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both are valid places.
    let is_known = unsafe {
        libc::clock_getcpuclockid(pid, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0
    };
    is_known.then_some((time.tv_sec, time.tv_nsec))
}

/// Has an allocation fail before the kernel must choose a victim, and makes this process its first choice.
fn confine(spare: Option<u64>) {
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    let mapped = kilobytes_in("/proc/self/status", "VmData:");
    let most_data = spare.zip(mapped).map_or(libc::RLIM_INFINITY, |(spare, mapped)| mapped + spare / 10 * 9);
    // SAFETY: plain calls that concern only this process; the pointers are to an `rlimit`.
    unsafe {
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        for (resource, most) in [(libc::RLIMIT_DATA, most_data), (libc::RLIMIT_CORE, 0)] {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            if libc::getrlimit(resource, &mut limit) == 0 {
                libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit.rlim_cur.min(most), ..limit });
            }
        }
    }
}
