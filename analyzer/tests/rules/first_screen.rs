//! The first screen agrees with itself, and names what the user can act on.

use crate::findings::{assert_leads, ids};
use crate::looping::*;
use crate::scene::*;
use serde_json::{Value, json};
use stepscope_analyzer::Options;
use stepscope_testkit::contradictions;
use stepscope_traces::ThreadState::*;
use stepscope_traces::*;

type Frames = [(&'static str, &'static str, u32)];

fn finding<'r>(report: &'r Value, id: &str) -> &'r Value {
    let found = list(&report["findings"]).iter().find(|finding| finding["id"] == id);
    found.unwrap_or_else(|| panic!("no {id} in {:#}", report["findings"]))
}

#[track_caller]
fn assert_says(finding: &Value, said: &[&str], unsaid: &[&str]) {
    let text = ["title", "evidence", "action"].map(|part| finding[part].as_str().unwrap()).join(" ");
    let is_right = said.iter().all(|it| text.contains(it)) && !unsaid.iter().any(|it| text.contains(it));
    assert!(is_right, "expected {said:?} and none of {unsaid:?}: {text}");
}

/// Steps that compute for 20 ms, of which those in `stalled` first sleep for `stall`.
fn stalling(stalled: &[usize], stall: Ns) -> Scene {
    let mut index = 0;
    let job = Loop::of(40, |job| {
        if stalled.contains(&index) {
            job.blocked(Sleep, stall);
        }
        job.compute(20 * MS);
        index += 1;
    });
    job.end()
}

#[test]
fn the_headline_and_each_prediction_rest_on_the_mean_step() {
    let scene = stalling(&[12, 24, 36], 200 * MS);
    assert!(scene.text(false).contains("40 steps · 35.0 ms mean, 20.0 ms median, 220 ms p95"));
    assert_eq!(ns(&scene.report()["findings"][0]["step_ns"]) / US / 100, 350);
}

#[test]
fn ranks_whose_markers_differ_have_one_step() {
    let rank = |(number, step): (u32, Ns)| {
        let mut job = Loop::of(20, |job| {
            job.blocked(Sleep, step - 5 * MS - 1);
            job.compute(5 * MS);
        });
        job.scene.0.processes[0].rank = Some(number);
        job.end().timeline()
    };
    let report = report(&[(0, 10 * MS), (1, 20 * MS)].map(rank), &Options::default());
    assert_eq!([&report["mean_step_ns"], &report["findings"][0]["step_ns"]], [15_000_000; 2]);
}

#[test]
fn a_few_stalls_are_named_with_their_steps() {
    let report = stalling(&[12, 24, 36], 200 * MS).report();
    assert_leads(&report, "sleep", Some(20.0), &["600 ms in all", "3 of 40 steps: steps 12, 24 and 36"]);

    let mut index = 0;
    let logs_now_and_then = Loop::of(40, |job| {
        job.launch("kernel", 20 * MS);
        if index % 10 == 5 {
            job.sync();
            job.host(100 * MS);
        }
        index += 1;
    });
    assert_says(
        finding(&logs_now_and_then.end().report(), "sync"),
        &["4 times in 40 steps"],
        &["every step"],
    );
}

#[test]
fn one_stall_is_a_finding_only_if_it_takes_a_third_and_predicts_nothing() {
    assert_eq!(ids(&stalling(&[20], 200 * MS).report()), [""; 0]);
    let report = stalling(&[20], 600 * MS).report();
    assert_leads(&report, "sleep", None, &["1 of 40 steps: step 20"]);
    assert_eq!(report["findings"][0]["once"], true);
}

#[test]
fn a_fix_that_gains_nothing_predicts_nothing() {
    let scene = Loop::of(40, |job| {
        job.launch("ampere_sgemm_128x64_nn", 10 * MS);
        job.blocked(Sleep, 30 * MS);
    });
    let scene = scene.end();
    assert_eq!(finding(&scene.report(), "fp32")["predicted_step_ns"], Value::Null);
    assert!(scene.text(false).replace("\n ", "").contains("Alone this gains little"));
}

/// 100 kernels of 50 µs, each after 200 µs on the host.
fn dispatch(job: &mut Loop) {
    for _ in 0..100 {
        job.host(200);
        job.launch("kernel", 50);
    }
}

