//! What the host probes cost. The benchmark lives with its crate, so that the collector is optimised.

use crate::shell::{self, cargo};
use anyhow::Result;

pub fn run() -> Result<()> {
    shell::run(cargo().args([
        "bench",
        "--quiet",
        "--locked",
        "--package",
        "stepscope-host",
        "--bench",
        "cost",
    ]))
}
