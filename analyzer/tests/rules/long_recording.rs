//! A recording long enough to be worked on by several threads, with more call sites than a short segment can name.

use serde_json::{Value, json};
use std::io::sink;
use stepscope_analyzer::{Options, Survey};
use stepscope_traces::Timeline;
use stepscope_traces::recording::{Job, Sink, Writer, event};
use stepscope_traces::*;

const STEPS: Ns = 10;
const LAUNCHES: Ns = 10_000;
/// Each launch: the host computes and calls, the kernel starts, and it runs.
const HOST: Ns = 7000;
const GAP: Ns = 1000;
const KERNEL: Ns = 2000;
const STEP: Ns = LAUNCHES * (HOST + GAP + KERNEL);

fn launch_bound() -> Timeline {
    let mut writer = Writer::new(tempfile::NamedTempFile::new().unwrap(), Job::default());
    let (name, step) = (writer.text("gemm"), writer.text("train step"));
    let stacks: Vec<u32> = (1..=LAUNCHES as u32)
        .map(|line| writer.frame(0, FrameKind::Python, "forward", "model.py", line))
        .collect();
    writer.event(event::State { state: ThreadState::Running, ..Default::default() }.into());
    for (correlation, &stack) in (1..).zip(stacks.iter().cycle().take((STEPS * LAUNCHES) as usize)) {
        let queued = Ns::from(correlation) * (HOST + GAP + KERNEL) - GAP - KERNEL;
        let call = event::Call { kind: CallKind::Launch, stack, correlation, ..Default::default() };
        writer.event(event::Call { start: queued - 500, duration: 500, ..call }.into());
        let op = event::DeviceOp { name, correlation, count: 1, ..Default::default() };
        writer.event(event::DeviceOp { start: queued + GAP, duration: KERNEL as u64, ..op }.into());
    }
    for start in (0..STEPS).map(|index| index * STEP) {
        writer.event(event::Span { start, duration: STEP as u64, name: step, ..Default::default() }.into());
    }
    let file = writer.finish(event::End { at: STEPS * STEP, killed: false }).unwrap();
    Trace::open(file.path(), &|_| {}).unwrap().into_timeline()
}

#[test]
fn it_is_analysed_exactly() {
    let job = [launch_bound()];
    let survey = Survey::new(job.to_vec(), &Options::default()).unwrap();
    let analysis = survey.analyze().unwrap();
    let report: Value = serde_json::to_value(analysis.report()).unwrap();
    let steps = report["ranks"][0]["steps"].as_array().unwrap();
    assert_eq!(steps.len(), STEPS as usize);
    for step in steps {
        assert_eq!(step["compute_ns"], LAUNCHES * KERNEL);
        assert_eq!(step["waiting"], json!({"host_cpu": LAUNCHES * HOST, "kernel_gap": LAUNCHES * GAP}));
    }
    // With the host out of the way, a kernel follows the last after the two microseconds of a handover.
    let predicted = report["findings"][0]["predicted_step_ns"].as_i64().unwrap();
    assert_eq!(report["findings"][0]["id"], "launch_bound");
    assert!(predicted.abs_diff(LAUNCHES * (KERNEL + 2000)) < 10_000, "{predicted}");

    let (graph, mut folded) = (analysis.flame_graph().unwrap(), Vec::new());
    graph.write_folded(&mut folded).unwrap();
    let last_site = format!("waiting;host_cpu;train step;forward (model.py:{LAUNCHES}) {}\n", STEPS * HOST);
    assert!(String::from_utf8(folded).unwrap().contains(&last_site));

    analysis.write_html(&graph, &mut sink()).unwrap();
}
