//! What a whole run costs: bytes on disk, the job's step time, and start and exit.

use super::programs::{Step, compile};
use super::statistics::{Estimate, alternate};
use crate::shell;
use anyhow::Result;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;
use stepscope_testkit::{Sandbox, succeed, text};
use stepscope_traces::{Trace, recording};

const ROUNDS: usize = 9;

/// 100 steps of 1,000 launches in 20 ms.
const LAUNCH_BOUND: [&str; 3] = ["100", "1000", "19000"];

pub fn run() -> Result<()> {
    let bench = Bench::new()?;
    bench.size()?;
    bench.step_time()?;
    bench.start_and_exit()
}

struct Bench {
    sandbox: Sandbox,
    job: PathBuf,
}

impl Bench {
    fn new() -> Result<Self> {
        let sandbox = Sandbox::new(shell::release_binary()?);
        let job = sandbox.path("launches");
        shell::run(&mut compile("launches.c", &job))?;
        Ok(Self { sandbox, job })
    }

    fn profiled(&self, flags: &[&str]) -> Command {
        let _ = std::fs::remove_dir_all(self.sandbox.path("out"));
        self.sandbox.run(flags)
    }

    fn size(&self) -> Result<()> {
        succeed(self.profiled(&["--simulate-gpu"]).arg(&self.job).args(LAUNCH_BOUND));
        let file = self.sandbox.path("out").join(recording::FILE_NAME);
        let events = Trace::open(&file, &|_| {})?.events();
        let each = file.metadata()?.len() as f64 / events as f64;
        println!("On disk (simulated GPU): {each:.1} bytes an event over {events} events. Target: 12.");
        Ok(())
    }

    fn step_time(&self) -> Result<()> {
        // The simulator, with neither the shim nor a tracer.
        let simulator = succeed(self.profiled(&["--simulate-gpu"]).args(["printenv", "LD_LIBRARY_PATH"]));
        let simulator = text(&simulator.stdout);
        let timings = [None, Some("cupti"), Some("events")];
        let rounds = alternate(ROUNDS, &timings, |timing| {
            let mut command = self.sandbox.command(&self.job);
            command.env("LD_LIBRARY_PATH", simulator.trim());
            if let Some(timing) = timing {
                command = self.profiled(&["--simulate-gpu", "--gpu-timing", timing]);
                command.arg(&self.job);
            }
            Step::parse(&text(&succeed(command.args(LAUNCH_BOUND)).stdout))
        })?;
        println!("1,000 launches in a 20 ms step (simulated GPU). Target: at most 1.01× the bare step.");
        for (index, timing) in (1..).zip(timings.into_iter().flatten()) {
            let ratio = Estimate::of(rounds.iter().map(|round| round[index].wall / round[0].wall));
            let cpu = Estimate::of(rounds.iter().map(|round| (round[index].cpu - round[0].cpu) / 1e3));
            println!("  with {timing}: {ratio:.4}×, and {cpu} µs more CPU a step on the launching thread");
        }
        Ok(())
    }

    fn start_and_exit(&self) -> Result<()> {
        let python = crate::tools::install("python")?.join("bin/python");
        let rounds = alternate(3 * ROUNDS, &[false, true], |&profiled| {
            let mut command = self.sandbox.command(&python);
            if profiled {
                command = self.profiled(&[]);
                command.arg(&python);
            }
            let started = Instant::now();
            succeed(command.args(["-c", "pass"]));
            Ok(started.elapsed().as_secs_f64() * 1000.0)
        })?;
        let added = Estimate::of(rounds.iter().map(|round| round[1] - round[0]));
        println!("Added to start and exit of `python -c pass`: {added} ms. Target: 150.");
        Ok(())
    }
}
