//! `stepscope report`.

use crate::load;
use crate::options::Input;
use crate::terminal::{self, write_to};
use anyhow::Result;
use clap::Args;
use std::io;
use std::path::PathBuf;
use stepscope_analyzer::{Options, Survey};

#[derive(Args)]
pub struct ReportFormats {
    /// Print JSON instead of text
    #[arg(long)]
    pub json: bool,
    /// Print Markdown instead of text
    #[arg(long, conflicts_with = "json")]
    pub markdown: bool,
    /// Also write the report as one HTML file
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
}

pub fn report(input: &Input, beside: &[PathBuf], formats: &ReportFormats) -> Result<()> {
    let job = load::job(&input.traces)?;
    let neighbours = if beside.is_empty() { Vec::new() } else { load::jobs(beside)? };
    let survey = Survey::beside(
        job,
        neighbours,
        &Options { wants_flame_graph: formats.html.is_some(), ..input.options() },
    )?;
    let analysis = survey.analyze()?;
    let colour = terminal::wants_colour(&io::stdout());
    if let Some(file) = &formats.html {
        let graph = analysis.flame_graph()?;
        let file = Some(file.as_path()).filter(|&file| file != "-");
        write_to(file, |out| analysis.write_html(&graph, out))?;
        if file.is_none() {
            return Ok(());
        }
    }
    write_to(None, |out| match formats {
        ReportFormats { json: true, .. } => analysis.report().write_json(out),
        ReportFormats { markdown: true, .. } => analysis.report().write_markdown(out),
        _ => analysis.report().write_text(out, colour),
    })
}
