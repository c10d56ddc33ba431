//! Many tasks in one folder.

use crate::*;
use serde_json::json;
use stepscope_testkit::need;

/// Debian's mpirun, whose libraries are unpacked beside it.
const MPIRUN: &str = "LD_LIBRARY_PATH=$TOOLS/cluster/usr/lib/x86_64-linux-gnu $TOOLS/cluster/usr/bin/mpiexec.hydra -launcher fork";

#[test]
fn tasks_of_mpirun_race_for_one_folder_and_one_of_them_reports() {
    let site = need!(Site::new());
    let printed = site.run(&format!("{MPIRUN} -n 24 stepscope run -o out $SMALL_JOB"));
    // Tasks that end before the others have started report on themselves.
    assert_eq!(summaries(&printed) - printed.matches("this is a part of the job").count(), 1, "{printed}");
    let all: Vec<u32> = (0..24).collect();
    assert_eq!(each(&site.sandbox.json("out/report.json")["ranks"], "rank"), json!(all));

    let task = |index: u32| site.sandbox.path(&format!("out/mpi-24-tasks/task-{index}"));
    [3, 4, 5].into_iter().for_each(|index| std::fs::remove_dir_all(task(index)).unwrap());
    std::fs::write(task(20).join("recording.stepscope"), "").unwrap();
    let report = site.report("out");
    assert_eq!(report["missing_ranks"], json!([{"first": 3, "last": 5}, {"first": 20, "last": 20}]));
    let warnings = report["warnings"].to_string();
    assert!(warnings.contains("task-20/recording.stepscope is empty"), "{warnings}");
    assert!(warnings.contains("\"a task is left out"), "it is put down to a rank: {warnings}");
    for format in [&[][..], &["--markdown"], &["--html", "-"]] {
        let shown = site.printed(&[&["report", "out"], format].concat());
        assert!(shown.contains("ranks 3–5, 20 are missing"), "{shown}");
    }
}

#[test]
fn job_steps_that_follow_each_other_and_an_earlier_run_stay_apart() {
    let site = need!(Site::new());
    let step = format!("{MPIRUN} -n 2 stepscope run -o out $SMALL_JOB");
    site.run(&format!("stepscope run -o out $SMALL_JOB; {step}; {step}"));
    let pids = |report: &Value| each(&report["ranks"], "pid");
    let latest = site.report("out");
    assert_eq!(pids(&latest), pids(&site.report("out/mpi-2-tasks-run-2")));
    assert_ne!(pids(&latest), pids(&site.report("out/mpi-2-tasks")));
    assert!(latest["warnings"].to_string().contains("out/recording.stepscope, out/mpi-2-tasks"), "{latest}");
    assert_eq!(pids(&site.sandbox.json("out/report.json")), pids(&site.report("out/recording.stepscope")));
}

/// Defines `task JOB INDEX FOLDER`, which runs one of the three tasks of a Slurm step.
const TASK: &str = "task() {
    SLURM_JOB_ID=$1 SLURM_STEP_ID=0 SLURM_PROCID=$2 SLURM_STEP_NUM_TASKS=3 stepscope run -o $3 $SMALL_JOB
}";

fn field_of_ranks(site: &Site, paths: &str, field: &str) -> Value {
    let arguments: Vec<&str> = ["report", "--json"].into_iter().chain(paths.split(' ')).collect();
    each(&serde_json::from_str::<Value>(&site.printed(&arguments)).unwrap()["ranks"], field)
}

#[test]
fn a_task_with_a_folder_to_itself_leaves_its_reports_there() {
    let site = need!(Site::new());
    let printed = site.run(&format!("{TASK}; task 7 0 out-0; task 7 1 out-1"));
    assert!(summaries(&printed) == 2 && printed.contains("\nout-1/  report.html"), "{printed}");
    for path in ["out-1", "out-1/slurm-7.0/task-1", "out-1 out-1/slurm-7.0/task-1"] {
        assert_eq!(field_of_ranks(&site, path, "rank"), json!([1]), "{path}");
    }
    assert_eq!(field_of_ranks(&site, "out-0 out-1", "rank"), json!([0, 1]));

    let reported = || each(&site.sandbox.json("out-1/report.json")["ranks"], "pid");
    let first = reported();
    assert_eq!(summaries(&site.run(&format!("{TASK}; task 8 1 out-1"))), 1);
    assert_eq!(field_of_ranks(&site, "out-1/slurm-7.0", "pid"), first);
    let second = reported();
    assert!(second != first && second == field_of_ranks(&site, "out-1", "pid"));

    site.run("stepscope run -o out-1 $SMALL_JOB");
    assert!(reported() != second && reported() == field_of_ranks(&site, "out-1", "pid"));
}

