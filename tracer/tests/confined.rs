//! A job that drops its privileges, has a pid namespace of its own or little address space.

use stepscope_testkit::{Sandbox, need, root, succeed};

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

fn report_of(script: &str) -> serde_json::Value {
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    sandbox.write("job.c", JOB);
    succeed(sandbox.command("cc").args(["-D_GNU_SOURCE", "job.c", "-o", "job", "-ldl"]));
    succeed(sandbox.run(&["--step-on", "turn"]).args(["sh", "-c", script]));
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
fn a_job_with_too_little_address_space_runs_and_the_report_names_the_cause() {
    let report = report_of("ulimit -v 500000; ./job");
    assert!(report["warnings"].to_string().contains("ulimit -v"), "{report}");
    assert!(report["sources"]["gpu"]["reason"].to_string().contains("could not map"), "{report}");
}
