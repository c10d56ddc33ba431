//! Our place in a cluster's job, by the variables of the launcher that started us.

use super::job_step::Manifest;
use super::layout;
use std::path::{Path, PathBuf};
use stepscope_wire::launcher::Variables;

#[derive(Debug, PartialEq)]
pub struct Task {
    pub index: u32,
    /// How many were started together, where the launcher says.
    pub count: Option<u32>,
    /// The same in every step and attempt.
    pub job: String,
    step: Option<u32>,
    restart: u32,
    /// Whether the launcher's next job step will have another name. Only `srun` sees to that.
    pub has_unique_job_step: bool,
}

impl Task {
    pub fn of_this_process() -> Option<Self> {
        // `doctor` and `demo` start runs of their own, and look for them in the folders that they name.
        let parent = procfs::process::Process::new(nix::unistd::getppid().as_raw())
            .and_then(|parent| parent.exe())
            .ok();
        if parent.is_some() && parent == std::env::current_exe().ok() {
            return None;
        }
        Self::of(&Variables::of_this_process())
    }

    fn of(variables: &Variables) -> Option<Self> {
        let slurm_job = slurm_job(variables);
        let worker = variables.text("TORCHELASTIC_RUN_ID");
        // Only as torchrun's worker do we go by RANK, which a script may export to all its tasks alike.
        let as_worker = worker.as_ref().and(variables.place("RANK", "WORLD_SIZE"));
        let alone = slurm_job.as_ref().map(|_| (0, Some(1)));
        let (index, count) = as_worker.or_else(|| variables.place_among_tasks()).or(alone)?;
        let launcher = match (as_worker, variables.text("SLURM_PROCID")) {
            (Some(_), _) => "torchrun",
            (_, Some(_)) => "slurm",
            _ => "mpi",
        };
        let own_name = worker.filter(|name| name != "none").or_else(|| variables.text("PMIX_NAMESPACE"));
        let job = match (slurm_job, own_name, count) {
            (Some(job), ..) => format!("slurm-{job}"),
            (_, Some(name), _) => format!("{launcher}-{name}"),
            (.., Some(count)) => format!("{launcher}-{count}-tasks"),
            _ => launcher.to_owned(),
        };
        let restarts = ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"];
        // Open MPI makes a step of the other nodes, and starts the first node's tasks itself.
        let step = variables.slurm_step().filter(|_| variables.text("OMPI_COMM_WORLD_RANK").is_none());
        Some(Self {
            index,
            count,
            job: fit_for_a_path(&job),
            step,
            has_unique_job_step: step.is_some() && as_worker.is_none(),
            restart: restarts.iter().filter_map(|name| variables.number(name)).fold(0, u32::saturating_add),
        })
    }

    pub fn is_alone(&self) -> bool {
        self.count == Some(1)
    }

    /// The folder that it shares with the tasks that were started with it.
    pub fn job_step_folder(&self, root: &Path, repeat: u32) -> PathBuf {
        layout::job_step(root, &self.job, self.step, self.restart, repeat)
    }

    pub fn manifest(&self, command: &[String]) -> Manifest {
        let started_ns = jiff::Timestamp::now().as_nanosecond() as i64;
        let (job, command) = (self.job.clone(), command.to_vec());
        Manifest { job, restart: self.restart, tasks: self.count, command, started_ns }
    }
}

fn slurm_job(variables: &Variables) -> Option<String> {
    let in_array = variables.text("SLURM_ARRAY_JOB_ID").zip(variables.text("SLURM_ARRAY_TASK_ID"));
    in_array.map(|(array, index)| format!("{array}_{index}")).or_else(|| variables.text("SLURM_JOB_ID"))
}

fn fit_for_a_path(name: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "-_.".contains(c) { c } else { '_' };
    name.chars().map(plain).take(100).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(environment: &str) -> Option<String> {
        let value = |name: &str| {
            environment.split(' ').find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        let task = Task::of(&Variables(&value))?;
        Some(format!(
            "{} of {} in {}",
            task.index,
            task.count.unwrap_or(0),
            task.job_step_folder(Path::new(""), 1).display()
        ))
    }

    #[test]
    fn the_innermost_launcher_gives_the_place() {
        let batch = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH";
        let step = format!("SLURM_PROCID=3 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 {batch}");
        let worker = "TORCHELASTIC_RUN_ID=../x RANK=5 WORLD_SIZE=6";
        let cases = [
            (batch.to_owned(), "0 of 1 in slurm-7"),
            (format!("SLURM_STEP_ID=4294967290 {batch}"), "0 of 1 in slurm-7"),
            (format!("SLURM_PTY_PORT=1 {step}"), "3 of 4 in slurm-7.2"),
            (format!("RANK=0 WORLD_SIZE=32 {step}"), "3 of 4 in slurm-7.2"),
            (format!("SLURM_RESTART_COUNT=2 {step}"), "3 of 4 in slurm-7.2-restart-2"),
            (format!("SLURM_ARRAY_JOB_ID=5 SLURM_ARRAY_TASK_ID=2 {step}"), "3 of 4 in slurm-5_2.2"),
            (format!("OMPI_COMM_WORLD_RANK=9 OMPI_COMM_WORLD_SIZE=16 {step}"), "9 of 16 in slurm-7"),
            (format!("{worker} {step}"), "5 of 6 in slurm-7.2"),
            (format!("{worker} TORCHELASTIC_RESTART_COUNT=1"), "5 of 6 in torchrun-.._x-restart-1"),
            ("PMI_RANK=1 PMI_SIZE=2".into(), "1 of 2 in mpi-2-tasks"),
            ("PMIX_RANK=1 PMIX_NAMESPACE=prterun@1".into(), "1 of 0 in mpi-prterun_1"),
        ];
        for (environment, expected) in cases {
            assert_eq!(place(&environment).as_deref(), Some(expected), "{environment}");
        }
        assert_eq!(place("RANK=1 WORLD_SIZE=2"), None);
    }
}
