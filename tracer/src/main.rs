//! The `stepscope` binary: parse, call, end.

mod cli;
mod commands;
mod embedded;
mod helper;
mod launches;
mod load;
mod options;
mod ownership;
mod privileges;
mod record;
mod run;
mod secrets;
mod terminal;

use clap::{CommandFactory, Parser};
use cli::{Cli, Command};
use std::process::ExitCode;

const BAD_INPUT: u8 = 2;

fn main() -> ExitCode {
    if let Some(ending) = privileges::serve_if_collector() {
        return ending;
    }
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
    let collector = match &command {
        Command::Run { options, .. } | Command::Demo { options, .. } => privileges::settle(options)?,
        Command::Doctor { .. } => privileges::settle(&Default::default())?,
        // It starts no job, and its capabilities are for reading other users' labels.
        Command::Share(_) => None,
        _ => privileges::shed().map(|()| None)?,
    };
    match command {
        Command::Run { options, command } => return Ok(run::profile(&options, &command, collector)?.repeat()),
        Command::Demo { options, shared: true } => commands::shared_demo(options.output.as_deref())?,
        Command::Demo { options, .. } => return Ok(commands::demo(options, collector)?.repeat()),
        Command::Doctor { simulate_gpu } => return commands::doctor(simulate_gpu, collector),
        Command::InstallCollector(options) => privileges::install_collector(&options)?,
        Command::Report { input, beside, formats } => commands::report(&input, &beside, &formats)?,
        Command::Diff(options) => return commands::diff(&options),
        Command::Export(options) => commands::export(&options)?,
        Command::Audit(options) => commands::audit(&options)?,
        Command::Share(options) => commands::share(&options)?,
        Command::Showback(options) => commands::showback(&options)?,
        Command::Flamegraph { input, options } => commands::flamegraph(&input, &options)?,
        Command::Completions { shell } => commands::completions(shell, &Cli::command())?,
        Command::DemoJob { arguments } => stepscope_demo::run_job(&arguments)?,
    }
    Ok(ExitCode::SUCCESS)
}
