//! Steps and evaluations are as many as the framework itself counts.

use crate::{Run, number};
use stepscope_testkit::{need, python};
use stepscope_traces::SpanKind;

fn counts_agree(name: &str, arguments: &[&str], ranks: usize) -> Option<Run> {
    let run = Run::of(&python()?, name, arguments);
    let truth = run.truth();
    assert_eq!(run.steps_of_each_rank(), vec![number(&truth["steps"]) as u64; ranks]);
    assert_eq!(run.spans(SpanKind::Eval).len(), truth["evaluations"]);
    Some(run)
}

#[test]
fn hugging_face_trainer() {
    let run = need!(counts_agree("trainer.py", &[], 1));
    assert!(number(&run.report()["ranks"][0]["phases"]["checkpoint_ns"]) > 0);
}

#[test]
fn lightning() {
    let run = need!(counts_agree("lightning_fit.py", &[], 1));
    assert!(number(&run.report()["ranks"][0]["phases"]["checkpoint_ns"]) > 0);
}

#[test]
fn a_scaler_that_skips_steps() {
    let run = need!(counts_agree("scaler.py", &[], 1));
    assert_eq!(run.spans(SpanKind::Optimizer).len(), 6);
}

fn the_early_rank_waits_for_the_late_one(way: &str) {
    let run = need!(counts_agree("sharded.py", &[way], 2));
    let (truth, report) = (run.truth(), run.report());
    let steps = crate::items(&report["ranks"][0]["steps"]);
    let waited =
        steps.iter().filter(|step| number(&step["communication_ns"]) > number(&truth["late_ns"]) / 2);
    assert!(waited.count() > steps.len() / 2, "{steps:#?}");

    let explicit = run.spans(SpanKind::Collective).into_iter().filter(|(_, span)| {
        (run.timeline.names.text(span.name), span.id, span.amount) == ("all_reduce", 2, 4000)
    });
    assert_eq!(explicit.count(), 2);
}

#[test]
fn ddp_with_zero() {
    the_early_rank_waits_for_the_late_one("zero");
}

#[test]
fn fsdp() {
    the_early_rank_waits_for_the_late_one("fsdp");
}
