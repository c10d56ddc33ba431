//! However stepscope is started, what it was given for tracing stays with the eBPF collector alone.
//!
//! Everything here must be called before any thread is started.

mod installed;
pub mod ownership;
mod sudo;

pub use installed::{InstallOptions, install_collector};

use crate::options::{HostMethod, RunOptions};
use crate::terminal::notice;
use anyhow::{Context, Result};
use nix::unistd::{getgid, getuid, setresgid, setresuid};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::process::{Command, ExitCode};
use std::{env, fs, io};
use stepscope_host::Elevated;
use stepscope_host::capabilities::{Capabilities, TRACING};

/// Makes any copy of stepscope the collector.
const COLLECT: &str = "collect";

/// The installed copy is the collector whatever its arguments, so a sudoers rule for it allows nothing else.
pub fn serve_if_collector() -> Option<ExitCode> {
    let is_asked = env::args_os().nth(1).is_some_and(|first| first == COLLECT);
    (is_asked || installed::is_this_program()).then(|| match stepscope_host::serve_on_stdin() {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            notice(reason);
            ExitCode::FAILURE
        }
    })
}

/// Becomes the process that the job is to be a child of. Gives the collector, unless this is root, who needs
/// none, or there is no way to one.
pub fn prepare_for_job(options: &RunOptions) -> Result<Option<Elevated>> {
    let wants_ebpf = matches!(options.host, HostMethod::Auto | HostMethod::Ebpf);
    let invoker = sudo::Invoker::find().filter(|_| !options.as_root);
    let (uid, gid) = invoker.as_ref().map_or_else(real_ids, |invoker| (invoker.uid, invoker.gid));
    if uid == 0 {
        return Ok(None);
    }
    let may_trace = Capabilities::current().is_ok_and(Capabilities::allow_tracing);
    let forked = (wants_ebpf && may_trace).then(|| Elevated::fork(uid, gid));
    match invoker {
        Some(invoker) => invoker.take_over()?,
        None => drop_privileges()?,
    }
    Ok(forked.or_else(|| wants_ebpf.then(|| start_collector(options.sudo))?))
}

fn start_collector(by_sudo: bool) -> Option<Elevated> {
    let installed = match installed::find().transpose() {
        Ok(installed) => installed,
        Err(error) => return Some(Elevated::unavailable(format!("{error:#}"))),
    };
    let mut command = Command::new(if by_sudo { "sudo".into() } else { installed.clone()? });
    if by_sudo {
        command.arg("--").arg(installed.or_else(|| env::current_exe().ok())?);
    }
    command.arg(COLLECT);
    Some(Elevated::spawn(command))
}

fn real_ids() -> (u32, u32) {
    (getuid().as_raw(), getgid().as_raw())
}

/// Gives up what this binary's capabilities or set-uid bit gave an ordinary user, and ambient capabilities
/// for tracing. Other ambient ones, such as CAP_IPC_LOCK, are the job's own.
pub fn drop_privileges() -> Result<()> {
    let (uid, gid) = real_ids();
    // SAFETY: a plain query.
    let was_raised = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    let held = Capabilities::current().unwrap_or_default();
    if uid == 0 || (!was_raised && (held.permitted | held.inheritable) & TRACING == 0) {
        return Ok(());
    }
    let kept = Capabilities::ambient() & !TRACING;
    become_user(
        uid,
        gid,
        Capabilities { effective: kept, permitted: kept, inheritable: held.inheritable & !TRACING },
    )?;
    // The loader has taken LD_LIBRARY_PATH and the like out of the environment, but not out of memory.
    if let Some(variables) = environment_of("self").filter(|_| was_raised) {
        replace_environment(variables);
    }
    Ok(())
}

fn become_user(uid: u32, gid: u32, capabilities: Capabilities) -> Result<()> {
    let (user, group) = (uid.into(), gid.into());
    let changed = setresgid(group, group, group).and_then(|()| setresuid(user, user, user));
    let changed = changed.map_err(io::Error::from).and_then(|()| capabilities.apply());
    changed.with_context(|| format!("cannot give up privileges and go on as user {uid}"))?;
    // Changing either closed this process to its user, whose job reaches the rings through /proc.
    let _ = nix::sys::prctl::set_dumpable(true);
    Ok(())
}

type Variables = Vec<(OsString, OsString)>;

/// The words of a file in `/proc` that ends each with a zero byte.
fn words_of(process: impl std::fmt::Display, file: &str) -> Option<Vec<Vec<u8>>> {
    let bytes = fs::read(format!("/proc/{process}/{file}")).ok()?;
    Some(bytes.split(|&byte| byte == 0).map(Vec::from).collect())
}

/// As it was when the process's program started.
fn environment_of(process: impl std::fmt::Display) -> Option<Variables> {
    Some(words_of(process, "environ")?.into_iter().filter_map(variable).collect())
}

fn variable(mut word: Vec<u8>) -> Option<(OsString, OsString)> {
    let value = word.split_off(word.iter().position(|&byte| byte == b'=').filter(|&at| at > 0)? + 1);
    word.pop();
    Some((OsString::from_vec(word), OsString::from_vec(value)))
}

fn replace_environment(variables: Variables) {
    // SAFETY: there is no other thread.
    unsafe {
        libc::clearenv();
        variables.into_iter().for_each(|(name, value)| env::set_var(name, value));
    }
}
