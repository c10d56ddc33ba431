//! Jobs of several ranks and nodes, under the real launchers.

mod nodes;
mod share;
mod slurm;
mod tasks;
mod torchrun;

use serde_json::Value;
use std::path::{Path, PathBuf};
use stepscope_testkit::{Sandbox, python, root, succeed, text, tool, tools_folder};

const MS: i64 = 1_000_000;
/// What `train.py` adds to each batch of its slow rank.
const LOAD: i64 = 50 * MS;
/// A job without Python: a few steps on the simulated GPU.
const SMALL_JOB: &str = "--simulate-gpu --host off --no-stacks -- stepscope demo-job tenant 200 2 1000 20";

/// A sandbox whose scripts run in a network of their own, with stepscope and PyTorch on the `PATH`.
struct Site {
    sandbox: Sandbox,
    packages: PathBuf,
    python: PathBuf,
}

fn source(relative: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(relative)
}

impl Site {
    fn new() -> Option<Self> {
        root()?;
        let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
        Some(Self { sandbox, packages: tool("cluster")?, python: python()? })
    }

    /// Gives what the script printed on stderr.
    fn run(&self, script: &str) -> String {
        self.run_under(&[], script)
    }

    fn run_under(&self, wrapper: &[&Path], script: &str) -> String {
        let path = std::env::var_os("PATH").unwrap();
        let folders = [self.sandbox.path(""), self.python.parent().unwrap().into()];
        let mut command = self.sandbox.command("timeout");
        command.args(["--signal=KILL", "300", "unshare", "--mount", "--net", "--uts", "sh"]);
        command
            .arg(source("cluster/network.sh"))
            .arg(&self.packages)
            .args(wrapper)
            .args(["sh", "-ec", script]);
        command.env(
            "PATH",
            std::env::join_paths(folders.into_iter().chain(std::env::split_paths(&path))).unwrap(),
        );
        command.env("JOBS", source("jobs/cluster")).env("TOOLS", tools_folder()).env("SMALL_JOB", SMALL_JOB);
        text(&succeed(&mut command).stderr)
    }

    fn report(&self, folder: &str) -> Value {
        serde_json::from_str(&self.printed(&["report", folder, "--json"])).unwrap()
    }

    fn printed(&self, arguments: &[&str]) -> String {
        text(&succeed(&mut self.sandbox.stepscope(arguments)).stdout)
    }
}

/// One field of each entry of a list.
fn each(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

fn steps(report: &Value) -> Vec<usize> {
    report["ranks"].as_array().unwrap().iter().map(|rank| rank["steps"].as_array().unwrap().len()).collect()
}

/// The median over a rank's steps, which a hiccup of the machine does not move.
fn typical(rank: &Value, pointer: &str) -> i64 {
    let time = |step: &Value| step.pointer(pointer).and_then(Value::as_i64).unwrap_or(0);
    let mut times: Vec<i64> = rank["steps"].as_array().unwrap().iter().map(time).collect();
    times.sort_unstable();
    times[times.len() / 2]
}

#[track_caller]
fn assert_only_straggler(report: &Value, rank: u32) {
    let stragglers = &report["stragglers"];
    assert_eq!(each(stragglers, "rank"), serde_json::json!([rank]), "{stragglers} {}", report["warnings"]);
    assert_eq!(stragglers[0]["causes"][0]["part"], "dataloader", "{stragglers}");
}

fn summaries(printed: &str) -> usize {
    printed.matches("\nverdict:").count()
}
