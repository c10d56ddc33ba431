//! A PyTorch job on the simulated GPU, from `stepscope run` to the report, against the simulator's log.

use serde_json::{Value, json};
use stepscope_testkit::{Sandbox, need, python, succeed};

const STALL_NS: i64 = 60_000_000;
const OWNERS: [&str; 3] = ["compute_ns", "communication_ns", "copy_ns"];

fn number(value: &Value, field: &str) -> i64 {
    value[field].as_i64().unwrap_or(0)
}

fn owner(operation: &Value) -> &'static str {
    match operation["name"].as_str().unwrap() {
        "gemm" => "compute_ns",
        "HtoD" => "copy_ns",
        _ => "communication_ns",
    }
}

/// The job has one stream, so its operations never overlap.
fn true_time(log: &[Value], step: &Value, field: &str) -> i64 {
    let (start, end) = (number(step, "start_ns"), number(step, "start_ns") + number(step, "wall_ns"));
    let clipped = |op: &Value| (number(op, "end_ns").min(end) - number(op, "start_ns").max(start)).max(0);
    log.iter().filter(|&operation| owner(operation) == field).map(clipped).sum()
}

/// Runs the job, checks its counts and owners, and gives its steps.
fn checked_steps(timing: &str, host: &str) -> Option<Vec<Value>> {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    let script = sandbox.write("train.py", include_str!("train.py"));
    let mut run = sandbox.run(&["--simulate-gpu", "--gpu-timing", timing]);
    succeed(run.arg(python()?).arg(script).args([&(STALL_NS as f64 / 1e9).to_string(), host]));

    let files = sandbox.path("out/simulator").read_dir().unwrap().map(|file| file.unwrap().path());
    let logs = files.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    let log: String = logs.map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let log: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();

    let report = sandbox.json("out/report.json");
    let [rank] = &report["ranks"].as_array().unwrap()[..] else { panic!("not one rank") };
    assert_eq!(report["sources"]["gpu"]["method"], timing);
    assert_eq!(rank["counts"], json!({"launches": 132, "kernels": 132, "copies": 12, "lost": 0}));
    assert_eq!(rank["linked_fraction"], 1.0);
    let steps = rank["steps"].as_array().unwrap().clone();
    assert_eq!(steps.len(), 12);

    let wall: i64 = steps.iter().map(|step| number(step, "wall_ns")).sum();
    let reported = |field| steps.iter().map(|step| number(step, field)).sum::<i64>();
    let truth =
        OWNERS.map(|field| (field, steps.iter().map(|step| true_time(&log, step, field)).sum::<i64>()));
    let idle = wall - truth.iter().map(|(_, time)| time).sum::<i64>();
    for (field, time) in truth.into_iter().chain([("waiting_ns", idle), ("unknown_ns", 0)]) {
        let error = (reported(field) - time) as f64 / wall as f64;
        println!("{timing}, {host}: {field} is off by {:.4}% of a step", error * 100.0);
        assert!(error.abs() < 0.02, "{field}: {} reported, {time} true, of {wall}", reported(field));
    }
    assert!(truth[0].1 > 1_700_000_000, "the steps hold the job's kernels");
    Some(steps)
}

fn a_stall_is_blamed_only_where_the_device_waits(timing: &str) {
    for step in need!(checked_steps(timing, "wait")) {
        assert!(number(&step["waiting"], "dataloader") > STALL_NS * 95 / 100, "{step}");
    }
    // Running ahead, the host fetches each batch after the first while the device still has work.
    for step in &need!(checked_steps(timing, "ahead"))[2..] {
        assert!(number(&step["waiting"], "dataloader") < number(step, "wall_ns") / 100, "{step}");
    }
}

#[test]
fn timed_by_cupti() {
    a_stall_is_blamed_only_where_the_device_waits("cupti");
}

#[test]
fn timed_by_events() {
    a_stall_is_blamed_only_where_the_device_waits("events");
}
