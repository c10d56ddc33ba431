//! Finds the job steps in an output folder, and which of them are attempts at one job.
//!
//! A run that was alone counts as a job step of one task, whose recording is in the step's own folder.

use super::layout;
use crate::terminal::notice;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use stepscope_traces::recording;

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

pub struct JobStep {
    pub folder: PathBuf,
    manifest: Option<Manifest>,
    has_tasks: bool,
}

impl JobStep {
    pub fn at(folder: &Path) -> Option<Self> {
        let path = layout::manifest(folder);
        let has_tasks = !layout::recording(folder).exists();
        // Editors have a `launch.json` too.
        if has_tasks && (!path.is_file() || layout::tasks(folder).is_empty()) {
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
        let folders = if self.has_tasks { layout::tasks(&self.folder) } else { vec![self.folder.clone()] };
        folders.iter().map(|folder| layout::recording(folder)).collect()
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

    /// Whether this run began after all tasks had stopped.
    fn follows_the_tasks_of(&self, all: &[Self]) -> bool {
        let stopped = all.iter().filter(|step| step.has_tasks).filter_map(Self::last_written_ns).max();
        stopped.is_none_or(|stopped| began_ns(&layout::recording(&self.folder)) > Some(stopped))
    }
}

/// The job steps of one job, and the others that share their folder.
pub struct Choice {
    /// Its attempts, in order.
    pub chosen: Vec<JobStep>,
    pub others: Vec<JobStep>,
}

impl Choice {
    /// The latest of the folder's own run and its job steps of several tasks. `None` if it has neither.
    pub fn in_folder(folder: &Path) -> Option<Self> {
        Self::by(folder, |step, all| match step.has_tasks {
            true => Some(step.started_ns()),
            false => (step.folder == folder && step.follows_the_tasks_of(all)).then_some(i64::MAX),
        })
    }

    pub fn around(folder: &Path, step: &Path) -> Option<Self> {
        Self::by(folder, |other, _| (other.folder == step).then_some(0))
    }

    fn by(folder: &Path, claim: impl Fn(&JobStep, &[JobStep]) -> Option<i64>) -> Option<Self> {
        let mut all: Vec<JobStep> = JobStep::at(folder).into_iter().collect();
        if !all.first().is_some_and(JobStep::has_tasks) {
            let belongs = |step: &JobStep| step.has_tasks || layout::is_later_run(&step.folder);
            all.extend(layout::entries(folder).iter().filter_map(|entry| JobStep::at(entry)).filter(belongs));
        }
        let (_, lead) =
            all.iter().enumerate().filter_map(|(at, step)| Some((claim(step, &all)?, at))).max()?;
        let attempts = attempts_of(lead, &all);
        let mut places = 0..;
        let (mut chosen, others): (Vec<_>, _) =
            all.into_iter().partition(|_| places.next().is_some_and(|place| attempts.contains(&place)));
        chosen.sort_by_key(JobStep::restart);
        Some(Self { chosen, others })
    }
}

/// The places of the job steps that are attempts at the work of `all[lead]`. Where a job has several steps, only
/// their commands say which step a later attempt takes up again.
fn attempts_of(lead: usize, all: &[JobStep]) -> Vec<usize> {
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

/// Since the Unix epoch.
fn began_ns(path: &Path) -> Option<i64> {
    // Looking into a pipe would take its first bytes from the reader.
    path.is_file().then(|| recording::began(path))?
}
