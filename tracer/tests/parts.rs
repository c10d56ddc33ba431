//! `--steps`, `--last` and `--rank`, on each command that takes them.

use serde_json::{Value, json};
use stepscope_testkit::{Sandbox, succeed, text};

const STEPS: i64 = 20;
const SECOND: i64 = 1_000_000_000;

/// In each step of a second, a rank computes for 10 ms times the step's index, plus 100 ms times one more than its number.
fn computing(rank: i64, step: i64) -> i64 {
    (10 * step + 100 * (rank + 1)) * 1_000_000
}

fn job() -> Sandbox {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    for rank in 0..2 {
        let step = |n: i64| {
            let (at, id) = (1_000_000 * (n + 1), n + 1);
            [
                json!({"ph": "X", "cat": "user_annotation", "name": format!("ProfilerStep#{n}"), "pid": 9, "tid": 9, "ts": at, "dur": 1_000_000}),
                json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "ts": at + 10, "dur": 5, "args": {"correlation": id}}),
                json!({"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": at + 20, "dur": computing(rank, n) / 1000, "args": {"correlation": id, "device": 0, "stream": 7}}),
            ]
        };
        let events = Vec::from_iter((0..STEPS).flat_map(step));
        let trace = json!({"distributedInfo": {"rank": rank, "world_size": 2}, "traceEvents": events});
        sandbox.write(&format!("job/{rank}.json"), trace.to_string());
    }
    sandbox
}

fn printed(sandbox: &Sandbox, arguments: &str) -> String {
    text(&succeed(&mut sandbox.stepscope(&Vec::from_iter(arguments.split(' ')))).stdout)
}

fn parsed(sandbox: &Sandbox, arguments: &str) -> Value {
    serde_json::from_str(&printed(sandbox, arguments)).unwrap()
}

#[test]
fn a_report_has_only_the_steps_asked_for_under_their_own_indices() {
    let sandbox = job();
    for (flags, wanted) in [("--steps 5..8", 5..8), ("--steps 17..", 17..20), ("--last 3.5s", 16..20)] {
        let report = parsed(&sandbox, &format!("report job --json {flags}"));
        for (rank, found) in (0..2).map(|rank| (rank, &report["ranks"][rank as usize])) {
            let indices =
                found["steps"].as_array().unwrap().iter().map(|step| step["index"].as_i64().unwrap());
            assert_eq!(Vec::from_iter(indices), Vec::from_iter(wanted.clone()), "{flags}");
            assert_eq!(
                found["summary"]["compute_ns"],
                wanted.clone().map(|step| computing(rank, step)).sum::<i64>()
            );
        }
    }
    let shown = printed(&sandbox, "report job --rank 1 --steps 5..8");
    assert!(shown.contains("rank 1: mean of 3 steps") && shown.contains("260 ms"), "{shown}");
}

#[test]
fn an_audit_a_diff_and_an_export_cover_only_that_part() {
    let sandbox = job();
    let audit = parsed(&sandbox, "audit job --json --steps 5..8 --rank 1");
    let seconds = |field: &str| (audit["steady"][field].as_f64().unwrap() * 3.6e6).round() / 1000.0;
    assert_eq!((seconds("gpu_hours"), seconds("useful_gpu_hours")), (3.0, 0.78));

    let diff = parsed(&sandbox, "diff job job --json --steps 5..8 --rank 0");
    assert_eq!(
        (&diff["before"]["steps"], diff["mean"]["after_ns"].as_f64()),
        (&json!(3), Some(SECOND as f64))
    );
    assert_eq!(diff["owners"][0]["before_ns"], computing(0, 6) as f64);

    assert_eq!(printed(&sandbox, "export job --format csv --steps 5..8 --rank 1").lines().count(), 1 + 3);
    let events = printed(&sandbox, "export job --format csv --table events --last 1.5s");
    assert_eq!(events.lines().filter(|line| line.contains("gemm")).count(), 2 * 2, "{events}");
}

#[test]
fn a_part_that_is_not_there_is_an_error_that_says_what_is() {
    let sandbox = job();
    for (arguments, expected) in [
        (&["report", "job", "--steps", "30..40"][..], "the job has 20"),
        (&["audit", "job", "--rank", "2"], "no rank 2: it has ranks 0"),
        (&["report", "job", "--steps", "-5.."], "--last takes"),
        (&["report", "job", "--last", "soon"], "--last"),
        (&["report", "job", "--last", "1m", "--steps", "1.."], "cannot be used with"),
    ] {
        let output = sandbox.stepscope(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(2), "{arguments:?}");
        assert!(text(&output.stderr).contains(expected), "{}", text(&output.stderr));
    }
}
