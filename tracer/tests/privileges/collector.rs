//! What the collector holds, and what it keeps from its user.

use crate::machine::{COLLECTOR, Machine, on_a_machine, threads_of, was_seen_in};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use stepscope_process::Stat;
use stepscope_testkit::{ORDINARY_USER, need, python, succeed, text, wait_until};
use stepscope_traces::ThreadState::{Pipe, Sleep};

/// Starts a job that waits for its stdin, and finds its collector's folder in `/proc`.
fn start_waiting_job(machine: &Machine, flags: &str) -> (Child, PathBuf) {
    let _ = fs::remove_file(machine.sandbox.path("started"));
    let script =
        format!("exec 7< /etc/passwd; exec stepscope run {flags} -o out -- sh -c ': > started; cat'");
    let run = machine.as_user(&script).stdin(Stdio::piped()).spawn().unwrap();
    wait_until("the job runs", || machine.sandbox.path("started").exists());
    let namespace = |process: &Path| fs::read_link(process.join("ns/mnt")).ok();
    let is_ours = |process: &PathBuf| {
        namespace(process) == namespace("/proc/thread-self".as_ref())
            && fs::read_to_string(process.join("comm")).is_ok_and(|name| name == "stepscope-ebpf\n")
    };
    (run, fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path()).find(is_ours).unwrap())
}

fn pid_of(process: &Path) -> u32 {
    process.file_name().unwrap().to_str().unwrap().parse().unwrap()
}

#[test]
fn it_keeps_no_privilege_and_nothing_of_its_callers_and_ends_with_it() {
    on_a_machine(|machine| {
        machine.install_collector();
        for flags in ["", "--sudo"] {
            let (mut run, collector) = start_waiting_job(machine, flags);
            let status = fs::read_to_string(collector.join("status")).unwrap();
            let user = format!("Uid:{}", format!("\t{ORDINARY_USER}").repeat(4));
            for line in [&user, "CapPrm:\t0000000000000000", "CapEff:\t0000000000000000", "NoNewPrivs:\t1"] {
                assert!(status.contains(line), "{line} in {status}");
            }
            for link in collector.join("fd").read_dir().unwrap().flatten() {
                let file = fs::read_link(link.path()).unwrap_or_default();
                assert!(!file.is_absolute() || file == Path::new("/dev/null"), "{file:?}");
            }
            assert_eq!(fs::read_link(collector.join("cwd")).unwrap(), Path::new("/"));
            succeed(&mut machine.as_user(&format!("! ls {}/fd", collector.display())));

            // The job lives on while its stdin is open.
            let _stdin = run.stdin.take();
            run.kill().and_then(|()| run.wait()).unwrap();
            wait_until("the collector ends", || {
                Stat::of_process(pid_of(&collector)).is_none_or(|it| it.is_zombie())
            });
        }
    });
}

#[test]
fn if_it_is_killed_the_job_runs_on_and_the_report_says_so() {
    on_a_machine(|machine| {
        let (mut run, collector) = start_waiting_job(machine, "--sudo");
        succeed(&mut machine.as_root(&format!("kill -KILL {}", pid_of(&collector))));
        assert!(run.wait().unwrap().success());
        let warnings = machine.timeline("out").warnings;
        assert!(warnings.iter().any(|warning| warning.contains("no longer answers")), "{warnings:?}");
    });
}

#[test]
fn the_installed_copy_does_nothing_but_collect() {
    on_a_machine(|machine| {
        machine.install_collector();
        assert_eq!(
            text(&succeed(&mut machine.as_root(&format!("getcap {COLLECTOR}"))).stdout),
            format!("{COLLECTOR} cap_perfmon,cap_bpf=p\n")
        );
        for start in [COLLECTOR.into(), format!("sudo {COLLECTOR}")] {
            let output = machine.as_user(&format!("{start} run --as-root -- touch ran")).output().unwrap();
            assert!(!output.status.success() && text(&output.stderr).contains("not by hand"), "{output:?}");
        }
        assert!(!machine.sandbox.path("ran").exists());
    });
}

