//! What a whole run costs: bytes on disk, the job's step time, and start and exit.

use super::median;
use crate::shell;
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;
use stepscope_testkit::{Sandbox, repository, succeed, text};
use stepscope_traces::recording;

const ROUNDS: usize = 7;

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
        let source = repository().join("xtask/jobs/launches.c");
        shell::run(Command::new("cc").args(["-O2", "-std=gnu11", "-o"]).args([&job, &source]).arg("-ldl"))?;
        Ok(Self { sandbox, job })
    }

    fn profiled(&self, flags: &[&str]) -> Command {
        let _ = std::fs::remove_dir_all(self.sandbox.path("out"));
        self.sandbox.run(flags)
    }

    fn size(&self) -> Result<()> {
        succeed(self.profiled(&["--simulate-gpu"]).arg(&self.job).args(LAUNCH_BOUND));
        let bytes = std::fs::read(self.sandbox.path("out").join(recording::FILE_NAME))?;
        let timeline = recording::read(&bytes, &|_| {})?;
        let on_host: usize = (timeline.threads.iter())
            .map(|thread| thread.calls.len() + thread.spans.len() + thread.states.len() + thread.stacks.len())
            .sum();
        let events = on_host + timeline.devices.iter().map(|device| device.ops.len()).sum::<usize>();
        let each = bytes.len() as f64 / events as f64;
        println!("on disk (simulated GPU): {each:.1} bytes an event over {events} events; target 32");
        Ok(())
    }

    fn step_time(&self) -> Result<()> {
        // The simulator, with neither the shim nor a tracer.
        let simulator = succeed(self.profiled(&["--simulate-gpu"]).args(["printenv", "LD_LIBRARY_PATH"]));
        let simulator = text(&simulator.stdout);
        for timing in ["cupti", "events"] {
            let (mut ratios, mut added_cpu) = (Vec::new(), Vec::new());
            for _ in 0..ROUNDS {
                let bare =
                    self.measure(self.sandbox.command(&self.job).env("LD_LIBRARY_PATH", simulator.trim()))?;
                let profiled =
                    self.measure(self.profiled(&["--simulate-gpu", "--gpu-timing", timing]).arg(&self.job))?;
                ratios.push(profiled.0 / bare.0);
                added_cpu.push((profiled.1 - bare.1) / 1000.0);
            }
            println!(
                "1,000 launches in a 20 ms step (simulated GPU, {timing}): {:.3}× the bare step, \
                 {:.0} µs more CPU a step on the launching thread",
                median(ratios),
                median(added_cpu)
            );
        }
        Ok(())
    }

    /// The job's own figures: a step's wall time and CPU time.
    fn measure(&self, command: &mut Command) -> Result<(f64, f64)> {
        let printed = text(&succeed(command.args(LAUNCH_BOUND)).stdout);
        let (wall, cpu) = printed.trim().split_once(' ').context("the job printed no figures")?;
        Ok((wall.parse()?, cpu.parse()?))
    }

    fn start_and_exit(&self) -> Result<()> {
        let python = crate::tools::install("python")?.join("bin/python");
        let milliseconds = |command: &mut Command| {
            let started = Instant::now();
            succeed(command.args(["-c", "pass"]));
            started.elapsed().as_secs_f64() * 1000.0
        };
        let added = (0..ROUNDS).map(|_| {
            milliseconds(self.profiled(&[]).arg(&python)) - milliseconds(&mut self.sandbox.command(&python))
        });
        println!("added to start and exit of `python -c pass`: {:.0} ms", median(added.collect()));
        Ok(())
    }
}
