//! Figures of a whole job, when its ranks were recorded for unequal times or not at all.

use crate::audit::assert_figures;
use crate::cluster::renderings;
use crate::looping::*;
use crate::scene::*;
use serde_json::{Value, json};
use stepscope_analyzer::audit::{Audit, Terms};
use stepscope_analyzer::{Diff, DiffOptions, Options, Survey};
use stepscope_traces::{Ns, ProcessId, SpanKind, ThreadId, ThreadState, Timeline};

const STEP: Ns = 50 * MS;
/// Of one step on one GPU, at $3.60 an hour.
const STEP_COST: f64 = 0.00005;

/// Steps of 50 ms from `start` on, which each end with `step(samples=8, tokens=tokens)`.
fn train(scene: &mut Scene, thread: ThreadId, start: Ns, steps: Ns, tokens: u64) {
    let [step, call] = ["step", "stepscope.step"].map(|name| scene.0.names.intern(name));
    scene.state(thread, start, ThreadState::Running);
    for end in (1..=steps).map(|step| start + step * STEP) {
        scene.span(thread, SpanKind::Range, 0, end - STEP..end).name = step;
        let span = scene.span(thread, SpanKind::Range, tokens, end..end);
        (span.name, span.amount, span.time.start) = (call, 8, instant(end) - 1);
    }
    scene.0.origin.step_on = Some("step".into());
}

fn rank(rank: u32, world_size: u32, steps: Ns, tokens: u64) -> Timeline {
    let mut scene = Scene::new(steps * STEP);
    train(&mut scene, MAIN, 0, steps, tokens);
    (scene.0.processes[0].rank, scene.0.processes[0].world_size) = (Some(rank), Some(world_size));
    scene.timeline()
}

fn of_four(ranks: &[u32], tokens: u64) -> Vec<Timeline> {
    ranks.iter().map(|&number| rank(number, 4, 20, tokens)).collect()
}

fn audit(job: &[Timeline], terms: Terms) -> Value {
    let terms = Terms { price_per_hour: Some(3.6), ..terms };
    json!(Audit::new(job.to_vec(), &Options::default(), &terms).unwrap())
}

fn diff(before: &[Timeline], after: &[Timeline], options: &DiffOptions) -> Value {
    let surveys = [before, after].map(|job| Survey::new(job.to_vec(), &Options::default()).unwrap());
    let [before, after] = surveys.each_ref().map(|survey| survey.analyze().unwrap());
    json!(Diff::new(&before, &after, options).unwrap())
}

#[test]
fn a_rank_with_fewer_steps_changes_neither_the_pace_nor_the_price_of_a_token() {
    let job = [rank(0, 2, 100, 100), rank(1, 2, 40, 100)];
    let given = Terms { tokens_per_step: Some(200.0), samples_per_step: Some(16.0), ..Terms::default() };
    let projected = |terms: &Terms| Terms { total_steps: Some(1000), ..terms.clone() };
    let runs = [(projected(&given), 2000.0), (projected(&Terms::default()), 2000.0)];
    for (terms, steps) in runs.into_iter().chain([(given, 140.0), (Terms::default(), 140.0)]) {
        let audit = audit(&job, Terms { flops_per_step: Some(2e12), peak_tflops: Some(40.0), ..terms });
        let paces =
            [("steps_per_second", 20.0), ("samples_per_second", 320.0), ("tokens_per_second", 4000.0)];
        assert_figures(&audit, &paces);
        assert_figures(&audit, &[("mfu", 0.5), ("cost", steps * STEP_COST)]);
        for bill in [&audit, &audit["steady"]] {
            let prices =
                [("cost_per_million_tokens", STEP_COST * 1e4), ("cost_per_useful_pflop", STEP_COST * 1e3)];
            assert_figures(bill, &prices);
        }
    }
}

#[test]
fn each_ranks_tokens_count_for_its_own_steps() {
    let audit = audit(&[rank(0, 2, 100, 100), rank(1, 2, 40, 1000)], Terms::default());
    assert_figures(&audit, &[("cost_per_million_tokens", 140.0 * STEP_COST / 0.05)]);
}

#[test]
fn a_missing_rank_does_not_change_the_price_of_a_token() {
    for (gpus_paid, gpus) in [(None, 3.0), (Some(4), 4.0)] {
        let audit = audit(&of_four(&[0, 1, 3], 100), Terms { gpus_paid, ..Terms::default() });
        assert_figures(
            &audit,
            &[("cost", gpus * 20.0 * STEP_COST), ("cost_per_million_tokens", STEP_COST * 1e4)],
        );
        assert!(audit["warnings"].to_string().contains("rank 2 is missing"), "{audit}");
    }
}

