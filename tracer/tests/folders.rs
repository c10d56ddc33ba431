//! Log folders as profilers leave them: which of their files are one job.

use serde_json::{Value, json};
use stepscope_testkit::{Sandbox, need, real_traces, succeed, text};

const MS: i64 = 1_000_000;
/// In the microseconds of a trace.
const SECOND: i64 = 1_000_000;

/// Three steps of one process, as `torch.profiler` writes them. Times are in microseconds.
#[derive(Clone, Copy)]
struct Trace {
    pid: i64,
    /// And the size of its world, which gives each step an all-reduce.
    rank: Option<(u32, u32)>,
    gpu: Option<u32>,
    start: i64,
    first_step: i64,
    step: i64,
    fetch: i64,
    trains: bool,
}

const ALONE: Trace = Trace {
    pid: 5000,
    rank: None,
    gpu: Some(0),
    start: 100 * SECOND,
    first_step: 2,
    step: 20_000,
    fetch: 4000,
    trains: true,
};

/// Of two ranks, in which rank 1 fetches for longer.
fn rank(rank: u32) -> Trace {
    let fetch = 4000 + 3000 * i64::from(rank);
    Trace { pid: 5000 + i64::from(rank), rank: Some((rank, 2)), gpu: Some(rank), fetch, ..ALONE }
}

impl Trace {
    fn events(self) -> Vec<Value> {
        let host = |category: &str, name: &str, at: i64, length: i64, id: i64| json!({"ph": "X", "cat": category, "name": name, "pid": self.pid, "tid": self.pid, "ts": at, "dur": length, "args": {"correlation": id}});
        let mut events = Vec::new();
        for step in 0..3 {
            let at = self.start + step * self.step;
            let (fetched, end) = (at + self.fetch, at + self.step);
            let marker = format!("ProfilerStep#{}", self.first_step + step);
            events.push(host("user_annotation", &marker, at, self.step, 0));
            events.push(host("user_annotation", "enumerate(DataLoader)#_Iter.__next__", at, self.fetch, 0));
            events.push(host("cpu_op", "aten::mm", fetched, 100, 0));
            events.extend(
                self.trains.then(|| host("user_annotation", "Optimizer.step#SGD.step", end - 50, 40, 0)),
            );
            let Some(gpu) = self.gpu else { continue };
            let all_reduce = ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", fetched + 5020, end - 100);
            let kernels = [("gemm", fetched + 20, fetched + 5020)].into_iter();
            for (index, (name, from, to)) in (0..).zip(kernels.chain(self.rank.map(|_| all_reduce))) {
                let id = 1 + 2 * step + index;
                events.push(host("cuda_runtime", "cudaLaunchKernel", fetched + 5 + 30 * index, 10, id));
                events.push(json!({"ph": "X", "cat": "kernel", "name": name, "pid": gpu, "tid": 7, "ts": from, "dur": to - from, "args": {"correlation": id, "device": gpu, "stream": 7}}));
            }
        }
        events
    }

    fn with_events(self, events: Vec<Value>) -> String {
        let mut trace = json!({"baseTimeNanoseconds": 1_700_000_000_000_000_000_i64, "traceEvents": events});
        if let Some((rank, world_size)) = self.rank {
            trace["distributedInfo"] = json!({"rank": rank, "world_size": world_size});
        }
        trace.to_string()
    }

    fn text(self) -> String {
        self.with_events(self.events())
    }

    /// The same in another run, with slower steps.
    fn rerun(self, seconds_later: i64) -> Self {
        Self { pid: self.pid + 700, start: self.start + seconds_later * SECOND, step: 30_000, ..self }
    }
}

/// As SGLang merges: under the first's header, and with each pid rewritten.
fn merged(parts: &[Trace], rewrite: impl Fn(usize, &Value) -> Value) -> String {
    let rewritten = |(index, part): (usize, &Trace)| {
        let mut events = part.events();
        events.iter_mut().for_each(|event| event["pid"] = rewrite(index, &event["pid"]));
        events
    };
    parts[0].with_events(parts.iter().enumerate().flat_map(rewritten).collect())
}

