use crate::scene::*;
use serde_json::json;
use stepscope_traces::{CallKind, CopyDirection, OpKind, ProcessId, SpanKind, StackId, ThreadState::*};

#[test]
fn a_wait_takes_the_scheduler_state_of_the_launcher() {
    for (state, cause) in [
        (Runnable, "cpu_contention"),
        (Storage, "host_io"),
        (Pipe, "host_io"),
        (Network, "network"),
        (Lock, "lock"),
        (Sleep, "sleep"),
        (Blocked, "other"),
    ] {
        let mut scene = idle_for_8_ms(|_| MAIN);
        scene.block(MAIN, 2000..8000, state, None);
        assert_eq!(scene.waiting(), json!({cause: 6000, "host_cpu": 2000}), "{state:?}");
    }
}

#[test]
fn a_marked_span_comes_before_the_state_and_the_first_cause_wins() {
    let mut scene = idle_for_8_ms(|scene| {
        scene.call(MAIN, CallKind::Alloc, 6000..7000, StackId::EMPTY);
        MAIN
    });
    scene.block(MAIN, 1000..9000, Sleep, None);
    scene.span(MAIN, SpanKind::Checkpoint, 0, 1000..3000);
    scene.span(MAIN, SpanKind::Gc, 0, 2000..2500);
    scene.span(MAIN, SpanKind::Compile, 0, 3000..4500);
    scene.span(MAIN, SpanKind::Gc, 0, 5000..5300);
    assert_eq!(scene.waiting(), json!({"compile": 1500, "gc": 300, "alloc": 1000, "sleep": 3200}));
    assert_eq!(scene.rank()["phases"]["checkpoint_ns"], 2000 * US);
}

#[test]
fn queued_work_makes_a_kernel_gap_up_to_200_us_and_is_unexplained_beyond() {
    let mut scene = Scene::new(3000);
    scene.kernel(MAIN, 1, 100..1000);
    scene.kernel(MAIN, 2, 1200..2000);
    assert!(!scene.warns("probably missing"));
    scene.kernel_from(MAIN, StackId::EMPTY, "last", 3, 2201..3000);
    assert_eq!(scene.waiting(), json!({"kernel_gap": 200, "unexplained": 201}));
    assert!(scene.warns("probably missing"));
}

#[test]
fn queued_work_behind_another_process_is_contention() {
    let mut scene = Scene::new(3000);
    let neighbour = scene.process(None);
    scene.kernel(MAIN, 1, 100..1000);
    scene.kernel(MAIN, 2, 2000..3000);
    scene.kernel(neighbour, 1, 1000..1950);
    scene.0.devices.iter_mut().for_each(|device| device.uuid = Some("GPU-1".into()));
    let waiting = microseconds(&scene.report()["ranks"][0]["summary"]["waiting"]);
    assert_eq!(waiting, json!({"gpu_contention": 950, "kernel_gap": 50}));
}

#[test]
fn a_stall_behind_queued_work_is_not_blamed() {
    let mut scene = Scene::new(10_000);
    scene.step(0..10_000);
    scene.kernel(MAIN, 1, 0..6000);
    scene.span(MAIN, SpanKind::Fetch, 1, 100..7000);
    scene.kernel(MAIN, 7000, 7000..10_000);
    assert_eq!(scene.waiting(), json!({"dataloader": 1000}));
}

#[test]
fn a_launcher_without_work_takes_the_cause_of_its_feeder() {
    for waker in [Some(MAIN), None] {
        let mut scene = idle_for_8_ms(|scene| {
            let autograd = scene.thread("pt_autograd_0");
            scene.block(autograd, 0..8500, Lock, waker);
            autograd
        });
        scene.block(MAIN, 2000..6000, Sleep, None);
        assert_eq!(scene.waiting(), json!({"sleep": 4000, "host_cpu": 4000}));
    }
}

#[test]
fn the_trainer_in_backward_takes_the_cause_of_autograd() {
    let mut scene = idle_for_8_ms(|scene| {
        let autograd = scene.thread("pt_autograd_0");
        scene.kernel(autograd, 500, 500..1000);
        scene.block(autograd, 3000..4000, Storage, None);
        scene.block(MAIN, 200..8000, Lock, Some(autograd));
        MAIN
    });
    scene.span(MAIN, SpanKind::Backward, 0, 100..8100);
    assert_eq!(scene.waiting(), json!({"host_io": 1000, "host_cpu": 7000}));
}

/// The thread blocks in `kind` from `from` until the queue drains at 1 ms.
fn synchronising(kind: CallKind, from: i64) -> Scene {
    let mut scene = idle_for_8_ms(|scene| {
        let site = scene.stack(&[("log_loss", "train.py", 9)]);
        scene.call(MAIN, kind, from..1000, site);
        MAIN
    });
    scene.state(MAIN, 0, Running);
    scene
}

#[test]
fn a_draining_sync_owns_the_host_cpu_after_it_for_as_long_as_it_blocked() {
    for kind in [CallKind::Sync, CallKind::Copy(CopyDirection::DeviceToHost)] {
        let scene = synchronising(kind, 300);
        assert_eq!(scene.waiting(), json!({"sync": 700, "host_cpu": 7300}));
        assert_eq!(
            scene.rank()["stalls"][0]["at"],
            json!({"function": "log_loss", "file": "train.py", "line": 9})
        );
    }
}

