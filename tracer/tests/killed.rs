//! Runs that are killed at random moments leave a recording that opens, or never started their job.

use rand::{Rng, SeedableRng, rngs::StdRng};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Stdio;
use std::time::{Duration, Instant};
use stepscope_testkit::{Sandbox, repository, succeed, wait_until};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Victim {
    Job,
    Stepscope,
    Both,
}

/// What the delay before the kill counts from. How soon each comes depends on the machine.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Sign {
    Start,
    Recording,
    Job,
    /// The recording holds kernels.
    Work,
    /// The job has done its work, so stepscope is closing the recording or making the reports.
    End,
}

fn kill(target: i32) {
    // SAFETY: `kill` touches no memory.
    unsafe { libc::kill(target, libc::SIGKILL) };
}

/// For moments that are over before a sleep is.
fn spin_until(what: &str, is_so: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_so() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::yield_now();
    }
}

fn wait_for(sign: Sign, sandbox: &Sandbox) {
    let recording = sandbox.path("out/recording.stepscope");
    let has_kernels = || {
        let timeline = stepscope_traces::Trace::open(&recording, &|_| {}).unwrap().into_timeline();
        timeline.devices.iter().any(|device| !device.ops.is_empty())
    };
    match sign {
        Sign::Start => {}
        Sign::Recording => spin_until("the recording exists", || recording.exists()),
        Sign::Job => wait_until("the job runs", || sandbox.read("pid").ends_with('\n')),
        Sign::End => spin_until("the job ends", || sandbox.path("ended").exists()),
        Sign::Work => wait_until("kernels are recorded", || recording.exists() && has_kernels()),
    }
}

#[test]
fn two_hundred_runs_killed_at_random_moments_all_open() {
    let tools = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    let source = repository().join("xtask/jobs/launches.c");
    succeed(tools.command("cc").arg(source).args(["-o", "launches", "-ldl"]));
    let launches = tools.path("launches");
    let endless = format!("echo $$ > pid; exec {} 30000 16 100000", launches.display());
    let brief = format!("{} 30 16 100000 && : > ended", launches.display());

    let mut random = StdRng::seed_from_u64(7);
    for run in 0..200 {
        let victim = [Victim::Job, Victim::Stepscope, Victim::Both][run % 3];
        let sign = match random.random_range(0..20) {
            0..7 => Sign::Work,
            _ if victim == Victim::Job => Sign::Job,
            7..9 => Sign::Start,
            9..12 => Sign::Recording,
            12..18 => Sign::End,
            _ => Sign::Job,
        };
        // From a microsecond to a quarter of a second, each order of magnitude as often.
        let delay = Duration::from_secs_f64(1e-6 * 2_f64.powf(random.random_range(0.0..18.0)));
        let host = ["auto", "perf", "off", "off"][random.random_range(0..4)];
        let case = format!("run {run}: {victim:?} killed {delay:?} after {sign:?}, with --host {host}");

        let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
        let mut command = sandbox.run(&["--simulate-gpu", "--host", host]);
        let job = if sign == Sign::End { &brief } else { &endless };
        let mut stepscope =
            command.args(["sh", "-c", job]).stderr(Stdio::null()).process_group(0).spawn().unwrap();
        let pid = stepscope.id() as i32;
        wait_for(sign, &sandbox);
        std::thread::sleep(delay);
        kill(match victim {
            Victim::Job => sandbox.read("pid").trim().parse().unwrap(),
            Victim::Stepscope => pid,
            Victim::Both => -pid,
        });
        let status = stepscope.wait().unwrap();
        assert!(status.signal() == Some(libc::SIGKILL) || (sign == Sign::End && status.success()), "{case}");
        if victim == Victim::Stepscope {
            kill(-pid);
        }

        let Ok(bytes) = std::fs::read(sandbox.path("out/recording.stepscope")) else {
            assert!(sign == Sign::Start && !sandbox.path("pid").exists(), "{case}");
            continue;
        };
        assert!(stepscope_traces::recording::is_recording(&bytes), "{case}: {bytes:?}");
        let report = sandbox.report();
        let kernels = report["ranks"][0]["counts"]["kernels"].as_u64();
        assert!(report["complete"] == false || (sign == Sign::End && kernels == Some(30 * 16)), "{case}");
        assert!(sign != Sign::Work || kernels > Some(0), "{case}");
    }
}
