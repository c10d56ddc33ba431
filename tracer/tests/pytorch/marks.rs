//! The hook's marks, against what the jobs say of themselves.

use crate::{Run, items, number, old_pytorch};
use std::collections::HashSet;
use std::path::Path;
use stepscope_testkit::{need, python};
use stepscope_traces::{Span, SpanKind, Timestamp};

fn instant(value: &serde_json::Value) -> Timestamp {
    Timestamp::from_ns(number(value))
}

fn a_planted_stall_is_measured(python: &Path, arguments: [&str; 3]) {
    let run = Run::of(python, "stall.py", &arguments);
    let (report, stopwatch) = (run.report(), run.truth());
    assert_eq!(run.steps_of_each_rank(), [items(&stopwatch).len() as u64]);
    assert_eq!(report["ranks"][0]["step_source"], "optimizer");
    assert_eq!(report["sources"]["python"]["state"], "on");

    let steps = items(&report["ranks"][0]["steps"]).iter().zip(items(&stopwatch));
    let (mut wall, mut error, mut waited) = (0, 0, 0);
    for (step, wait) in steps.filter(|(step, _)| step["warmup"] == false) {
        wall += number(&step["wall_ns"]);
        waited += number(wait);
        error += (step["waiting"]["dataloader"].as_i64().unwrap_or(0) - number(wait)).abs();
    }
    assert!(waited > wall / 10, "the stall took only {waited} of {wall} ns");
    assert!(error * 100 <= wall * 3, "off by {error} ns in {wall}");
}

#[test]
fn a_stall_without_workers() {
    a_planted_stall_is_measured(&need!(python()), ["0", "none", "1"]);
}

#[test]
fn a_stall_in_forked_workers() {
    a_planted_stall_is_measured(&need!(python()), ["2", "fork", "1"]);
}

#[test]
fn a_stall_in_spawned_workers_with_gradient_accumulation() {
    a_planted_stall_is_measured(&need!(python()), ["2", "spawn", "3"]);
}

#[test]
fn a_stall_without_workers_with_gradient_accumulation() {
    a_planted_stall_is_measured(&need!(python()), ["0", "none", "2"]);
}

#[test]
fn a_stall_in_an_old_pytorch() {
    a_planted_stall_is_measured(&need!(old_pytorch()), ["2", "fork", "2"]);
}

#[test]
fn no_step_is_lost_where_one_optimizer_follows_another() {
    for way in ["at_the_address_of_an_earlier_one", "anew_for_each_step", "in_pairs_without_a_loader"] {
        let run = Run::of(&need!(python()), "sweep.py", &[way]);
        assert_eq!(run.steps_of_each_rank(), [number(&run.truth()["steps"]) as u64], "{way}");
    }
}

#[test]
fn each_batch_leads_to_its_producer_and_its_pinning() {
    for python in [need!(python()), need!(old_pytorch())] {
        let run = Run::of(&python, "loaders.py", &[]);
        let truth = run.truth();
        let mut fetches = run.spans(SpanKind::Fetch);
        fetches.retain(|(_, fetch)| fetch.id != 0);
        assert_eq!(fetches.len(), items(&truth).len());
        assert_eq!(fetches.iter().map(|(_, fetch)| fetch.id).collect::<HashSet<_>>().len(), fetches.len());

        for ((_, fetch), batch) in fetches.iter().zip(items(&truth)) {
            let of_batch =
                |kind| run.spans(kind).into_iter().filter(|(_, span)| span.id == fetch.id).collect();
            let (made, pinned): (Vec<_>, Vec<_>) = (of_batch(SpanKind::Produce), of_batch(SpanKind::Pin));
            let [(producer, made)] = made[..] else { panic!("{} producers of {batch}", made.len()) };
            assert_eq!(run.timeline.process(producer.process).pid, batch["pid"]);
            assert!(made.time.contains(instant(&batch["made"])), "{batch}");
            let pinned_then = pinned.iter().map(|(_, pin)| pin.time.contains(instant(&batch["pinned"])));
            assert!(pinned_then.eq(batch.get("pinned").map(|_| true)), "{batch}");
            let samples = if batch["sized"] == true { number(&batch["samples"]) } else { 0 };
            assert_eq!(fetch.amount as i64, samples, "{batch}");
        }
    }
}

#[test]
fn evaluations_and_checkpoints_are_told_from_their_lookalikes() {
    let run = Run::of(&need!(python()), "phases.py", &[]);
    let truth = run.truth();
    let instants = |name: &str| items(&truth[name]).iter().map(instant).collect::<Vec<_>>();
    let holding = |kind, name| {
        let holds = |span: &Span| instants(name).iter().any(|&at| span.time.contains(at));
        run.spans(kind).into_iter().map(|(_, span)| span).filter(holds).collect::<Vec<_>>()
    };
    let (evaluations, saves) = (holding(SpanKind::Eval, "eval"), holding(SpanKind::Checkpoint, "checkpoint"));
    assert_eq!(evaluations.len(), instants("eval").len());
    assert_eq!((saves.len(), run.spans(SpanKind::Checkpoint).len()), (4, 4));
    for span in evaluations.iter().chain(&saves) {
        assert!(!instants("training").iter().any(|&at| span.time.contains(at)), "{span:?} holds a step");
        assert!(run.spans(SpanKind::Backward).iter().all(|(_, other)| !span.time.encloses(other.time)));
    }
    // The passes of the teacher, and of the model that labels its own batch, add nothing.
    let evaluating: i64 = evaluations.iter().map(|span| span.time.len()).sum();
    assert_eq!(run.report()["ranks"][0]["phases"]["eval_ns"], evaluating);
    let saved = std::fs::metadata(run.sandbox.path("model.pt")).unwrap().len();
    assert_eq!(run.spans(SpanKind::Checkpoint)[0].1.amount, saved);

    let around = |kind, name| {
        let found = run.spans(kind).into_iter().find(|(_, span)| span.time.contains(instants(name)[0]));
        run.timeline.names.text(found.unwrap().1.name)
    };
    assert_eq!(around(SpanKind::Gc, "gc"), "garbage collection");
    assert_eq!(around(SpanKind::Range, "range"), "my range");
}

#[test]
fn a_backward_pass_has_its_call_site_and_none_of_the_hooks_frames() {
    let run = Run::of(&need!(python()), "scaler.py", &[]);
    let source = std::fs::read_to_string(crate::job("scaler.py")).unwrap();
    let line = source.lines().position(|line| line.contains(".backward()")).unwrap() as u32 + 1;
    let spans = run.spans(SpanKind::Backward);
    assert_eq!(spans.len() as u64, run.truth()["steps"]);
    for (_, span) in spans {
        let frames = run.timeline.stacks.outermost_first(span.stack);
        let names: Vec<_> = frames.iter().map(|frame| run.timeline.names.text(frame.function)).collect();
        assert_eq!((&names[..], frames[0].line), (&["<module>", "Tensor.backward", "backward"][..], line));
    }
}

#[test]
fn jax_compilations_are_marked() {
    let run = Run::of(&need!(python()), "jax_compile.py", &[]);
    let (truth, spans) = (run.truth(), run.spans(SpanKind::Compile));
    assert_eq!(items(&truth).len(), 2);
    assert!(items(&truth).iter().all(|at| spans.iter().any(|(_, span)| span.time.contains(instant(at)))));
    let backend =
        spans.iter().filter(|(_, span)| run.timeline.names.text(span.name) == "jax backend_compile");
    assert_eq!(backend.count(), 2);
}
