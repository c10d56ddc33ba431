//! `--skip-steps`, `--max-steps` and `--stop-after`.

use serde_json::Value;
use stepscope_testkit::{Sandbox, need, python, succeed, text};
use stepscope_traces::{CallKind, recording};

const GPU_TIME_A_STEP: i64 = 80_000_000;

fn profile(flags: &[&str], steps: &str) -> Option<Sandbox> {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    sandbox.write("job.py", include_str!("jobs/window/job.py"));
    sandbox.write("spin.ptx", include_str!("jobs/pytorch/spin.ptx"));
    succeed(sandbox.run(&[&["--simulate-gpu"], flags].concat()).arg(python()?).args(["job.py", steps]));
    Some(sandbox)
}

fn steps(sandbox: &Sandbox) -> Vec<Value> {
    let report = sandbox.json("out/report.json");
    assert_eq!(report["complete"], true);
    report["ranks"][0]["steps"].as_array().unwrap().clone()
}

/// Counted from zero, by the job's own marks.
fn last_recorded_step(sandbox: &Sandbox) -> u64 {
    let file = std::fs::read(sandbox.path("out").join(recording::FILE_NAME)).unwrap();
    let timeline = recording::read(&file, &|_| {}).unwrap();
    let calls = timeline.threads.iter().flat_map(|thread| &thread.calls);
    calls.filter(|call| call.kind == CallKind::Memset).map(|call| call.bytes / 1000 - 1).max().unwrap()
}

#[test]
fn a_window_holds_just_its_steps_whole_and_the_job_runs_on() {
    for timing in ["cupti", "events"] {
        let sandbox =
            need!(profile(&["--skip-steps", "20", "--max-steps", "6", "--gpu-timing", timing], "45"));
        assert!(sandbox.path("finished").exists());
        assert_eq!((steps(&sandbox).len(), last_recorded_step(&sandbox)), (6, 25), "{timing}");
        for step in steps(&sandbox) {
            let compute = step["compute_ns"].as_i64().unwrap();
            assert!((compute - GPU_TIME_A_STEP).abs() < GPU_TIME_A_STEP / 50, "{timing}: {step}");
        }
        assert_eq!(sandbox.json("out/report.json")["ranks"][0]["phases"]["startup_ns"], 0);
    }
}

#[test]
fn stop_after_ends_the_job_and_succeeds() {
    let sandbox = need!(profile(&["--stop-after", "7", "--skip-steps", "2"], "10000"));
    assert!(!sandbox.path("finished").exists());
    assert_eq!((steps(&sandbox).len(), last_recorded_step(&sandbox)), (5, 6));
}

#[test]
fn a_job_that_ends_before_its_window_says_so() {
    let sandbox = need!(profile(&["--skip-steps", "500"], "4"));
    let report = sandbox.json("out/report.json");
    assert!(report["warnings"].to_string().contains("the job ended after 4 steps"), "{report}");
    assert!(report["ranks"].as_array().unwrap().iter().all(|rank| rank["steps"] == serde_json::json!([])));
}

#[test]
fn limits_that_leave_no_step_are_refused() {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    for flags in [&["--max-steps", "0"][..], &["--skip-steps", "5", "--stop-after", "5"]] {
        let output = sandbox.run(flags).args(["touch", "ran"]).output().unwrap();
        assert_eq!(output.status.code(), Some(2));
        assert!(text(&output.stderr).contains(flags[0]) && !sandbox.path("ran").exists());
    }
}
