//! What the caller can say about a job, and which part of it to look at.

use std::ops::Range;
use stepscope_traces::Ns;

#[derive(Debug, Clone)]
pub struct Options {
    /// The range that makes a step. Without it, the timeline's own `step_on` applies.
    pub step_on: Option<String>,
    /// More kernels that are communication: parts of their names, in any case, with `*` for anything.
    pub communication: Vec<String>,
    pub part: Part,
    /// Whether chosen steps count although they are warm-up. They always do if all of them are.
    pub counts_warmup: bool,
    /// The rank that a report shows in full, and the only one in a flame graph or an export.
    pub rank: Option<u32>,
    /// Whether the flame graph will be wanted, which spares reading the events again for it.
    pub wants_flame_graph: bool,
    /// How many events may be in memory at once. A job that has more is analysed a window at a time.
    pub room: u64,
}

#[derive(Debug, Default, Clone, PartialEq)]
pub enum Part {
    #[default]
    Whole,
    /// By index.
    Steps(Range<usize>),
    /// This long before the end.
    Last(Ns),
}

impl Default for Options {
    fn default() -> Self {
        Self {
            step_on: None,
            communication: Vec::new(),
            part: Part::Whole,
            counts_warmup: false,
            rank: None,
            wants_flame_graph: false,
            room: 1_500_000,
        }
    }
}
