//! A wrapped command behaves as it does unwrapped, whatever happens to the recording.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;
use stepscope_testkit::{Sandbox, as_ordinary_user, need, root, succeed, text};

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

#[test]
fn it_ends_as_the_command_does() {
    for script in
        ["exit 0", "exit 3", "exit 255", "kill -TERM $$", "kill -KILL $$", "kill -PIPE $$", "kill -SEGV $$"]
    {
        let sandbox = sandbox();
        let bare = sandbox.command("sh").args(["-c", script]).status().unwrap();
        let wrapped = sandbox.run(&[]).args(["sh", "-c", script]).output().unwrap().status;
        assert_eq!((wrapped.code(), wrapped.signal()), (bare.code(), bare.signal()), "{script}");
        assert_eq!(sandbox.json("out/report.json")["complete"], !script.contains("KILL"), "{script}");
    }
}

#[test]
fn a_command_that_cannot_run_ends_as_in_a_shell_and_leaves_nothing() {
    let sandbox = sandbox();
    sandbox.write("not-executable", "");
    for (command, status) in [("no-such-command", 127), ("./not-executable", 126)] {
        let output = sandbox.run(&[]).arg(command).output().unwrap();
        assert_eq!(output.status.code(), Some(status));
        assert!(text(&output.stderr).contains(&format!("cannot run {command}")));
        assert!(!sandbox.path("out").exists());
    }
}

#[test]
fn the_status_is_the_commands_even_if_no_report_can_be_written() {
    for sabotage in ["rm -r out", "mkdir out/report.json out/flamegraph.svg", "rm out/recording.stepscope"] {
        let output = sandbox().run(&[]).args(["sh", "-c", &format!("{sabotage}; exit 3")]).output().unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert!(text(&output.stderr).contains("stepscope: cannot"), "{}", text(&output.stderr));
    }
    let (reader, closed) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(
        sandbox().run(&[]).args(["sh", "-c", "exit 3"]).stderr(closed).status().unwrap().code(),
        Some(3)
    );
}

#[test]
fn work_that_is_left_in_the_background_is_pointed_out() {
    let sandbox = sandbox();
    let waiting = "(touch started; while [ ! -e done -a -e started ]; do sleep 0.1; done) >/dev/null 2>&1 &
        until [ -e started ]; do sleep 0.1; done; sleep 0.3";
    let left = succeed(sandbox.run(&[]).args(["sh", "-c", waiting]));
    sandbox.write("done", "");
    assert!(text(&left.stderr).contains("have the script `wait`"), "{}", text(&left.stderr));
    let waited = succeed(sandbox.run(&[]).args(["sh", "-c", "sleep 0.1 & wait"]));
    assert!(!text(&waited.stderr).contains("runs on"));
}

