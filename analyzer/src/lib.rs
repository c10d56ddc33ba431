//! Timelines in, report out. Nothing here does I/O or knows which tool saw an event.
//!
//! A job's timelines become ranks (`workers`, `rank`). Each rank's time is cut into steps (`steps`) and
//! into segments with one owner and cause each (`attribution`), which `report` and `flame` sum up.

mod analysis;
mod attribution;
pub mod audit;
mod bursts;
mod cards;
mod density;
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
mod outline;
mod owners;
mod parallel;
mod partition;
mod peaks;
mod phases;
mod range_names;
mod rank;
mod rank_window;
mod replay;
mod report;
mod segments;
mod selection;
pub mod sharing;
mod step_counter;
mod steps;
mod stragglers;
mod style;
mod survey;
mod telemetry;
mod tensor_cores;
mod text;
mod totals;
mod track;
mod windows;
mod worker;
mod workers;

pub use analysis::Analysis;
pub use diff::{Diff, DiffOptions};
pub use error::Error;
pub use export::{Export, Table};
pub use flame::FlameGraph;
pub use merge::collective_ends;
pub use options::{Options, Part};
pub use report::Report;
pub use step_counter::StepCounter;
pub use survey::Survey;
pub use text::printable;
