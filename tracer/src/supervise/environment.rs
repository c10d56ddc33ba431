//! What is added to the job's environment.

use super::embedded::Embedded;
use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use stepscope_wire::{SHARED_MEMORY_VARIABLE, SHIM_VARIABLE};

#[derive(Default)]
pub struct Environment {
    variables: Vec<(&'static str, OsString)>,
    simulated_nvml: Option<PathBuf>,
}

impl Environment {
    pub fn preload(&mut self, embedded: &Embedded, shm: &str) {
        let shim = embedded.shim().into_os_string();
        // After the job's own, since a sanitizer's runtime insists on being first.
        self.variables.push(("LD_PRELOAD", joined([env::var_os("LD_PRELOAD"), Some(shim.clone())])));
        self.prepend("PYTHONPATH", embedded.python_hook());
        if env::var_os("NVTX_INJECTION64_PATH").is_none_or(|theirs| theirs.is_empty()) {
            self.variables.push(("NVTX_INJECTION64_PATH", shim.clone()));
        }
        self.variables.push((SHIM_VARIABLE, shim));
        self.variables.push((SHARED_MEMORY_VARIABLE, shm.into()));
    }

    /// Call before any thread is started.
    pub fn simulate_gpu(&mut self, embedded: &Embedded, state_folder: &Path) {
        let libraries = embedded.simulator();
        self.variables.push(("STEPSCOPE_CUPTI", libraries.join("libcupti.so.13").into()));
        self.simulated_nvml = Some(embedded.simulated_nvml());
        self.prepend("LD_LIBRARY_PATH", libraries);
        // Set here, not just in the job, since the simulated NVML in this process reads it too.
        // SAFETY: there is no other thread yet.
        unsafe { env::set_var("STEPSCOPE_SIM_DIR", state_folder) };
    }

    pub fn simulated_nvml(&self) -> Option<PathBuf> {
        self.simulated_nvml.clone()
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &OsStr)> {
        self.variables.iter().map(|(name, value)| (*name, value.as_os_str()))
    }

    fn prepend(&mut self, name: &'static str, folder: PathBuf) {
        self.variables.push((name, joined([Some(folder.into()), env::var_os(name)])));
    }
}

/// An empty part would stand for the current folder.
fn joined(parts: [Option<OsString>; 2]) -> OsString {
    let parts: Vec<OsString> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
    parts.join(OsStr::new(":"))
}
