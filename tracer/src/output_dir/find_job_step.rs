//! Finds a task's job step, under a launcher that gives every job step the same name.
//!
//! The task joins the latest folder of that name if its own place there is free. But a job step that failed may have
//! lacked just this task. So if the tasks there have stopped, it first waits a moment for a peer to open the next
//! folder, and if they stopped long ago it opens that itself.

use super::{last_task, layout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A task that is running writes several times as often.
const SILENCE: Duration = Duration::from_secs(2);
/// No task starts this long after the others of its job step have stopped.
const LONG_OVER: Duration = Duration::from_secs(120);
pub const PATIENCE: Duration = Duration::from_secs(2);

/// The first repeat of the job step in which task `index` may take a place.
pub fn earliest_repeat(folder_of_repeat: impl Fn(u32) -> PathBuf, index: u32, patience: Duration) -> u32 {
    let latest = (2..).take_while(|&repeat| folder_of_repeat(repeat).exists()).last().unwrap_or(1);
    let (job_step, next) = (folder_of_repeat(latest), folder_of_repeat(latest + 1));
    let Some(silence) = silence_of(&job_step).filter(|_| !layout::task(&job_step, index).exists()) else {
        return latest;
    };
    let has_stopped = silence >= SILENCE || last_task::all_have_ended(&job_step);
    // Either we are late or this is a new job step. Then a task that finds its place taken is about to open it.
    let is_new = silence >= LONG_OVER || (has_stopped && appears(&next, patience));
    latest + u32::from(is_new)
}

/// For how long no task has written. `None` if none ever has.
fn silence_of(job_step: &Path) -> Option<Duration> {
    let written = |task: PathBuf| layout::recording(&task).metadata().and_then(|file| file.modified()).ok();
    Some(layout::tasks(job_step).into_iter().filter_map(written).max()?.elapsed().unwrap_or_default())
}

/// Lists its parent, since an NFS client remembers that a name was absent.
fn appears(folder: &Path, patience: Duration) -> bool {
    let deadline = Instant::now() + patience;
    loop {
        let listing = folder.parent().and_then(|parent| parent.read_dir().ok());
        let is_there = listing.into_iter().flatten().flatten().any(|entry| entry.path() == folder);
        if is_there || Instant::now() >= deadline {
            return is_there;
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn a_task_whose_place_is_free_in_an_ended_job_step_follows_one_that_opens_the_next() {
        let root = tempfile::tempdir().unwrap();
        let folder_of_repeat = |repeat: u32| root.path().join(repeat.to_string());
        let first_task = layout::task(&folder_of_repeat(1), 0);
        fs::create_dir_all(&first_task).unwrap();
        fs::write(layout::recording(&first_task), "").unwrap();
        last_task::is_last(&folder_of_repeat(1), 0).unwrap();
        assert_eq!(earliest_repeat(folder_of_repeat, 1, Duration::ZERO), 1);

        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| earliest_repeat(folder_of_repeat, 1, LONG_OVER));
            // Either order passes: this only lets the task come first.
            std::thread::sleep(Duration::from_millis(100));
            fs::create_dir(folder_of_repeat(2)).unwrap();
            assert_eq!(waiting.join().unwrap(), 2);
        });
    }
}
