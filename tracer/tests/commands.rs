//! `demo`, `doctor`, `report` and `flamegraph`, as a user runs them.

use serde_json::{Value, json};
use std::os::unix::fs::PermissionsExt;
use stepscope_testkit::{Sandbox, as_ordinary_user, need, python, root, succeed, text};

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

fn stdout(sandbox: &Sandbox, arguments: &[&str]) -> String {
    text(&succeed(&mut sandbox.stepscope(arguments)).stdout)
}

/// Two steps of 1 ms, each with a kernel of 300 µs.
fn trace(rank: u32) -> String {
    let step = |n: u32| {
        let at = 1000 * n;
        [
            json!({"ph": "X", "cat": "user_annotation", "name": format!("ProfilerStep#{n}"), "pid": 9, "tid": 9, "ts": at, "dur": 1000}),
            json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "ts": at + 10, "dur": 5, "args": {"correlation": n}}),
            json!({"ph": "X", "cat": "kernel", "name": "exchange", "pid": 0, "tid": 7, "ts": at + 20, "dur": 300, "args": {"correlation": n, "device": 0, "stream": 7}}),
        ]
    };
    json!({"distributedInfo": {"rank": rank}, "traceEvents": ([step(1), step(2)].concat())}).to_string()
}

fn folded_total(folded: &str) -> i64 {
    folded.lines().map(|line| line.rsplit(' ').next().unwrap().parse::<i64>().unwrap()).sum()
}

#[test]
fn the_demo_is_labelled_simulated_and_its_files_agree() {
    let sandbox = sandbox();
    let output =
        succeed(sandbox.stepscope(&["demo", "--simulate-gpu", "-o", "out"]).env("PATH", "/nonexistent"));
    assert!(output.stdout.is_empty() && text(&output.stderr).contains("simulated"));
    let report = sandbox.json("out/report.json");
    assert_eq!(report, sandbox.report());
    assert_eq!((&report["simulated"], &report["sources"]["nvml"]["state"]), (&json!(true), &json!("on")));
    let [rank] = &report["ranks"].as_array().unwrap()[..] else { panic!("one rank") };
    let steady = || rank["steps"].as_array().unwrap().iter().filter(|step| step["warmup"] == false);
    let wall: i64 = steady().map(|step| step["wall_ns"].as_i64().unwrap()).sum();
    let dataloader: i64 = steady().filter_map(|step| step["waiting"]["dataloader"].as_i64()).sum();
    assert!(dataloader > wall / 10, "{dataloader} of {wall}");
    assert_eq!(folded_total(&stdout(&sandbox, &["flamegraph", "out", "--folded"])), wall);
    assert!(sandbox.read("out/flamegraph.svg").contains("dataloader"));
}

