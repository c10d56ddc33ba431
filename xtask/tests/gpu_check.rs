//! The check for a real GPU, rehearsed on the simulator.

use serde_json::Value;
use std::path::Path;
use std::process::Command;
use stepscope_testkit::{need, python, repository, succeed, text};

/// Whether the rehearsal ended well, and its verdict.
fn rehearse(out: &Path, configure: impl FnOnce(&mut Command) -> &mut Command) -> (bool, Value) {
    succeed(Command::new(env!("CARGO")).args(["build", "--package", "stepscope"]).current_dir(repository()));
    let xtask = Path::new(env!("CARGO_BIN_EXE_xtask"));
    let mut command = Command::new(xtask);
    command.args(["gpu-check", "--simulate", "--binary"]).arg(xtask.with_file_name("stepscope"));
    let ended = configure(command.arg("--out").arg(out)).output().unwrap();
    let verdict = std::fs::read_to_string(out.join("verdict.json"));
    (ended.status.success(), verdict.unwrap_or_else(|_| panic!("{}", text(&ended.stderr))).parse().unwrap())
}

#[test]
fn the_rehearsal_passes_what_it_can_and_claims_nothing_more() {
    need!(python());
    let out = tempfile::tempdir().unwrap();
    let (succeeded, verdict) = rehearse(out.path(), |command| command);
    assert!(succeeded && verdict["verdict"] == "incomplete" && verdict["simulated"] == true, "{verdict:#}");
    let rehearsed = [
        "results-training",
        "counts",
        "breakdown",
        "graphs",
        "forked-workers",
        "time-slicing",
        "fixtures",
        "long-graph",
        "stop-after",
        "kill",
        "window",
    ];
    for (name, check) in verdict["checks"].as_object().unwrap() {
        let needs_gpu = check["reason"].as_str().unwrap().starts_with("needs a real GPU");
        let expected = if rehearsed.contains(&name.as_str()) { ("pass", false) } else { ("not run", true) };
        assert_eq!((check["status"].as_str().unwrap(), needs_gpu), expected, "{name}: {check:#}");
    }

    let archive = out.path().join("evidence.tar.gz");
    assert!(archive.metadata().unwrap().len() < 16 << 20);
    let listing = text(&succeed(Command::new("tar").arg("-tzf").arg(archive)).stdout);
    for ending in [".cupti", "nvml.jsonl", "recording.stepscope"] {
        assert!(listing.lines().any(|name| name.ends_with(ending)), "{ending} is not in {listing}");
    }
}

#[test]
fn dropped_records_fail_the_counts_and_later_checks_go_on() {
    need!(python());
    let out = tempfile::tempdir().unwrap();
    let (succeeded, verdict) = rehearse(out.path(), |command| {
        command.args(["--only=counts", "--only=results-training"]).env("STEPSCOPE_SIM_DROP", "100..150")
    });
    assert!(!succeeded && verdict["verdict"] == "fail", "{verdict:#}");
    assert_eq!(verdict["checks"]["counts"]["status"], "fail");
    assert_eq!(verdict["checks"]["counts"]["figures"]["cupti"]["lost"], 50);
    assert_eq!(verdict["checks"]["results-training"]["status"], "pass");
}

/// The simulator cannot run them, and a slip in one would waste a visit to a real GPU.
#[test]
fn the_jobs_for_a_real_gpu_run_on_the_cpu() {
    let script = r#"
import pathlib, sys, job, reference
folder = pathlib.Path(sys.argv[1])
for name in ("workers", "torch", "triton", "jax"):
    assert job.run(name, folder, "cpu")["results"] == job.run(name, folder, "cpu")["results"], name
assert len(job.run("interrupted", folder, "cpu")["steps"]) == 25
steps = job.run("train_profiled", folder, "cpu")["steps"]
assert len(reference.from_profiler(folder / "trace.json").steps) == len(steps)
"#;
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(need!(python()));
    command.args(["-B", "-c", script]).arg(folder.path()).env("TRITON_INTERPRET", "1");
    succeed(command.env("JAX_PLATFORMS", "cpu").current_dir(repository().join("xtask/gpu-check")));
}
