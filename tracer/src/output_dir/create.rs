//! Makes the folder and the recording of a run. An earlier recording is never overwritten.

use super::claim::{self, Claim};
use super::helper::PATIENCE;
use super::job_step::Manifest;
use super::task::Task;
use super::{draft, find_job_step, layout};
use crate::terminal::notice;
use anyhow::{Context, Result, ensure};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use stepscope_traces::recording;

pub struct OutputDir {
    /// Of this recording.
    pub folder: PathBuf,
    /// The one that was asked for, which may hold other runs and tasks.
    pub root: PathBuf,
    /// Set if other tasks were started with this one.
    pub task: Option<Task>,
    created: bool,
}

/// Creates the default folder, under a name that was free.
pub fn dated_folder() -> Result<PathBuf> {
    let name = layout::default_root_of_run(&jiff::Zoned::now());
    claim::claim_first(&name, |claim| claim == Claim::Created).with_context(|| cannot_write(name.as_ref()))
}

fn cannot_write(folder: &Path) -> String {
    format!("cannot write to the folder {}", folder.display())
}

/// A folder that the user named is taken as it is.
fn create_named(folder: &Path) -> Result<Claim> {
    let claim = if folder.exists() { Claim::Ours } else { Claim::Created };
    fs::create_dir_all(folder).map(|()| claim).with_context(|| cannot_write(folder))
}

fn claimed(folder: PathBuf) -> Result<(PathBuf, Claim)> {
    let claim = claim::claim(&folder).with_context(|| cannot_write(&folder))?;
    Ok((folder, claim))
}

/// The job must not wait for a folder that it does not need itself.
fn substitute_for(frozen: &Path) -> Result<PathBuf> {
    let problem = format!("the folder {} has not answered for {} s", frozen.display(), PATIENCE.as_secs());
    let place = [std::env::temp_dir(), "/dev/shm".into()].into_iter().find(|place| claim::answers(place));
    let made = place.and_then(|place| tempfile::Builder::new().prefix("stepscope-").tempdir_in(place).ok());
    let substitute = made.with_context(|| problem.clone())?.keep();
    notice(format_args!("{problem}, so the recording goes to {}", substitute.display()));
    Ok(substitute)
}

impl OutputDir {
    /// Also gives the new recording. `command` has its secrets masked. Call before any thread is started.
    pub fn create(wanted: Option<&Path>, command: &[String]) -> Result<(Self, File)> {
        let place = wanted.unwrap_or(Path::new("."));
        let substitute = (!claim::answers(place)).then(|| substitute_for(place)).transpose()?;
        let wanted = substitute.as_deref().or(wanted);
        match Task::of_this_process() {
            Some(task) if !task.is_alone() => Self::among_tasks(wanted, task, command),
            task => Self::alone(wanted, task, command),
        }
    }

    fn alone(wanted: Option<&Path>, task: Option<Task>, command: &[String]) -> Result<(Self, File)> {
        let (mut output, file) = Self::first_free(1, |run| match (wanted, run) {
            (Some(wanted), 1) => Ok((wanted.to_owned(), create_named(wanted)?)),
            (Some(wanted), _) => claimed(layout::later_run(wanted, run)),
            (None, _) => Ok((dated_folder()?, Claim::Created)),
        })?;
        if let Some(wanted) = wanted.filter(|&wanted| wanted != output.folder) {
            output.root = wanted.to_owned();
            let (wanted, folder) = (wanted.display(), output.folder.display());
            notice(format_args!("{wanted} holds an earlier recording, so this one goes to {folder}"));
        }
        task.iter().for_each(|task| output.write_manifest(&task.manifest(command), &output.folder));
        Ok((output, file))
    }

    /// Every task works the names out for itself, and none holds a lock.
    fn among_tasks(wanted: Option<&Path>, task: Task, command: &[String]) -> Result<(Self, File)> {
        let default = layout::default_root_of_job(&task.job);
        let root = match wanted {
            Some(wanted) => create_named(wanted).map(|_| wanted.to_owned())?,
            None => claim::claim_first(&default, |claim| claim != Claim::Foreign)
                .with_context(|| cannot_write(default.as_ref()))?,
        };
        let folder_of_repeat = |repeat| task.job_step_folder(&root, repeat);
        let earliest = match task.has_unique_job_step {
            true => 1,
            false => find_job_step::earliest_repeat(folder_of_repeat, task.index, find_job_step::PATIENCE),
        };
        let (output, file) = Self::first_free(earliest, |repeat| match claimed(folder_of_repeat(repeat))? {
            (job_step, Claim::Created | Claim::Ours) => claimed(layout::task(&job_step, task.index)),
            foreign => Ok(foreign),
        })?;
        output.write_manifest(&task.manifest(command), output.job_step());
        if task.index == 0 {
            let job_step = output.job_step().display();
            notice(format_args!(
                "the tasks record into {job_step}, and `stepscope report {job_step}` merges them"
            ));
        }
        Ok((Self { root, task: Some(task), ..output }, file))
    }

    /// Creating a file that must be new is atomic on NFS too.
    fn first_free(
        earliest: u32,
        claim_run: impl Fn(u32) -> Result<(PathBuf, Claim)>,
    ) -> Result<(Self, File)> {
        let mut run = earliest - 1;
        loop {
            run += 1;
            let (folder, claim) = claim_run(run)?;
            if claim == Claim::Foreign {
                continue;
            }
            let file = match recording::create_new(&layout::recording(&folder)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                file => file.with_context(|| cannot_write(&folder))?,
            };
            let created = claim == Claim::Created;
            return Ok((Self { root: folder.clone(), folder, task: None, created }, file));
        }
    }

    /// Any task's copy will do, and each appears whole. The job runs without one.
    fn write_manifest(&self, manifest: &Manifest, job_step: &Path) {
        let path = layout::manifest(job_step);
        if path.exists() {
            return;
        }
        let write = |out: &mut dyn io::Write| Ok(serde_json::to_writer(out, manifest)?);
        if let Err(error) = draft::replace(&self.folder, &path, &write) {
            notice(format_args!("cannot write {}: {error}", path.display()));
        }
    }

    /// For one of several tasks, the folder of them all.
    pub fn job_step(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    pub fn recording(&self) -> PathBuf {
        layout::recording(&self.folder)
    }

    /// Gives its absolute path, since the job may change its folder. Jobs that are given one share its GPUs.
    pub fn create_simulator_folder(&self) -> Result<PathBuf> {
        let given = std::env::var_os("STEPSCOPE_SIM_DIR").filter(|folder| !folder.is_empty());
        let (folder, claim) = match given.map(PathBuf::from) {
            Some(given) => create_named(&given).map(|claim| (given, claim))?,
            None => claimed(layout::simulator(&self.folder))?,
        };
        ensure!(
            claim != Claim::Foreign,
            "{} is not a folder of yours: name another with -o",
            folder.display()
        );
        folder.canonicalize().with_context(|| cannot_write(&folder))
    }

    /// Removes what was made for a job that never started.
    pub fn discard(&self) {
        let _ = fs::remove_file(self.recording());
        if self.created {
            let _ = fs::remove_file(layout::manifest(&self.folder));
            let _ = fs::remove_dir_all(layout::simulator(&self.folder));
            let _ = fs::remove_dir(&self.folder);
        }
    }
}
