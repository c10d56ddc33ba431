//! The job gets each signal once, however it is sent, and its recording opens whoever is killed.

use libc::{SIGINT, SIGKILL, SIGTERM, SIGUSR1, c_int};
use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use stepscope_testkit::{Sandbox, succeed, wait_until};

/// Logs each signal. The highest one, which ends it, is taken only after all that were sent before it.
const LISTENER: &str = r#"
#include <signal.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, 0);
    FILE *log = fopen("log", "w");
    setbuf(log, 0);
    fprintf(log, "%d %d\n", getpid(), isatty(0) && tcgetpgrp(0) == getpgrp());
    for (int signal; (signal = sigwaitinfo(&all, 0)) != SIGRTMAX;) fprintf(log, "%d\n", signal);
    return 7;
}
"#;

struct Listening {
    sandbox: Sandbox,
    stepscope: Child,
    job: i32,
    in_foreground: bool,
}

fn send(target: i32, signal: c_int) {
    // SAFETY: `kill` touches no memory.
    assert_eq!(unsafe { libc::kill(target, signal) }, 0);
}

impl Listening {
    /// In a session of its own, whose terminal is `terminal`.
    fn start(terminal: Option<File>) -> Self {
        let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
        succeed(sandbox.command("cc").args(["-o", "listener"]).arg(sandbox.write("listener.c", LISTENER)));
        let mut run: Command = sandbox.run(&[]);
        run.arg("./listener").stderr(Stdio::null()).stdin(terminal.map_or(Stdio::null(), Stdio::from));
        let lead_a_session = || {
            // SAFETY: both calls are async-signal-safe; the second fails harmlessly without a terminal.
            unsafe { (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)) };
            Ok(())
        };
        // SAFETY: as above.
        let stepscope = unsafe { run.pre_exec(lead_a_session) }.spawn().unwrap();
        wait_until("the job listens", || sandbox.read("log").ends_with('\n'));
        let log = sandbox.read("log");
        let (job, in_foreground) = log.trim().split_once(' ').unwrap();
        Self { job: job.parse().unwrap(), in_foreground: in_foreground == "1", sandbox, stepscope }
    }

    fn pid(&self) -> i32 {
        self.stepscope.id() as i32
    }

    fn received(&self) -> Vec<c_int> {
        self.sandbox.read("log").lines().skip(1).map(|line| line.parse().unwrap()).collect()
    }

    fn wait_for_signals(&self, count: usize) {
        wait_until("the job has the signal", || self.received().len() >= count);
    }

    /// The live processes of the session.
    fn processes(&self) -> Vec<i32> {
        let folders = std::fs::read_dir("/proc").unwrap().flatten();
        let in_session = |pid: &i32| {
            let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
            let fields: Vec<&str> = stat.rsplit(") ").next().unwrap().split(' ').collect();
            fields.len() > 3 && fields[0] != "Z" && fields[3] == self.pid().to_string()
        };
        folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok()).filter(in_session).collect()
    }

    /// Ends the job through stepscope, and gives all that it received.
    fn finish(mut self) -> Vec<c_int> {
        send(self.pid(), libc::SIGRTMAX());
        assert_eq!(self.stepscope.wait().unwrap().code(), Some(7));
        assert_eq!(self.processes(), [0; 0], "processes were left behind");
        assert_eq!(self.sandbox.report()["complete"], true);
        self.received()
    }
}

#[test]
fn signals_to_stepscope_alone_are_relayed() {
    let listening = Listening::start(None);
    let signals = [SIGUSR1, SIGINT, SIGINT, libc::SIGHUP, libc::SIGUSR2, libc::SIGQUIT, SIGTERM];
    for (count, signal) in (1..).zip(signals) {
        send(listening.pid(), signal);
        listening.wait_for_signals(count);
    }
    assert_eq!(listening.finish(), signals);
}

#[test]
fn signals_to_the_process_group_are_not_doubled() {
    let listening = Listening::start(None);
    let signals = [SIGINT, SIGUSR1, SIGINT, SIGINT, SIGTERM];
    for (count, signal) in (1..).zip(signals) {
        send(-listening.pid(), signal);
        listening.wait_for_signals(count);
    }
    assert_eq!(listening.finish(), signals);
}

#[test]
fn signals_to_each_process_in_turn_are_not_doubled() {
    let listening = Listening::start(None);
    for (count, signal) in (1..).zip([SIGUSR1, SIGTERM]) {
        listening.processes().into_iter().for_each(|pid| send(pid, signal));
        listening.wait_for_signals(count);
    }
    assert_eq!(listening.finish(), [SIGUSR1, SIGTERM]);
}

#[test]
fn ctrl_c_twice_reaches_the_job_twice_and_the_job_has_the_terminal() {
    let (mut keyboard, mut terminal) = (0, 0);
    // SAFETY: the two places are valid, and the descriptors put there are new and ours.
    let (mut keyboard, terminal) = unsafe {
        let opened = libc::openpty(
            &mut keyboard,
            &mut terminal,
            std::ptr::null_mut(),
            std::ptr::null(),
            std::ptr::null(),
        );
        assert_eq!(opened, 0);
        (File::from_raw_fd(keyboard), File::from_raw_fd(terminal))
    };
    let listening = Listening::start(Some(terminal));
    assert!(listening.in_foreground);
    for count in 1..=2 {
        keyboard.write_all(b"\x03").unwrap();
        listening.wait_for_signals(count);
    }
    assert_eq!(listening.finish(), [SIGINT, SIGINT]);
}

#[test]
fn term_and_then_kill_to_everything_leave_a_recording_that_opens() {
    let mut listening = Listening::start(None);
    let length = || listening.sandbox.path("out/recording.stepscope").metadata().unwrap().len();
    send(-listening.pid(), SIGTERM);
    listening.wait_for_signals(1);
    let before = length();
    wait_until("the recording is flushed again", || length() > before);
    send(-listening.pid(), SIGKILL);
    assert_eq!(listening.stepscope.wait().unwrap().signal(), Some(SIGKILL));
    wait_until("no process is left", || listening.processes().is_empty());
    assert_eq!(listening.received(), [SIGTERM]);
    assert_eq!(listening.sandbox.report()["complete"], false);
}

#[test]
fn a_job_outlives_a_killed_stepscope() {
    let mut listening = Listening::start(None);
    wait_until("the recording has begun", || {
        listening.sandbox.path("out/recording.stepscope").metadata().unwrap().len() > 0
    });
    send(listening.pid(), SIGKILL);
    listening.stepscope.wait().unwrap();
    wait_until("only the job is left", || listening.processes() == [listening.job]);
    send(listening.job, SIGUSR1);
    listening.wait_for_signals(1);
    assert_eq!(listening.received(), [SIGUSR1]);
    send(listening.job, libc::SIGRTMAX());
    assert_eq!(listening.sandbox.report()["complete"], false);
}
