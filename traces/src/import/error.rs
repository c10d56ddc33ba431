//! Why a file gave no timeline, and what to do about it.

use std::path::{Path, PathBuf};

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
        matches!(self.cause, Cause::UnknownFormat)
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("not a trace")]
    UnknownFormat,
}
