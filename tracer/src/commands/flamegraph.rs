//! `stepscope flamegraph`.

use crate::load;
use crate::options::Input;
use crate::terminal::{self, write_to};
use anyhow::Result;
use clap::Args;
use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::{Path, PathBuf};
use stepscope_analyzer::{FlameOptions, analyze};

#[derive(Args)]
pub struct FlamegraphOptions {
    /// The file to write [default: stdout; flamegraph.svg for an SVG if stdout is a terminal]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write folded stacks, in nanoseconds, instead of an SVG
    #[arg(long)]
    pub folded: bool,
    /// Only this rank
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    /// Only the steps from index A up to, but without, B; either may be left out
    #[arg(long, value_name = "A..B", value_parser = step_range)]
    pub steps: Option<Range<usize>>,
}

fn step_range(text: &str) -> Result<Range<usize>, String> {
    let bound = |bound: &str, default| if bound.is_empty() { Some(default) } else { bound.parse().ok() };
    let range =
        text.split_once("..").and_then(|(start, end)| Some(bound(start, 0)?..bound(end, usize::MAX)?));
    match range {
        Some(range) if range.is_empty() => Err("it holds no step: B is not included".into()),
        Some(range) => Ok(range),
        None => Err("write it as A..B, such as 10..20".into()),
    }
}

pub fn flamegraph(input: &Input, options: &FlamegraphOptions) -> Result<()> {
    let job = load::job(&input.traces)?;
    let analysis = analyze(&job, &[], &(&input.analysis).into());
    let graph = analysis.flame_graph(&FlameOptions { rank: options.rank, steps: options.steps.clone() })?;
    let mut file = options.output.as_deref();
    if file.is_none() && !options.folded && io::stdout().is_terminal() {
        terminal::notice("writing flamegraph.svg");
        file = Some(Path::new("flamegraph.svg"));
    }
    let file = file.filter(|&file| file != "-");
    write_to(file, |out| if options.folded { graph.write_folded(out) } else { graph.write_svg(out) })
}