#[test]
fn a_missing_rank_is_no_regression_and_is_named() {
    let (full, lacking) = (of_four(&[0, 1, 2, 3], 100), of_four(&[0, 1, 3], 100));
    let mut stepless = full.clone();
    stepless[2].threads[0].spans.clear();
    for partial in [&lacking, &stepless, &of_four(&[0], 100)] {
        for (before, after) in [(&full, partial), (partial, &full)] {
            let diff = diff(before, after, &DiffOptions::default());
            assert_eq!([&diff["unit"], &diff["verdict"]], ["step", "no_change"], "{diff}");
            let warnings = diff["warnings"].to_string();
            assert!(warnings.contains("times are per step") && !warnings.contains("differs"), "{warnings}");
        }
    }
    let given = DiffOptions { tokens_per_step: Some([400.0; 2]), ..DiffOptions::default() };
    let diff = diff(&full, &lacking, &given);
    assert_eq!([&diff["unit"], &diff["verdict"]], ["token", "no_change"]);
    assert!(diff["warnings"].to_string().contains("In the run after, rank 2 is missing, of 4"), "{diff}");
}

#[test]
fn runs_that_lack_the_same_ranks_are_still_compared_by_the_token() {
    let diff = diff(&of_four(&[0], 100), &of_four(&[0], 200), &DiffOptions::default());
    assert_eq!((&diff["unit"], &diff["mean"]["change"]), (&json!("token"), &json!(-0.5)));
}

#[test]
fn every_format_adds_up_the_ranks_throughput() {
    for (ranks, words) in [
        (&[0, 1, 2, 3][..], "640 samples/s, 8000 tokens/s over 4 ranks"),
        (&[0, 1, 3], "480 samples/s, 6000 tokens/s over 3 of 4 ranks"),
    ] {
        renderings(&of_four(ranks, 100)).iter().for_each(|shown| assert!(shown.contains(words), "{shown}"));
    }
}

#[test]
fn programs_that_run_in_turn_do_not_add_up() {
    for (start, tokens) in [(0, 4000.0), (20 * STEP, 2000.0)] {
        let mut scene = Scene::new(40 * STEP);
        let other = scene.process(None);
        train(&mut scene, MAIN, 0, 20, 100);
        train(&mut scene, other, start, 20, 100);
        let report = scene.report();
        assert_eq!(list(&report["ranks"]).len(), 2);
        assert_figures(&report["throughput"], &[("tokens_per_second", tokens)]);
    }
}

#[test]
fn a_loop_that_drives_two_gpus_has_one_batch() {
    let job = Loop::of(20, |job| {
        job.span(SpanKind::Fetch, 0, MS - 3).amount = 8;
        job.launch("kernel", MS);
        job.launch("kernel", MS);
        job.host(STEP - MS + 1);
    });
    let mut scene = job.end();
    let ops = std::mem::take(&mut scene.device(ProcessId(0), 0).ops);
    for (index, op) in (0..).zip(ops) {
        scene.device(ProcessId(0), index % 2).ops.push(op);
    }
    let report = scene.report();
    assert_eq!(list(&report["ranks"]).len(), 2);
    assert_figures(&report["throughput"], &[("samples_per_second", 160.0)]);
}

#[test]
fn a_warning_says_whose_it_is_unless_it_is_everybodys() {
    let mut job: Vec<Timeline> = (0..8).map(|number| rank(number, 8, 10, 100)).collect();
    job.push(Timeline::default());
    job[8].origin.label = "task-8".into();
    let mut warn =
        |tasks: &[usize], text: &str| tasks.iter().for_each(|&it| job[it].warnings.push(text.into()));
    warn(&[0, 1, 2, 3, 4, 5, 6, 7, 8], "a task is left out");
    warn(&[1], "it is damaged");
    warn(&[2, 5, 8], "it was killed");
    [3, 4, 5, 7].into_iter().for_each(|task| warn(&[task], &format!("it breaks off after {task} s")));
    let expected = [
        "a task is left out",
        "rank 1: it is damaged",
        "ranks 2, 5, task-8: it was killed",
        "ranks 3–5, 7: it breaks off after 3 s (and 3 others alike)",
    ];
    assert_eq!(report(&job, &Options::default())["warnings"], json!(expected));
}
