//! Seeded random timelines against a brute-force partition, and against the sums that must always hold.

use crate::scene::*;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use std::ops::Range;
use stepscope_analyzer::{Options, Survey};
use stepscope_traces::*;

const LENGTH: Ns = 300;
const OWNERS: [&str; 5] = ["compute", "communication", "copy", "unknown", "waiting"];

fn time(rng: &mut StdRng, longest: Ns) -> Range<Ns> {
    let start = rng.random_range(0..LENGTH);
    start..LENGTH.min(start + rng.random_range(0..=longest))
}

fn random_device(rng: &mut StdRng, scene: &mut Scene, launchers: &[ThreadId]) {
    let mut queued = 1;
    for _ in 0..rng.random_range(1..30) {
        queued = (queued + rng.random_range(0..20)).min(LENGTH);
        let kind = *[CallKind::Launch, CallKind::Sync, CallKind::Alloc].choose(rng).unwrap();
        let call = scene.call(
            *launchers.choose(rng).unwrap(),
            kind,
            queued..queued + rng.random_range(0..15),
            StackId::EMPTY,
        );
        let name = *["gemm", "add", "ncclKernel", "memcpy"].choose(rng).unwrap();
        let op = scene.op(name, time(rng, 40), rng.random_bool(0.8).then_some(call));
        op.kind = if name == "memcpy" { OpKind::Copy(CopyDirection::HostToDevice) } else { OpKind::Kernel };
    }
    let gap = interval(time(rng, 60));
    scene.device(ProcessId(0), 0).gaps.push(gap);
}

fn random_host(rng: &mut StdRng, scene: &mut Scene, threads: &[ThreadId]) {
    use SpanKind::*;
    use ThreadState::*;
    for &thread in threads {
        for _ in 0..rng.random_range(0..25) {
            let kinds = [
                Fetch,
                Produce,
                Pin,
                LoaderStart,
                Optimizer,
                ScalerUpdate,
                Backward,
                Checkpoint,
                Eval,
                Compile,
                Gc,
                Range,
                CollectiveWait,
            ];
            scene.span(thread, *kinds.choose(rng).unwrap(), rng.random_range(0..4), time(rng, 25));
        }
        for _ in 0..rng.random_range(0..25) {
            let state = *[Unknown, Running, Runnable, Storage, Network, Pipe, Lock, Sleep, Blocked]
                .choose(rng)
                .unwrap();
            scene.state(thread, rng.random_range(0..LENGTH), state).waker =
                threads.choose(rng).copied().filter(|_| rng.random());
            scene.sample(
                thread,
                rng.random_range(0..LENGTH),
                &[("f", "f.py", rng.random_range(0..3))],
                rng.random(),
            );
        }
        scene.edit(thread).stacks_sampled = rng.random();
    }
}

fn random_scene(seed: u64, on_gpu: bool) -> Scene {
    let rng = &mut StdRng::seed_from_u64(seed);
    let mut scene = Scene::new(LENGTH);
    let threads = [MAIN, scene.thread("helper"), scene.process(Some(MAIN))];
    scene.0.origin.producer =
        *[stepscope_traces::Producer::STEPSCOPE, stepscope_traces::import::KINETO].choose(rng).unwrap();
    (scene.0.origin.starts_late, scene.0.origin.ends_early) = rng.random();
    if on_gpu {
        random_device(rng, &mut scene, &threads[..2]);
    }
    random_host(rng, &mut scene, &threads);
    // With only `Produce` spans it would be a loader worker.
    scene.span(MAIN, SpanKind::Fetch, 0, 0..0);
    for index in 0..rng.random_range(0..4) {
        scene.range(&format!("ProfilerStep#{index}"), time(rng, 150));
    }
    scene
}

/// Each owner's time and the overlap, found by asking of every microsecond what runs in it.
fn brute_force(timeline: &Timeline, time: Range<Ns>) -> [Ns; 6] {
    let device = &timeline.devices[0];
    let mut sums = [0; 6];
    for at in time.map(instant) {
        let runs = |names: &[&str]| {
            device.ops.iter().any(|op| op.time.contains(at) && names.contains(&timeline.names.text(op.name)))
        };
        let lost = device.gaps.iter().any(|gap| gap.contains(at));
        let claims = [runs(&["gemm", "add"]), runs(&["ncclKernel"]), runs(&["memcpy"]), lost, true];
        sums[claims.iter().position(|&claims| claims).unwrap()] += US;
        sums[5] += if claims[0] && claims[1] { US } else { 0 };
    }
    sums
}

fn owners(entry: &Value) -> Vec<Ns> {
    OWNERS.iter().map(|owner| ns(&entry[format!("{owner}_ns")])).collect()
}

fn sum(times: &Value) -> Ns {
    times.as_object().unwrap().values().map(ns).sum()
}

