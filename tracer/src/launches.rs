//! The runs in an output folder, and which of them make one job.
//!
//! A launch is what `srun` or `mpirun` started together: a folder with a manifest, and in it a folder for each
//! task. A run of one task has its recording beside the manifest, and outside a cluster it has no manifest.
//! A task's recording may also be there under the name of such a run: its alias.

use crate::terminal::notice;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use stepscope_traces::recording::{self, FILE_NAME};

pub const MANIFEST: &str = "launch.json";
pub const TASK_PREFIX: &str = "task-";
pub const LATER_RUN_PREFIX: &str = "run-";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub job: String,
    pub restart: u32,
    /// How many were started, where the launcher says.
    pub tasks: Option<u32>,
    /// Of one of its tasks.
    pub command: Vec<String>,
    /// Since the Unix epoch.
    pub started_ns: i64,
}

pub struct Launch {
    pub folder: PathBuf,
    manifest: Option<Manifest>,
    has_tasks: bool,
}

impl Launch {
    pub fn at(folder: &Path) -> Option<Self> {
        let path = folder.join(MANIFEST);
        let has_tasks = !folder.join(FILE_NAME).exists();
        // Editors have a `launch.json` too.
        if has_tasks && (!path.is_file() || task_folders(folder).is_empty()) {
            return None;
        }
        let parsed = fs::read(&path).ok().map(|text| serde_json::from_slice(&text));
        let unread = |error: &serde_json::Error| notice(format_args!("skipped {}: {error}", path.display()));
        let manifest = parsed.and_then(|parsed| parsed.inspect_err(unread).ok());
        Some(Self { folder: folder.to_owned(), manifest, has_tasks })
    }

    pub fn has_tasks(&self) -> bool {
        self.has_tasks
    }

    pub fn restart(&self) -> u32 {
        self.manifest.as_ref().map_or(0, |manifest| manifest.restart)
    }

    pub fn task_count(&self) -> Option<u32> {
        self.manifest.as_ref()?.tasks
    }

    pub fn recordings(&self) -> Vec<PathBuf> {
        let folders = if self.has_tasks { task_folders(&self.folder) } else { vec![self.folder.clone()] };
        folders.into_iter().map(|folder| folder.join(FILE_NAME)).collect()
    }

    fn started_ns(&self) -> i64 {
        let written = || self.last_written_ns();
        self.manifest.as_ref().map(|manifest| manifest.started_ns).or_else(written).unwrap_or(0)
    }

    fn last_written_ns(&self) -> Option<i64> {
        let written =
            |file: fs::Metadata| file.mtime().saturating_mul(1_000_000_000).saturating_add(file.mtime_nsec());
        self.recordings().iter().filter_map(|path| path.metadata().ok()).map(written).max()
    }

    /// Whether this run began after all tasks had stopped. The alias of a task that was deleted did not.
    fn follows_the_tasks_of(&self, all: &[Self]) -> bool {
        let stopped = all.iter().filter(|launch| launch.has_tasks).filter_map(Self::last_written_ns).max();
        stopped.is_none_or(|stopped| began_ns(&self.folder.join(FILE_NAME)) > Some(stopped))
    }
}

/// The launches of one job, and the others that share their folder.
pub struct Choice {
    /// Its attempts, in order.
    pub chosen: Vec<Launch>,
    pub others: Vec<Launch>,
}

impl Choice {
    /// The latest of the folder's own run and its launches of several tasks. `None` if it has neither.
    pub fn in_folder(folder: &Path) -> Option<Self> {
        Self::by(folder, |launch, all| match launch.has_tasks {
            true => Some(launch.started_ns()),
            false => (launch.folder == folder && launch.follows_the_tasks_of(all)).then_some(i64::MAX),
        })
    }

    pub fn around(folder: &Path, launch: &Path) -> Option<Self> {
        Self::by(folder, |other, _| (other.folder == launch).then_some(0))
    }