#[test]
fn tasks_that_share_a_folder_have_one_recording_each() {
    let site = need!(Site::new());
    let found = site.run(&format!(
        "{TASK}; for index in 2 0 1; do task 7 $index out 2>/dev/null; done
        find -L out -name '*.stepscope' | sort >&2"
    ));
    assert_eq!(
        found,
        [0, 1, 2].map(|index| format!("out/slurm-7.0/task-{index}/recording.stepscope\n")).concat()
    );
    let report = site.sandbox.json("out/report.json");
    assert_eq!(each(&report["ranks"], "rank"), json!([0, 1, 2]));
    assert_eq!(site.report("out")["warnings"], report["warnings"]);
}

#[test]
fn a_folder_with_the_task_links_of_an_earlier_release_counts_each_recording_once() {
    let site = need!(Site::new());
    site.run(&format!(
        "{TASK}; for index in 2 0 1; do task 7 $index out; done
        ln out/slurm-7.0/task-2/recording.stepscope out/
        ln -s slurm-7.0/task-0 out/run-2; ln -s slurm-7.0/task-1 out/run-3
        cp -a out archived; cp -r out copied; cp -rL out flattened"
    ));
    for paths in ["out", "out out/recording.stepscope out/run-2 out/run-3", "archived", "copied", "flattened"]
    {
        assert_eq!(field_of_ranks(&site, paths, "rank"), json!([0, 1, 2]), "{paths}");
        assert_eq!(
            field_of_ranks(&site, paths, "steps"),
            each(&site.report("out/slurm-7.0")["ranks"], "steps")
        );
    }
    assert_eq!(site.report("out")["warnings"], site.report("out/slurm-7.0")["warnings"]);
    let runs = ["out/recording.stepscope", "out/run-2", "out/run-3"];
    assert_eq!(runs.map(|run| field_of_ranks(&site, run, "rank")), [2, 0, 1].map(|rank| json!([rank])));

    site.run("rm -r out/slurm-7.0/task-2; touch -d '1 hour' out/recording.stepscope");
    assert_eq!(field_of_ranks(&site, "out", "rank"), json!([0, 1]));
    assert!(site.report("out")["warnings"].to_string().contains("name it: out/recording.stepscope"));
}

#[test]
fn a_job_step_that_lacked_a_task_does_not_take_the_next_one_s() {
    let site = need!(Site::new());
    site.run(
        "rank() { PMI_RANK=$1 PMI_SIZE=2 stepscope run -o $2 $SMALL_JOB; }
        rank 0 soon; rank 0 soon; rank 1 soon
        rank 0 killed
        rm -r killed/mpi-2-tasks/.ended; touch -d '1 hour ago' killed/mpi-2-tasks/task-0/recording.stepscope
        rank 1 killed; rank 0 killed",
    );
    for folder in ["soon", "killed"] {
        assert_eq!(field_of_ranks(&site, &format!("{folder}/mpi-2-tasks"), "rank"), json!([0]), "{folder}");
        assert_eq!(field_of_ranks(&site, folder, "rank"), json!([0, 1]), "{folder}");
    }
}

#[test]
fn tasks_keep_a_rank_that_is_exported_to_them_unless_they_all_have_it() {
    let site = need!(Site::new());
    site.run(&format!(
        "{TASK}; for index in 0 1 2; do
            (export RANK=0 WORLD_SIZE=24; task 7 $index same)
            (export RANK=$((index + 3)) WORLD_SIZE=6; task 7 $index own)
        done"
    ));
    for report in [site.report("same"), site.sandbox.json("same/report.json")] {
        assert_eq!(
            (each(&report["ranks"], "rank"), &report["missing_ranks"]),
            (json!([0, 1, 2]), &json!([]))
        );
    }
    assert_eq!(field_of_ranks(&site, "own", "rank"), json!([3, 4, 5]));
}

#[test]
fn a_requeued_script_of_one_task_is_one_job_and_another_job_is_not() {
    let site = need!(Site::new());
    site.run(
        "for job in '7 0' '7 1' '8 0'; do
            SLURM_JOB_ID=${job% *} SLURM_RESTART_COUNT=${job#* } SLURM_PROCID=0 SLURM_NTASKS=1 \
            stepscope run -o out $SMALL_JOB
        done",
    );
    let report = site.report("out");
    let attempts = ["out/recording.stepscope", "out/run-2"].map(|run| steps(&site.report(run))[0]);
    assert_eq!(
        (each(&report["ranks"], "rank"), each(&report["attempts"], "steps")),
        (json!([0]), json!(attempts))
    );
}
