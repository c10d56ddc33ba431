//! A recording whose report does not fit the machine's memory.

use stepscope_testkit::{Sandbox, need, repository, root, succeed, text};

#[test]
fn run_keeps_the_jobs_status_and_recording_and_other_commands_say_why_they_end() {
    need!(root());
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    let job = repository().join("xtask/jobs/launches.c");
    succeed(sandbox.command("cc").args(["-std=gnu11", "-o", "launches"]).arg(job).arg("-ldl"));
    sandbox.write("meminfo", "MemAvailable:       100 kB\n");
    let script = "mount --bind meminfo /proc/meminfo &&
        exec ./stepscope run -o out --simulate-gpu -- sh -c './launches 400 1000 20000; exit 3'";
    let output = sandbox.command("unshare").args(["--mount", "sh", "-c", script]).output().unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert!(text(&output.stderr).contains("for want of memory"), "{}", text(&output.stderr));

    succeed(&mut sandbox.stepscope(&["report", "out", "--html", "report.html"]));
    assert!(!sandbox.path("out/report.json").exists());

    for command in ["report", "audit", "flamegraph", "export --format csv", "showback", "diff out"] {
        let script = format!("mount --bind meminfo /proc/meminfo && exec ./stepscope {command} out");
        let output = sandbox.command("unshare").args(["--mount", "sh", "-c", &script]).output().unwrap();
        let message = text(&output.stderr);
        assert_eq!((output.status.code(), message.lines().count()), (Some(2), 1), "{command}: {message}");
        assert!(message.contains("out of memory"), "{command}: {message}");
    }
}