fn labelled(index: usize, pid: &Value) -> Value {
    format!("[TP{index:02}] {pid}").into()
}

struct Outcome {
    report: Value,
    notices: String,
}

fn folder(files: &[(&str, String)]) -> Sandbox {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    files.iter().for_each(|(name, text)| drop(sandbox.write(&format!("log/{name}"), text)));
    sandbox
}

fn report_of(sandbox: &Sandbox, paths: &[&str]) -> Outcome {
    let output = succeed(sandbox.stepscope(&["report", "--json"]).args(paths));
    Outcome { report: serde_json::from_slice(&output.stdout).unwrap(), notices: text(&output.stderr) }
}

fn report(files: &[(&str, String)]) -> Outcome {
    report_of(&folder(files), &["log"])
}

impl Outcome {
    /// Each rank's number, pid and count of steps.
    fn ranks(&self) -> Vec<[i64; 3]> {
        let number = |value: &Value| value.as_i64().unwrap();
        let of_rank = |rank: &Value| {
            [number(&rank["rank"]), number(&rank["pid"]), rank["steps"].as_array().unwrap().len() as i64]
        };
        self.report["ranks"].as_array().unwrap().iter().map(of_rank).collect()
    }

    fn warnings(&self) -> String {
        self.report["warnings"].to_string()
    }

    #[track_caller]
    fn assert_is_the_pair(&self) {
        assert_eq!(self.ranks(), [[0, 5000, 3], [1, 5001, 3]], "{}", self.notices);
        let stragglers = self.report["stragglers"].as_array().unwrap();
        assert_eq!(stragglers.iter().map(|it| &it["rank"]).collect::<Vec<_>>(), [1]);
        assert!(!self.warnings().contains("missing"), "{}", self.warnings());
    }
}

#[test]
fn of_two_runs_the_later_is_read_and_the_other_is_named() {
    for seconds_later in [2, 86_400] {
        let sandbox = folder(&[
            ("z-old-0.json", rank(0).text()),
            ("z-old-1.json", rank(1).text()),
            ("new-0.json", rank(0).rerun(seconds_later).text()),
            ("new-1.json", rank(1).rerun(seconds_later).text()),
        ]);
        let by_a_glob = ["log/new-0.json", "log/new-1.json", "log/z-old-0.json", "log/z-old-1.json"];
        for paths in [&["log"][..], &by_a_glob] {
            let outcome = report_of(&sandbox, paths);
            assert_eq!(outcome.ranks(), [[0, 5700, 3], [1, 5701, 3]]);
            assert_eq!(outcome.report["ranks"][0]["steps"][1]["wall_ns"], 30 * MS);
            assert!(outcome.warnings().contains("its files: log/z-old-0.json, log/z-old-1.json"));
        }
        report_of(&sandbox, &by_a_glob[2..]).assert_is_the_pair();
    }
}

#[test]
fn runs_of_one_process_are_no_ranks_whether_in_turn_or_at_once() {
    for seconds_later in [0, 5] {
        let outcome = report(&[("a/t.json", ALONE.text()), ("b/t.json", ALONE.rerun(seconds_later).text())]);
        assert_eq!(outcome.ranks(), [[0, 5700, 3]]);
        assert!(outcome.warnings().contains("its files: log/a/t.json"), "{}", outcome.warnings());
    }
}

#[test]
fn a_file_that_an_earlier_run_left_does_not_fill_a_gap() {
    let sandbox = folder(&[("0.json", rank(0).rerun(600).text()), ("1.json", rank(1).text())]);
    let outcome = report_of(&sandbox, &["log"]);
    assert_eq!(outcome.ranks(), [[0, 5700, 3]]);
    assert!(outcome.warnings().contains("its files: log/1.json"), "{}", outcome.warnings());
}

