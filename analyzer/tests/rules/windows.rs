//! A job that is analysed a window at a time gives the report that it gives when it is held whole.

use crate::looping::Loop;
use crate::real_jobs::{entries, read};
use crate::scene::{MAIN, US, checked, list, ns};
use serde_json::{Map, Value, json};
use stepscope_analyzer::audit::{Audit, Terms};
use stepscope_analyzer::{Export, Options, Part, Survey, Table};
use stepscope_testkit::{need, real_cases, real_traces};
use stepscope_traces::{Ns, SpanKind::*, ThreadState, Timeline, Trace};

fn events(job: &[Timeline]) -> u64 {
    job.iter().flat_map(|timeline| Trace::from(timeline.clone()).blocks()).map(|(_, count)| count).sum()
}

fn in_windows(job: &[Timeline], options: &Options, room: u64) -> Value {
    checked(&Survey::new(job.to_vec(), &Options { room, ..options.clone() }).unwrap().analyze().unwrap())
}

/// Each place where two reports differ.
fn differences(path: String, whole: &Value, windowed: &Value, found: &mut Vec<String>) {
    match (whole, windowed) {
        (Value::Object(one), Value::Object(other)) => {
            for key in one.keys().chain(other.keys().filter(|key| !one.contains_key(*key))) {
                differences(format!("{path}.{key}"), &whole[key], &windowed[key], found);
            }
        }
        (Value::Array(one), Value::Array(other)) if one.len() == other.len() => {
            (0..one.len())
                .for_each(|index| differences(format!("{path}[{index}]"), &one[index], &other[index], found));
        }
        (Value::Array(one), Value::Array(other)) => {
            found.push(format!("{path}: {} against {}", one.len(), other.len()))
        }
        _ if whole == windowed => {}
        _ => found.push(format!("{path}: {whole} against {windowed}")),
    }
}

/// Windows this small cut most steps, so only what needs no context is compared: steps, phases, counts and owners.
pub fn assert_same_in_windows(job: &[Timeline], options: &Options, whole: &Value) {
    let windowed = in_windows(job, options, events(job).saturating_sub(1));
    assert_eq!(list(&whole["ranks"]).len(), list(&windowed["ranks"]).len());
    let mut found = Vec::new();
    for (whole, windowed) in list(&whole["ranks"]).iter().zip(list(&windowed["ranks"])) {
        let owners = ["compute_ns", "communication_ns", "copy_ns", "overlap_ns", "steps", "wall_ns"];
        let mut fields = vec!["/counts".to_owned()];
        // A few steps' launches cannot show a pattern.
        if ["marker", "optimizer"].contains(&whole["step_source"].as_str().unwrap()) {
            fields.extend(["/step_source", "/phases"].map(String::from));
            let edges = |rank: &Value| {
                Value::from_iter(
                    list(&rank["steps"])
                        .iter()
                        .map(|it| json!([it["start_ns"], it["wall_ns"], it["warmup"]])),
                )
            };
            differences("steps".into(), &edges(whole), &edges(windowed), &mut found);
            fields.extend(owners.map(|owner| format!("/summary/{owner}")));
        }
        for field in fields {
            differences(
                field.clone(),
                whole.pointer(&field).unwrap(),
                windowed.pointer(&field).unwrap(),
                &mut found,
            );
        }
    }
    found.truncate(5);
    assert!(found.is_empty(), "{} differs in windows: {found:#?}", job[0].origin.label);
}

#[test]
fn real_jobs() {
    for folder in [entries(&need!(real_traces())), entries(&need!(real_cases()))].concat() {
        if folder.is_dir()
            && entries(&folder)
                .iter()
                .all(|it| stepscope_traces::import::read(it, &Default::default(), &|_| {}).is_ok())
        {
            crate::scene::report(&read(&folder), &Options::default());
        }
    }
}

const STEPS: u64 = 600;
const MS: Ns = 1000;
/// About twelve steps to a window.
const ROOM: u64 = 4000;

