//! The job's first process: held before `exec` until the probes are on it, then running, then ended.

use super::environment::Environment;
use super::signals::{self, Inherited};
use libc::{c_int, pid_t};
use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};
use stepscope_process::Stat;

pub struct HeldChild {
    pid: pid_t,
    /// Closing it lets the child go on, so the job runs even if stepscope dies first.
    gate: PipeWriter,
    exec_error: PipeReader,
}

impl HeldChild {
    /// Call before any thread is started.
    pub fn fork(command: &[OsString], environment: &Environment, inherited: &Inherited) -> io::Result<Self> {
        let (mut gate_in_child, gate) = io::pipe()?;
        let (exec_error, mut exec_error_in_child) = io::pipe()?;
        // SAFETY: there is no other thread, so the child may run any code.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                drop(gate);
                let _ = gate_in_child.read_to_end(&mut Vec::new());
                let error = exec(command, environment, *inherited);
                let _ = exec_error_in_child
                    .write_all(&error.raw_os_error().unwrap_or(libc::EINVAL).to_ne_bytes());
                // SAFETY: leaves without running the parent's destructors.
                unsafe { libc::_exit(127) }
            }
            pid => Ok(Self { pid, gate, exec_error }),
        }
    }

    pub fn pid(&self) -> u32 {
        self.pid as u32
    }

    /// Fails as `exec` did.
    pub fn release(mut self) -> io::Result<Child> {
        drop(self.gate);
        let mut errno = [0; 4];
        if self.exec_error.read_exact(&mut errno).is_err() {
            return Ok(Child { pid: self.pid });
        }
        // SAFETY: the child is ours and is exiting.
        unsafe { libc::waitpid(self.pid, std::ptr::null_mut(), 0) };
        Err(io::Error::from_raw_os_error(c_int::from_ne_bytes(errno)))
    }
}

fn exec(command: &[OsString], environment: &Environment, inherited: Inherited) -> io::Error {
    let mut job = Command::new(&command[0]);
    job.args(&command[1..]);
    for (name, value) in environment.variables() {
        // `Command::env` would sort the job's environment.
        // SAFETY: a forked child has one thread.
        unsafe { std::env::set_var(name, value) };
    }
    let restore = move || {
        inherited.restore();
        Ok(())
    };
    // SAFETY: as above.
    unsafe { job.pre_exec(restore) }.exec()
}

pub struct Child {
    pid: pid_t,
}

impl Child {
    pub fn signal(&self, signal: c_int) {
        send(self.pid, signal);
    }

    /// Whether signals to our process group reach it.
    pub fn in_our_group(&self) -> bool {
        // SAFETY: plain queries.
        unsafe { libc::getpgid(self.pid) == libc::getpgrp() }
    }

    /// The job's processes as they are now, parents first.
    pub fn tree(&self) -> Tree {
        let mut children: HashMap<pid_t, Vec<Member>> = HashMap::new();
        let folders = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        for member in folders.filter_map(|folder| Member::read(folder.file_name().to_str()?.parse().ok()?)) {
            children.entry(member.parent).or_default().push(member);
        }
        let mut members = Vec::from_iter(Member::read(self.pid));
        let mut next = 0;
        while let Some(member) = members.get(next) {
            members.extend(children.remove(&member.pid).unwrap_or_default());
            next += 1;
        }
        Tree(members)
    }

    pub fn ended(&self) -> Option<Ending> {
        let mut status = 0;
        // SAFETY: `status` is a valid place.
        let ended = unsafe { libc::waitpid(self.pid, &mut status, libc::WNOHANG) } == self.pid;
        ended.then(|| match libc::WIFSIGNALED(status) {
            true => Ending::Signalled(libc::WTERMSIG(status)),
            false => Ending::Exited(libc::WEXITSTATUS(status) as u8),
        })
    }
}

fn send(pid: pid_t, signal: c_int) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(pid, signal) };
}

struct Member {
    pid: pid_t,
    parent: pid_t,
    /// Tells the process from a later one with its pid.
    started: u64,
}

impl Member {
    /// `None` for a process that has ended.
    fn read(pid: pid_t) -> Option<Self> {
        let stat = Stat::of_process(pid as u32).filter(|stat| !stat.is_zombie())?;
        Some(Self { pid, parent: stat.parent as pid_t, started: stat.started })
    }
}

pub struct Tree(Vec<Member>);

impl Tree {
    fn alive(&self) -> impl Iterator<Item = &Member> {
        self.0
            .iter()
            .filter(|member| Member::read(member.pid).is_some_and(|now| now.started == member.started))
    }

    pub fn signal(&self, signal: c_int) {
        self.alive().for_each(|member| send(member.pid, signal));
    }

    pub fn is_gone(&self) -> bool {
        self.alive().next().is_none()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Signalled(c_int),
}

impl Ending {
    /// As a shell has it.
    pub fn of_failed_exec(error: &io::Error) -> Self {
        Self::Exited(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    }

    /// Ends this process in the same way.
    pub fn repeat(self) -> ExitCode {
        match self {
            Self::Exited(status) => status.into(),
            Self::Signalled(signal) => {
                // A core of ours would overwrite the job's.
                // SAFETY: this `prctl` takes a number.
                unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
                signals::set_ignored(signal, false);
                signals::change_mask(libc::SIG_UNBLOCK, &signals::set_of([signal]));
                send(std::process::id() as pid_t, signal);
                // A container's first process cannot signal itself.
                (128 + signal as u8).into()
            }
        }
    }
}
