//! `--skip-steps`, `--max-steps` and `--stop-after`.

use serde_json::Value;
use stepscope_testkit::{Sandbox, need, python, succeed, text, torch_cuda};
use stepscope_traces::{CallKind, recording};

const GPU_TIME_A_STEP: i64 = 80_000_000;

fn profile(flags: &[&str], job: &[&str]) -> Option<Sandbox> {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    sandbox.write("job.py", include_str!("jobs/window/job.py"));
    sandbox.write("unmarked.py", include_str!("jobs/window/unmarked.py"));
    sandbox.write("spin.ptx", include_str!("jobs/pytorch/spin.ptx"));
    succeed(sandbox.run(&[&["--simulate-gpu"], flags].concat()).arg(python()?).args(job));
    Some(sandbox)
}

#[track_caller]
fn assert_each_computes(steps: &[Value], wanted: i64) {
    for step in steps {
        assert!((step["compute_ns"].as_i64().unwrap() - wanted).abs() < wanted / 50, "{step}");
    }
}

fn steps(sandbox: &Sandbox) -> Vec<Value> {
    let report = sandbox.report();
    assert_eq!(report["complete"], true);
    report["ranks"][0]["steps"].as_array().unwrap().clone()
}

/// Counted from zero, by the job's own marks.
fn last_recorded_step(sandbox: &Sandbox) -> u64 {
    let file = sandbox.path("out").join(recording::FILE_NAME);
    let timeline = stepscope_traces::Trace::open(&file, &|_| {}).unwrap().into_timeline();
    let calls = timeline.threads.iter().flat_map(|thread| &thread.calls);
    calls.filter(|call| call.kind == CallKind::Memset).map(|call| call.bytes / 1000 - 1).max().unwrap()
}

#[test]
fn a_window_holds_just_its_steps_whole_and_the_job_runs_on() {
    for timing in ["cupti", "events"] {
        let sandbox = need!(profile(
            &["--skip-steps", "20", "--max-steps", "6", "--gpu-timing", timing],
            &["job.py", "45", "1"]
        ));
        assert!(sandbox.path("finished").exists());
        assert_eq!((steps(&sandbox).len(), last_recorded_step(&sandbox)), (6, 25), "{timing}");
        assert_each_computes(&steps(&sandbox), GPU_TIME_A_STEP);
        assert_eq!(sandbox.json("out/report.json")["ranks"][0]["phases"]["startup_ns"], 0);
    }
}

#[test]
fn stop_after_ends_the_job_and_succeeds() {
    let sandbox = need!(profile(&["--stop-after", "7", "--skip-steps", "2"], &["job.py", "10000", "1"]));
    assert!(!sandbox.path("finished").exists());
    assert_eq!((steps(&sandbox).len(), last_recorded_step(&sandbox)), (5, 6));
}

#[test]
fn stop_after_waits_for_a_device_that_is_seconds_behind() {
    for timing in ["cupti", "events"] {
        let flags = ["--skip-steps", "20", "--stop-after", "30", "--gpu-timing", timing];
        let sandbox = need!(profile(&flags, &["job.py", "10000", "40"]));
        assert_eq!((steps(&sandbox).len(), last_recorded_step(&sandbox)), (10, 29), "{timing}");
        assert_each_computes(&steps(&sandbox), GPU_TIME_A_STEP);
    }
}

#[test]
fn inferred_steps_are_counted_while_the_job_runs() {
    for (flags, count, last) in [
        (&["--stop-after", "12"][..], 12, 11),
        (&["--skip-steps", "150", "--max-steps", "10", "--stop-after", "230"], 10, 159),
    ] {
        let sandbox = need!(profile(flags, &["unmarked.py", "100000"]));
        assert!(!sandbox.path("finished").exists());
        assert_eq!((steps(&sandbox).len(), last_recorded_step(&sandbox)), (count, last), "{flags:?}");
        assert_each_computes(&steps(&sandbox), GPU_TIME_A_STEP / 4);
    }
}

#[test]
fn replays_of_a_graph_are_counted_and_its_capture_is_not() {
    let (cuda, sandbox) = (need!(torch_cuda()), Sandbox::new(env!("CARGO_BIN_EXE_stepscope")));
    sandbox.write("graph.py", include_str!("jobs/window/graph.py"));
    succeed(cuda.run(&sandbox, &["--stop-after", "50"]).arg("graph.py"));
    let steps = steps(&sandbox);
    assert_eq!((steps.len(), &steps[2]["warmup"], &steps[10]["warmup"]), (50, &true.into(), &false.into()));
    assert_each_computes(&steps[3..], GPU_TIME_A_STEP / 4);
}

#[test]
fn a_job_that_ends_before_its_window_says_so() {
    let sandbox = need!(profile(&["--skip-steps", "500"], &["job.py", "4", "1"]));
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
