//! What to fix, worst first.

mod finding;

pub(crate) use finding::{Finding, Health, Verdict};
