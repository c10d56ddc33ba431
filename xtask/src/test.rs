//! Every check that CI runs.

use crate::shell::{self, cargo};
use crate::tools;
use anyhow::{Result, ensure};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use stepscope_testkit::{Tally, VERDICTS, repository};

pub fn run(test_arguments: &[String]) -> Result<()> {
    tools::install_all()?;
    if test_arguments.is_empty() {
        lint_rust()?;
        lint_python()?;
        crate::ebpf::run(true)?;
        crate::schema::run(true)?;
    }
    test(test_arguments)?;
    if test_arguments.is_empty() {
        crate::old_kernel::run(None)?;
        crate::install::run(&[])?;
    }
    Ok(())
}

fn test(arguments: &[String]) -> Result<()> {
    // Open to all, since some tests run as another user.
    let folder = tempfile::tempdir_in("/var/tmp")?;
    let verdicts = folder.path().join("verdicts");
    fs::write(&verdicts, "")?;
    fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    fs::set_permissions(&verdicts, Permissions::from_mode(0o666))?;

    let mut command = cargo();
    command.args(["test", "--workspace", "--locked", "--no-fail-fast"]).args(arguments);
    // One at a time: many tests compare a live job with its own stopwatch.
    let ended = shell::run(command.env("RUST_TEST_THREADS", "1").env(VERDICTS, &verdicts));

    let verdicts = fs::read_to_string(verdicts)?;
    let tally = Tally::of(&verdicts);
    let count = tally.inconclusive.len();
    eprintln!("{count} of {} timed tests were inconclusive: {:?}", tally.timed, tally.inconclusive);
    ended?;
    ensure!(!tally.is_usually_inconclusive(), "the machine was too busy to judge most of the timed tests");
    Ok(())
}

fn lint_rust() -> Result<()> {
    shell::run(cargo().args(["fmt", "--all", "--check"]))?;
    shell::run(cargo().args(["clippy", "--workspace", "--all-targets", "--locked", "--", "-D", "warnings"]))
}

fn lint_python() -> Result<()> {
    let python = tools::install("venv")?.join("bin/python");
    for check in [&["ruff", "check"][..], &["ruff", "format", "--check"], &["mypy"]] {
        shell::run(Command::new(&python).arg("-m").args(check).current_dir(repository()))?;
    }
    Ok(())
}
