//! A job that drops its privileges or its environment, has namespaces of its own or little address space.

use serde_json::Value;
use std::process::Stdio;
use stepscope_testkit::{Sandbox, need, python, repository, root, succeed, text, wait_until};

/// Writes twelve steps, each of which sleeps for 20 ms.
const JOB: &str = r#"
#include <dlfcn.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>
int main(void) {
    void (*span)(uint32_t, const char *, uint64_t, uint64_t, uint64_t, uint64_t) =
        dlsym(RTLD_DEFAULT, "stepscope_python_span");
    span(0, "setup", 0, 1, 0, 0);
    for (int step = 0; step < 12; step++) {
        struct timespec start;
        clock_gettime(CLOCK_MONOTONIC, &start);
        usleep(20000);
        span(0, "turn", start.tv_sec * 1000000000ull + start.tv_nsec, 0, 0, 0);
    }
}
"#;

/// Runs its arguments as two ranks. It is linked statically, so the shim is not in it.
const LAUNCHER: &str = r#"
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
int main(int count, char **arguments) {
    setenv("RANK", fork() ? "0" : "1", 1);
    if (!fork()) return execvp(arguments[1], arguments + 1);
    while (wait(0) > 0) {}
}
"#;

fn report_of(script: &str) -> Value {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    sandbox.write("job.c", JOB);
    succeed(sandbox.command("cc").args(["-D_GNU_SOURCE", "job.c", "-o", "job", "-ldl"]));
    sandbox.write("launcher.c", LAUNCHER);
    succeed(sandbox.command("cc").args(["-static", "launcher.c", "-o", "launcher"]));
    let ended = sandbox.run(&["--step-on", "turn"]).args(["sh", "-c", script]).output().unwrap();
    assert_eq!(ended.status.success(), !script.contains("KILL"), "{}", text(&ended.stderr));
    sandbox.report()
}

fn assert_sleeping_ranks(script: &str, expected: usize) {
    let report = report_of(script);
    let ranks = report["ranks"].as_array().unwrap();
    assert_eq!(ranks.len(), expected, "{script}: {report}");
    for rank in ranks {
        let steps = rank["steps"].as_array().unwrap();
        let asleep: u64 = steps.iter().filter_map(|step| step["waiting"]["sleep"].as_u64()).sum();
        assert!(steps.len() == 12 && asleep > 120_000_000, "{script}: {rank}");
    }
}

#[test]
fn a_job_that_becomes_another_user_is_recorded() {
    need!(root());
    assert_sleeping_ranks("setpriv --reuid 65534 --regid 65534 --clear-groups ./job", 1);
}

#[test]
fn ranks_that_are_each_pid_1_stay_apart_and_keep_their_scheduler_states() {
    need!(root());
    let script = "RANK=0 unshare --pid --fork ./job & RANK=1 unshare --pid --fork --mount-proc ./job; wait";
    assert_sleeping_ranks(script, 2);
}

#[test]
fn a_job_with_little_address_space_is_recorded() {
    assert_sleeping_ranks("ulimit -v 30000; ./job", 1);
}

