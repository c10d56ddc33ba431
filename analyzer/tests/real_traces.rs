//! Traces from real GPUs against figures worked out independently, and one from the installed PyTorch.

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;
use stepscope_analyzer::{Options, Survey};
use stepscope_testkit::{need, python, real_traces};
use stepscope_traces::import::read as read_trace;
use stepscope_traces::{SpanKind, Timeline};

/// The training traces with three marked steps or more.
const TRAINING: [&str; 6] = [
    "a100-compile-graphs",
    "a100-ddp-nccl",
    "resnet50-workers0",
    "resnet50-workers4",
    "v100-ns-epoch",
    "v100-rank1-nccl",
];

fn read(file: &Path) -> Timeline {
    read_trace(file, &Default::default(), &|_| {}).unwrap().into_timeline()
}

fn read_folder(folder: &Path) -> Vec<Timeline> {
    let mut files: Vec<PathBuf> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files.iter().map(|file| read(file)).collect()
}

fn report(job: &[Timeline]) -> Value {
    serde_json::to_value(Survey::new(job.to_vec(), &Options::default()).unwrap().analyze().unwrap().report())
        .unwrap()
}

fn folded(job: &[Timeline]) -> String {
    let mut text = Vec::new();
    let survey = Survey::new(job.to_vec(), &Options::default()).unwrap();
    let analysis = survey.analyze().unwrap();
    analysis.flame_graph().unwrap().write_folded(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

fn expected(traces: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(traces.join("expected.json")).unwrap()).unwrap()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A figure of each step; one that is left out is zero.
fn of_steps(rank: &Value, pointer: &str) -> Vec<i64> {
    list(&rank["steps"])
        .iter()
        .map(|step| step.pointer(pointer).and_then(Value::as_i64).unwrap_or(0))
        .collect()
}

fn median(mut values: Vec<i64>) -> f64 {
    values.sort_unstable();
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) as f64 / 2.0
}

/// How a rank's report differs from its row of `expected.json`.
fn differences(rank: &Value, row: &Value) -> Vec<String> {
    let mut found = Vec::new();
    let mut compare = |what: &str, actual: &Value, wanted: &Value| {
        if actual != wanted {
            found.push(format!("{what} is {actual}, not {wanted}"));
        }
    };
    for count in ["kernels", "copies"] {
        compare(count, &rank["counts"][count], &row[count]);
    }
    for (figure, wanted) in row["activity"].as_object().unwrap() {
        compare(figure, &rank["activity"][figure], wanted);
    }
    if let Some(wanted) = row["marked_steps_idle_in_dataloader_ns"].as_i64() {
        let walls = of_steps(rank, "/wall_ns");
        compare("step_source", &rank["step_source"], &"marker".into());
        let actual: i64 = of_steps(rank, "/waiting/dataloader").iter().sum();
        if (actual - wanted).abs() * 100 > walls.iter().sum() {
            found.push(format!("dataloader is {actual}, not near {wanted}"));
        }
    }
    found
}

#[test]
fn every_expected_row_matches() {
    let traces = need!(real_traces());
    let mut wrong = Vec::new();
    for (set, rows) in expected(&traces).as_object().unwrap() {
        let report = report(&read_folder(&traces.join(set)));
        assert_eq!(report["complete"], true, "{set}: {}", report["warnings"]);
        let on_gpus: Vec<&Value> =
            list(&report["ranks"]).iter().filter(|rank| rank["device"] != "cpu").collect();
        assert_eq!(on_gpus.len(), list(rows).len(), "{set}");
        for row in list(rows) {
            let rank =
                on_gpus.iter().find(|rank| rank["device"] == format!("cuda:{}", row["device"])).unwrap();
            wrong
                .extend(differences(rank, row).iter().map(|line| format!("{set} {}: {line}", row["device"])));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// The folder of a set, among the traces or the cases beside them.
fn set_folder(traces: &Path, set: &str) -> PathBuf {
    Some(traces.join(set))
        .filter(|folder| folder.exists())
        .unwrap_or_else(|| traces.join("../cases").join(set))
}

#[test]
fn the_median_step_is_the_pace_of_the_device() {
    let traces = need!(real_traces());
    let cases = expected(&traces.join("../cases"));
    let paces =
        cases.as_object().unwrap().iter().filter_map(|(set, row)| Some((set, row["pace_ns"].as_f64()?)));
    let errors: Vec<(&String, f64)> = paces
        .map(|(set, pace)| {
            let report = report(&read_folder(&set_folder(&traces, set)));
            (set, report["ranks"][0]["summary"]["median_step_ns"].as_f64().unwrap() / pace - 1.0)
        })
        .collect();
    assert!(errors.len() >= 10 && errors.iter().all(|(_, error)| error.abs() < 0.03), "{errors:?}");
}

#[test]
fn steps_hold_their_own_work_and_none_from_before_the_capture() {
    let traces = need!(real_traces());
    for (set, count, milliseconds) in [
        ("tinylm-compile", 5, 22.9),
        ("tinylm-graphs", 5, 22.9),
        ("v100-ns-epoch", 5, 95.6),
        ("h100-qwen", 1, 35.0),
        ("mi250-toy", 1, 9.29),
        ("vllm-prefill-decode", 1, 156.5),
        ("rocm-vllm-graph", 1, 10.7),
        ("b200-vllm", 1, 87.4),
    ] {
        let rank = &report(&read_folder(&set_folder(&traces, set)))["ranks"][0];
        let mean = rank["summary"]["wall_ns"].as_f64().unwrap() / rank["summary"]["steps"].as_f64().unwrap();
        assert_eq!(list(&rank["steps"]).len(), count, "{set}");
        assert!((mean / 1e6 / milliseconds - 1.0).abs() < 0.02, "{set}: {:?}", of_steps(rank, "/wall_ns"));
    }
}

#[test]
fn the_dataloader_starves_resnet_only_without_workers() {
    let traces = need!(real_traces());
    let percent = |set: &str| {
        let report = report(&read_folder(&traces.join(set)));
        let total = |pointer| of_steps(&report["ranks"][0], pointer).iter().sum::<i64>() as f64;
        100.0 * total("/waiting/dataloader") / total("/wall_ns")
    };
    let (without, with) = (percent("resnet50-workers0"), percent("resnet50-workers4"));
    assert!((without - 33.9).abs() < 1.0 && with < 2.0, "{without}% and {with}%");
}

#[test]
fn rank_7_holds_dlrm_up_whatever_the_clocks_say() {
    let mut job = read_folder(&need!(real_traces()).join("dlrm-8rank"));
    let aligned = report(&job)["stragglers"].clone();
    assert_eq!(list(&aligned).iter().map(|straggler| &straggler["rank"]).collect::<Vec<_>>(), [7]);
    // The others spend 4.9 ms longer in collectives than it does, on average.
    assert!((4_000_000..6_000_000).contains(&aligned[0]["cost_ns"].as_i64().unwrap()), "{aligned}");

    for (rank, timeline) in (0..).zip(&mut job) {
        timeline.origin.epoch_offset = Some(rank * 5 % 8 * 1_700_000);
    }
    let skewed = report(&job)["stragglers"].clone();
    assert_eq!((list(&skewed).len(), &skewed[0]["rank"]), (1, &aligned[0]["rank"]));
    assert!(
        (skewed[0]["cost_ns"].as_i64().unwrap() - aligned[0]["cost_ns"].as_i64().unwrap()).abs() < 50_000
    );
}

#[test]
fn ranks_0_and_6_of_megatron_are_late_by_turns() {
    let report = report(&read_folder(&need!(stepscope_testkit::real_cases()).join("megatron-tp8")));
    let mut named: Vec<Option<u64>> =
        list(&report["stragglers"]).iter().map(|it| it["rank"].as_u64()).collect();
    named.sort_unstable();
    assert_eq!(named, [Some(0), Some(6)]);
}

#[test]
fn a_straggler_whose_gpu_stands_with_work_queued_is_not_told_of_logging() {
    let report = report(&read_folder(&need!(stepscope_testkit::real_cases()).join("megatron-tp2-train")));
    let advice =
        list(&report["findings"]).iter().find(|it| it["id"] == "straggler").unwrap()["action"].to_string();
    assert!(advice.contains("the same GPU") && !advice.contains("logging"), "{advice}");
}

#[test]
fn two_captures_of_one_rank_follow_each_other() {
    let first = read_folder(&need!(real_traces()).join("a100-ddp-nccl")).remove(0);
    let mut second = first.clone();
    second.origin.epoch_offset = first.origin.epoch_offset.map(|offset| offset + 60_000_000_000);
    let report = report(&[first, second]);
    assert_eq!((list(&report["ranks"]).len(), list(&report["ranks"][0]["steps"]).len()), (1, 6));
}

/// The job without its annotations, then without operators too, then with nothing but the GPU's events.
fn stripped(mut job: Vec<Timeline>) -> [Vec<Timeline>; 3] {
    let threads = |job: &mut Vec<Timeline>, strip: fn(&mut stepscope_traces::Thread)| {
        job.iter_mut().flat_map(|timeline| &mut timeline.threads).for_each(strip);
        job.clone()
    };
    let unannotated = threads(&mut job, |thread| thread.spans.retain(|span| span.kind == SpanKind::Backward));
    let calls_only = threads(&mut job, |thread| (thread.spans, thread.stacks) = Default::default());
    let ops = job.iter_mut().flat_map(|timeline| &mut timeline.devices).flat_map(|device| &mut device.ops);
    ops.for_each(|op| op.launch = None);
    [unannotated, calls_only, threads(&mut job, |thread| thread.calls.clear())]
}

#[test]
fn inferred_steps_agree_with_the_marked_ones() {
    let traces = need!(real_traces());
    let expected = expected(&traces);
    for set in TRAINING {
        let marked =
            median(list(&expected[set][0]["marked_step_wall_ns"]).iter().filter_map(Value::as_i64).collect());
        for (level, job) in stripped(read_folder(&traces.join(set))).iter().enumerate() {
            let rank = &report(job)["ranks"][0];
            assert_eq!(rank["step_source"], "inferred", "{set}, stripped {level}");
            let walls = of_steps(rank, "/wall_ns");
            assert!((median(walls.clone()) / marked - 1.0).abs() < 0.1, "{set}, stripped {level}: {walls:?}");
        }
    }
}

#[test]
fn a_trace_without_markers_gets_its_steps() {
    let job = read_folder(&need!(real_traces()).join("resnet-2080ti-nosteps"));
    let by_optimizer = of_steps(&report(&job)["ranks"][0], "/wall_ns");
    assert_eq!(by_optimizer.len(), 30);
    for job in stripped(job) {
        let inferred = of_steps(&report(&job)["ranks"][0], "/wall_ns");
        // The first step tunes its convolutions, so it is like no other.
        let agree =
            inferred.iter().zip(&by_optimizer[1..]).all(|(one, other)| (one - other).abs() * 20 < *other);
        assert!(inferred.len() == 29 && agree, "{inferred:?} against {by_optimizer:?}");
    }
}

#[test]
fn the_layers_of_one_pass_are_not_steps() {
    let traces = need!(real_traces());
    for set in ["alexnet-cudasync", "nsys-h100-2gpu", "nsys-mfu-2gpu", "mi210-gpu-only"] {
        for rank in list(&report(&read_folder(&traces.join(set)))["ranks"]) {
            assert_eq!(rank["step_source"], "none", "{set}: {:?}", of_steps(rank, "/wall_ns"));
        }
    }
    for set in [
        "h100-qwen",
        "b200-vllm",
        "rocm-vllm-graph",
        "../cases/vllm-prefill-decode",
        "dlrm-8rank",
        "mi250-toy",
        "nsys-mfu-2gpu",
    ] {
        for (level, job) in stripped(read_folder(&traces.join(set))).iter().enumerate() {
            for rank in list(&report(job)["ranks"]) {
                assert_eq!(
                    rank["step_source"],
                    "none",
                    "{set}, stripped {level}: {:?}",
                    of_steps(rank, "/wall_ns")
                );
            }
        }
    }
}

#[test]
fn kernels_stand_under_the_operators_and_frames_that_launched_them() {
    let traces = need!(real_traces());
    for (set, frames) in [
        ("h100-qwen", &["compute;", "modeling_qwen2.py", "aten::linear", "aten::mm", "gemm"][..]),
        ("resnet50-workers0", &["compute;", "resnet.py", "aten::conv2d", "aten::cudnn_convolution", "cudnn"]),
        (
            "a100-ddp-nccl",
            &["compute;", "## backward ##", "ConvolutionBackward0", "aten::convolution_backward", "wgrad"],
        ),
        ("nsys-mfu-2gpu", &["communication;", "c10d::alltoall_base_", "ncclDevKernel_SendRecv"]),
    ] {
        let in_order = |line: &str| {
            frames.iter().try_fold(line, |rest, frame| Some(rest.split_once(frame)?.1)).is_some()
        };
        assert!(folded(&read_folder(&traces.join(set))).lines().any(in_order), "{set}");
    }
}

/// Profiles two ranks of `jobs/profiled.py`, and gives their traces and stopwatches.
fn profile(python: &Path) -> (Vec<Timeline>, Vec<Value>) {
    let folder = tempfile::tempdir().unwrap();
    let job = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs/profiled.py");
    let ranks =
        ["0", "1"].map(|rank| Command::new(python).arg(&job).arg(rank).current_dir(&folder).spawn().unwrap());
    assert_eq!(ranks.map(|mut rank| rank.wait().unwrap().success()), [true; 2]);
    let stopwatch = |rank| {
        serde_json::from_slice(&std::fs::read(folder.path().join(format!("stopwatch{rank}"))).unwrap())
            .unwrap()
    };
    let traces = ["rank0.json", "rank1.json.gz"].map(|name| read(&folder.path().join(name)));
    (traces.into(), (0..2).map(stopwatch).collect())
}

#[test]
fn a_trace_from_the_installed_pytorch_imports() {
    let (job, stopwatches) = profile(&need!(python()));
    let report = report(&job);
    assert_eq!((&report["source"], &report["complete"]), (&"kineto".into(), &true.into()));
    assert_eq!(list(&report["ranks"]).len(), 2);
    for (rank, stopwatch) in list(&report["ranks"]).iter().zip(&stopwatches) {
        assert_eq!((&rank["device"], &rank["step_source"]), (&"cpu".into(), &"marker".into()));
        let (walls, loading) = (of_steps(rank, "/wall_ns"), of_steps(rank, "/waiting/dataloader"));
        assert_eq!(walls.len(), 5);
        let error = loading.iter().sum::<i64>() - stopwatch["loading_ns"].as_i64().unwrap();
        assert!(error.abs() * 20 < walls.iter().sum(), "{loading:?} against {stopwatch}");
    }
    let stragglers = list(&report["stragglers"]);
    assert_eq!(stragglers.iter().map(|straggler| &straggler["rank"]).collect::<Vec<_>>(), [1], "{report}");
    assert!(
        folded(&job)
            .lines()
            .any(|line| line.starts_with("waiting;dataloader;") && line.contains("__getitem__"))
    );
}
