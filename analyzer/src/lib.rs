//! Timelines in, report out. Nothing here does I/O or knows which tool saw an event.
//!
//! A job's timelines become ranks (`workers`, `rank`). Each rank's time is cut into steps (`steps`) and
//! into segments with one owner and cause each (`attribution`), which `report` and `flame` sum up.

mod analysis;
mod attribution;
pub mod audit;
mod cards;
mod diff;
mod error;
mod escape;
mod export;
mod findings;
mod flame;
mod host;
mod html;
mod kernels;
mod lanes;
mod markdown;
mod merge;
mod options;
mod owners;
mod parallel;
mod partition;
mod peaks;
mod phases;
mod range_names;
mod rank;
mod replay;
mod report;
mod segments;
pub mod sharing;
mod step_counter;
mod steps;
mod stragglers;
mod style;
mod telemetry;
mod tensor_cores;
mod text;
mod track;
mod worker;
mod workers;

pub use analysis::{Analysis, analyze};
pub use diff::{Diff, DiffOptions};
pub use error::Error;
pub use export::{Export, Table};
pub use flame::{FlameGraph, FlameOptions};
pub use merge::collective_ends;
pub use options::Options;
pub use report::Report;
pub use step_counter::StepCounter;
pub use text::printable;
