//! Why a file is not opened as a recording.

use super::framing::VERSION;
use crate::Limit;
use std::io;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error("it is not a stepscope recording")]
    NotARecording,
    #[error(
        "it has format version {found}, and this stepscope reads up to version {VERSION}: upgrade stepscope"
    )]
    Version { found: u32 },
    #[error("{0}, which is beyond any real recording")]
    Limit(Limit),
    #[error(transparent)]
    Io(#[from] io::Error),
}
