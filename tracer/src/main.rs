//! The `stepscope` binary: parse, call, end.

mod cli;
mod commands;
mod load;
mod memory;
mod options;
mod output_dir;
mod privileges;
mod record;
mod secrets;
mod supervise;
mod terminal;

use clap::Parser;
use cli::{Cli, dispatch};
use std::process::ExitCode;

fn main() -> ExitCode {
    if let Some(ending) = privileges::serve_if_collector() {
        return ending;
    }
    supervise::serve_if_witness();
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        let reader_left = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe);
        if reader_left {
            return ExitCode::SUCCESS;
        }
        terminal::notice(format_args!("{error:#}"));
        ExitCode::from(terminal::BAD_INPUT)
    })
}
