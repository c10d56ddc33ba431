//! What is said of exposed collectives: their bandwidth, their link, and advice that the job has not followed yet.

use crate::looping::*;
use crate::scene::*;
use serde_json::Value;
use stepscope_analyzer::Options;
use stepscope_traces::{Ns, SpanKind};

const GIGABYTE: u64 = 1_000_000_000;
const ALL_REDUCE: [&str; 2] = ["ncclAllReduce", "ncclDevKernel_AllReduce_Sum_f32_RING_LL"];

fn collective(job: &mut Loop, [call, kernel]: [&str; 2], ranks: u64, bytes: u64, time: Ns) {
    let (start, name) = (job.now, job.scene.0.names.intern(call));
    job.launch(kernel, time);
    let span = job.scene.span(MAIN, SpanKind::Collective, ranks, start..job.now);
    (span.name, span.amount) = (name, bytes);
}

/// 20 ms of compute, and what `inside` launches.
fn backward(job: &mut Loop, inside: impl FnOnce(&mut Loop)) {
    let start = job.now;
    job.launch("kernel", 20 * MS);
    inside(job);
    job.scene.span(MAIN, SpanKind::Backward, 0, start..job.now);
}

/// The finding of a world of `world` ranks, of which one was seen on each of `hosts`.
fn finding(world: u32, hosts: &[&str], passes: impl Fn(&mut Loop)) -> Value {
    let rank = |(number, host): (usize, &&str)| {
        let mut job = Loop::of(100, |job| {
            passes(job);
            job.span(SpanKind::Optimizer, 1, 10);
            job.sync();
        });
        let process = &mut job.scene.0.processes[0];
        (process.rank, process.world_size) = (Some(number as u32), Some(world));
        job.scene.0.origin.host = Some(host.to_string());
        job.end().timeline()
    };
    let report = report(&hosts.iter().enumerate().map(rank).collect::<Vec<_>>(), &Options::default());
    assert_eq!(report["findings"][0]["id"], "collectives", "{:#}", report["findings"]);
    report["findings"][0].clone()
}

#[track_caller]
fn assert_says(finding: &Value, said: &[&str], unsaid: &[&str]) {
    let text = finding.to_string();
    assert!(said.iter().all(|words| text.contains(words)), "expected {said:?}: {finding:#}");
    assert!(!unsaid.iter().any(|words| text.contains(words)), "did not expect {unsaid:?}: {finding:#}");
}

fn predicted_ms(finding: &Value) -> Option<f64> {
    finding["predicted_step_ns"].as_f64().map(|time| (time / 1e6).round())
}

#[test]
fn each_kind_has_the_bus_bandwidth_of_nccl_tests() {
    // 1 GB in 10 ms among four ranks of eight. PyTorch's profiler gives an all-gather the size of one part.
    for (names, bytes, expected) in [
        (ALL_REDUCE, GIGABYTE, "is 150 GB/s."),
        (["ncclAllGather", "ncclDevKernel_AllGather"], GIGABYTE, "is 75.0 GB/s."),
        (["nccl:_all_gather_base", "ncclDevKernel_AllGather"], GIGABYTE / 4, "is 75.0 GB/s."),
        (["ncclGroupEnd", "ncclDevKernel_ReduceScatter"], GIGABYTE, "is 75.0 GB/s."),
        (["nccl:all_to_all", "ncclDevKernel_SendRecv"], GIGABYTE, "is 75.0 GB/s."),
        (["ncclBroadcast", "ncclDevKernel_Broadcast"], GIGABYTE, "is 100 GB/s."),
    ] {
        let found = finding(8, &["node"], |job| {
            backward(job, |_| ());
            collective(job, names, 4, bytes, 10 * MS);
        });
        assert_says(&found, &[expected], &["far under"]);
    }
}

#[test]
fn the_wait_for_a_checkpoint_that_one_rank_saves_is_in_no_ranks_step() {
    let rank = |number: u32| {
        let mut job = Loop::new();
        for step in 0..40 {
            let follows_a_save = step % 10 == 5;
            if follows_a_save && number == 0 {
                job.span(SpanKind::Checkpoint, 0, 300 * MS);
            }
            job.steps(1, |job| {
                let waits = if follows_a_save && number == 1 { 300 * MS } else { 0 };
                backward(job, |job| collective(job, ALL_REDUCE, 2, 0, waits + MS / 2));
                job.sync();
            });
        }
        job.scene.0.processes[0].rank = Some(number);
        job.end().timeline()
    };
    let report = report(&[rank(0), rank(1)], &Options::default());
    for rank in list(&report["ranks"]) {
        assert_eq!(ns(&rank["phases"]["checkpoint_ns"]) / 1_000_000, 1200);
        assert_eq!(ns(&rank["summary"]["wall_ns"]) / 1_000_000, 40 * 41 / 2);
        assert_eq!(ns(&rank["collectives"]["waiting_for_ranks_ns"]), 0);
    }
    let ids: Vec<&Value> = list(&report["findings"]).iter().map(|finding| &finding["id"]).collect();
    assert_eq!(ids, ["checkpoint"]);
    assert!(list(&report["stragglers"]).is_empty());
}

#[test]
fn a_link_is_called_slow_only_as_far_as_it_is_known() {
    // 10 GB/s between H100s.
    let slow = |hosts| {
        finding(2, hosts, |job| backward(job, |job| collective(job, ALL_REDUCE, 2, GIGABYTE / 10, 10 * MS)))
    };
    let far_under = "far under the 150 GB/s or more that NVLink gives these cards";
    assert_says(&slow(&["a", "a"]), &["is 10.0 GB/s", &format!("{far_under}."), "NCCL_DEBUG"], &[]);
    assert_says(&slow(&["a"]), &[&format!("{far_under}, if the ranks share a node and none is late.")], &[]);
    assert_says(&slow(&["a", "b"]), &["is 10.0 GB/s"], &["far under", "NVLink"]);
}

#[test]
fn the_advice_is_what_the_job_does_not_do_yet() {
    let reduce = |job: &mut Loop| collective(job, ALL_REDUCE, 2, GIGABYTE, 10 * MS);
    let advised = |passes: &dyn Fn(&mut Loop)| finding(2, &["a", "b"], passes);

    let after_the_pass = advised(&|job| {
        backward(job, |_| ());
        reduce(job);
    });
    assert_says(&after_the_pass, &["beside compute"], &["no_sync"]);

    let in_every_pass = advised(&|job| (0..3).for_each(|_| backward(job, reduce)));
    assert_says(&in_every_pass, &["no_sync()"], &["bucket", "beside compute"]);
    assert_eq!(predicted_ms(&in_every_pass), Some(70.0));

    let in_the_last_pass = advised(&|job| {
        backward(job, |_| ());
        backward(job, reduce);
    });
    assert_says(&in_the_last_pass, &["bf16"], &["no_sync", "bucket", "accumulat", "beside compute"]);
    assert_eq!(predicted_ms(&in_the_last_pass), Some(45.0));

    let in_bf16 = ["ncclAllReduce", "ncclDevKernel_AllReduce_Sum_bf16_RING_LL"];
    let compressed = advised(&|job| backward(job, |job| collective(job, in_bf16, 2, GIGABYTE, 10 * MS)));
    assert_says(&compressed, &["accumulating"], &["bf16", "bucket"]);

    let of_activations = advised(&|job| {
        job.launch("kernel", 10 * MS);
        (0..2).for_each(|_| reduce(job));
        backward(job, reduce);
    });
    assert_says(&of_activations, &["tensor parallelism"], &["no_sync", "DDP"]);
    assert_eq!(predicted_ms(&of_activations), None);
}
