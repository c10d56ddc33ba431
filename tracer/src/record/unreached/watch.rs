//! Looks at each new program of the job, on a thread of its own: reading `/proc` can wait on the process.

use super::obstacle::Obstacle;
use rustc_hash::FxHashMap;
use std::fs;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use stepscope_process::Stat;
use stepscope_traces::{Ns, SourceKind};

/// A process is looked at whenever its age has doubled, within these bounds. Most are gone before the first.
const FIRST_LOOK: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// The library whose presence shows that a source would have had something to record.
const LIBRARIES: [(SourceKind, &str); 2] =
    [(SourceKind::Gpu, "/libcuda.so"), (SourceKind::Python, "/libtorch_python.so")];

pub struct UnreachedProcess {
    pub pid: u32,
    pub since: Ns,
    pub name: String,
    /// Its parent, that one's parent, and so on.
    pub ancestors: Vec<u32>,
    pub obstacle: Obstacle,
    /// `None` for a process that shows no sign of having anything to record.
    pub missed: Option<SourceKind>,
}

/// `programs` gives a pid and a time for each fork and `exec`.
pub fn run(root: u32, programs: &Receiver<(u32, Ns)>, reports: &Sender<UnreachedProcess>) {
    // After `unshare --pid`, /proc may number processes otherwise than we do.
    if !procfs::process::Process::myself().is_ok_and(|own| own.pid as u32 == std::process::id()) {
        return;
    }
    let mut watched = FxHashMap::from_iter([(root, Watched::new(0))]);
    loop {
        let due = watched.values().map(|process| process.due).min();
        match programs.recv_timeout(due.map_or(LONGEST_PAUSE, |due| due - Instant::now())) {
            Ok(first) => {
                let started = [first].into_iter().chain(programs.try_iter());
                watched.extend(started.map(|(pid, at)| (pid, Watched::new(at))));
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        let now = Instant::now();
        // Without a host source, nothing tells of the first process's `exec`.
        watched.retain(|&pid, process| process.due > now || process.look(pid, reports) || pid == root);
    }
}

fn ancestors(pid: u32) -> Vec<u32> {
    const GENERATIONS: usize = 16;
    let parent = |&pid: &u32| Some(Stat::of_process(pid)?.parent);
    std::iter::successors(parent(&pid), parent).take(GENERATIONS).collect()
}

struct Watched {
    since: Ns,
    first_seen: Instant,
    due: Instant,
    reported: Vec<(Obstacle, Option<SourceKind>)>,
}

impl Watched {
    fn new(since: Ns) -> Self {
        let now = Instant::now();
        Self { since, first_seen: now, due: now + FIRST_LOOK, reported: Vec::new() }
    }

    /// Says whether to look again.
    fn look(&mut self, pid: u32, reports: &Sender<UnreachedProcess>) -> bool {
        self.due = Instant::now() + self.first_seen.elapsed().min(LONGEST_PAUSE);
        let folder = PathBuf::from(format!("/proc/{pid}"));
        let Some(obstacles) = Obstacle::of(&folder).filter(|found| !found.is_empty()) else { return false };
        let read =
            |file| String::from_utf8_lossy(&fs::read(folder.join(file)).unwrap_or_default()).into_owned();
        let (maps, name) = (read("maps"), read("comm"));
        // Inside `exec` or on its way out, any process is without an environment.
        let is_running = maps.contains("/libc.so") || maps.contains("/libc-");
        if !is_running || Obstacle::of(&folder).as_ref() != Some(&obstacles) {
            return true;
        }
        // It may have found the rings before it changed its user or its root.
        let is_attached = maps.contains("/memfd:stepscope-");
        let is_overcome =
            |obstacle| is_attached && matches!(obstacle, Obstacle::OtherFiles | Obstacle::OtherNamespaces);
        for obstacle in obstacles.into_iter().filter(|&obstacle| !is_overcome(obstacle)) {
            let loaded =
                LIBRARIES.iter().filter(|(source, file)| obstacle.blocks(*source) && maps.contains(file));
            for missed in [None].into_iter().chain(loaded.map(|&(source, _)| Some(source))) {
                if !self.reported.contains(&(obstacle, missed)) {
                    self.reported.push((obstacle, missed));
                    let name = name.trim_end().to_owned();
                    let _ = reports.send(UnreachedProcess {
                        pid,
                        since: self.since,
                        name,
                        ancestors: ancestors(pid),
                        obstacle,
                        missed,
                    });
                }
            }
        }
        true
    }
}
