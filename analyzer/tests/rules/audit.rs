//! Costs that can be worked out by hand.

use crate::looping::*;
use crate::scene::*;
use serde_json::Value;
use stepscope_analyzer::Options;
use stepscope_analyzer::audit::{Audit, Terms};
use stepscope_testkit::assert_audit_agrees;
use stepscope_traces::{DeviceSample, Ns, ProcessId, SpanKind, ThreadState};

const HOUR: Ns = 3_600_000 * MS;

fn try_audit(scenes: &[Scene], terms: Terms) -> Result<Audit, String> {
    let terms = Terms { price_per_hour: terms.price_per_hour.or(Some(3.0)), ..terms };
    Audit::new(scenes.iter().map(Scene::timeline), &Options::default(), &terms)
        .map_err(|error| error.to_string())
}

fn audit(scene: Scene, terms: Terms) -> Value {
    let report = scene.report();
    let audit = serde_json::to_value(try_audit(&[scene], terms).unwrap()).unwrap();
    assert_audit_agrees(&audit, &report);
    audit
}

fn text(scenes: &[Scene]) -> String {
    let mut text = Vec::new();
    try_audit(scenes, Terms::default()).unwrap().write_text(&mut text, false).unwrap();
    String::from_utf8(text).unwrap()
}

#[track_caller]
pub fn assert_figures(audit: &Value, expected: &[(&str, f64)]) {
    for &(field, expected) in expected {
        let value = audit[field].as_f64().unwrap_or(f64::NAN);
        assert!((value - expected).abs() <= expected * 1e-3 + 1e-6, "{field} is not {expected}: {audit:#}");
    }
}

/// Ten steps of `step` each after `startup`, which compute for `percent` of their time and sleep for the rest.
fn job(startup: Ns, step: Ns, percent: Ns) -> Scene {
    let mut job = Loop::new();
    job.host(startup);
    job.steps(10, |job| {
        job.blocked(ThreadState::Sleep, step - step * percent / 100 - 1);
        job.launch("sm90_xmma_gemm_bf16bf16_bf16f32_f32", step * percent / 100);
        job.sync();
    });
    job.end()
}

#[test]
fn fifteen_hours_with_six_useful() {
    let expected = [
        ("gpu_hours", 15.0),
        ("cost", 45.0),
        ("useful_fraction", 0.4),
        ("wasted_cost", 27.0),
        ("effective_price_per_hour", 7.5),
    ];
    assert_figures(&audit(job(0, HOUR * 3 / 2, 40), Terms::default()), &expected);
    let billed_for_longer = Terms { paid_hours: Some(15.0), ..Terms::default() };
    assert_figures(&audit(job(0, HOUR, 60), billed_for_longer), &expected);
    let billed_for_more = Terms { gpus_paid: Some(2), ..Terms::default() };
    assert_figures(&audit(job(0, HOUR * 3 / 4, 80), billed_for_more), &expected);
    let text = text(&[job(0, HOUR * 3 / 2, 40)]);
    assert!(
        ["$45.00", "40%", "$7.50", "before buying", "not measured"].iter().all(|words| text.contains(words)),
        "{text}"
    );
}

#[test]
fn a_useful_hour_costs_the_list_price_over_the_useful_fraction() {
    for (percent, times) in [(5, 20.0), (20, 5.0)] {
        let audit = audit(job(0, HOUR, percent), Terms::default());
        assert_figures(&audit, &[("effective_price_per_hour", 3.0 * times)]);
    }
}

#[test]
fn a_projection_counts_startup_once_and_ranks_it_accordingly() {
    let scene = || job(HOUR, HOUR / 100, 50);
    assert_eq!(audit(scene(), Terms::default())["findings"][0]["id"], "startup");
    let audit =
        audit(scene(), Terms { total_steps: Some(1000), runs_per_month: Some(4.0), ..Terms::default() });
    assert_figures(&audit, &[("gpu_hours", 11.0), ("useful_gpu_hours", 5.0)]);
    assert_figures(&audit["steady"], &[("gpu_hours", 0.1), ("useful_fraction", 0.5)]);
    assert_figures(
        &audit["findings"][0],
        &[("saved_gpu_hours", 5.0), ("saving", 15.0), ("monthly_saving", 60.0)],
    );
}

