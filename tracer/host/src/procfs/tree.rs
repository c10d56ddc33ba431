//! Finds the job's processes and threads.

use std::fs;

use rustc_hash::FxHashSet;

use super::{Proc, Stat};
use crate::journal::{Journal, Task};
use crate::worker::now;

/// `None` if the folder cannot be listed.
fn numbers_in(folder: &str) -> Option<FxHashSet<u32>> {
    let entries = fs::read_dir(folder).ok()?.flatten();
    Some(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

impl Proc {
    /// Adds the processes and threads that have appeared, and ends those that have gone.
    pub fn update_tree(&mut self, journal: &mut Journal) {
        let Some(pids) = numbers_in("/proc") else { return };
        self.outsiders.retain(|pid| pids.contains(pid));
        let fresh =
            pids.into_iter().filter(|&pid| !journal.has_process(pid) && !self.outsiders.contains(&pid));
        let mut fresh: Vec<_> = fresh.filter_map(|pid| Some((pid, Stat::of(Task::leader(pid))?))).collect();
        while let Some(index) = fresh.iter().position(|(_, stat)| journal.has_process(stat.parent)) {
            let (pid, stat) = fresh.swap_remove(index);
            if stat.state != 'Z' {
                journal.process(pid, stat.parent, now(), &stat.name);
            }
        }
        self.outsiders.extend(fresh.iter().map(|(pid, _)| pid));
        for pid in journal.pids() {
            update_threads(journal, pid);
        }
    }
}

fn update_threads(journal: &mut Journal, pid: u32) {
    let mut tids = numbers_in(&format!("/proc/{pid}/task")).unwrap_or_default();
    match Stat::of(Task::leader(pid)).filter(|leader| leader.state != 'Z') {
        Some(leader) if journal.process_name(pid) != Some(&leader.name) => {
            let parent = if journal.has_process(leader.parent) { leader.parent } else { 0 };
            journal.process(pid, parent, now(), &leader.name);
        }
        Some(_) => {}
        None => _ = tids.remove(&pid),
    }
    for task in tids.iter().map(|&tid| Task { pid, tid }) {
        // A thread starts with its creator's name, which is mostly the process's, and may take its own later.
        let is_named =
            journal.thread_name(task).is_some_and(|name| Some(&*name) != journal.process_name(pid));
        if !is_named && let Some(name) = super::read(task, "comm") {
            journal.name(task, name.strip_suffix('\n').unwrap_or(&name));
        }
    }
    for task in journal.tasks_of(pid).into_iter().filter(|task| !tids.contains(&task.tid)) {
        journal.end(task, now());
    }
}