#[test]
fn launching_takes_no_time_that_a_synchronisation_owns() {
    let after_a_kernel_of = |time| {
        let job = Loop::of(20, |job| {
            dispatch(job);
            job.compute(time);
        });
        job.end().report()
    };
    // The GPU idles for 15 ms of the launching. Without the synchronisation, the long kernel would hide as much.
    assert_eq!(ids(&after_a_kernel_of(30 * MS)), ["sync"]);
    let report = after_a_kernel_of(10 * MS);
    assert_eq!(ids(&report), ["sync", "launch_bound"]);
    let own = ns(&finding(&report, "launch_bound")["owned_ns"]) / 20 / US;
    assert!((5 * MS..6 * MS).contains(&own), "{own} µs");
}

#[test]
fn reading_a_tensor_element_by_element_is_synchronisation() {
    let mut job = Loop::new();
    for _ in 0..500 {
        job.host(40);
        job.compute(3);
    }
    assert_leads(&job.end().report(), "sync", None, &["round trip", "log_loss (train.py:7)"]);
}

/// A profiler's trace, without scheduler states, in which the host spends `time` in the innermost of `frames`.
fn preparing(job: &mut Loop, kind: FrameKind, name: &str, time: Ns) {
    job.scene.0.origin.producer = stepscope_traces::import::KINETO;
    job.scene.edit(MAIN).states.clear();
    let function = job.scene.0.names.intern(name);
    let stack = job.scene.0.stacks.push(StackId::EMPTY, Frame { kind, function, ..Frame::default() });
    let time = job.host(time);
    let changes = [(time.start, stack), (time.end, StackId::EMPTY)];
    job.scene.edit(MAIN).stacks.extend(changes.map(|(at, stack)| StackChange {
        at: instant(at),
        stack,
        holds_gil: false,
    }));
}

fn one_step(step: impl Fn(&mut Loop)) -> Loop {
    let mut job = Loop::new();
    step(&mut job);
    job.scene.step(0..job.free);
    job
}

#[test]
fn a_gpu_that_idles_for_half_of_a_capture_in_preprocessing_gets_host_cpu() {
    let frames = [
        (FrameKind::Operator, "aten::upsample_bicubic2d"),
        (FrameKind::Python, "<built-in method resize of ImagingCore object>"),
        (FrameKind::Annotation, "preprocess"),
    ];
    for (kind, name) in frames {
        let pass = |job: &mut Loop| {
            preparing(job, kind, name, 100 * MS);
            job.launch("kernel", 100 * MS);
        };
        let mut between_two_passes = Loop::new();
        between_two_passes.compute(50 * MS);
        preparing(&mut between_two_passes, kind, name, 100 * MS);
        between_two_passes.compute(50 * MS);
        let mut before_the_only_one = Loop::new();
        pass(&mut before_the_only_one);
        let seen_running = (kind != FrameKind::Annotation).then_some(before_the_only_one);
        for job in [between_two_passes, one_step(pass)].into_iter().chain(seen_running) {
            assert_leads(&job.end().report(), "host_cpu", None, &["100 ms", "(50%", name]);
        }
    }
}

#[test]
fn a_built_in_function_that_blocks_is_no_work_on_the_cpu() {
    let job = one_step(|job| {
        preparing(job, FrameKind::Python, "<built-in method acquire of _thread.lock object>", 100 * MS);
        job.launch("kernel", 100 * MS);
    });
    let scene = job.end();
    assert!(ns(&scene.waiting()["other"]) > 99 * MS, "{}", scene.waiting());
    assert_says(
        &scene.report()["findings"][0],
        &["does not show whether the thread computes or is blocked"],
        &[],
    );
}

#[test]
fn a_stall_between_marked_steps_is_a_finding_and_says_what_its_step_includes() {
    let mut job = Loop::new();
    for _ in 0..50 {
        job.blocked(Sleep, 30 * MS);
        job.steps(1, |job| job.compute(20 * MS));
    }
    let scene = job.end();
    assert_leads(&scene.report(), "sleep", Some(20.0), &["between steps", "49 times, for 30.0 ms"]);
    assert!(scene.text(false).replace("\n ", "").contains("With the time between steps, 49.4 ms a step"));
}

#[test]
fn a_job_that_replays_graphs_is_not_told_to_use_one() {
    let mut job = Loop::of(20, dispatch);
    assert_says(
        finding(&Loop::of(20, dispatch).end().report(), "launch_bound"),
        &["as a CUDA graph"],
        &["optimizer"],
    );
    job.scene.edit(MAIN).calls.iter_mut().for_each(|call| call.kind = CallKind::GraphLaunch);
    assert_says(finding(&job.end().report(), "launch_bound"), &["graphs already"], &["CUDA graph"]);
}

