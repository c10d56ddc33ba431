//! `stepscope demo`.

use crate::options::RunOptions;
use crate::supervise::Ending;
use crate::terminal;
use anyhow::{Context, Result};
use std::ffi::OsString;
use stepscope_host::Elevated;

pub fn demo(mut options: RunOptions, collector: Option<Elevated>) -> Result<Ending> {
    if !options.simulate_gpu && !stepscope_demo::gpu_present() {
        terminal::notice("this machine has no NVIDIA GPU, so the demo runs on a simulated one");
        options.simulate_gpu = true;
    }
    super::run::run(&options, &demo_job()?, collector)
}

pub fn demo_job() -> Result<Vec<OsString>> {
    Ok(vec![std::env::current_exe().context("cannot find this program")?.into(), "demo-job".into()])
}