/// Takes all the address space that it is allowed before its first record, or with an argument after a burst of them.
const GREEDY: &str = r#"
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
int main(int count, char **arguments) {
    void (*span)(uint32_t, const char *, uint64_t, uint64_t, uint64_t, uint64_t) =
        dlsym(RTLD_DEFAULT, "stepscope_python_span");
    free(malloc(1));
    for (int n = 0; span && count > 1 && n < 20000; n++) span(0, "early", n, n + 1, 0, 0);
    long pages = 0;
    while (mmap(0, 1 << 16, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) pages++;
    if (span) span(0, "late", 0, 1, 0, 0);
    printf("%ld", pages / 16);
}
"#;

#[test]
fn a_busy_job_keeps_nearly_all_its_address_space_and_one_that_has_none_left_runs_on() {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    sandbox.write("greedy.c", GREEDY);
    succeed(sandbox.command("cc").args(["-D_GNU_SOURCE", "greedy.c", "-o", "greedy", "-ldl"]));
    let megabytes = |command: &str| -> i64 {
        let script = format!("ulimit -v 4000000; {command}");
        text(&succeed(sandbox.command("sh").args(["-c", &script])).stdout).parse().unwrap()
    };
    let taken = megabytes("./greedy busy") - megabytes("./stepscope run -o busy -- ./greedy busy");
    assert!((8..16).contains(&taken), "the shim, the header and a large ring take {taken} MiB");

    megabytes("./stepscope run -o out -- ./greedy");
    let report = sandbox.report();
    assert!(report["warnings"].to_string().contains("ulimit -v"), "{report}");
    assert!(report["sources"]["gpu"]["reason"].to_string().contains("could not map"), "{report}");
}

#[test]
fn every_rank_appears_behind_shells_exec_and_a_static_launcher() {
    assert_sleeping_ranks("exec ./launcher sh -c 'env nice sh -c \"exec ./job\"; true'", 2);
}

#[test]
fn a_killed_job_keeps_all_its_steps_and_a_killed_stepscope_all_but_the_last() {
    // The pause leaves a slow machine more than the second that may be lost.
    for script in ["./job; kill -KILL $$", "./job; sleep 3; kill -KILL $PPID $$"] {
        let report = report_of(script);
        let steps = report["ranks"][0]["steps"].as_array().map(Vec::len);
        assert_eq!((steps, &report["complete"]), (Some(12), &false.into()), "{script}: {report}");
    }
}

/// Runs `script`, which does not end by itself, until the report says what is `missing`.
fn report_of_unreached(flags: &[&str], script: &str, missing: &str) -> Value {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    let source = repository().join("xtask/jobs/launches.c");
    succeed(sandbox.command("cc").arg(source).args(["-o", "launches", "-ldl"]));
    let mut run = sandbox.run(flags);
    let mut run = run.args(["sh", "-c", script]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until(missing, || {
        text(&sandbox.stepscope(&["report", "out", "--json"]).output().unwrap().stdout).contains(missing)
    });
    succeed(sandbox.command("sh").args(["-c", &format!("kill {}", run.id())]));
    run.wait().unwrap();
    sandbox.report()
}

fn assert_gpu_work_is_unknown(host: &str, wrapper: &str, cause: &str) {
    let script = format!("exec {wrapper} ./launches 60000 16 100000");
    let report =
        report_of_unreached(&["--simulate-gpu", "--host", host], &script, "GPU work is not recorded");
    assert!(report["sources"]["gpu"]["reason"].to_string().contains(cause), "{wrapper}: {report}");
    assert!(report["warnings"].to_string().contains(cause), "{wrapper}: {report}");
    // Unwatched there may be no rank, and a wrapper's own helper may have run for longer than the job.
    if host != "off" && !wrapper.contains("mount") {
        assert!(report["ranks"][0]["summary"]["unknown_ns"].as_i64() > Some(0), "{wrapper}: {report}");
    }
    assert_ne!(report["verdict"]["state"], "healthy");
}

#[test]
fn gpu_work_behind_a_cleared_environment_or_a_replaced_preload_is_unknown_and_the_cause_is_named() {
    let cleared = "env -i LD_LIBRARY_PATH=$LD_LIBRARY_PATH STEPSCOPE_SIM_DIR=$STEPSCOPE_SIM_DIR";
    for host in ["auto", "off"] {
        assert_gpu_work_is_unknown(host, cleared, "launches was started with a cleared environment");
    }
    assert_gpu_work_is_unknown("auto", "env LD_PRELOAD=libm.so.6", "LD_PRELOAD replaced");
}

#[test]
fn gpu_work_in_a_container_is_unknown_and_the_cause_is_named() {
    need!(root());
    let namespaces = "unshare --net --mount sh -c 'mount -t tmpfs none /proc; exec \"$@\"' sh";
    assert_gpu_work_is_unknown("auto", namespaces, "network namespace");
    let other_user = "unshare --net setpriv --reuid 65534 env STEPSCOPE_SIM_DIR=$PWD";
    assert_gpu_work_is_unknown("auto", other_user, "network namespace");
    let hidden =
        "unshare --mount sh -c 'cp -r ${LD_LIBRARY_PATH%%:*} driver; mount -t tmpfs none ${STEPSCOPE_SHIM%/*}
        LD_LIBRARY_PATH=driver exec \"$@\"' sh";
    assert_gpu_work_is_unknown("auto", hidden, "file system of its own");
}

#[test]
fn pytorch_behind_a_replaced_python_path_has_the_cause_named() {
    let python = need!(python());
    let script = format!("PYTHONPATH=. exec {} -c 'import time, torch; time.sleep(120)'", python.display());
    let report = report_of_unreached(&[], &script, "steps and batches are not marked");
    assert!(report["sources"]["python"]["reason"].to_string().contains("PYTHONPATH replaced"), "{report}");
}

#[test]
fn a_cleared_environment_is_named_even_without_a_sign_of_gpu_work_and_an_intact_one_is_not() {
    let report = report_of("env -i sleep 2");
    assert!(
        report["warnings"].to_string().contains("may be missing, since sleep was started with a cleared")
    );
    assert!(report["sources"]["gpu"]["reason"].to_string().contains("cleared environment"), "{report}");
    let report = report_of("for n in $(seq 200); do env sh -c 'exec sleep 0.005'; done");
    assert!(!report["warnings"].to_string().contains("may be missing, since"), "{report}");
}
