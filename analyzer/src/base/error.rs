//! Why an analysis, a flame graph or a comparison cannot be made.

use std::ops::Range;

#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot read {file}: {cause}")]
    Unreadable { file: String, cause: String },
    #[error("no step ends in the last {0} of the job")]
    NoRecentSteps(String),
    #[error("the job has no rank {0}")]
    NoSuchRank(u32),
    #[error("no step is in {}..{}: the job has {count}, counted from 0", wanted.start, wanted.end)]
    NoSuchSteps { wanted: Range<usize>, count: usize },
    #[error("the job's times add up to more than a flame graph can hold")]
    TooLong,
    #[error("the run {0} has no work to compare")]
    NoWork(&'static str),
    #[error("the run {0} has no steps and the other has, so they cannot be compared: try --step-on")]
    StepsOnOneSide(&'static str),
}
