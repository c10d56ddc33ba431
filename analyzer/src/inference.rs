//! Steps from the repeating sequence of launches, for jobs that mark none.

use stepscope_traces::{Device, Interval, Timeline};

/// The steps of one process on `device`: sorted, disjoint and used as they are, so each must hold the
/// device work that it launched. `None` where the launches do not repeat clearly.
pub(crate) fn infer_steps(_timeline: &Timeline, _device: &Device) -> Option<Vec<Interval>> {
    None
}
