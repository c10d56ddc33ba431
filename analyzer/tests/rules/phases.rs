//! What is evaluation, checkpoint or pause, in loops whose times are worked out by hand.

use crate::looping::*;
use crate::scene::*;
use serde_json::Value;
use stepscope_traces::ThreadState::*;
use stepscope_traces::{Ns, SpanKind};

const LOOP: (&str, &str, u32) = ("main", "train.py", 1);
const FORWARD: (&str, &str, u32) = ("Net.forward", "train.py", 2);

/// Steps of 20 ms, which the optimizer ends.
fn train(job: &mut Loop, steps: usize) {
    let stack = job.scene.stack(&[LOOP]);
    for _ in 0..steps {
        job.scene.sample(MAIN, job.now + MS, &[LOOP, FORWARD], true);
        job.compute(20 * MS - 3);
        job.span(SpanKind::Backward, 0, 1).stack = stack;
        job.span(SpanKind::Optimizer, 1, 1).stack = stack;
    }
}

/// Spends `time` with this stack, which is sampled every 10 ms.
fn spend(job: &mut Loop, time: Ns, stack: &[(&str, &str, u32)], doing: impl Fn(&mut Loop, Ns)) {
    (5 * MS..time).step_by(10_000).for_each(|at| job.scene.sample(MAIN, job.now + at, stack, true));
    doing(job, time);
}

fn computing(job: &mut Loop, time: Ns) {
    job.compute(time - 1);
}

fn sleeping(job: &mut Loop, time: Ns) {
    job.blocked(Sleep, time);
}

/// A pass without gradients, as the last release marked it.
fn pass(job: &mut Loop, inside: impl FnOnce(&mut Loop)) {
    let start = job.now;
    inside(job);
    job.scene.span(MAIN, SpanKind::Eval, 0, start..job.now);
}

fn milliseconds(report: &Value, phase: &str) -> Ns {
    (ns(&report["ranks"][0]["phases"][phase]) + 500_000) / 1_000_000
}

fn finding<'r>(report: &'r Value, id: &str) -> Option<&'r Value> {
    list(&report["findings"]).iter().find(|finding| finding["id"] == id)
}

/// Four times a pass of 200 ms and then ten steps.
fn passes_first(stack: &[(&str, &str, u32)], doing: fn(&mut Loop, Ns)) -> Value {
    let mut job = Loop::new();
    for _ in 0..4 {
        pass(&mut job, |job| spend(job, 200 * MS, stack, doing));
        train(&mut job, 10);
    }
    job.end().report()
}

#[test]
fn passes_that_come_first_are_told_by_their_names() {
    let report = passes_first(&[LOOP, ("estimate_loss", "train.py", 3), FORWARD], computing);
    assert_eq!(milliseconds(&report, "eval_ns"), 800);
    assert!(finding(&report, "eval").unwrap()["predicted_step_ns"].is_i64());
    for name in ["PPO.collect_rollouts", "_generate_completions"] {
        let report = passes_first(&[LOOP, (name, "rl.py", 3), FORWARD], computing);
        assert_eq!((milliseconds(&report, "eval_ns"), finding(&report, "eval")), (0, None), "{name}");
    }
}

#[test]
fn passes_that_run_an_environment_are_the_steps_input() {
    let report = passes_first(&[LOOP, ("Maze.step", "maze.py", 9)], sleeping);
    assert_eq!(milliseconds(&report, "eval_ns"), 0);
    assert!(report["findings"][0].to_string().contains("maze.py:9"), "{:#}", report["findings"]);
}

#[test]
fn passes_that_could_be_either_are_called_so_and_get_no_prediction() {
    let report = passes_first(&[LOOP, FORWARD], computing);
    let finding = finding(&report, "eval").unwrap();
    assert!(finding["title"].as_str().unwrap().starts_with("Passes without gradients"), "{finding:#}");
    assert!(finding["evidence"].as_str().unwrap().contains("Net.forward (train.py:2)"), "{finding:#}");
    assert!(finding["predicted_step_ns"].is_null() && finding["saved_ns"].is_null(), "{finding:#}");
}