/// Steps that vary, of 40 kernels. `extra` may add to each before its update.
fn training(mut extra: impl FnMut(&mut Loop, u64)) -> Vec<Timeline> {
    let mut job = Loop::new();
    for step in 1..=STEPS {
        job.span(Fetch, step, 100 + step as Ns % 7).amount = 32;
        for layer in 0..40 {
            job.launch(["gemm", "softmax", "reduce"][layer % 3], 200 + (step as Ns * layer as Ns) % 13);
        }
        job.span(Backward, 0, 10);
        job.sync();
        job.span(Optimizer, 1, 50);
        extra(&mut job, step);
    }
    vec![job.end().timeline()]
}

/// Which of two synchronisations is still owed host time depends on all before, so at a window's edge a microsecond
/// may be `host_cpu` in place of `sync`.
fn host_time_joined(value: &Value) -> Value {
    match value {
        Value::Array(items) => {
            items.iter().filter(|it| it["cause"] != "sync").map(host_time_joined).collect()
        }
        Value::Object(fields) => {
            let mut fields: Map<_, _> =
                fields.iter().map(|(key, it)| (key.clone(), host_time_joined(it))).collect();
            let parts = ["sync", "host_cpu"]
                .map(|cause| fields.remove(cause).and_then(|time| time.as_i64()).unwrap_or(0));
            fields.insert("on_host".into(), (parts[0] + parts[1]).into());
            fields.into()
        }
        other => other.clone(),
    }
}

/// The windowed report, whose figures must be those of the whole, and its findings the same to within `2%`.
fn same_throughout(job: &[Timeline], options: &Options, room: u64) -> Value {
    let [whole, windowed] = [u64::MAX - 1, room].map(|room| in_windows(job, options, room));
    let synchronising =
        |report: &Value| report["ranks"][0]["summary"]["waiting"]["sync"].as_i64().unwrap_or(0);
    assert!(synchronising(&whole).abs_diff(synchronising(&windowed)) <= synchronising(&whole) as u64 / 1000);
    let mut found = Vec::new();
    for field in ["ranks", "stragglers", "mean_step_ns", "throughput", "warnings"] {
        differences(
            field.into(),
            &host_time_joined(&whole[field]),
            &host_time_joined(&windowed[field]),
            &mut found,
        );
    }
    assert!(found.is_empty(), "{:#?}", &found[..found.len().min(12)]);
    assert_eq!((whole["sampled_fraction"].is_null(), windowed["sampled_fraction"].is_null()), (true, false));
    let titles =
        |report: &Value| Vec::from_iter(list(&report["findings"]).iter().map(|it| it["title"].clone()));
    assert_eq!(titles(&whole), titles(&windowed));
    for (whole, windowed) in list(&whole["findings"]).iter().zip(list(&windowed["findings"])) {
        assert_eq!([&whole["evidence"], &whole["action"]], [&windowed["evidence"], &windowed["action"]]);
        let [exact, sampled] = [whole, windowed].map(|it| it["predicted_step_ns"].as_i64().unwrap_or(0));
        assert!(exact.abs_diff(sampled) <= exact as u64 / 50, "{whole} against {windowed}");
    }
    windowed
}

#[test]
fn rare_stalls_are_counted_and_their_removal_predicted() {
    let job = training(|job, step| {
        if step % 140 == 0 {
            job.span(Gc, 0, 400 * MS);
        }
    });
    let report = same_throughout(&job, &Options::default(), ROOM);
    let finding = &report["findings"][0];
    assert_eq!((&finding["id"], ns(&finding["owned_ns"])), (&json!("gc"), 4 * 400 * MS * US));
    assert!(ns(&finding["saved_ns"]).abs_diff(4 * 400 * MS * US) < (16 * MS * US) as u64, "{finding}");
}

#[test]
fn a_gain_that_needs_the_queue_to_fill_is_not_lost_in_each_stretch() {
    let report = same_throughout(&training(|job, _| job.now += 4 * MS), &Options::default(), ROOM);
    assert_eq!(report["findings"][0]["id"], "sync");
}

