//! The recording's FlatBuffers code, which is committed so that users need no `flatc`.

use crate::{shell, tools};
use anyhow::{Result, ensure};
use std::fs;
use std::process::Command;
use stepscope_testkit::repository;

const GENERATED: &str = "recording_generated.rs";

pub fn run(check: bool) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let mut flatc = Command::new(tools::install("flatc")?.join("bin/flatc"));
    shell::run(
        flatc.args(["--rust", "-o"]).arg(scratch.path()).arg(repository().join("traces/recording.fbs")),
    )?;
    let code = fs::read(scratch.path().join(GENERATED))?;
    let committed = repository().join("traces/src/recording").join(GENERATED);
    if check {
        ensure!(fs::read(committed)? == code, "{GENERATED} is out of date: run `cargo xtask schema`");
        return Ok(());
    }
    Ok(fs::write(committed, code)?)
}