#[test]
fn ranks_on_a_clock_that_is_far_out_are_known_by_their_collectives() {
    let late = Trace { start: ALONE.start + 3600 * SECOND, ..rank(1) };
    let outcome = report(&[("0.json", rank(0).text()), ("1.json", late.text())]);
    assert_eq!(outcome.ranks(), [[0, 5000, 3], [1, 5001, 3]]);
}

#[test]
fn traces_without_a_rank_are_ranks_if_they_communicate() {
    let [first, second] = [0, 1].map(|number| ALONE.with_events(rank(number).events()));
    report(&[("a.json", first), ("b.json", second)]).assert_is_the_pair();
}

#[test]
fn successive_captures_are_one_job_but_a_container_that_runs_again_is_not() {
    let later =
        |seconds: i64, first_step| Trace { start: ALONE.start + seconds * SECOND, first_step, ..ALONE };
    let steps =
        |name, second: Trace| report(&[("box_5000.1.json", ALONE.text()), (name, second.text())]).ranks();
    assert_eq!(steps("box_5000.2.json", later(3600, 900)), [[0, 5000, 6]]);
    assert_eq!(steps("box_5000.2.json", later(1, 2)), [[0, 5000, 6]]);
    assert_eq!(steps("box_5000.2.json", later(3600, 2)), [[0, 5000, 3]]);
    assert_eq!(steps("other_5000.2.json", later(30, 900)), [[0, 5000, 3]]);
}

#[test]
fn a_merged_trace_beside_its_parts_counts_once() {
    let renumbered = |index: usize, pid: &Value| json!(pid.as_i64().unwrap() + 100_000 * (index as i64 + 1));
    let parts = [rank(0), rank(1)];
    for all in [merged(&parts, labelled), merged(&parts, |_, pid| pid.clone()), merged(&parts, renumbered)] {
        let outcome = report(&[
            ("9-TP-0.json", rank(0).text()),
            ("9-TP-1.json", rank(1).text()),
            ("merged-9.json", all),
        ]);
        outcome.assert_is_the_pair();
        assert!(outcome.notices.contains("skipped log/merged-9.json"), "{}", outcome.notices);
    }
    let with_one_part =
        report(&[("9-TP-0.json", rank(0).text()), ("merged-9.json", merged(&parts, labelled))]);
    with_one_part.assert_is_the_pair();
    assert!(with_one_part.notices.contains("skipped log/9-TP-0.json"), "{}", with_one_part.notices);
}

#[test]
fn a_merged_trace_alone_has_all_its_ranks() {
    let each_on_its_own_gpu_zero = [rank(0), Trace { gpu: Some(0), ..rank(1) }];
    let in_reverse = [Trace { gpu: Some(1), ..rank(0) }, Trace { gpu: Some(0), ..rank(1) }];
    for parts in [each_on_its_own_gpu_zero, in_reverse] {
        report(&[("merged.json", merged(&parts, labelled))]).assert_is_the_pair();
    }
    report(&[("merged.json", merged(&[rank(0), rank(1)], |_, pid| pid.clone()))]).assert_is_the_pair();

    let of_four = [0, 1].map(|number| Trace { rank: Some((number, 4)), ..rank(number) });
    let one_node = report(&[("merged.json", merged(&of_four, labelled))]);
    assert_eq!(one_node.report["missing_ranks"], json!([{"first": 2, "last": 3}]));
}

#[test]
fn an_annotated_copy_counts_once() {
    let mut events = ALONE.events();
    events.push(json!({"ph": "C", "name": "Queue Length", "pid": 0, "ts": ALONE.start, "args": {"7": 1}}));
    let outcome = report(&[("t.json", ALONE.text()), ("t_with_counters.json", ALONE.with_events(events))]);
    assert_eq!(outcome.ranks(), [[0, 5000, 3]]);
    assert!(outcome.notices.contains("skipped log/t_with_counters.json"), "{}", outcome.notices);
}