#[test]
fn evaluations_that_fill_several_windows_and_checkpoints_stay_whole() {
    let job = training(|job, step| {
        if step % 250 == 0 {
            let start = job.now;
            (0..3000).for_each(|_| job.compute(200));
            job.scene.span(MAIN, Eval, 5, start..job.now);
            job.span(Checkpoint, 0, 300 * MS);
        }
    });
    let report = same_throughout(&job, &Options::default(), ROOM);
    assert_eq!(ns(&report["ranks"][0]["phases"]["eval_ns"]), 2 * 3000 * 201 * US);
    assert_eq!(Vec::from_iter(list(&report["findings"]).iter().map(|it| &it["id"])), ["eval", "checkpoint"]);
}

#[test]
fn a_read_that_began_windows_ago_keeps_its_cause() {
    let mut worker = None;
    let job = training(|job, step| {
        // A thread blocks on a file for a hundred steps, and then the loop has to wait for it.
        let worker = *worker.get_or_insert_with(|| job.scene.process(Some(MAIN)));
        if step == 300 {
            let start = job.now;
            job.scene.state(worker, start, ThreadState::Storage);
            job.scene.span(worker, Produce, 9999, start..start + 4000 * MS);
        } else if step == 400 {
            let made = job.scene.edit(worker).spans[0].time.end.ns() / US;
            job.span(Fetch, 9999, made - job.now);
            job.scene.state(worker, made, ThreadState::Pipe);
        }
    });
    let report = same_throughout(&job, &Options::default(), ROOM);
    assert!(ns(&report["ranks"][0]["summary"]["dataloader"]["storage"]) > 3000 * MS * US);
}

#[test]
fn inferred_steps_are_the_same_in_every_window() {
    let mut job = Loop::new();
    for step in 0..STEPS as Ns {
        (0..36).for_each(|layer| _ = job.launch(["gemm", "softmax", "reduce"][layer % 3], 200 + step % 5));
        ["loss", "scatter", "adam", "fill"].into_iter().for_each(|name| _ = job.launch(name, 100));
        job.sync();
    }
    let report = same_throughout(&[job.end().timeline()], &Options::default(), ROOM);
    assert_eq!(
        (&report["ranks"][0]["step_source"], list(&report["ranks"][0]["steps"]).len()),
        (&json!("inferred"), 600)
    );
}

#[test]
fn an_inferred_step_begins_where_the_job_began_if_its_end_does_not_tell() {
    for room in [ROOM + 300, 2 * ROOM] {
        let mut job = Loop::new();
        for _ in 0..200 {
            for pass in ["forward", "backward"] {
                (0..24).for_each(|index| _ = job.launch(&format!("{pass}_gemm_{}", index % 4), 200));
            }
            job.sync();
        }
        let job = [job.end().timeline()];
        let [whole, windowed] = [u64::MAX - 1, room].map(|room| {
            let report = in_windows(&job, &Options::default(), room);
            Vec::from_iter(list(&report["ranks"][0]["steps"]).iter().map(|step| ns(&step["start_ns"])))
        });
        assert_eq!((whole.len(), &whole[..3]), (200, &windowed[..3]));
        assert_eq!(whole, windowed);
    }
}

/// Three ranks of one recording's clock. Rank 2 computes longer, and rank 0 evaluates alone, for several windows.
fn cluster() -> Vec<Timeline> {
    let mut ranks = [(); 3].map(|()| Loop::new());
    for step in 1..=STEPS as Ns {
        for (rank, job) in ranks.iter_mut().enumerate() {
            // A part knows no state that began long before it, and real threads change theirs often.
            job.scene.state(MAIN, job.now, ThreadState::Running);
            job.span(Fetch, step as u64, 100);
            (0..10).for_each(|layer| {
                _ = job.launch("gemm", 500 + (step * layer) % 11 + 200 * Ns::from(rank == 2))
            });
        }
        let end = ranks.iter().map(|job| job.free).max().unwrap() + 300;
        for job in &mut ranks {
            let time = end - job.free;
            job.launch("ncclDevKernel_AllReduce", time);
            job.compute(100);
            job.span(Optimizer, 1, 50);
        }
        if step == 300 {
            let start = ranks[0].now;
            (0..3000).for_each(|_| ranks[0].compute(200));
            let end = ranks[0].now;
            ranks[0].scene.span(MAIN, Eval, 5, start..end);
        }
    }
    let timeline = |(rank, job): (u32, Loop)| {
        let mut timeline = job.end().timeline();
        (timeline.origin.host, timeline.origin.epoch_offset) = (Some("node".into()), Some(0));
        (timeline.processes[0].rank, timeline.processes[0].world_size) = (Some(rank), Some(3));
        timeline.devices[0].uuid = Some(format!("GPU-{rank}"));
        timeline
    };
    (0..).zip(ranks).map(timeline).collect()
}