#[test]
fn a_fused_optimizer_is_advised_only_to_a_job_without_one() {
    for (functor, is_advised) in [("PointwiseOpScalarFunctor", true), ("FusedAdamMathFunctor", false)] {
        let job = Loop::of(20, |job| {
            dispatch(job);
            job.launch(&format!("multi_tensor_apply_kernel<{functor}>"), 50);
            job.scene.span(MAIN, SpanKind::Optimizer, 1, job.now - 1..job.now);
        });
        let action = finding(&job.end().report(), "launch_bound")["action"].to_string();
        assert_eq!(action.contains("fused optimizer"), is_advised, "{action}");
    }
}

#[test]
fn copies_that_are_pinned_and_asynchronous_lack_only_a_stream() {
    let job = Loop::of(40, |job| {
        let copy = job.launch("Memcpy HtoD", 10 * MS);
        (copy.kind, copy.bytes) = (OpKind::Copy(CopyDirection::HostToDevice), 250_000_000);
        job.launch("kernel", 30 * MS);
    });
    assert_says(
        finding(&job.end().report(), "copies"),
        &["stream of its own"],
        &["pin_memory", "non_blocking"],
    );
}

#[test]
fn a_smaller_card_is_advised_only_to_a_job_that_is_fed() {
    let light = |host: Ns| {
        let job = Loop::of(40, |job| {
            job.host(host);
            job.launch("kernel", 20 * MS);
        });
        let reading = |_| DeviceSample {
            memory_used_bytes: Some(4 * GB),
            sm_activity_percent: Some(10),
            ..Default::default()
        };
        monitored(job.end(), reading).report()
    };
    assert_eq!(ids(&light(0)), ["oversized_card"]);
    assert_eq!(ids(&light(40 * MS)), ["host_cpu"]);
}

#[test]
fn a_busy_gpu_is_not_plainly_healthy() {
    let verdict = |elementwise: Ns, active| {
        let job = Loop::of(40, |job| {
            job.launch("sm90_xmma_gemm_bf16bf16_bf16f32_f32", 20 * MS);
            job.launch("vectorized_elementwise_kernel", elementwise * MS);
        });
        let reading = |_| DeviceSample { sm_activity_percent: active, ..Default::default() };
        let verdict = &monitored(job.end(), reading).report()["verdict"];
        format!("{} {}", verdict["state"], verdict["text"])
    };
    for (verdict, words) in [
        (verdict(5, None), ["\"healthy\"", "not measured"]),
        (verdict(30, None), ["\"unknown\"", "60% of that is elementwise"]),
        (verdict(5, Some(20)), ["\"unknown\"", "only 20%"]),
    ] {
        assert!(words.iter().all(|words| verdict.contains(words)), "{verdict}");
    }
}

const LIGHTNING: &Frames = &[
    ("<module>", "train.py", 27),
    ("Trainer.fit", "/v/site-packages/lightning/pytorch/trainer/trainer.py", 584),
    ("_FitLoop.run", "/v/site-packages/lightning/pytorch/loops/fit_loop.py", 217),
];
const TRAINER: &Frames = &[
    ("<module>", "train.py", 30),
    ("Trainer._inner_training_loop", "/v/site-packages/transformers/trainer.py", 1700),
];
const FETCH: &Frames = &[
    ("_MapDatasetFetcher.fetch", "/v/site-packages/torch/utils/data/_utils/fetch.py", 54),
    ("DatasetFolder.__getitem__", "/v/site-packages/torchvision/datasets/folder.py", 247),
];
const JITTER: &Frames = &[
    ("Compose.__call__", "/v/site-packages/torchvision/transforms/transforms.py", 95),
    ("Module._call_impl", "/v/site-packages/torch/nn/modules/module.py", 1789),
    ("ColorJitter.forward", "/v/site-packages/torchvision/transforms/transforms.py", 1280),
    ("Image.convert", "/v/site-packages/PIL/Image.py", 1150),
];
const DECODE: &Frames = &[
    ("Image.convert", "/v/site-packages/PIL/Image.py", 1020),
    ("ImageFile.load", "/v/site-packages/PIL/ImageFile.py", 412),
    ("JpegImageFile.load_read", "/v/site-packages/PIL/JpegImagePlugin.py", 415),
];

/// Gives every call the site `outer`, and within it `waiting` for a synchronisation.
fn called_from(scene: &mut Scene, outer: &Frames, waiting: &Frames) {
    let forward = [("Linear.forward", "/v/site-packages/torch/nn/modules/linear.py", 134)];
    let [launch, sync] = [&forward[..], waiting].map(|inner| scene.stack(&[outer, inner].concat()));
    let calls = scene.edit(MAIN).calls.iter_mut();
    calls.for_each(|call| call.stack = if call.kind == CallKind::Sync { sync } else { launch });
}

