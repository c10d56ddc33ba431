//! What every stage uses: intervals, words, threads, options and errors.

pub(crate) mod density;
pub(crate) mod error;
pub(crate) mod intervals;
pub(crate) mod options;
pub(crate) mod parallel;
pub(crate) mod text;
