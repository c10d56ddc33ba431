//! Debian's Slurm, with two nodes whose monotonic clocks are 4,000 s apart.

use crate::*;
use serde_json::json;
use stepscope_testkit::need;

impl Site {
    /// Slurm ends with the script, since that is process 1.
    pub(crate) fn run_with_slurm(&self, script: &str) -> String {
        let unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh"].map(Path::new);
        self.run_under(&[&unshare[..], &[&source("cluster/slurm.sh"), &self.packages]].concat(), script)
    }
}

#[test]
fn a_requeued_job_is_one_job_in_two_attempts() {
    let site = need!(Site::new());
    site.sandbox.write(
        "job.sh",
        "#!/bin/sh\nsrun stepscope run -o out -- python $JOBS/train.py --steps 12 --slow-rank 1 --then requeue",
    );
    site.run_with_slurm(
        r#"sbatch --requeue --nodes 2 --output log job.sh
        while [ -n "$(squeue --noheader)" ]; do sleep 0.2; done"#,
    );
    let report = site.report("out");
    assert_eq!(each(&report["ranks"], "host"), json!(["node-a", "node-b"]));
    assert_eq!((steps(&report), each(&report["attempts"], "steps")), (vec![24, 24], json!([12, 12])));
    assert_only_straggler(&report, 1);
    assert_eq!(each(&report["clocks"], "attempt"), json!([0, 1]));
    for offset in each(&report["clocks"], "offset_ns").as_array().unwrap() {
        assert!((offset.as_i64().unwrap() - 4_000_000 * MS).abs() < LOAD / 5, "{offset}");
    }
    assert_eq!(steps(&site.report("out/slurm-1.0-restart-1")), [12, 12]);
    assert_eq!(steps(&site.sandbox.json("out/report.json")), [24, 24]);
    assert_eq!(summaries(&site.sandbox.read("log")), 1, "{}", site.sandbox.read("log"));
}

#[test]
fn a_torchrun_on_each_node_numbers_the_ranks() {
    let site = need!(Site::new());
    let printed = site.run_with_slurm(
        "srun --nodes 2 stepscope run -- sh -c 'exec torchrun --nnodes 2 --nproc-per-node 2 \
         --node-rank $SLURM_NODEID $JOBS/train.py --slow-rank 3 --load-ms 100'",
    );
    let report = site.report("stepscope-slurm-1");
    assert_eq!(each(&report["ranks"], "rank"), json!([0, 1, 2, 3]));
    assert_eq!(each(&report["ranks"], "host"), json!(["node-a", "node-a", "node-b", "node-b"]));
    assert_only_straggler(&report, 3);
    assert!(summaries(&printed) == 1 && !printed.contains("missing"), "{printed}");
}

#[test]
fn steps_array_tasks_and_the_batch_script_stay_apart() {
    let site = need!(Site::new());
    site.sandbox.write(
        "job.sh",
        "#!/bin/sh -e
        stepscope run -o script-$SLURM_ARRAY_TASK_ID $SMALL_JOB
        srun --ntasks 2 stepscope run -o out $SMALL_JOB
        srun stepscope run -o out $SMALL_JOB",
    );
    site.run_with_slurm("sbatch --wait --array 0-1 --nodes 2 --ntasks 3 job.sh");
    for index in 0..2 {
        let ranks = |folder: String| each(&site.report(&folder)["ranks"], "rank");
        assert_eq!(ranks(format!("out/slurm-1_{index}.0")), json!([0, 1]));
        assert_eq!(ranks(format!("out/slurm-1_{index}.1")), json!([0, 1, 2]));
        assert_eq!(site.sandbox.json(&format!("script-{index}/report.json"))["missing_ranks"], json!([]));
    }
    let latest = site.report("out");
    assert_eq!(each(&latest["ranks"], "rank"), json!([0, 1, 2]));
    assert_eq!(latest["warnings"].to_string().matches("out/slurm-1_").count(), 4, "{}", latest["warnings"]);
}

#[test]
fn a_shell_of_srun_pty_is_alone_and_the_tasks_that_it_starts_are_not() {
    let site = need!(Site::new());
    site.sandbox.write(
        "typed.sh",
        r#"[ "$SLURM_PROCID" = 0 ] || exit 0
        stepscope run -o alone $SMALL_JOB
        srun --overlap sh -c 'test -n "$SLURM_PTY_PORT" && exec stepscope run -o out $SMALL_JOB'"#,
    );
    site.run_with_slurm(
        r#"python -c 'import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)' srun --ntasks 3 --pty sh -e typed.sh >&2"#,
    );
    assert_eq!(site.report("alone")["world_size"], json!(null));
    assert!(!site.sandbox.path("alone/slurm-1.0").exists());
    assert_eq!(each(&site.report("out/slurm-1.1")["ranks"], "rank"), json!([0, 1, 2]));
}
