//! `stepscope demo --shared`: three jobs that time-slice one simulated GPU.

use super::demo::demo_job;
use super::showback::add_traces;
use crate::load;
use crate::output_dir::{self, layout};
use crate::terminal::{notice, printable, write_to};
use anyhow::{Context, Result, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use stepscope_analyzer::Survey;
use stepscope_analyzer::billing::{Billing, Tally};

/// Each tenant's kernel in µs, kernels in a step, and pause between steps in µs.
const TENANTS: [(&str, [u32; 3]); 3] =
    [("inference", [200, 20, 15_000]), ("notebook", [3_000, 2, 400_000]), ("training", [10_000, 5, 2_000])];
const MILLISECONDS: u32 = 3_000;

pub fn shared_demo(output: Option<&Path>) -> Result<()> {
    let folder = output.map_or_else(output_dir::dated_folder, |folder| Ok(folder.to_owned()))?;
    let recordings: Vec<PathBuf> = TENANTS.iter().map(|(name, _)| folder.join(name)).collect();
    ensure!(!recordings.iter().any(|path| path.exists()), "{} holds an earlier demo", folder.display());
    let simulator = layout::simulator(&folder);
    fs::create_dir_all(&simulator).with_context(|| format!("cannot create {}", simulator.display()))?;
    notice("three jobs share one simulated GPU for 3 s");
    let jobs =
        TENANTS.iter().zip(&recordings).map(|((_, load), recording)| start(*load, recording, &simulator));
    for job in jobs.collect::<Vec<_>>() {
        let ended = job?.wait_with_output()?;
        ensure!(
            ended.status.success(),
            "a job of the demo failed: {}",
            String::from_utf8_lossy(&ended.stderr)
        );
    }

    let mut timelines = load::jobs(&recordings)?;
    let mut tally = Tally::new(Billing::default());
    add_traces(&timelines, Billing::default().period(), &mut tally)?;
    let training = timelines.pop().into_iter().collect();
    let survey = Survey::beside(training, timelines, &Default::default())?;
    let analysis = survey.analyze()?;
    let folder = printable(&folder.display().to_string());
    write_to(None, |out| {
        writeln!(out, "$ stepscope showback {folder}/{{inference,notebook,training}}")?;
        tally.showback().write_text(out)?;
        writeln!(out, "\n$ stepscope report {folder}/training --beside {folder}/{{inference,notebook}}")?;
        analysis.report().write_text(out, crate::terminal::wants_colour(&std::io::stdout()))
    })
}

fn start(load: [u32; 3], recording: &Path, simulator: &Path) -> Result<Child> {
    let job = demo_job()?;
    let mut command = Command::new(&job[0]);
    command.args(["run", "--simulate-gpu", "-o"]).arg(recording).arg("--").args(&job).arg("tenant");
    command.args(load.into_iter().chain([MILLISECONDS]).map(|number| number.to_string()));
    command.env("STEPSCOPE_SIM_DIR", simulator.canonicalize()?).env("STEPSCOPE_SIM_SLICE_US", "2000");
    Ok(command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn()?)
}