    fn by(folder: &Path, claim: impl Fn(&Launch, &[Launch]) -> Option<i64>) -> Option<Self> {
        let mut all: Vec<Launch> = Launch::at(folder).into_iter().collect();
        if !all.first().is_some_and(Launch::has_tasks) {
            let belongs = |launch: &Launch| launch.has_tasks || is_later_run(&launch.folder);
            all.extend(entries(folder).iter().filter_map(|entry| Launch::at(entry)).filter(belongs));
            let of_tasks = all.iter().filter(|launch| launch.has_tasks).flat_map(Launch::recordings);
            let known: BTreeSet<_> = of_tasks.filter_map(|path| fingerprint(&path)).collect();
            let is_known = |run: &Launch| {
                fingerprint(&run.folder.join(FILE_NAME)).is_some_and(|print| known.contains(&print))
            };
            all.retain(|launch| launch.has_tasks || !is_known(launch));
        }
        let (_, lead) =
            all.iter().enumerate().filter_map(|(at, launch)| Some((claim(launch, &all)?, at))).max()?;
        let attempts = attempts_of(lead, &all);
        let mut places = 0..;
        let (mut chosen, others): (Vec<_>, _) =
            all.into_iter().partition(|_| places.next().is_some_and(|place| attempts.contains(&place)));
        chosen.sort_by_key(Launch::restart);
        Some(Self { chosen, others })
    }
}

/// The places of the launches that are attempts at the work of `all[lead]`. Where a job has several steps, only
/// their commands say which step a later attempt takes up again.
fn attempts_of(lead: usize, all: &[Launch]) -> Vec<usize> {
    let Some(own) = &all[lead].manifest else { return vec![lead] };
    let one_each = |is_kin: &dyn Fn(&Manifest) -> bool| {
        let kin = (0..all.len())
            .filter(|&at| all[at].manifest.as_ref().is_some_and(|it| it.job == own.job && is_kin(it)));
        let restarts: BTreeSet<u32> = kin.clone().map(|at| all[at].restart()).collect();
        Some(kin.collect::<Vec<_>>()).filter(|kin| kin.len() == restarts.len())
    };
    one_each(&|_| true)
        .or_else(|| one_each(&|other| other.command == own.command))
        .unwrap_or_else(|| vec![lead])
}

pub fn is_alias(recording: &Path, of: &[PathBuf]) -> bool {
    fingerprint(recording).is_some_and(|own| of.iter().any(|path| fingerprint(path).as_ref() == Some(&own)))
}

/// A recording's first bytes say when and where it began. Unlike its inode, they survive a copy of the folder.
fn fingerprint(recording: &Path) -> Option<Vec<u8>> {
    first_bytes(recording, 1024)
}

/// Since the Unix epoch. A recording opens wherever it is cut, and this leaves room for a long command.
fn began_ns(path: &Path) -> Option<i64> {
    let origin = recording::read(&first_bytes(path, 1 << 20)?, &|_| {}).ok()?.origin;
    origin.recorded.start.checked_add(origin.epoch_offset?)
}

fn first_bytes(recording: &Path, most: u64) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    // Looking into a pipe would take its first bytes from the reader.
    recording.is_file().then_some(())?;
    File::open(recording).and_then(|file| file.take(most).read_to_end(&mut start)).ok()?;
    Some(start)
}

pub fn later_run(root: &Path, run: u32) -> PathBuf {
    root.join(format!("{LATER_RUN_PREFIX}{run}"))
}

pub fn is_later_run(folder: &Path) -> bool {
    number_of(folder, LATER_RUN_PREFIX).is_some()
}

pub fn task_index(folder: &Path) -> Option<u32> {
    number_of(folder, TASK_PREFIX)
}

pub fn task_folders(launch: &Path) -> Vec<PathBuf> {
    entries(launch).into_iter().filter(|entry| task_index(entry).is_some()).collect()
}

fn number_of(path: &Path, prefix: &str) -> Option<u32> {
    path.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok()
}

/// Names that differ only in a number come in its order.
fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path()).collect();
    entries.sort_by(|a, b| (a.as_os_str().len(), a).cmp(&(b.as_os_str().len(), b)));
    entries
}
