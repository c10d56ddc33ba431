//! The `stepscope` binary: parse, call, end.

mod cli;
mod commands;
mod embedded;
mod load;
mod record;
mod run;
mod terminal;

use clap::Parser;
use cli::{Cli, Command};
use std::process::ExitCode;

const BAD_INPUT: u8 = 2;

fn main() -> ExitCode {
    run::serve_if_witness();
    dispatch(Cli::parse().command).unwrap_or_else(|error| {
        let reader_left = error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|io| io.kind() == std::io::ErrorKind::BrokenPipe);
        if reader_left {
            return ExitCode::SUCCESS;
        }
        terminal::notice(format_args!("{error:#}"));
        ExitCode::from(BAD_INPUT)
    })
}

fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run { options, command } => return Ok(run::profile(&options, &command)?.repeat()),
        Command::Demo { options, shared: true } => commands::shared_demo(options.output.as_deref())?,
        Command::Demo { options, .. } => return Ok(commands::demo(options)?.repeat()),
        Command::Doctor { simulate_gpu } => return commands::doctor(simulate_gpu),
        Command::Report { input, beside, formats } => commands::report(&input, &beside, &formats)?,
        Command::Diff(options) => return commands::diff(&options),
        Command::Export(options) => commands::export(&options)?,
        Command::Audit(options) => commands::audit(&options)?,
        Command::Share(options) => commands::share(&options)?,
        Command::Showback(options) => commands::showback(&options)?,
        Command::Flamegraph { input, options } => commands::flamegraph(&input, &options)?,
        Command::DemoJob { arguments } => stepscope_demo::run_job(&arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}
