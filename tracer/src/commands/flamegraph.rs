//! `stepscope flamegraph`.

use crate::load;
use crate::options::Input;
use crate::terminal::{self, write_to};
use anyhow::Result;
use clap::Args;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use stepscope_analyzer::{Options, Survey};

#[derive(Args)]
pub struct FlamegraphOptions {
    /// The file to write [default: stdout; flamegraph.svg for an SVG if stdout is a terminal]
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Write folded stacks, in nanoseconds, instead of an SVG
    #[arg(long)]
    pub folded: bool,
}

pub fn flamegraph(input: &Input, options: &FlamegraphOptions) -> Result<()> {
    let wanted = Options { wants_flame_graph: true, counts_warmup: true, ..input.options() };
    let graph = Survey::new(load::job(&input.traces)?, &wanted)?.analyze()?.flame_graph()?;
    let mut file = options.output.as_deref();
    if file.is_none() && !options.folded && io::stdout().is_terminal() {
        terminal::notice("writing flamegraph.svg");
        file = Some(Path::new("flamegraph.svg"));
    }
    let file = file.filter(|&file| file != "-");
    write_to(file, |out| if options.folded { graph.write_folded(out) } else { graph.write_svg(out) })
}