#[test]
fn the_partition_is_the_brute_force_one() {
    let mut steps_checked = 0;
    for seed in 0..400 {
        let mut scene = random_scene(seed, true);
        // The report does not say where a break is cut out of a step. Markers without a backward pass make one too.
        for thread in &mut scene.0.threads {
            thread.spans.retain(|span| {
                !matches!(span.kind, SpanKind::Eval | SpanKind::Checkpoint | SpanKind::Backward)
            });
        }
        let (timeline, report) = (scene.timeline(), scene.report());
        let rank = list(&report["ranks"]).iter().find(|rank| rank["device"] == "cuda:0").unwrap();
        let ops = timeline.devices[0].ops.iter();
        let activity = ops.clone().map(|op| op.time.start.ns() / US).min().unwrap()
            ..ops.map(|op| op.time.end.ns() / US).max().unwrap();
        for (entry, time) in
            list(&rank["steps"]).iter().zip(steps(rank)).chain([(&rank["activity"], activity)])
        {
            let found = [owners(entry), vec![ns(&entry["overlap_ns"])]].concat();
            assert_eq!(found, brute_force(&timeline, time), "seed {seed}");
        }
        steps_checked += steps(rank).len();
    }
    assert!(steps_checked > 400);
}

#[test]
fn every_breakdown_sums_to_its_whole() {
    for seed in 0..600 {
        let scene = random_scene(seed, seed % 3 != 0);
        for rank in list(&scene.report()["ranks"]) {
            for entry in list(&rank["steps"]).iter().chain([&rank["summary"]]) {
                assert_eq!(owners(entry).iter().sum::<Ns>(), entry["wall_ns"], "seed {seed}");
                assert_eq!(sum(&entry["waiting"]), entry["waiting_ns"], "seed {seed}");
                assert_eq!(
                    sum(&entry["dataloader"]),
                    entry["waiting"]["dataloader"].as_i64().unwrap_or(0),
                    "seed {seed}"
                );
            }
            assert!(steps(rank).is_sorted_by(|a, b| a.end <= b.start), "seed {seed}");
            assert_eq!(sum(&rank["phases"]), LENGTH * US, "seed {seed}");

            let folded =
                scene.folded(&Options { rank: Some(ns(&rank["rank"]) as u32), ..Options::default() });
            let root = |owner| {
                folded
                    .iter()
                    .filter(|(stack, _)| stack.split(';').next() == Some(owner))
                    .map(|(_, width)| width)
                    .sum::<Ns>()
            };
            assert_eq!(OWNERS.map(root)[..], owners(&rank["summary"]), "seed {seed}");
        }
    }
}

/// Stretches a timeline over all the time there is, or presses it into a few nanoseconds.
fn warped(mut timeline: Timeline, warp: impl Fn(Ns) -> Ns) -> Timeline {
    let warp = |at: Timestamp| Timestamp::from_ns(warp(at.ns()));
    let warp_both = |time: &mut Interval| *time = Interval::new(warp(time.start), warp(time.end));
    warp_both(&mut timeline.origin.recorded);
    for thread in &mut timeline.threads {
        thread.calls.iter_mut().for_each(|call| warp_both(&mut call.time));
        thread.spans.iter_mut().for_each(|span| warp_both(&mut span.time));
        thread.states.iter_mut().for_each(|change| change.at = warp(change.at));
        thread.stacks.iter_mut().for_each(|change| change.at = warp(change.at));
    }
    for device in &mut timeline.devices {
        device.ops.iter_mut().map(|op| &mut op.time).chain(&mut device.gaps).for_each(warp_both);
    }
    timeline
}

#[test]
fn extreme_times_keep_their_sums() {
    let stretch = |at: Ns| (at.min(LENGTH * US) / US - LENGTH / 2) * (Interval::LIMIT / (LENGTH / 2));
    let press = |at: Ns| at / (100 * US);
    for seed in 0..300 {
        let timeline = random_scene(seed, seed % 3 != 0).timeline();
        for timeline in [warped(timeline.clone(), stretch), warped(timeline, press)] {
            let job = [timeline.clone(), timeline];
            let survey = Survey::new(job.to_vec(), &Options::default()).unwrap();
            let analysis = survey.analyze().unwrap();
            analysis.report().write_text(&mut Vec::new(), true).unwrap();
            if let Ok(graph) = analysis.flame_graph() {
                graph.write_svg(&mut Vec::new()).unwrap();
            }
            let report = serde_json::to_value(analysis.report()).unwrap();
            for step in list(&report["ranks"]).iter().flat_map(|rank| list(&rank["steps"])) {
                assert_eq!(owners(step).iter().sum::<Ns>(), step["wall_ns"], "seed {seed}");
            }
        }
    }
}

#[test]
fn an_empty_job_says_that_it_is() {
    for job in [&[][..], &[Timeline::default()]] {
        let report = report(job, &Options::default());
        assert!(list(&report["ranks"]).is_empty());
        assert!(report["warnings"].to_string().contains("no work"));
    }
    assert!(Scene::new(0).svg().contains("No work"));
}
