//! Reading and analysing long recordings, of the made-up jobs of `src/bin/generate/`.

use super::statistics::{Estimate, alternate};
use super::usage::{Meter, Usage, helper};
use crate::shell;
use anyhow::{Result, ensure};
use serde_json::Value;
use std::fs::File;
use std::path::PathBuf;
use std::process::Command;
use tempfile::TempDir;

const JOBS: [&str; 4] = ["inferred", "optimizer", "marked", "cpu"];
const ROUNDS: usize = 6;
const HTML: &str = "--html report.html";

pub fn run() -> Result<()> {
    let bench = Bench {
        stepscope: shell::release_binary()?,
        generate: helper("generate")?,
        meter: Meter::new()?,
        folder: tempfile::tempdir_in(shell::target_folder())?,
    };
    println!("targets: 300 MB for 100 million events, and 1.5 times the memory for ten times the launches");
    JOBS.into_iter().try_for_each(|job| bench.ten_million(job))?;
    bench.hundred_million("optimizer")?;
    bench.distinct_names()
}

struct Bench {
    stepscope: PathBuf,
    generate: PathBuf,
    meter: Meter,
    folder: TempDir,
}

struct Recording {
    file: PathBuf,
    /// What the generator says that it holds.
    planted: Value,
}

impl Bench {
    fn ten_million(&self, job: &str) -> Result<()> {
        let (short, long) = (self.record(job, 1)?, self.record(job, 10)?);
        let contenders = [(&short, ""), (&long, ""), (&long, HTML)];
        let rounds = alternate(ROUNDS, &contenders, |&(recording, flags)| self.report(recording, flags))?;
        println!("{job}, 10 million events: {}", compared(&rounds, [1, 0], "a tenth of the steps"));
        println!("  with the HTML page: {}", compared(&rounds, [2, 1], "without"));
        Ok(())
    }

    fn hundred_million(&self, job: &str) -> Result<()> {
        let (short, long) = (self.record(job, 10)?, self.record(job, 100)?);
        let steps = long.planted["steps"].as_u64().unwrap_or(0);
        let some = |count: u64| format!("--steps {}..{}", steps / 2, steps / 2 + count);
        let parts = [some(steps / 10), some(steps / 100), some(10), "--last 10s".into()];
        let mut contenders = vec![(&short, HTML), (&long, HTML), (&long, "")];
        contenders.extend(parts.iter().map(|flags| (&long, flags.as_str())));
        let rounds = alternate(ROUNDS, &contenders, |&(recording, flags)| self.report(recording, flags))?;
        println!(
            "{job}, 100 million events, with the HTML page: {}",
            compared(&rounds, [1, 0], "a tenth of the steps")
        );
        println!("  without it: {}", compared(&rounds, [2, 1], "with it"));
        for (index, flags) in (3..).zip(&parts) {
            println!("  {flags}: {}", compared(&rounds, [index, 2], &format!("all {steps} steps")));
        }
        Ok(())
    }

    fn distinct_names(&self) -> Result<()> {
        let recording = self.record("requests", 6)?;
        let rounds = alternate(ROUNDS, &["", HTML], |flags| self.report(&recording, flags))?;
        println!("2 million range names, with the HTML page: {}", compared(&rounds, [1, 0], "without"));
        Ok(())
    }

    fn record(&self, job: &str, millions: u64) -> Result<Recording> {
        let (file, events) = (self.folder.path().join(format!("{millions}.stepscope")), millions * 1_000_000);
        let planted =
            shell::output(Command::new(&self.generate).arg(job).arg(events.to_string()).arg(&file))?;
        Ok(Recording { file, planted: serde_json::from_str(&planted)? })
    }

    fn report(&self, recording: &Recording, flags: &str) -> Result<Usage> {
        let json = self.folder.path().join("report.json");
        let out = File::create(&json)?;
        let usage = self.meter.measure(&self.stepscope, |command| {
            command.args(["report", "--json"]).args(flags.split_whitespace()).arg(&recording.file);
            command.current_dir(&self.folder).stdout(out)
        })?;
        let report: Value = serde_json::from_slice(&std::fs::read(json)?)?;
        let (rank, planted) = (&report["ranks"][0], &recording.planted);
        let found = serde_json::json!({
            "step_source": rank["step_source"],
            "steps": rank["steps"].as_array().map(Vec::len),
            "kernels": rank["counts"]["kernels"],
        });
        let is_whole = flags.is_empty() || flags == HTML;
        let is_a_part = found["steps"] != 0 && found["steps"].as_u64() < planted["steps"].as_u64();
        ensure!(
            if is_whole { found == *planted } else { is_a_part },
            "the report has {found}, and the job had {planted}"
        );
        Ok(usage)
    }
}

/// The figures of one contender, and their ratios to those of another, which is `other`.
fn compared(rounds: &[Vec<Usage>], [contender, beside]: [usize; 2], other: &str) -> String {
    let of = |figure: fn(Usage, Usage) -> f64| {
        Estimate::of(rounds.iter().map(|round| figure(round[contender], round[beside])))
    };
    format!(
        "{:.2} s, {:.2} s of CPU, {:.0} MB; {:.3} times the time and {:.2} times the memory of {other}",
        of(|own, _| own.seconds),
        of(|own, _| own.cpu_seconds).median,
        of(|own, _| own.megabytes).median,
        of(|own, other| own.seconds / other.seconds),
        of(|own, other| own.megabytes / other.megabytes).median,
    )
}
