//! Nodes that are started by hand, each with a name and clocks of its own.

use crate::*;
use serde_json::json;
use stepscope_testkit::{Watch, need};

#[test]
fn two_nodes_are_merged_and_their_clocks_recovered() {
    let site = need!(Site::new());
    let watch = Watch::start();
    // Both monotonic clocks are far from the kernel's. The offset is also the length of a step.
    let printed = site.run(
        r#"cc -shared -fPIC -DAHEAD_NS=50000000 -o ahead.so $JOBS/wall_clock.c -ldl
        train() { echo torchrun --nnodes 2 --node-rank $1 $JOBS/train.py --slow-rank 1 --steps 80; }
        python $JOBS/node.py node-a 1000000000000 stepscope run -o out --host ebpf -- $(train 0) &
        until [ -e out/recording.stepscope ]; do sleep 0.01; done
        LD_PRELOAD=$PWD/ahead.so python $JOBS/node.py node-b 1000050000000 stepscope run -o out --host perf -- $(train 1)
        wait $!"#,
    );
    let disturbance = watch.stop();
    assert!(
        !printed.contains("is missing") && printed.contains("`stepscope report out` merges"),
        "{printed}"
    );
    let report = site.report("out");
    assert_eq!(each(&report["ranks"], "host"), json!(["node-a", "node-b"]));
    assert_only_straggler(&report, 1);
    for field in ["offset_ns", "wall_offset_ns"] {
        let found = report["clocks"][0][field].as_i64().unwrap();
        println!("{field} is {} ns out", found - 50 * MS);
        disturbance.judge(|| assert!((found - 50 * MS).abs() < MS, "{}", report["clocks"]));
    }
    // Each needs the kernel's times and the hook's to agree.
    assert!(
        typical(&report["ranks"][1], "/dataloader/sleep") > LOAD / 2,
        "{}",
        report["ranks"][1]["summary"]
    );
    assert_eq!([0, 1].map(|rank| typical(&report["ranks"][rank], "/unknown_ns")), [0, 0]);
    assert!(typical(&report["ranks"][0], "/compute_ns") > 0, "{}", report["ranks"][0]["summary"]);

    let alone = site.report("out/run-2");
    assert_eq!(
        (&alone["missing_ranks"], &alone["stragglers"]),
        (&json!([{"first": 0, "last": 0}]), &json!([]))
    );
}

#[test]
fn a_job_in_a_time_namespace_of_its_own_is_put_on_our_clock() {
    let site = need!(Site::new());
    site.run(
        "stepscope run -o out -- python $JOBS/node.py node-a 1000000000000 \
         python $JOBS/train.py --spawn 1 --slow-rank 0 --steps 5",
    );
    let rank = &site.report("out")["ranks"][0];
    assert!(typical(rank, "/dataloader/sleep") > LOAD / 2, "{}", rank["summary"]);
}