#[test]
fn a_pause_is_paid_for_once_and_earns_no_advice() {
    let paused = || {
        let mut job = Loop::of(5, |job| job.compute(HOUR / 10));
        job.scene.span(MAIN, SpanKind::Stopped, 0, job.now..job.now + HOUR);
        job.blocked(ThreadState::Blocked, HOUR);
        job.steps(5, |job| job.compute(HOUR / 10));
        job.end()
    };
    let recorded = audit(paused(), Terms::default());
    assert_figures(&recorded, &[("gpu_hours", 2.0), ("wasted_gpu_hours", 1.0)]);
    assert_eq!(list(&recorded["findings"]), [""; 0]);
    assert_figures(
        &audit(paused(), Terms { total_steps: Some(100), ..Terms::default() }),
        &[("gpu_hours", 11.0)],
    );
}

#[test]
fn time_outside_a_window_is_never_waste() {
    for format in [stepscope_traces::Producer::STEPSCOPE, stepscope_traces::import::KINETO] {
        let window = || {
            let mut scene = job(HOUR, HOUR / 10, 80);
            let origin = &mut scene.0.origin;
            (origin.producer, origin.starts_late, origin.ends_early) = (format, true, true);
            scene
        };
        assert_figures(&audit(window(), Terms::default()), &[("gpu_hours", 1.0), ("useful_fraction", 0.8)]);
        let paid = audit(window(), Terms { paid_hours: Some(100.0), ..Terms::default() });
        assert_figures(&paid, &[("gpu_hours", 100.0), ("useful_fraction", 0.8)]);
    }
}

#[test]
fn ranks_that_were_not_recorded_are_not_unused_gpus() {
    let mut scene = job(0, HOUR / 10, 80);
    scene.0.processes[0].world_size = Some(4);
    let audit = audit(scene, Terms { gpus_paid: Some(8), ..Terms::default() });
    assert_figures(&audit, &[("gpu_hours", 8.0), ("never_used_gpu_hours", 4.0), ("useful_fraction", 0.4)]);
}

#[test]
fn unknown_time_is_not_waste() {
    let mut scene = job(0, HOUR, 40);
    scene.device(ProcessId(0), 0).gaps.push(interval(0..5 * HOUR));
    let partly = audit(scene, Terms::default());
    assert_figures(&partly, &[("unknown_gpu_hours", 3.0), ("wasted_gpu_hours", 3.0)]);

    let mut untimed = job(0, HOUR, 40);
    untimed.device(ProcessId(0), 0).ops.clear();
    let audit = audit(untimed, Terms::default());
    assert!(audit["useful_fraction"].is_null() && audit["wasted_cost"].is_null(), "{audit:#}");
}

#[test]
fn mfu_is_against_the_dense_peak_and_what_is_not_given_is_null() {
    let terms = Terms { flops_per_step: Some(989e12), tokens_per_step: Some(1e6), ..Terms::default() };
    let given = audit(job(0, 2000 * MS, 90), terms);
    let per_step = 3.0 * 2.0 / 3600.0;
    assert_figures(&given, &[("peak_tflops", 989.0), ("mfu", 0.5), ("tokens_per_second", 5e5)]);
    assert_figures(
        &given,
        &[("cost_per_million_tokens", per_step), ("cost_per_useful_pflop", per_step / 0.989)],
    );
    assert_eq!(given["fix_before_buying"], true);

    let bare = Audit::new(vec![job(0, HOUR, 90).timeline()], &Options::default(), &Terms::default());
    let bare = serde_json::to_value(bare.unwrap()).unwrap();
    for field in
        ["cost", "wasted_cost", "effective_price_per_hour", "mfu", "cost_per_million_tokens", "energy_joules"]
    {
        assert_eq!(bare.get(field), Some(&Value::Null), "{field}");
    }
    assert_eq!(bare["fix_before_buying"], false);
}

