//! The copy of stepscope that has file capabilities, and is nothing but the eBPF collector.

use super::ownership::{mount_flags, protected, user};
use crate::terminal::notice;
use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::sys::statvfs::FsFlags;
use nix::unistd::Group;
use rustix::fs::{XattrFlags, fsetxattr};
use std::fs::{DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::{env, io};
use stepscope_host::capabilities::TRACING;

const NAME: &str = "stepscope-collector";
const FOLDER: &str = "/usr/local/libexec";
/// Names a copy in another place; empty for none.
const VARIABLE: &str = "STEPSCOPE_COLLECTOR";

#[derive(clap::Args)]
pub struct InstallOptions {
    /// Only for the members of this group [default: for every user]
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// The folder; in any other, users name the file in STEPSCOPE_COLLECTOR
    #[arg(long, value_name = "DIR", default_value = FOLDER)]
    into: PathBuf,
}

pub fn is_this_program() -> bool {
    // The kernel adds " (deleted)" if it has been replaced since it started.
    let is_named = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(NAME.as_bytes());
    env::current_exe().is_ok_and(|program| program.file_name().is_some_and(is_named))
}

/// `None` if none is installed, and an error if one is that must not be run.
pub fn find() -> Option<Result<PathBuf>> {
    let path = match env::var_os(VARIABLE) {
        Some(named) => Some(PathBuf::from(named)).filter(|named| !named.as_os_str().is_empty())?,
        None => Some(Path::new(FOLDER).join(NAME)).filter(|usual| usual.exists())?,
    };
    Some(protected(&path).with_context(|| format!("the eBPF collector {} is not used", path.display())))
}

pub fn install_collector(options: &InstallOptions) -> Result<()> {
    ensure!(
        user() == 0,
        "only root can install the collector: sudo \"$(command -v stepscope)\" install-collector"
    );
    let group = options.group.as_deref().map(group_id).transpose()?;
    let path = options.into.join(NAME);
    install(&options.into, group).with_context(|| format!("cannot install {}", path.display()))?;
    let who = options.group.as_ref().map_or("every user".into(), |group| format!("the group {group}"));
    let condition =
        if options.into == Path::new(FOLDER) { String::new() } else { format!(", if {VARIABLE} names it") };
    notice(format_args!(
        "installed {}: {who} can now trace their own jobs with eBPF{condition}",
        path.display()
    ));
    Ok(())
}

fn install(folder: &Path, group: Option<u32>) -> Result<()> {
    // Root's own may be too strict for a folder that users must enter.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
    let folder = protected(folder)?;
    ensure!(
        !mount_flags(&folder)?.intersects(FsFlags::ST_NOSUID | FsFlags::ST_NOEXEC),
        "it is mounted nosuid or noexec; name another folder with --into"
    );
    let mut copy = tempfile::NamedTempFile::new_in(&folder)?;
    io::copy(&mut File::open("/proc/self/exe")?, &mut copy)?;
    fchown(&copy, Some(0), Some(group.unwrap_or(0)))?;
    copy.as_file().set_permissions(Permissions::from_mode(if group.is_some() { 0o750 } else { 0o755 }))?;
    grant_tracing(copy.as_file()).context("the file system takes no capabilities")?;
    copy.persist(folder.join(NAME))?;
    Ok(())
}

/// As `setcap cap_bpf,cap_perfmon=p` does. Not being effective, they do not stop it from starting and saying
/// why where they are withheld.
fn grant_tracing(file: &File) -> io::Result<()> {
    const REVISION_2: u32 = 0x0200_0000;
    let value = [REVISION_2, TRACING as u32, 0, (TRACING >> 32) as u32, 0].map(u32::to_le_bytes);
    Ok(fsetxattr(file, "security.capability", value.as_flattened(), XattrFlags::empty())?)
}

fn group_id(name: &str) -> Result<u32> {
    let known = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    known.or_else(|| name.parse().ok()).with_context(|| format!("there is no group {name}"))
}