#[test]
fn a_pass_in_every_step_is_part_of_it() {
    let mut job = Loop::new();
    for _ in 0..20 {
        pass(&mut job, |job| spend(job, 30 * MS, &[LOOP, FORWARD], computing));
        train(&mut job, 1);
    }
    let report = job.end().report();
    assert_eq!((milliseconds(&report, "eval_ns"), ns(&report["mean_step_ns"]) / 1_000_000), (0, 50));
}

#[test]
fn eval_mode_during_set_up_counts_only_once_a_compiled_model_runs() {
    let mut job = Loop::new();
    pass(&mut job, |job| spend(job, 3000 * MS, &[LOOP, ("tokenise", "data.py", 4)], sleeping));
    train(&mut job, 10);
    assert_eq!(milliseconds(&job.end().report(), "eval_ns"), 0);

    let mut job = Loop::new();
    pass(&mut job, |job| {
        job.span(SpanKind::Compile, 0, 8000 * MS);
        spend(job, 200 * MS, &[LOOP, FORWARD], computing);
    });
    train(&mut job, 10);
    let scene = job.end();
    assert_eq!(["startup_ns", "eval_ns"].map(|phase| milliseconds(&scene.report(), phase)), [8000, 200]);
    assert!(scene.text(false).contains("8.00 s of it compiling"), "{}", scene.text(false));
}

#[test]
fn a_checkpoint_has_its_files_and_the_write_after_them_but_not_the_next_steps_input() {
    let mut job = Loop::new();
    for step in 1..=45 {
        job.host(30 * MS);
        train(&mut job, 1);
        for _ in 0..if step % 10 == 0 { 3 } else { 0 } {
            job.span(SpanKind::Checkpoint, 0, 20 * MS).amount = 1_000_000;
            job.blocked(Storage, 80 * MS);
        }
    }
    let report = job.end().report();
    assert_eq!(milliseconds(&report, "checkpoint_ns"), 4 * 300);
    let evidence = finding(&report, "checkpoint").unwrap()["evidence"].to_string();
    assert!(
        ["4 checkpoints", "300 ms at a time", "3.00 MB"].iter().all(|it| evidence.contains(it)),
        "{evidence}"
    );
}

#[test]
fn a_save_during_set_up_does_not_take_the_rest_of_it() {
    let mut job = Loop::new();
    for _ in 0..2 {
        job.span(SpanKind::Checkpoint, 0, 20 * MS);
        job.host(5000 * MS);
    }
    train(&mut job, 10);
    assert_eq!(milliseconds(&job.end().report(), "checkpoint_ns"), 40);
}

#[test]
fn a_stop_has_the_edges_of_the_threads_own_silence_and_earns_no_advice() {
    let mut job = Loop::new();
    train(&mut job, 20);
    let start = job.now;
    job.blocked(Blocked, 5000 * MS);
    job.scene.span(MAIN, SpanKind::Stopped, 0, start - 90 * MS..job.now + 70 * MS);
    train(&mut job, 20);
    let report = job.end().report();
    assert_eq!((milliseconds(&report, "paused_ns"), ns(&report["mean_step_ns"]) / 1_000_000), (5000, 20));
    assert_eq!(list(&report["findings"]), [Value::Null; 0]);
}

#[test]
fn a_job_that_worked_on_while_only_stepscope_stood_still_did_not_pause() {
    let mut job = Loop::new();
    train(&mut job, 100);
    job.scene.span(MAIN, SpanKind::Stopped, 0, 500 * MS..1500 * MS);
    assert_eq!(milliseconds(&job.end().report(), "paused_ns"), 0);
}

#[test]
fn a_model_of_plain_functions_is_evaluated_where_the_name_says_so() {
    for (name, evaluating) in [("estimate_loss", 600), ("update_statistics", 0)] {
        let mut job = Loop::new();
        for _ in 0..3 {
            train(&mut job, 10);
            let start = job.now;
            spend(&mut job, 200 * MS, &[LOOP, (name, "train.py", 3)], computing);
            job.scene.span(MAIN, SpanKind::NoGrad, 1, start..job.now);
        }
        train(&mut job, 10);
        assert_eq!(milliseconds(&job.end().report(), "eval_ns"), evaluating, "{name}");
    }
}
