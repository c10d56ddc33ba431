//! Why a file gave no timeline, and what to do about it.

use std::path::{Path, PathBuf};

const FORMATS: &str = "give a PyTorch profiler trace (.json or .json.gz), an Nsight Systems SQLite export \
                       or a stepscope recording";

/// A file that gave no timeline. It displays as one line: the file, the cause and the way forward.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct ImportError {
    path: PathBuf,
    cause: Cause,
}

impl ImportError {
    pub(super) fn new(path: &Path, cause: Cause) -> Self {
        Self { path: path.to_owned(), cause }
    }

    /// Whether the file is simply something else, as opposed to a trace that cannot be read.
    pub fn is_not_a_trace(&self) -> bool {
        // An Nsight report usually lies beside its own export.
        matches!(self.cause, Cause::Empty | Cause::Other(_) | Cause::Foreign(_) | Cause::NsightReport)
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("cannot be read: {0}")]
    Io(#[from] std::io::Error),
    #[error("the file is empty; if a profiler was writing it, let the profiler finish and export again")]
    Empty,
    #[error("not a trace: it is {0}; {FORMATS}")]
    Other(&'static str),
    #[error("not a trace: {0} before any trace event; {FORMATS}")]
    Foreign(Limit),
    #[error(
        "an Nsight Systems report, a format that only Nsight reads; convert it with \
         `nsys export --type sqlite FILE` and give the .sqlite file"
    )]
    NsightReport,
    #[error("it is {0}; unpack it and give the trace inside")]
    Packed(&'static str),
    #[error("an SQLite export cannot be read from a pipe; save it to a file and give that")]
    PipedDatabase,
    #[error("the trace holds no operators, ranges, GPU calls or GPU work; {0}")]
    NoEvents(&'static str),
    #[error("the trace is cut short or damaged before its first event; copy or export it again")]
    Unreadable,
    #[error("the SQLite file is damaged ({0}); export it again with `nsys export --type sqlite`")]
    Database(#[from] rusqlite::Error),
    #[error("{0}, which is beyond any real trace; the file is damaged, so export it again")]
    Limit(#[from] Limit),
}

/// What bounds the time and memory that a file can take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(super) enum Limit {
    #[error("its JSON nests deeper than the limit of {} levels", Self::NESTING_LEVELS)]
    Nesting,
    #[error("one event or value is longer than the limit of {} MiB", Self::EVENT_BYTES >> 20)]
    Event,
    #[error("one name is longer than the limit of {} MiB", Self::NAME_BYTES >> 20)]
    Name,
    #[error("its distinct names exceed the limit of {} MiB", Self::ALL_NAMES_BYTES >> 20)]
    AllNames,
    #[error("it goes on without an event for more than the limit of {} MiB", Self::BARREN_BYTES >> 20)]
    Barren,
    #[error("it unpacks to more than the limit of one event for each byte of the file")]
    Expansion,
}

impl Limit {
    pub const NESTING_LEVELS: u32 = 128;
    pub const EVENT_BYTES: usize = 64 << 20;
    pub const NAME_BYTES: usize = 1 << 20;
    pub const ALL_NAMES_BYTES: usize = 256 << 20;
    pub const BARREN_BYTES: u64 = 256 << 20;
    /// Fewer events than this are cheap however well they compress.
    pub const EXPANSION_FREE_EVENTS: u64 = 1 << 20;
}