#[test]
fn a_sync_does_not_own_other_causes() {
    let mut scene = synchronising(CallKind::Sync, 300);
    scene.block(MAIN, 1200..9000, Sleep, None);
    assert_eq!(scene.waiting(), json!({"sync": 200, "sleep": 7800}));
}

#[test]
fn a_sync_that_leaves_work_queued_costs_nothing() {
    let mut scene = idle_for_8_ms(|scene| {
        scene.call(MAIN, CallKind::Sync, 100..500, StackId::EMPTY);
        MAIN
    });
    scene.state(MAIN, 0, Running);
    assert_eq!(scene.waiting(), json!({"host_cpu": 8000}));
}

#[test]
fn the_gil_is_a_lock_whose_holder_is_named() {
    let mut scene = idle_for_8_ms(|_| MAIN);
    let hog = scene.thread("python");
    scene.state(hog, 0, Running);
    scene.states(MAIN, &[(0, Running), (2000, Lock), (7050, Runnable), (8000, Running)]);
    scene.sample(MAIN, 4000, &[("forward", "model.py", 3)], false);
    scene.sample(hog, 4000, &[("parse", "metrics.py", 7)], true);
    assert_eq!(scene.waiting(), json!({"lock": 6000, "host_cpu": 2000}));
    assert!(scene.text(false).contains("forward (model.py:3), held by parse (metrics.py:7)"));
}

#[test]
fn without_states_only_a_thread_that_leaves_traces_is_on_cpu() {
    let scene = idle_for_8_ms(|scene| {
        for at in [7000, 7800, 8600] {
            scene.call(MAIN, CallKind::Other, at..at + 1, StackId::EMPTY);
        }
        MAIN
    });
    assert_eq!(scene.waiting(), json!({"other": 6000, "host_cpu": 2000}));
}

#[test]
fn lost_records_are_unknown_and_never_waiting() {
    let mut scene = idle_for_8_ms(|_| MAIN);
    scene.state(MAIN, 0, Running);
    scene.device(ProcessId(0), 0).gaps.push(interval(500..3000));
    scene.edit(MAIN).gaps.push(interval(5000..6000));
    let step = &scene.rank()["steps"][0];
    assert_eq!(
        [ns(&step["compute_ns"]), ns(&step["unknown_ns"]), ns(&step["waiting_ns"])],
        [2000, 3000, 5000].map(|time| time * US)
    );
    assert!(scene.warns("30% of the time is unknown"));
}

#[test]
fn counts_follow_what_each_operation_stands_for() {
    let mut scene = Scene::new(100);
    let graph = scene.call(MAIN, CallKind::GraphLaunch, 0..1, StackId::EMPTY);
    scene.call(MAIN, CallKind::Captured, 1..2, StackId::EMPTY);
    scene.op("kernel", 10..20, Some(graph)).count = 5;
    scene.op("copy", 20..30, Some(graph)).kind = OpKind::Copy(CopyDirection::HostToDevice);
    scene.op("memset", 30..40, Some(graph)).kind = OpKind::Memset;
    scene.0.processes[0].lost = 7;
    assert_eq!(scene.rank()["counts"], json!({"launches": 1, "kernels": 5, "copies": 1, "lost": 7}));
}

#[test]
fn on_the_cpu_compute_is_the_trainer_or_its_pool_running() {
    let mut scene = Scene::new(10_000);
    scene.step(0..10_000);
    let pool = scene.thread("python");
    scene.states(MAIN, &[(0, Running), (2000, Lock), (3000, Sleep), (5000, Running)]);
    // It spins on for a while after its work is done.
    scene.states(pool, &[(0, Lock), (2000, Running), (4000, Lock)]);
    scene.span(MAIN, SpanKind::CollectiveWait, 0, 6000..7500);
    scene.span(MAIN, SpanKind::Gc, 0, 8000..8500);
    let rank = scene.rank();
    assert_eq!(rank["device"], "cpu");
    assert_eq!(
        [ns(&rank["summary"]["compute_ns"]), ns(&rank["summary"]["communication_ns"])],
        [6000 * US, 1500 * US]
    );
    assert_eq!(scene.waiting(), json!({"sleep": 2000, "gc": 500}));
}

#[test]
fn a_compiler_on_the_stack_is_a_compile_and_no_lock() {
    let mut scene = idle_for_8_ms(|_| MAIN);
    scene.block(MAIN, 1000..9000, Lock, None);
    scene.sample(MAIN, 0, &[("train", "train.py", 1)], false);
    for at in [2000, 5000, 8000] {
        scene.sample(
            MAIN,
            at,
            &[("train", "train.py", 1), ("backend_compile", "jax/_src/compiler.py", 2)],
            false,
        );
    }
    scene.sample(MAIN, 10_000, &[("train", "train.py", 1)], false);
    assert_eq!(scene.waiting(), json!({"compile": 8000}));
}
