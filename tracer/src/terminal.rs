//! Messages and output for the user.

use anyhow::{Context, Result};
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::Path;

pub use stepscope_analyzer::printable;

/// The status of a command that fails.
pub const BAD_INPUT: u8 = 2;

/// One line on stderr. Unlike `eprintln!` it survives a closed stderr, and names in it cannot steer the
/// terminal.
pub fn notice(message: impl Display) {
    let _ = io::stderr().write_all(notice_line(message).as_bytes());
}

pub fn notice_line(message: impl Display) -> String {
    format!("stepscope: {}\n", printable(&message.to_string()))
}

pub fn wants_colour(stream: &impl IsTerminal) -> bool {
    let declined = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    stream.is_terminal() && !declined && !dumb
}

/// Writes to a file, or else to stdout.
pub fn write_to(file: Option<&Path>, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let buffered = |out: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        write(&mut out).and_then(|()| out.flush())
    };
    match file {
        Some(path) => File::create(path)
            .and_then(|mut file| buffered(&mut file))
            .with_context(|| format!("cannot write {}", path.display())),
        None => buffered(&mut io::stdout().lock()).context("cannot write to stdout"),
    }
}