#[test]
fn a_busy_job_is_healthy_only_with_a_fair_mfu() {
    for (mfu, state, advice) in [(0.1, "unknown", "Fix this job"), (0.45, "healthy", "That is no fault")] {
        let audit =
            audit(job(0, 1000 * MS, 99), Terms { flops_per_step: Some(mfu * 989e12), ..Terms::default() });
        assert_eq!((&audit["verdict"]["state"], &audit["fix_before_buying"]), (&state.into(), &true.into()));
        assert!(audit["advice"].to_string().contains(advice), "{audit:#}");
    }
}

#[test]
fn nvml_is_set_beside_the_useful_fraction() {
    let reading = |at: Ns| DeviceSample {
        utilisation_percent: Some(if at % 20_000 == 0 { 95 } else { 150_000 }),
        energy_millijoules: Some(at as u64 / 2),
        sm_activity_percent: Some(30),
        ..Default::default()
    };
    let scene = || monitored(job(0, 100 * MS, 50), reading);
    let expected = [("nvml_utilisation", 0.95), ("sm_activity", 0.3), ("energy_joules", 500.0)];
    assert_figures(&audit(scene(), Terms::default()), &expected);
    let text = text(&[scene()]);
    assert!(
        text.contains("NVML reports 95% utilisation, and 50% is useful") && !text.contains("not measured"),
        "{text}"
    );
}

#[test]
fn a_slice_holds_the_peak_memory_and_a_fifth_more_and_the_compute() {
    let cases =
        [(7, 10, 10), (16, 10, 20), (30, 10, 40), (60, 10, 80), (9, 10, 20), (7, 40, 40), (7, 90, 80)];
    for (unit, (peak, percent, slice)) in
        [GB, 1_000_000_000].into_iter().flat_map(|unit| cases.map(|case| (unit, case)))
    {
        let reading = |_| DeviceSample { memory_used_bytes: Some(peak * unit), ..Default::default() };
        let audit = audit(monitored(job(0, 100 * MS, percent), reading), Terms::default());
        assert_eq!(audit["mig"]["memory_gb"], slice, "{peak} GB, {percent}%");
        // The lighter of these jobs sleep in their steps, and would need more once they no longer do.
        assert_eq!(audit["mig"]["is_starved"], percent < 80);
        assert!(!audit.to_string().contains("MIG profile"), "{audit:#}");
    }
}

#[test]
fn job_types_come_by_waste_and_their_names_stay_text() {
    let scenes = [("lean", 90), ("\x1b[2Jleaky", 10), ("middling", 50)].map(|(name, percent)| {
        let mut scene = job(0, HOUR, percent);
        scene.0.origin.job_type = Some(name.into());
        scene
    });
    let audit = serde_json::to_value(try_audit(&scenes, Terms::default()).unwrap()).unwrap();
    assert_figures(&audit, &[("gpu_hours", 30.0), ("wasted_cost", 45.0)]);
    assert_eq!(audit["job_types"][1]["job_type"], "middling");
    let text = text(&scenes);
    assert!(
        ["\\u{1b}[2Jleaky", "middling", "lean"].map(|name| text.find(name).unwrap()).is_sorted(),
        "{text}"
    );
}

#[test]
fn terms_that_contradict_the_job_are_refused_by_name() {
    let error =
        try_audit(&[job(0, HOUR, 50)], Terms { paid_hours: Some(2.0), ..Terms::default() }).unwrap_err();
    assert!(error.contains("--paid-hours"), "{error}");
    let error =
        try_audit(&[job(0, HOUR, 50), job(0, HOUR, 50)], Terms { gpus_paid: Some(1), ..Terms::default() });
    assert!(error.unwrap_err().contains("--gpus-paid"));
}
