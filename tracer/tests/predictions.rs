//! Planted faults on the simulated GPU, each run again with the fault fixed and timed by the job itself.
//!
//! `cargo test --test predictions -- --nocapture` prints the rows of the table in docs/findings.md.

use serde_json::Value;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use stepscope_testkit::{Sandbox, need, python, succeed};

/// Jobs that ran together would take each other's CPUs.
static ALONE: Mutex<()> = Mutex::new(());

/// Its report, and its step by its own stopwatch.
fn profile(python: &Path, arguments: &[&str]) -> (Value, f64) {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    sandbox.write("job.py", include_str!("jobs/predictions/job.py"));
    sandbox.write("spin.ptx", include_str!("jobs/pytorch/spin.ptx"));
    succeed(sandbox.run(&["--simulate-gpu"]).arg(python).arg("job.py").args(arguments));
    (sandbox.json("out/report.json"), sandbox.json("stopwatch.json").as_f64().unwrap())
}

fn finding<'r>(report: &'r Value, id: &str) -> Option<&'r Value> {
    report["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id)
}

fn advised_workers(finding: &Value) -> Option<&str> {
    let (_, advice) = finding["action"].as_str()?.split_once("num_workers=")?;
    advice.split(|c: char| !c.is_ascii_digit()).next()
}

/// The prediction's error in percent.
fn measure(python: &Path, job: &str, id: &str) -> f64 {
    let (report, before) = profile(python, &[job]);
    let found = finding(&report, id).unwrap_or_else(|| panic!("no {id} in {:#}", report["findings"]));
    let predicted = found["predicted_step_ns"].as_f64().unwrap();

    let arguments: Vec<&str> = [job, "fixed"].into_iter().chain(advised_workers(found)).collect();
    let (fixed, after) = profile(python, &arguments);
    let error = (predicted / after - 1.0) * 100.0;
    println!("| {job} | {:.1} | {:.1} | {:.1} | {error:+.1}% |", before / 1e6, predicted / 1e6, after / 1e6);
    assert!(after < before * 0.9, "the fix gains nothing: {before} ns, then {after}");
    assert_eq!(finding(&fixed, id), None);
    error
}

fn predicts(job: &str, id: &str) {
    let python = need!(python());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    // Other load may differ between the two runs. A wrong prediction is wrong both times.
    assert!((0..2).any(|_| measure(&python, job, id).abs() < 5.0), "the prediction is off by 5% or more");
}

macro_rules! suite {
    ($($job:ident: $id:literal,)*) => {
        $(#[test] fn $job() { predicts(stringify!($job), $id) })*
    };
}

suite! {
    too_few_workers: "dataloader",
    no_workers: "dataloader",
    synchronisation: "sync",
    synchronisation_before_a_loader: "sync",
    pageable_copies: "copies",
    tiny_kernels: "launch_bound",
    sleep_before_host_work: "sleep",
    checkpoints: "checkpoint",
}
