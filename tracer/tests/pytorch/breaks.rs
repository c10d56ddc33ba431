//! Evaluations, checkpoints and pauses, against the job's own stopwatch.

use crate::{Run, items, job, number, sandbox};
use serde_json::Value;
use stepscope_testkit::{Disturbance, need, python, succeed, text};
use stepscope_traces::SpanKind;

/// A step of `breaks.py` sleeps for this long.
const STEP_NS: i64 = 40_000_000;

#[track_caller]
fn assert_near(what: &str, found: i64, truth: i64, share: f64) {
    assert!((found - truth).abs() as f64 <= share * truth as f64, "{what}: {found} ns, not {truth}");
}

fn findings(report: &Value) -> Vec<&str> {
    items(&report["findings"]).iter().map(|finding| finding["id"].as_str().unwrap()).collect()
}

fn longest_step(report: &Value) -> i64 {
    items(&report["ranks"][0]["steps"]).iter().map(|step| number(&step["wall_ns"])).max().unwrap()
}

/// The steps must be exact, and each phase within 5% of the job's figure, or absent where it has none.
fn phases_agree(way: &str) -> Option<(Value, Disturbance)> {
    let python = python()?;
    let (run, disturbance) = Disturbance::during(|| Run::of(&python, "breaks.py", &[way]));
    let (report, truth) = (run.report(), run.truth());
    assert_eq!(run.steps_of_each_rank(), [number(&truth["steps"]) as u64]);
    let phases = ["eval_ns", "checkpoint_ns", "paused_ns"].map(|phase| {
        (phase, number(&report["ranks"][0]["phases"][phase]), truth[phase].as_i64().unwrap_or(0))
    });
    phases.iter().for_each(|(phase, found, truth)| assert_eq!(*found > 0, *truth > 0, "{phase}: {found}"));
    disturbance
        .judge(|| phases.iter().for_each(|&(phase, found, truth)| assert_near(phase, found, truth, 0.05)));
    Some((report, disturbance))
}

#[test]
fn a_loop_without_a_loader_that_evaluates_first_and_saves_several_files() {
    let (report, _) = need!(phases_agree("without_a_loader"));
    assert!(report["findings"].to_string().contains("stops for 3 checkpoints"), "{:#}", report["findings"]);
}

#[test]
fn the_write_after_a_save_into_memory_counts_and_a_model_loaded_in_eval_mode_does_not() {
    let (report, _) = need!(phases_agree("saving_through_memory"));
    assert_eq!(findings(&report).iter().filter(|&&id| id == "checkpoint").count(), 1);
}

#[test]
fn an_evaluation_without_eval_mode_is_told_from_a_teacher() {
    need!(phases_agree("without_eval_mode"));
}

#[test]
fn the_time_of_rollouts_goes_to_the_environments_line() {
    let (report, _) = need!(phases_agree("with_rollouts"));
    let source = std::fs::read_to_string(job("breaks.py")).unwrap();
    let line = source.lines().position(|line| line.contains("the environment's line")).unwrap() + 1;
    assert!(!findings(&report).contains(&"eval"));
    // What a run pays once, such as a slow import, is no part of the steps.
    let first = items(&report["findings"]).iter().find(|it| it["once"] == false).unwrap().to_string();
    assert!(first.contains(&format!("environment (breaks.py:{line})")), "{first}");
}

#[test]
fn a_stop_a_suspension_and_a_debugger_are_pauses_in_no_step() {
    for way in ["stopped", "suspended_with_stepscope", "in_a_debugger"] {
        let (report, disturbance) = need!(phases_agree(way));
        disturbance
            .judge(|| assert!(longest_step(&report) < 4 * STEP_NS, "{way}: {}", longest_step(&report)));
    }
}

