use crate::*;
use stepscope_testkit::{need, real_traces};

/// Exports `trace` in every format, and gives what the readers find in each file.
fn exported(sandbox: &Sandbox, trace: &str) -> Option<Value> {
    for format in ["perfetto", "pprof"] {
        stdout(sandbox, &["export", trace, "--format", format, "-o", format]);
    }
    for (format, table) in
        ["parquet", "csv"].into_iter().flat_map(|it| ["steps", "kernels", "events"].map(|table| (it, table)))
    {
        stdout(
            sandbox,
            &["export", trace, "--format", format, "--table", table, "-o", &format!("{table}.{format}")],
        );
    }
    read_with(sandbox, "read_exports.py", &[])
}

fn agrees_with_the_report(sandbox: &Sandbox, trace: &str) -> Option<Value> {
    let (found, report) = (exported(sandbox, trace)?, json_of(sandbox, &["report", trace, "--json"]));
    let sum = |pointer: &str| -> i64 {
        list(&report["ranks"]).iter().filter_map(|rank| rank.pointer(pointer)?.as_i64()).sum()
    };
    for owner in ["compute", "communication", "copy", "waiting", "unknown"] {
        let expected = sum(&format!("/summary/{owner}_ns"));
        for file in ["pprof", "perfetto", "steps.parquet", "steps.csv", "events.parquet", "events.csv"] {
            assert_eq!(
                found[file]["owners"][owner].as_i64().unwrap_or(0),
                expected,
                "{owner} in {file} of {trace}"
            );
        }
        for file in
            ["kernels.parquet", "kernels.csv"].into_iter().filter(|_| !matches!(owner, "waiting" | "unknown"))
        {
            assert_eq!(
                found[file]["owners"][owner].as_i64().unwrap_or(0),
                expected,
                "{owner} in {file} of {trace}"
            );
        }
    }
    for file in ["steps.parquet", "steps.csv"] {
        assert_eq!(found[file]["dataloader"], sum("/summary/waiting/dataloader"), "{file} of {trace}");
    }
    for file in ["perfetto", "events.parquet", "events.csv"] {
        assert_eq!(found[file]["kernels"], sum("/counts/kernels"), "{file} of {trace}");
    }
    Some(found)
}

#[test]
fn a_recording_is_exported_with_its_launches_and_its_readings() {
    let sandbox = sandbox();
    record(&sandbox, "out", 40, 1_000_000);
    let found = need!(agrees_with_the_report(&sandbox, "out"));
    assert_eq!(found["perfetto"]["linked"], 40 * 16);
    assert!(list(&found["perfetto"]["counters"]).contains(&json!("utilisation")), "{found}");
    assert_eq!(found["pprof"]["comments"], json!(["simulated GPU"]));
}

#[test]
fn real_traces_are_exported_whole() {
    let traces = need!(real_traces());
    for name in ["resnet50-workers0", "nsys-h100-2gpu", "a100-ddp-nccl"] {
        need!(agrees_with_the_report(&sandbox(), traces.join(name).to_str().unwrap()));
    }
}

#[test]
fn pprof_itself_picks_a_rank_or_an_owner_by_its_label() {
    let (traces, pprof) =
        (need!(real_traces()), need!(tool("pprof/usr/lib/go-1.19/pkg/tool/linux_amd64/pprof")));
    let (sandbox, job) = (sandbox(), traces.join("dlrm-8rank"));
    stdout(&sandbox, &["export", job.to_str().unwrap(), "--format", "pprof", "-o", "job.pb.gz"]);
    let total = |focus: &str| -> i64 {
        let options =
            ["-top", "-unit=ns", "-nodefraction=0", "-symbolize=none", "-tagfocus", focus, "job.pb.gz"];
        let printed = stepscope_testkit::text(&succeed(sandbox.command(&pprof).args(options)).stdout);
        let shown = printed.split_once("accounting for ").and_then(|(_, rest)| rest.split_once("ns,"));
        shown.unwrap_or_else(|| panic!("{focus}: {printed}")).0.parse().unwrap()
    };
    let report = json_of(&sandbox, &["report", job.to_str().unwrap(), "--json"]);
    let ranks = list(&report["ranks"]);
    for rank in [0, 3] {
        assert_eq!(total(&format!("rank={rank}")), ranks[rank]["summary"]["wall_ns"]);
    }
    let compute = ranks.iter().map(|rank| rank["summary"]["compute_ns"].as_i64().unwrap());
    assert_eq!(total("owner=compute"), compute.sum::<i64>());
}

#[test]
fn names_stay_text_in_every_export() {
    let sandbox = sandbox();
    write_hostile_trace(&sandbox, "trace.json", 1000);
    let found = need!(agrees_with_the_report(&sandbox, "trace.json"));
    assert_eq!(found["pprof"]["owners"]["compute"], 4 * 4_900_000);
    for (name, shown) in NAMES {
        let in_csv = if shown.starts_with('=') { format!("'{shown}") } else { shown.into() };
        let files =
            [("kernels.parquet", name), ("events.parquet", name), ("pprof", shown), ("perfetto", shown)];
        for (file, expected) in files.into_iter().chain([("kernels.csv", &*in_csv), ("events.csv", &*in_csv)])
        {
            assert!(list(&found[file]["names"]).contains(&json!(expected)), "{expected} in {}", found[file]);
        }
    }
}