#[test]
fn it_follows_only_its_callers_own_child() {
    let python = need!(python());
    on_a_machine(|machine| {
        machine.install_collector();
        machine.sandbox.write("caller.py", include_str!("caller.py"));
        let script = format!("unshare --pid --fork --mount-proc {} caller.py {COLLECTOR}", python.display());
        succeed(&mut machine.as_root(&script));
    });
}

#[test]
fn it_stops_at_programs_that_its_user_may_not_look_into() {
    on_a_machine(|machine| {
        machine.install_collector();
        succeed(&mut machine.as_root(
            "cd /usr/local/bin
            install -m 755 /bin/sleep plain; install -m 4755 /bin/sleep set-uid; install -m 2755 /bin/sleep set-gid
            install -m 711 /bin/sleep unreadable; install /bin/sleep capable; setcap cap_net_raw+ep capable",
        ));
        let job =
            "for program in set-uid set-gid unreadable capable plain; do $program 0.1; done; sudo sleep 0.1";
        succeed(&mut machine.as_user(&format!("stepscope run -o out -- sh -c '{job}'")));
        succeed(&mut machine.as_user("stepscope run -o first -- set-uid 0.1"));
        let timeline = machine.timeline("out");
        assert!(was_seen_in(&timeline, "plain", Sleep));
        for program in ["set-uid", "set-gid", "unreadable", "capable", "sudo", "sleep"] {
            assert!(!was_seen_in(&timeline, program, Sleep), "{program}");
        }
        assert_eq!(threads_of(&timeline, "sleep").count(), 0);
        for timeline in [timeline, machine.timeline("first")] {
            assert!(!was_seen_in(&timeline, "set-uid", Sleep));
            assert!(
                timeline.warnings.iter().any(|line| line.contains("threads of set-uid")),
                "{:?}",
                timeline.warnings
            );
        }
    });
}

#[test]
fn another_users_thread_is_never_the_waker() {
    on_a_machine(|machine| {
        machine.install_collector();
        succeed(&mut machine.as_root("mkfifo -m 666 fifo"));
        let mut run = machine
            .as_user("stepscope run -o out -- sh -c 'echo $$ > pid; exec head -n 1 0<> fifo'")
            .spawn()
            .unwrap();
        wait_until("the job waits for the pipe", || {
            let channel = fs::read_to_string(format!("/proc/{}/wchan", machine.sandbox.read("pid").trim()));
            channel.is_ok_and(|function| function.contains("pipe"))
        });
        fs::write(machine.sandbox.path("fifo"), "\n").unwrap();
        assert!(run.wait().unwrap().success());
        let timeline = machine.timeline("out");
        assert!(was_seen_in(&timeline, "head", Pipe));
        assert_eq!((timeline.processes.len(), timeline.threads.len()), (1, 1));
        assert!(timeline.threads[0].states.iter().all(|change| change.waker.is_none()));
    });
}

#[test]
fn one_user_gets_sixteen_collectors_and_the_next_job_runs_without() {
    on_a_machine(|machine| {
        // SAFETY: a plain call, which changes only this thread and what it starts.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        machine.install_collector();
        let mut runs: Vec<Child> = (0..16).map(|_| start_waiting_job(machine, "--no-stacks").0).collect();
        let method = |folder: &str| {
            let ended = succeed(&mut machine.as_user(&format!("stepscope run -o {folder} -- true")));
            (machine.host_source(folder)["method"] == "ebpf", text(&ended.stderr))
        };
        let (has_ebpf, notices) = method("refused");
        assert!(!has_ebpf && notices.contains("already runs 16 eBPF collectors"), "{notices}");

        runs.iter_mut().for_each(|run| assert!(run.wait().unwrap().success()));
        assert_eq!(machine.host_source("out/run-16")["method"], "ebpf");
        assert!(method("afterwards").0);
    });
}