/// Under `outer`, each batch takes 30 ms in a transform and 10 ms in decoding, both called from `dataset`.
fn loading(outer: &Frames, dataset: &Frames) -> Value {
    let mut job = Loop::of(20, |job| {
        job.scene.span(MAIN, SpanKind::Produce, 1, job.now..job.now + 40 * MS);
        for (tick, inner) in (0..).zip([JITTER, JITTER, JITTER, DECODE]) {
            job.scene.sample(
                MAIN,
                job.now + (10 * tick + 5) * MS,
                &[outer, FETCH, dataset, inner].concat(),
                true,
            );
        }
        job.span(SpanKind::Fetch, 0, 40 * MS);
        job.compute(20 * MS);
    });
    called_from(&mut job.scene, outer, &[]);
    job.end().report()
}

#[test]
fn under_a_line_that_holds_the_loop_the_librarys_functions_are_named() {
    let places = ["ColorJitter.forward (transforms.py) for 75%", "JPEG decoding for 25%", "Try num_workers="];
    assert_says(finding(&loading(LIGHTNING, &[]), "dataloader"), &places, &["train.py"]);
    let own = [("Photos.load", "photos.py", 9)];
    assert_says(
        finding(&loading(LIGHTNING, &own), "dataloader"),
        &["in Photos.load (photos.py:9)."],
        &["Color"],
    );
    assert_says(finding(&loading(TRAINER, &[]), "dataloader"), &["Try dataloader_num_workers="], &[]);
}

#[test]
fn under_trainer_its_own_settings_are_advised() {
    let waiting_in = |inner: &Frames| {
        let mut job = Loop::of(20, |job| {
            job.scene.sample(MAIN, job.now, TRAINER, true);
            job.launch("sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_ffma", 30 * MS);
            job.sync();
            job.host(10 * MS);
        });
        called_from(&mut job.scene, TRAINER, inner);
        job.end().report()
    };
    let report = waiting_in(&[("Trainer._run_epoch", TRAINER[1].1, 1963)]);
    assert_says(finding(&report, "sync"), &["logging_nan_inf_filter=False"], &[".item()", "train.py"]);
    assert_says(finding(&report, "fp32"), &["bf16=True", "tf32=True"], &["autocast"]);
    let report = waiting_in(&[("Trainer._maybe_log_save_evaluate", TRAINER[1].1, 2298)]);
    assert_says(finding(&report, "sync"), &["logging_steps"], &["logging_nan_inf_filter"]);
    let report = waiting_in(&[("Meter.on_step_end", "meter.py", 4)]);
    assert_says(finding(&report, "sync"), &["meter.py:4", ".item()"], &["logging_nan_inf_filter"]);
    // No setting removes a wait inside a library's model.
    let report =
        waiting_in(&[("GPT2Model.forward", "/v/site-packages/transformers/models/gpt2/modeling_gpt2.py", 9)]);
    assert_eq!(ids(&report), ["fp32"]);
}

#[test]
fn a_file_is_named_only_for_its_own_waits() {
    let blocked_on = |state| {
        let mut index = 0;
        let job = Loop::of(40, |job| {
            let [usual, rare] =
                ["/logs/run.txt", "/etc/innocent.cfg"].map(|name| job.scene.0.names.intern(name));
            let blocks =
                [(state, 20 * MS, usual)].into_iter().chain((index == 20).then_some((Storage, MS, rare)));
            for (state, time, resource) in blocks {
                job.scene.state(MAIN, job.now, state).resource = resource;
                job.host(time);
            }
            job.scene.state(MAIN, job.now, Running);
            job.scene.sample(MAIN, job.now - 10 * MS, &[("<module>", "train.py", 9)], false);
            job.compute(2 * MS);
            index += 1;
        });
        job.end().report()
    };
    assert_says(finding(&blocked_on(Pipe), "host_io"), &["a pipe", "train.py:9"], &["innocent", "File"]);
    assert_says(
        finding(&blocked_on(Storage), "host_io"),
        &["File I/O", "on /logs/run.txt"],
        &["innocent", "pipe"],
    );
}

