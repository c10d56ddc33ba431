//! Puts the embedded shim, Python hook and simulator where a job can load them.
//!
//! They stay there: a job that outlives stepscope still preloads the shim into every program it starts.

use crate::privileges::ownership::{mount_flags, protected, user};
use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::statvfs::FsFlags;
use std::fs::{self, DirBuilder, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

include!(concat!(env!("OUT_DIR"), "/embedded.rs"));

pub struct Embedded {
    folder: PathBuf,
}

impl Embedded {
    /// Extracts the files, unless they are there already, into the first folder that will do.
    pub fn extract() -> Result<Self> {
        let mut failures = Vec::new();
        for home in candidate_folders() {
            match extract_under(&home) {
                Ok(folder) => return Ok(Self { folder }),
                Err(failure) => failures.push(format!("{}: {failure:#}", home.display())),
            }
        }
        Err(anyhow!("no folder can hold the shim ({}); name one in STEPSCOPE_CACHE", failures.join("; ")))
    }

    pub fn shim(&self) -> PathBuf {
        self.folder.join("libstepscope.so")
    }

    pub fn python_hook(&self) -> PathBuf {
        self.folder.join("python")
    }

    pub fn simulator(&self) -> PathBuf {
        self.folder.join("simulator")
    }

    pub fn simulated_nvml(&self) -> PathBuf {
        self.simulator().join("libnvidia-ml.so.1")
    }
}

fn candidate_folders() -> Vec<PathBuf> {
    let variable = |name: &str| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    // Root's job may become a user who cannot read root's home.
    let cache = cache.filter(|_| user() != 0).map(|cache| cache.join("stepscope"));
    let shared = ["/var/tmp".into(), std::env::temp_dir(), "/dev/shm".into()]
        .map(|folder: PathBuf| folder.join(format!("stepscope-{}", user())));
    let beside_the_binary = std::env::current_exe().ok().map(|binary| binary.with_file_name(".stepscope"));
    variable("STEPSCOPE_CACHE").into_iter().chain(cache).chain(shared).chain(beside_the_binary).collect()
}

fn extract_under(home: &Path) -> Result<PathBuf> {
    let can_be_preloaded =
        |path: &Path| !path.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte));
    ensure!(home.is_absolute() && can_be_preloaded(home), "LD_PRELOAD cannot name this path");
    create_folder(home)?;
    ensure!(fs::symlink_metadata(home)?.uid() == user(), "it is another user's");
    let home = protected(home)?;
    ensure!(can_be_preloaded(&home), "LD_PRELOAD cannot name the path that it links to");
    ensure!(!mount_flags(&home)?.contains(FsFlags::ST_NOEXEC), "it is mounted noexec");

    let folder = home.join(HASH);
    for (name, bytes) in FILES {
        let path = folder.join(name);
        if protected(&path).is_err() || fs::read(&path).ok().as_deref() != Some(bytes) {
            replace(&path, bytes).with_context(|| format!("cannot write {name}"))?;
        }
    }
    Ok(folder)
}

fn create_folder(folder: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(folder)
}

/// In one step, since another stepscope's job may be loading it.
fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    create_folder(folder)?;
    protected(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path)?;
    Ok(())
}
