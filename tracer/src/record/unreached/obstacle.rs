//! What keeps the shim or the Python hook out of a process, as far as `/proc` shows.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use stepscope_traces::SourceKind;
use stepscope_wire::{SHARED_MEMORY_VARIABLE, SHIM_VARIABLE};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Obstacle {
    ClearedEnvironment,
    ReplacedPreload,
    ReplacedPythonPath,
    OtherFiles,
    OtherNamespaces,
}

impl Obstacle {
    /// Those of the process with this folder in `/proc`. `None` where that cannot be told.
    pub fn of(process: &Path) -> Option<Vec<Self>> {
        let own = Path::new("/proc/self");
        let link = |process: &Path, name| fs::read_link(process.join(name)).ok();
        // The job's first process is stepscope until it calls `exec`.
        if link(process, "exe")? == link(own, "exe")? {
            return None;
        }
        let environment = fs::read(process.join("environ")).ok()?;
        let entries = || environment.split_inclusive(|&byte| byte == 0);
        // `setproctitle` writes over this copy of it.
        if !entries().all(|entry| entry.contains(&b'=')) {
            return None;
        }
        let variable = |name: &str| {
            entries().find_map(|entry| {
                entry.strip_prefix(name.as_bytes())?.strip_prefix(b"=")?.strip_suffix(b"\0")
            })
        };
        let (Some(shim), Some(shm)) = (variable(SHIM_VARIABLE), variable(SHARED_MEMORY_VARIABLE)) else {
            return Some(vec![Self::ClearedEnvironment]);
        };
        let lacks = |file: &[u8]| {
            let inside =
                process.join("root").join(OsStr::from_bytes(file.strip_prefix(b"/").unwrap_or(file)));
            inside.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        };
        if lacks(shim) {
            return Some(vec![Self::OtherFiles]);
        }
        let differs = |namespace| link(process, namespace) != link(own, namespace);
        let user = |process: &Path| process.metadata().map(|folder| folder.uid()).ok();
        let descriptor = shm.split(|&byte| byte == b' ').next()?;
        if differs("ns/net") && (lacks(descriptor) || differs("ns/user") || user(process) != user(own)) {
            return Some(vec![Self::OtherNamespaces]);
        }
        let folder = Path::new(OsStr::from_bytes(shim)).parent()?;
        let is_replaced = |&(name, _): &(&str, Self)| {
            let mut paths = variable(name).unwrap_or_default().split(|byte| b": ".contains(byte));
            !paths.any(|path| Path::new(OsStr::from_bytes(path)).starts_with(folder))
        };
        let lists = [("LD_PRELOAD", Self::ReplacedPreload), ("PYTHONPATH", Self::ReplacedPythonPath)];
        Some(lists.into_iter().filter(is_replaced).map(|(_, obstacle)| obstacle).collect())
    }

    pub fn blocks(self, source: SourceKind) -> bool {
        match self {
            Self::ReplacedPreload => source == SourceKind::Gpu,
            Self::ReplacedPythonPath => source == SourceKind::Python,
            _ => true,
        }
    }

    /// It follows the name of a process.
    pub fn cause(self) -> &'static str {
        match self {
            Self::ClearedEnvironment => "was started with a cleared environment, as by `env -i` or `sudo`",
            Self::ReplacedPreload => "was started with LD_PRELOAD replaced",
            Self::ReplacedPythonPath => "was started with PYTHONPATH replaced",
            Self::OtherFiles => "has a file system of its own, without stepscope's library",
            Self::OtherNamespaces => "has a network namespace of its own, and another user or /proc",
        }
    }

    pub fn fix(self) -> &'static str {
        match self {
            Self::ClearedEnvironment => "Put `stepscope run --` after the command that clears it",
            Self::ReplacedPreload => "Add to it instead: LD_PRELOAD=yours.so:$LD_PRELOAD",
            Self::ReplacedPythonPath => "Add to it instead: PYTHONPATH=$PYTHONPATH:yours",
            Self::OtherFiles | Self::OtherNamespaces => "Put `stepscope run --` inside the container",
        }
    }
}