#[test]
fn a_cards_precisions_follow_from_its_vendor_and_compute_capability() {
    let advice = |card: &str, capability: Option<(u32, u32)>, kernel: &str| {
        let mut job = Loop::of(20, |job| job.compute(MS));
        job.steps(20, |job| job.launch(kernel, 30 * MS).blocks = 0);
        let device = job.scene.device(ProcessId(0), 0);
        device.name = Some(card.into());
        device.compute_capability = capability.map(|(major, minor)| ComputeCapability { major, minor });
        let report = job.end().report();
        let action =
            list(&report["findings"]).iter().find(|it| it["id"] == "fp32").map(|it| it["action"].to_string());
        action.map(|action| [action.contains("bfloat16"), action.contains("TF32")])
    };
    let (cublas, rocblas) = ("sgemm_128x64_nn", "Cijk_Alik_Bljk_SB_MT64x16x32");
    for (card, capability, kernel, expected) in [
        ("NVIDIA A10G", Some((8, 6)), cublas, Some([true, true])),
        ("NVIDIA GeForce RTX 4090", Some((8, 9)), cublas, Some([true, true])),
        ("A card of next year", Some((13, 0)), cublas, Some([true, true])),
        ("NVIDIA GeForce RTX 2080 Ti", Some((7, 5)), cublas, Some([false, false])),
        ("NVIDIA GeForce GTX 1660", Some((7, 5)), cublas, None),
        ("Tesla P100-PCIE-16GB", Some((6, 0)), cublas, None),
        ("AMD Instinct MI210", Some((9, 0)), rocblas, Some([true, false])),
        ("AMD Instinct MI300X", Some((9, 4)), rocblas, Some([true, true])),
        ("AMD Radeon RX 6800", Some((10, 3)), rocblas, None),
        ("NVIDIA A10G", None, "ampere_sgemm_128x64_nn", Some([true, true])),
    ] {
        assert_eq!(advice(card, capability, kernel), expected, "{card}");
    }
}

#[test]
fn a_kernels_kind_is_not_that_of_the_library_that_runs_it() {
    for (name, kind) in [
        (
            "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<float>>>(Params)",
            "attention",
        ),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_nn_align1>(Params)", "matrix_multiply"),
        ("void cutlass::Kernel<cutlass_tensorop_s1688fprop_optimized_tf32>(Params)", "convolution"),
        (
            "void split_embedding_codegen_forward_unweighted_kernel<float>(fbgemm_gpu::FixedDivisor)",
            "embedding",
        ),
        ("void fbgemm_gpu::permute_2D_data_kernel<long>(int)", "other"),
    ] {
        let rank = Loop::of(1, |job| job.launch(name, MS).blocks = 0).end().rank();
        assert_eq!(rank["top_kernels"][0]["kind"], kind, "{name}");
    }
}

#[test]
fn gaps_of_one_length_with_work_queued_look_like_time_slicing() {
    let with_gaps = |gap: fn(Ns) -> Ns| {
        let job = Loop::of(1, |job| {
            for index in 0..20 {
                job.free += gap(index);
                job.launch("kernel", 100);
            }
            job.sync();
        });
        job.end()
    };
    assert!(
        with_gaps(|index| 2300 + 5 * index).warns("20 gaps of 2.3 to 2.4 ms, which looks like time-slicing")
    );
    assert!(with_gaps(|index| 300 + 400 * index).warns("records are probably missing"));
}

#[test]
fn the_checker_finds_each_kind_of_contradiction() {
    let scene = stalling(&[12, 24, 36], 200 * MS);
    let (report, text) = (scene.report(), scene.text(false));
    let with_id = |id: &str| {
        let mut finding = report["findings"][0].clone();
        finding["id"] = id.into();
        json!([report["findings"][0], finding])
    };
    for (pointer, value, words) in [
        ("/mean_step_ns", json!(20_000_000), "the steps' mean"),
        ("/findings/0/step_ns", json!(20_000_000), "has a step of"),
        ("/findings/0/predicted_step_ns", json!(36_000_000), "predicts no less"),
        ("/findings", with_id("launch_bound"), "the host owns"),
        ("/findings/0/title", json!("Sleeping in every step."), "a few steps stand for all"),
        ("/findings/0/id", json!("fp32"), "no finding for rank 0's sleep"),
        ("/verdict/state", json!("healthy"), "no word on efficiency"),
    ] {
        let mut wrong = report.clone();
        *wrong.pointer_mut(pointer).unwrap() = value;
        assert!(contradictions(&wrong, &text).concat().contains(words), "{pointer}");
    }
    let by_the_median = text.replace("35.0 ms mean", "20.0 ms mean");
    assert!(contradictions(&report, &by_the_median).concat().contains("the headline has"));
}
