//! `sudo stepscope run` asks for eBPF, not for a job that runs as root in an emptied environment.

use super::{Variables, become_user, environment_of, real_ids, replace_environment, variable, words_of};
use crate::terminal::notice;
use anyhow::{Context, Result};
use nix::unistd::{User, initgroups, setgroups};
use std::ffi::{CString, OsStr, OsString};
use std::path::Path;
use std::{env, io};
use stepscope_host::capabilities::Capabilities;
use stepscope_process::Stat;

/// What sudo sets by itself, beside the `SUDO_` variables.
const RESET: [&str; 8] = ["HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "TERM", "USER", "USERNAME"];

/// The user who typed `sudo`.
pub struct Invoker {
    pub uid: u32,
    pub gid: u32,
}

impl Invoker {
    /// `None` in a root shell or script that sudo started: root is its user, and so the job's.
    pub fn find() -> Option<Self> {
        let id = |name| env::var(name).ok()?.parse::<u32>().ok();
        let program = env::args_os().next()?;
        let is_this = |word| Path::new(word).file_name() == Path::new(&program).file_name();
        let command = env::var_os("SUDO_COMMAND").map(|command| command.to_string_lossy().into_owned());
        let is_for_this = command.as_ref().is_none_or(|command| command.split(' ').any(is_this));
        let invoker = Self { uid: id("SUDO_UID")?, gid: id("SUDO_GID")? };
        (real_ids().0 == 0 && invoker.uid != 0 && is_for_this).then_some(invoker)
    }

    /// Takes that user's ids, groups and environment.
    pub fn take_over(self) -> Result<()> {
        let (account, before_sudo) =
            (User::from_uid(self.uid.into()).ok().flatten(), environment_before_sudo());
        let joined = match &account {
            Some(account) => initgroups(&CString::new(&*account.name)?, self.gid.into()),
            None => setgroups(&[]),
        };
        joined
            .map_err(io::Error::from)
            .context("cannot take the groups of the user who ran sudo (--as-root runs the job as root)")?;
        become_user(self.uid, self.gid, Capabilities::default())?;

        let user = account.as_ref().map_or(self.uid.to_string(), |account| account.name.clone());
        let what_is_lost = match before_sudo {
            Some(_) => "its environment is put back, but sudo may have reset its limits and umask",
            None => "sudo has reset PATH, LD_LIBRARY_PATH and most of its environment",
        };
        notice(format_args!(
            "the job runs as {user}, not as root (--as-root would); {what_is_lost}. Without sudo in front, \
             `stepscope run --sudo` elevates the eBPF collector alone"
        ));
        let with_account = || {
            let others = env::vars_os().filter(|(name, _)| !is_about_sudo(name));
            others.chain(account.into_iter().flat_map(variables_of)).collect()
        };
        replace_environment(before_sudo.unwrap_or_else(with_account));
        Ok(())
    }
}

fn is_about_sudo(name: &OsStr) -> bool {
    name.as_encoded_bytes().starts_with(b"SUDO_")
}

/// The sudo that waits for us: the first ancestor that it did not start, unless it left by `exec`.
fn sudo_process() -> Option<u32> {
    let command = ("SUDO_COMMAND".into(), env::var_os("SUDO_COMMAND")?);
    let parent = std::os::unix::process::parent_id();
    let mut ancestors = std::iter::successors(Some(parent), |&pid| Some(Stat::of_process(pid)?.parent));
    let is_under_sudo = |pid: &u32| environment_of(pid).is_some_and(|variables| variables.contains(&command));
    let pid = ancestors.find(|pid| !is_under_sudo(pid))?;
    matches!(&*Stat::of_process(pid)?.command, "sudo" | "sudo-rs").then_some(pid)
}

/// What sudo itself was given, with what was set on its command line or after it.
fn environment_before_sudo() -> Option<Variables> {
    let sudo = sudo_process()?;
    let mut variables = environment_of(sudo)?;
    let typed: Variables = words_of(sudo, "cmdline")?.into_iter().filter_map(variable).collect();
    let is_new = |name: &OsString| {
        !is_about_sudo(name)
            && !RESET.iter().any(|reset| name == reset)
            && variables.iter().all(|(earlier, _)| earlier != name)
    };
    let added: Variables = env::vars_os().filter(|set| typed.contains(set) || is_new(&set.0)).collect();
    variables.extend(added);
    Some(variables)
}

fn variables_of(account: User) -> [(OsString, OsString); 3] {
    [("HOME", account.dir.into()), ("LOGNAME", account.name.clone().into()), ("USER", account.name.into())]
        .map(|(name, value)| (name.into(), value))
}