#[test]
fn a_notebook_is_paused_between_its_cells() {
    let python = need!(python());
    let (run, disturbance) = Disturbance::during(|| Run::of(&python, "notebook.py", &[]));
    let (report, truth) = (run.report(), run.truth());
    assert_eq!(run.steps_of_each_rank(), [number(&truth["steps"]) as u64]);
    // The kernel also waits for its first cell.
    assert!(number(&report["ranks"][0]["phases"]["paused_ns"]) > number(&truth["thinking_ns"]) / 100 * 95);
    let steps = number(&truth["steps"]) * STEP_NS;
    disturbance.judge(|| assert_near("steps", number(&report["ranks"][0]["phases"]["steps_ns"]), steps, 0.1));
}

#[test]
fn ranks_that_load_the_same_batches_count_them_once_unless_they_are_data_parallel() {
    for (way, samples) in [("tensor_parallel", 4.0), ("own_files", 8.0), ("benchmark", 8.0)] {
        let report = Run::of(&need!(python()), "same_batches.py", &[way]).report();
        let per_second = report["throughput"]["samples_per_second"].as_f64().unwrap();
        let per_step = per_second * number(&report["mean_step_ns"]) as f64 / 1e9;
        assert!((per_step / samples - 1.0).abs() < 0.01, "{way}: {per_step} samples a step");
    }
}

#[test]
fn orbax_saves_only_when_its_manager_does() {
    let run = Run::of(&need!(python()), "orbax_save.py", &[]);
    let mut saves = run.spans(SpanKind::Checkpoint);
    saves.retain(|(_, span)| run.timeline.names.text(span.name).ends_with(".save"));
    let truth = run.truth();
    assert_eq!((saves.len(), items(&truth).len()), (3, 3));
    for ((_, save), call) in saves.iter().zip(items(&truth)) {
        assert!(
            number(&call[0]) <= save.time.start.ns() && save.time.end.ns() <= number(&call[1]),
            "{save:?}"
        );
    }
}

/// The shape of Megatron's pipeline stages, and of a saver that waits for the rank that writes.
#[test]
fn megatrons_own_backward_call_and_saver_are_marked() {
    let (python, sandbox) = (need!(python()), sandbox());
    let schedules = "import torch
def custom_backward(output, gradient):
    engine = torch.autograd.Variable._execution_engine
    engine.run_backward((output,), (gradient,), False, False, (), allow_unreachable=True, accumulate_grad=True)";
    sandbox.write("megatron/core/pipeline_parallel/schedules.py", schedules);
    sandbox
        .write("megatron/training/checkpointing.py", "import time\ndef save_checkpoint(): time.sleep(0.2)");
    let script = "import torch
from megatron.core.pipeline_parallel.schedules import custom_backward
from megatron.training.checkpointing import save_checkpoint
weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for step in range(6):
    custom_backward(weight * 2, torch.ones(1))
    optimizer.step()
    if step == 2:
        save_checkpoint()";
    succeed(sandbox.run(&[]).arg(python).args(["-c", script]));
    let rank = &sandbox.report()["ranks"][0];
    assert_eq!(items(&rank["steps"]).len(), 6);
    assert!(number(&rank["phases"]["checkpoint_ns"]) >= 200_000_000, "{}", rank["phases"]);
}

/// Inductor starts its workers with `sys.path` for their `PYTHONPATH`.
#[test]
fn compiling_is_named_and_is_no_evaluation_and_the_compilers_workers_earn_no_warning() {
    let (python, sandbox) = (need!(python()), sandbox());
    let script = "import os, subprocess, sys, time, torch
def slow_backend(graph, inputs):
    environment = {**os.environ, 'PYTHONPATH': os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, '-c', 'import time, torch; time.sleep(2)'], env=environment, check=True)
    return graph.forward
layer = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
model = torch.compile(layer, backend=slow_backend)
model.eval()
with torch.no_grad():
    model(torch.ones(4))
model.train()
for _ in range(5):
    layer(torch.ones(4)).sum().backward()
    optimizer.step()";
    let output = succeed(sandbox.run(&[]).arg(python).args(["-c", script]));
    let (report, told) = (sandbox.report(), text(&output.stderr));
    assert!(!told.contains("PYTHONPATH") && told.contains("compiling"), "{told}");
    assert!(number(&report["ranks"][0]["phases"]["eval_ns"]) < 1_000_000_000, "{told}");
}
