//! Processes that outlive the command, as when a script starts the training with `&` and does not wait.

use crate::terminal::notice;
use procfs::process::Process;
use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, Instant};
use stepscope_traces::Timeline;
use stepscope_wire::SHARED_MEMORY_VARIABLE;

/// Helpers such as Python's resource tracker end a moment after their parent.
const GRACE: Duration = Duration::from_millis(500);

/// `tracer` is the pid of the process that recorded the job.
pub fn tell_of(timeline: &Timeline, tracer: u32) {
    let deadline = Instant::now() + GRACE;
    let mut alive: Vec<_> = timeline.processes.iter().collect();
    loop {
        alive.retain(|process| is_of_our_job(process.pid, tracer));
        match alive.first() {
            None => return,
            Some(first) if Instant::now() > deadline => {
                return notice(format_args!(
                    "the recording ended with the command, but {} (pid {}) runs on. If that does the work, \
                     have the script `wait` for it",
                    timeline.names.text(first.name),
                    first.pid
                ));
            }
            Some(_) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// The pid alone could be another's by now.
fn is_of_our_job(pid: i64, tracer: u32) -> bool {
    let environment = Process::new(pid as i32).and_then(|process| process.environ()).unwrap_or_default();
    let address = environment.get(OsStr::new(SHARED_MEMORY_VARIABLE));
    address.is_some_and(|address| Path::new(address).starts_with(format!("/proc/{tracer}")))
}
