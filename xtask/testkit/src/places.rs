//! Where the repository, the tools and the real traces are.

use crate::skipping::skip;
use std::path::{Path, PathBuf};

pub fn repository() -> PathBuf {
    let testkit = Path::new(env!("CARGO_MANIFEST_DIR"));
    testkit.ancestors().nth(2).unwrap_or(testkit).to_owned()
}

/// Where tools are installed: outside the home folder, so that tests can run them as another user.
pub fn tools_folder() -> PathBuf {
    std::env::var_os("STEPSCOPE_TOOLS").map_or_else(|| "/var/tmp/stepscope-tools".into(), PathBuf::from)
}

fn existing(path: PathBuf, reason: &str) -> Option<PathBuf> {
    if !path.exists() {
        skip(&format!("needs {}{reason}", path.display()));
    }
    path.exists().then_some(path)
}

/// A file or folder under [`tools_folder`].
pub fn tool(relative: &str) -> Option<PathBuf> {
    existing(tools_folder().join(relative), ", which `cargo xtask test` installs")
}

/// The Python that has PyTorch and `cuda-bindings`.
pub fn python() -> Option<PathBuf> {
    tool("venv/bin/python")
}

/// A file or folder in that Python's `site-packages`.
pub fn site_package(relative: &str) -> Option<PathBuf> {
    tool(&format!("venv/lib/python3.11/site-packages/{relative}"))
}

/// The folder of real GPU traces, which are not ours to ship.
pub fn real_traces() -> Option<PathBuf> {
    let beside_the_checkout = || repository().join("../shared/traces");
    existing(std::env::var_os("STEPSCOPE_REAL_TRACES").map_or_else(beside_the_checkout, PathBuf::from), "")
}

/// The folder beside it, of real traces whose right conclusions are known.
pub fn real_cases() -> Option<PathBuf> {
    existing(real_traces()?.join("../cases"), "")
}