#[test]
fn a_front_end_without_gpu_work_is_no_rank() {
    // It starts first and stops last.
    let front_end =
        Trace { pid: 4900, gpu: None, start: ALONE.start - 9000, step: 40_000, trains: false, ..ALONE };
    for claimed in [None, Some((0, 2))] {
        let name = "box_4900.async_llm.1.pt.trace.json";
        let text = Trace { rank: claimed, ..front_end }.text();
        let outcome = report(&[(name, text), ("0.json", rank(0).text()), ("1.json", rank(1).text())]);
        outcome.assert_is_the_pair();
        assert!(outcome.warnings().contains(&format!("is no rank. Name it alone to see it: log/{name}")));
    }
}

#[test]
fn a_trace_without_events_is_named_and_does_not_hide_the_others() {
    let outcome = report(&[
        ("idle.json", ALONE.with_events(Vec::new())),
        ("0.json", rank(0).text()),
        ("1.json", rank(1).text()),
    ]);
    outcome.assert_is_the_pair();
    assert!(outcome.notices.contains("skipped log/idle.json"), "{}", outcome.notices);
}

#[test]
fn a_validation_trace_is_evaluation() {
    let validation =
        Trace { start: ALONE.start + 900 * SECOND, step: 6000, fetch: 100, trains: false, ..ALONE };
    let by_its_name =
        (Trace { trains: false, ..ALONE }, "fit-[Strategy]SingleDeviceStrategy.validation_step.2.json");
    for (training, name) in [by_its_name, (ALONE, "box_5000.2.json")] {
        let outcome = report(&[("box_5000.1.json", training.text()), (name, validation.text())]);
        assert_eq!(outcome.ranks(), [[0, 5000, 3]], "{name}");
        let rank = &outcome.report["ranks"][0];
        assert_eq!(rank["steps"][1]["wall_ns"], 20 * MS);
        assert_eq!(rank["phases"]["eval_ns"], 18 * MS, "{}", rank["phases"]);
    }
    let alone = report(&[("validate-validation_step.json", validation.text())]);
    assert_eq!(alone.ranks(), [[0, 5000, 3]]);
}

#[test]
fn output_folders_are_one_job_only_as_ranks_of_one_world() {
    let sandbox = folder(&[]);
    let record = |folder: &str, variables: &[(&str, &str)]| {
        let mut run =
            sandbox.stepscope(&["run", "-o", folder, "--simulate-gpu", "--host", "off", "--no-stacks"]);
        run.args(["--", "./stepscope", "demo-job", "tenant", "200", "2", "1000", "20"]);
        succeed(run.envs(variables.iter().copied()));
    };
    record("runs/first", &[]);
    record("runs/second", &[]);
    for paths in [&["runs"][..], &["runs/first", "runs/second"]] {
        let outcome = report_of(&sandbox, paths);
        assert_eq!(outcome.ranks(), report_of(&sandbox, &["runs/second"]).ranks());
        assert!(outcome.warnings().contains("its files: runs/first/"), "{}", outcome.warnings());
    }

    std::thread::scope(|scope| {
        for rank in ["0", "1"] {
            scope.spawn(move || record(&format!("nodes/{rank}"), &[("RANK", rank), ("WORLD_SIZE", "2")]));
        }
    });
    assert_eq!(
        report_of(&sandbox, &["nodes"]).ranks().iter().map(|rank| rank[0]).collect::<Vec<_>>(),
        [0, 1]
    );
}

#[test]
fn real_jobs_in_one_folder_stay_apart() {
    let traces = need!(real_traces());
    let sets = ["dlrm-8rank", "resnet50-workers0", "resnet50-workers4"].map(|set| traces.join(set));
    let outcome = report_of(&folder(&[]), &sets.each_ref().map(|set| set.to_str().unwrap()));
    assert_eq!(outcome.ranks().iter().map(|rank| rank[0]).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert!(outcome.warnings().contains("the files are of 3 jobs"), "{}", outcome.warnings());
}
