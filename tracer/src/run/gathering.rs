//! How the tasks of a launch find out which of them is the last, with no lock and no waiting.

use super::folder::{self, Claim};
use crate::launches::task_folders;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// One folder holds all the marks, so that an NFS client that has just added its own sees the others too.
const MARKS: &str = ".ended";

/// Notes that task `index` has ended. If it is the last of those that have started, says how many they are.
pub fn is_last(launch: &Path, index: u32) -> Option<usize> {
    let marks = launch.join(MARKS);
    folder::claim(&marks).ok().filter(|claim| *claim != Claim::Foreign)?;
    File::create_new(marks.join(index.to_string())).ok()?;
    let is_task = |mark: &fs::DirEntry| mark.file_name().as_encoded_bytes().iter().all(u8::is_ascii_digit);
    let ended = fs::read_dir(&marks).ok()?.flatten().filter(is_task).count();
    // Two may end together and both see that all have.
    let wins = || File::create_new(mark_of_all(launch, ended)).is_ok();
    (ended >= task_folders(launch).len() && wins()).then_some(ended)
}

/// Of those that have started.
pub fn all_have_ended(launch: &Path) -> bool {
    mark_of_all(launch, task_folders(launch).len()).exists()
}

fn mark_of_all(launch: &Path, tasks: usize) -> PathBuf {
    launch.join(MARKS).join(format!("all-{tasks}"))
}
