//! How the tasks of a job step find out which of them is the last to end, with no lock and no waiting.
//!
//! Each leaves a mark as it ends, and then counts the marks. One that finds as many as there are task folders tries
//! to create the mark of all, which only one can.

use super::claim::{Claim, claim};
use super::layout;
use std::fs::File;
use std::path::Path;

/// Notes that task `index` has ended. If it is the last of those that have started, says how many they are.
pub fn is_last(job_step: &Path, index: u32) -> Option<usize> {
    let marks = layout::end_marks(job_step);
    claim(&marks).ok().filter(|claim| *claim != Claim::Foreign)?;
    File::create_new(layout::end_mark_of_task(job_step, index)).ok()?;
    let ended = layout::entries(&marks).iter().filter(|mark| layout::is_end_mark_of_task(mark)).count();
    // Two may end together and both see that all have.
    let wins = || File::create_new(layout::end_mark_of_all(job_step, ended)).is_ok();
    (ended >= layout::tasks(job_step).len() && wins()).then_some(ended)
}

/// Of those that have started.
pub fn all_have_ended(job_step: &Path) -> bool {
    layout::end_mark_of_all(job_step, layout::tasks(job_step).len()).exists()
}