#[test]
fn a_folder_is_one_job_and_other_files_in_it_are_skipped() {
    let sandbox = sandbox();
    sandbox.write("job/b.json", trace(0));
    sandbox.write("job/node 2/a.json", trace(1));
    sandbox.write("job/notes.txt", "not a trace");
    let output = succeed(&mut sandbox.stepscope(&[
        "report",
        "job",
        "job/b.json",
        "--json",
        "--communication",
        "EXCH",
    ]));
    assert!(text(&output.stderr).contains("notes.txt"));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let ranks: Vec<_> = report["ranks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| (&rank["rank"], &rank["activity"]["communication_ns"]))
        .collect();
    assert_eq!(ranks, [(&json!(0), &json!(600_000)), (&json!(1), &json!(600_000))]);

    assert_eq!(folded_total(&stdout(&sandbox, &["flamegraph", "job", "--folded"])), 4_000_000);
    assert_eq!(
        folded_total(&stdout(&sandbox, &["flamegraph", "job", "--folded", "--rank", "1", "--steps", "1.."])),
        1_000_000
    );
    assert_eq!(stdout(&sandbox, &["flamegraph", "job", "-o", "graph.svg"]), "");
    assert!(sandbox.read("graph.svg").contains("exchange"));
}

#[test]
fn a_trace_beside_its_gzipped_copy_counts_once() {
    let sandbox = sandbox();
    succeed(sandbox.command("gzip").arg("--keep").arg(sandbox.write("job/trace.json", trace(0))));
    assert_eq!(folded_total(&stdout(&sandbox, &["flamegraph", "job", "--folded"])), 2_000_000);
}

#[test]
fn bad_input_ends_with_status_2_and_names_the_file_and_the_cause() {
    let sandbox = sandbox();
    sandbox.write("trace.json", trace(0));
    sandbox.write("empty/.hidden", "");
    sandbox.write("other.json", "{\"a\": 1}");
    sandbox.write("newer/recording.stepscope", b"STEPSCOPE\r\n\0\x07\0\0\0");
    let cases: [(&[&str], &[&str]); 7] = [
        (&["report", "missing"], &["missing", "No such file"]),
        (&["report", "empty"], &["empty", "no recording or trace"]),
        (&["report", "trace.json", "other.json"], &["other.json"]),
        (&["report", "newer"], &["newer", "version 7"]),
        (&["flamegraph", "trace.json", "--rank", "3"], &["rank 3"]),
        (&["flamegraph", "trace.json", "--steps", "5..2"], &["--steps"]),
        (&["flamegraph", "trace.json", "-o", "no/such.svg"], &["no/such.svg"]),
    ];
    for (arguments, expected) in cases {
        let output = sandbox.stepscope(arguments).output().unwrap();
        let message = text(&output.stderr);
        assert_eq!((output.status.code(), output.stdout.len()), (Some(2), 0), "{arguments:?}");
        assert!(expected.iter().all(|part| message.contains(part)), "{arguments:?}: {message}");
    }
}

#[test]
fn a_client_gets_no_verdict_but_the_corrected_command() {
    let sandbox = sandbox();
    let client = sandbox.write("srun", "#!/bin/sh\nsleep 0.1\n");
    std::fs::set_permissions(client, std::fs::Permissions::from_mode(0o755)).unwrap();
    let output = succeed(sandbox.run(&[]).args(["./srun", "-n", "2", "python", "train.py"]));
    assert!(text(&output.stderr).contains("./srun -n 2 stepscope run -o profile -- python train.py"));
    assert_eq!(sandbox.report()["ranks"], json!([]));
}

#[test]
fn doctor_finds_every_source_working_for_root() {
    need!(root());
    let python = need!(python());
    let mut doctor = sandbox_doctor(python.parent().unwrap().to_str().unwrap(), false);
    doctor.retain(|line| !line.starts_with("works"));
    assert_eq!(doctor, [""; 0]);
}

#[test]
fn doctor_tells_an_ordinary_user_what_is_off_and_how_to_fix_it() {
    let doctor = sandbox_doctor("/nonexistent", true);
    let line = |source: &str| doctor.iter().find(|line| line[7..].starts_with(source)).unwrap();
    assert!(line("eBPF").starts_with("off") && line("eBPF").contains("CAP_BPF"), "{doctor:?}");
    assert!(line("Python hook").starts_with("off") && line("Python hook").contains("the job's environment"));
    assert!(line("CUPTI (simulated)").starts_with("works"), "{doctor:?}");
}

fn sandbox_doctor(path: &str, unprivileged: bool) -> Vec<String> {
    let sandbox = sandbox();
    let mut doctor = sandbox.stepscope(&["doctor", "--simulate-gpu"]);
    if unprivileged {
        as_ordinary_user(&mut doctor);
    }
    text(&succeed(doctor.env("PATH", path)).stdout).lines().map(Into::into).collect()
}

#[test]
fn a_cpu_job_that_nothing_watches_is_unknown_and_one_without_steps_is_not_called_healthy() {
    let python = need!(python());
    let job = "import time, torch; torch.optim.SGD([torch.zeros(1)], lr=1).zero_grad(); list(torch.utils.data.DataLoader([1])); time.sleep(0.2)";
    for host in ["off", "auto"] {
        let sandbox = sandbox();
        succeed(sandbox.run(&["--host", host]).arg(&python).args(["-c", job]));
        let report = sandbox.report();
        assert_eq!(report["ranks"][0]["summary"]["compute_ns"] == 0, host == "off", "{report}");
        assert_ne!(report["verdict"]["state"], "healthy");
    }
}

#[test]
fn without_privileges_there_is_one_notice_and_a_report() {
    let sandbox = sandbox();
    let output = succeed(as_ordinary_user(&mut sandbox.run(&[])).args(["sh", "-c", "sleep 0.1"]));
    assert_eq!(text(&output.stderr).matches("CAP_BPF").count(), 1, "{}", text(&output.stderr));
    assert_eq!(sandbox.json("out/report.json")["sources"]["host"]["method"], "perf");
}

#[test]
fn an_imported_kernel_with_impossible_times_is_lost_and_changes_nothing_else() {
    for (earlier, longer) in [(-1_700_000_000_000_000_i64, 0), (40_000, 40_000)] {
        let step = |n: i64| {
            let at = 1_000_000_000 + 10_000 * n;
            let (start, length) = if n == 15 { (at + 50 - earlier, 3000 + longer) } else { (at + 50, 3000) };
            [
                json!({"ph": "X", "cat": "user_annotation", "name": format!("ProfilerStep#{n}"), "pid": 9, "tid": 9, "ts": at, "dur": 10_000}),
                json!({"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": 9, "tid": 9, "ts": at + 10, "dur": 5, "args": {"correlation": n + 1}}),
                json!({"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": start, "dur": length, "args": {"correlation": n + 1, "device": 0, "stream": 7}}),
            ]
        };
        let sandbox = sandbox();
        sandbox
            .write("trace.json", json!({"traceEvents": Vec::from_iter((0..30).flat_map(step))}).to_string());
        let report: Value =
            serde_json::from_str(&stdout(&sandbox, &["report", "trace.json", "--json"])).unwrap();
        let (rank, summary) = (&report["ranks"][0], &report["ranks"][0]["summary"]);
        assert_eq!(
            [&report["mean_step_ns"], &summary["compute_ns"], &rank["counts"]["lost"]],
            [10_000_000, 29 * 3_000_000, 1]
        );
        assert!(summary["unknown_ns"].as_i64() >= Some(3_000_000), "{summary}");
        assert!(
            report["warnings"].to_string().contains("leave out 1 GPU operation"),
            "{}",
            report["warnings"]
        );
    }
}