#[test]
fn a_straggler_is_charged_for_every_step_and_a_lone_evaluation_stops_all() {
    let report = same_throughout(&cluster(), &Options::default(), ROOM);
    assert_eq!(report["stragglers"][0]["rank"], 2);
    assert!(ns(&report["ranks"][1]["phases"]["eval_ns"]) > 590 * MS * US, "{}", report["ranks"][1]["phases"]);
}

#[test]
fn an_audit_of_one_rank_prices_its_gpu_and_still_names_the_rank_that_it_waits_for() {
    let [all, one] = [None, Some(1)].map(|rank| {
        json!(Audit::new(cluster(), &Options { rank, ..Options::default() }, &Terms::default()).unwrap())
    });
    assert_eq!(
        [&all["gpus"], &one["gpus"], &one["findings"][0]["id"]],
        [&json!(3), &json!(1), &json!("straggler")]
    );
    let saved = |audit: &Value| audit["findings"][0]["saved_gpu_hours"].as_f64().unwrap();
    assert!((saved(&all) / saved(&one) - 3.0).abs() < 1e-9);
}

#[test]
fn a_part_has_the_steps_that_the_whole_has_there() {
    let job = cluster();
    let whole = in_windows(&job, &Options::default(), u64::MAX - 1);
    let steps = |report: &Value| list(&host_time_joined(&report["ranks"][1]["steps"])).to_vec();
    let last_100 = ns(&steps(&whole)[599]["start_ns"]) - ns(&steps(&whole)[499]["start_ns"]);
    for (part, indices) in [
        (Part::Steps(290..320), 290..320),
        (Part::Steps(0..3), 0..3),
        (Part::Last(last_100 - 1000 * US), 500..600),
    ] {
        for room in [ROOM, u64::MAX - 1] {
            let report = in_windows(&job, &Options { part: part.clone(), ..Options::default() }, room);
            let mut found = Vec::new();
            differences(
                "steps".into(),
                &steps(&whole)[indices.clone()].into(),
                &steps(&report).into(),
                &mut found,
            );
            assert!(found.is_empty(), "{part:?} in {room}: {:#?}", &found[..found.len().min(12)]);
            assert_eq!(report["ranks"][1]["counts"]["kernels"], 12 * indices.len(), "{part:?} in {room}");
        }
    }
}

#[test]
fn the_flame_graph_and_the_exports_are_the_same() {
    let job = cluster();
    let outputs = |room| {
        let survey = Survey::new(job.clone(), &Options { room, ..Options::default() }).unwrap();
        let (analysis, mut out) = (survey.analyze().unwrap(), [const { Vec::new() }; 3]);
        analysis.flame_graph().unwrap().write_folded(&mut out[0]).unwrap();
        analysis.export(Export::Csv(Table::Kernels), &mut out[1]).unwrap();
        analysis.export(Export::Csv(Table::Events), &mut out[2]).unwrap();
        // A state that runs through a window's edge is two rows. For the host's time, see `host_time_joined`.
        let is_an_event = |line: &&str| {
            !line.contains(r#","state","#)
                && !line.contains(r#","owner","#)
                && !line.starts_with("waiting;host_cpu")
                && !line.starts_with("waiting;sync")
        };
        out.map(|bytes| {
            let mut lines: Vec<String> =
                str::from_utf8(&bytes).unwrap().lines().filter(is_an_event).map(Into::into).collect();
            lines.sort();
            lines
        })
    };
    for (whole, windowed) in outputs(u64::MAX - 1).iter().zip(&outputs(ROOM)) {
        assert_eq!(whole.iter().zip(windowed).find(|(one, other)| one != other), None);
        assert_eq!(whole.len(), windowed.len());
    }
}
