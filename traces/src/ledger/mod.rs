//! The ledger: who held and used each GPU, as lines of text that any crash leaves readable.
//!
//! After the header, a line is the CRC-32 of a [`Record`]'s JSON in eight hex digits, a space, and that JSON.

mod record;

pub use record::{ClockSteps, Gpu, Method, Record, Tenancy};

use std::io::{self, BufRead, Read};

/// Of the files that hold finished periods.
pub const EXTENSION: &str = "ledger";
/// Of the file that holds each interval of the current period.
pub const JOURNAL_EXTENSION: &str = "journal";
/// The first line of a file.
pub const HEADER: &str = "stepscope-ledger 1\n";

const MAGIC: &str = "stepscope-ledger ";
const VERSION: u32 = 1;
const LONGEST_LINE: u64 = 16 << 20;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("it is not a ledger")]
    NotALedger,
    #[error("it has format {0}, and this stepscope reads up to {VERSION}")]
    Newer(u32),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub fn is_ledger(start: &[u8]) -> bool {
    start.starts_with(MAGIC.as_bytes())
}

/// Adds the line for `record` to `out`.
pub fn encode(record: &Record, out: &mut Vec<u8>) -> io::Result<()> {
    let json = serde_json::to_vec(record)?;
    out.extend(format!("{:08x} ", crc32fast::hash(&json)).bytes());
    out.extend(json);
    out.push(b'\n');
    Ok(())
}

/// Hands over each intact record, and counts the damaged lines. A last line that was cut is not damage.
pub fn read(mut file: impl BufRead, mut each: impl FnMut(Record)) -> Result<u64, Error> {
    let mut line = Vec::new();
    let mut next = |line: &mut Vec<u8>| {
        line.clear();
        file.by_ref().take(LONGEST_LINE).read_until(b'\n', line).map(|bytes| bytes > 0)
    };
    next(&mut line)?;
    // A power cut can leave zeroes in place of what was not synced, the header too.
    let mut damaged = u64::from(is_cut_header(&line));
    if damaged == 0 {
        check_header(&line)?;
    }
    while next(&mut line)? {
        match decode(line.trim_ascii_end()) {
            Some(record) => each(record),
            None => damaged += u64::from(line.ends_with(b"\n") && !line.trim_ascii().is_empty()),
        }
    }
    Ok(damaged)
}

/// Whether what comes before its first zero is the start of a header.
fn is_cut_header(line: &[u8]) -> bool {
    line.iter().position(|&byte| byte == 0).is_some_and(|end| HEADER.as_bytes().starts_with(&line[..end]))
}

fn check_header(line: &[u8]) -> Result<(), Error> {
    if HEADER.as_bytes().starts_with(line) {
        return Ok(());
    }
    let version = str::from_utf8(line).ok().and_then(|line| line.strip_prefix(MAGIC)?.trim().parse().ok());
    match version {
        Some(VERSION) => Ok(()),
        Some(newer) if newer > VERSION => Err(Error::Newer(newer)),
        _ => Err(Error::NotALedger),
    }
}

fn decode(line: &[u8]) -> Option<Record> {
    let (checksum, json) = str::from_utf8(line).ok()?.split_once(' ')?;
    (u32::from_str_radix(checksum, 16).ok()? == crc32fast::hash(json.as_bytes())).then_some(())?;
    serde_json::from_str(json).ok().filter(Record::is_possible)
}