#[test]
fn bytes_pass_through_stdin_and_stdout_untouched() {
    let sandbox = sandbox();
    let bytes: Vec<u8> = (0..=255).cycle().take(20_000).collect();
    let mut run = sandbox.run(&[]);
    let mut child =
        run.arg("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&bytes).unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, bytes);
}

#[test]
fn the_command_inherits_what_it_would_unwrapped() {
    let inspect = [
        "sh",
        "-c",
        "ls /proc/self/fd; umask; ulimit -n; exec grep -E '^(Sig(Blk|Ign)|Cap|NoNewPrivs|.id:.*\t.*\t)' /proc/self/status",
    ];
    let with_odd_signals = || {
        // SAFETY: these calls are async-signal-safe.
        unsafe {
            let mut blocked = std::mem::zeroed();
            libc::sigaddset(&mut blocked, libc::SIGUSR2);
            libc::sigprocmask(libc::SIG_BLOCK, &blocked, std::ptr::null_mut());
            for signal in [libc::SIGHUP, libc::SIGPIPE, libc::SIGCHLD] {
                libc::signal(signal, libc::SIG_IGN);
            }
        }
        Ok(())
    };
    for job in [&inspect[..], &["grep", "^Sig[BI]", "/proc/self/status"]] {
        for odd in [false, true] {
            let sandbox = sandbox();
            let (mut bare, mut wrapped) = (sandbox.command(job[0]), sandbox.run(&[]));
            if odd {
                // SAFETY: as above.
                unsafe { (bare.pre_exec(with_odd_signals), wrapped.pre_exec(with_odd_signals)) };
            }
            assert_eq!(text(&succeed(wrapped.args(job)).stdout), text(&succeed(bare.args(&job[1..])).stdout));
        }
    }
}

#[test]
fn the_jobs_own_preload_and_python_path_are_kept() {
    let sandbox = sandbox();
    let mut run = sandbox.run(&[]);
    run.args(["sh", "-c", "echo \"$LD_PRELOAD\"; echo \"$PYTHONPATH\"; grep -c -m1 libm.so /proc/self/maps"]);
    let printed = text(&succeed(run.env("LD_PRELOAD", "libm.so.6").env("PYTHONPATH", "/my modules")).stdout);
    let [preload, path, loaded] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    assert!(
        preload.starts_with("libm.so.6:/") && path.ends_with(":/my modules") && loaded == "1",
        "{printed}"
    );
}

const SHIM_IS_LOADED: [&str; 4] = ["grep", "-q", "libstepscope.so", "/proc/self/maps"];

#[test]
fn folders_with_spaces_do_not_keep_the_shim_from_loading() {
    let sandbox = sandbox();
    let spaced = sandbox.path("a b:c");
    let mut run = sandbox.stepscope(&["run", "-o", "my results/1", "--"]);
    as_ordinary_user(&mut run).args(SHIM_IS_LOADED);
    let output = succeed(run.env("HOME", &spaced).env("TMPDIR", &spaced).env("STEPSCOPE_CACHE", &spaced));
    assert!(!text(&output.stderr).contains("ld.so"));
    assert!(sandbox.path("my results/1/report.json").exists());
}

#[test]
fn the_shim_is_never_put_where_others_can_write() {
    let sandbox = sandbox();
    std::fs::create_dir(sandbox.path("open")).unwrap();
    std::fs::set_permissions(sandbox.path("open"), std::fs::Permissions::from_mode(0o777)).unwrap();
    succeed(sandbox.run(&[]).args(SHIM_IS_LOADED).env("STEPSCOPE_CACHE", sandbox.path("open")));
    assert_eq!(sandbox.path("open").read_dir().unwrap().count(), 0);
}

#[test]
fn the_shim_loads_where_temporary_folders_are_noexec() {
    need!(root());
    let sandbox = sandbox();
    let script = "for folder in /tmp /var/tmp; do mount -t tmpfs -o noexec none $folder; done
        mount -t tmpfs none /dev/shm; exec ./stepscope run -o /tmp/out -- \"$@\"";
    succeed(sandbox.command("unshare").args(["--mount", "sh", "-ec", script, "sh"]).args(SHIM_IS_LOADED));
}

#[test]
fn an_earlier_recording_is_never_overwritten() {
    let sandbox = sandbox();
    succeed(sandbox.run(&[]).arg("true"));
    let files = || {
        ["out/recording.stepscope", "out/report.json"].map(|name| std::fs::read(sandbox.path(name)).unwrap())
    };
    let before = files();
    let again = succeed(sandbox.run(&[]).args(["echo", "ran"]));
    assert_eq!(text(&again.stdout), "ran\n");
    assert!(text(&again.stderr).contains("out/run-2"));
    assert_eq!(files(), before);
    assert!(sandbox.path("out/run-2/report.json").exists());
    assert!(text(&succeed(&mut sandbox.stepscope(&["report", "out"])).stderr).contains("out/run-*"));
}

#[test]
fn an_unusable_output_folder_is_refused_before_the_job_starts() {
    let sandbox = sandbox();
    sandbox.write("out", "a file");
    let output = sandbox.run(&[]).args(["touch", "ran"]).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(text(&output.stderr).contains("the folder out") && !sandbox.path("ran").exists());
}

#[test]
fn thousands_of_children_fit_in_256_descriptors() {
    let sandbox = sandbox();
    let job = "held() { ls /proc/$PPID/fd | wc -l; }; spawn() { for n in $(seq $1); do /bin/true; done; }
        spawn 200; held; spawn 3000; held";
    let mut run = sandbox.command("sh");
    let output = succeed(run.args(["-c", "ulimit -n 256; exec ./stepscope run -o out -- sh -c \"$0\"", job]));
    let held: Vec<u32> = text(&output.stdout).lines().map(|line| line.parse().unwrap()).collect();
    assert!(held[1] <= held[0] + 32, "descriptors grew from {} to {}", held[0], held[1]);
    assert!(!text(&output.stderr).contains("Too many open files"));
    assert_eq!(sandbox.report()["complete"], true);
}

#[test]
fn thousands_of_threads_leave_memory_and_descriptors_flat() {
    const THREADS: &str = r#"
        #include <dlfcn.h>
        #include <pthread.h>
        #include <stdint.h>
        #include <unistd.h>
        static void *mark(void *unused) {
            void (*span)(uint32_t, const char *, uint64_t, uint64_t, uint64_t, uint64_t) =
                dlsym(RTLD_DEFAULT, "stepscope_python_span");
            span(0, "work", 0, 1, 0, 0);
            return (void *)(intptr_t)usleep(2000);
        }
        int main(void) {
            for (int round = 0; round < 20; round++) {
                pthread_t threads[100];
                for (int n = 0; n < 100; n++) if (pthread_create(&threads[n], 0, mark, 0)) return 1;
                for (int n = 0; n < 100; n++) pthread_join(threads[n], 0);
            }
        }"#;
    let sandbox = sandbox();
    let source = sandbox.write("threads.c", THREADS);
    succeed(sandbox.command("cc").arg(source).args(["-D_GNU_SOURCE", "-pthread", "-o", "threads", "-ldl"]));
    let job = "held() { ls /proc/$PPID/fd | wc -l; awk '/RssAnon/ { print $2 }' /proc/$PPID/status; }
        ./threads; ./threads; held; for n in $(seq 10); do ./threads; done; held";
    let mut run = sandbox.command("sh");
    let output =
        succeed(run.args(["-c", "ulimit -n 256; exec ./stepscope run -o out -- sh -ec \"$0\"", job]));
    let held: Vec<u32> = text(&output.stdout).lines().map(|line| line.parse().unwrap()).collect();
    // Two kilobytes kept for each of 20,000 threads would show.
    assert!(held[2] <= held[0] + 32 && held[3] < held[1] + 40_000, "descriptors and kilobytes: {held:?}");
    assert!(!text(&output.stderr).contains("Too many open files"));
}

#[test]
fn every_client_that_hands_its_work_over_gets_the_corrected_command_and_no_verdict() {
    for (command, advice) in [
        ("docker run image python t.py", "image stepscope run -o /profile -- python t.py"),
        ("sbatch job.sh", "inside the batch script"),
        ("ray job submit -- python t.py", "stepscope run -o profile -- ray start --block --head"),
        ("ssh node python t.py", "node stepscope run -o profile -- python t.py"),
    ] {
        let (sandbox, mut words) = (sandbox(), command.split(' '));
        let stand_in = sandbox.path(words.next().unwrap());
        std::os::unix::fs::symlink("/bin/true", &stand_in).unwrap();
        let output = succeed(sandbox.run(&[]).arg(stand_in).args(words));
        assert!(text(&output.stderr).contains(advice), "{}", text(&output.stderr));
        assert_eq!(sandbox.report()["ranks"], serde_json::json!([]), "{command}");
    }
}

#[test]
fn a_driver_that_ray_started_is_told_that_the_workers_are_elsewhere() {
    let told = |variable: &str, value: &str| {
        text(&succeed(sandbox().run(&[]).arg("true").env(variable, value)).stderr)
            .contains("ray start --block")
    };
    assert!(told("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}") && !told("RAY_ADDRESS", "local"));
}
