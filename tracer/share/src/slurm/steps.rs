//! The jobs that have processes on this node, and what the node alone says of their GPUs.

use crate::cgroup::Cgroup;
use crate::node::Node;
use std::collections::{BTreeMap, BTreeSet};
use stepscope_process::Stat;

/// No job nests its processes deeper, and pids that are reused meanwhile must not lead in a circle.
const DEEPEST: usize = 64;
/// The steps that Slurm gives the whole job's GPUs, by name and as `SLURM_STEP_ID` has the last.
const JOB_STEPS: [&str; 4] = ["batch", "extern", "interactive", "4294967290"];

/// A process of a job. They sort oldest first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Member {
    started: u64,
    pub pid: u32,
    step: Option<String>,
}

/// The job and the step of the `slurmstepd` that a process is or descends from. Its title names them, and only
/// root can pose as one.
pub(super) fn supervisor(node: &Node, mut pid: u32) -> Option<(String, String)> {
    for _ in 0..DEEPEST {
        let Stat { command, parent, .. } = node.stat(pid)?;
        if command.starts_with("slurmstepd") && node.is_roots(pid) {
            let title = node.command_line(pid)?;
            let (job, step) = title.split_once('[')?.1.split_once(']')?.0.split_once('.')?;
            return job
                .parse::<u32>()
                .is_ok()
                .then(|| (job.into(), step.split(' ').next().unwrap_or(step).into()));
        }
        pid = parent;
    }
    None
}

/// By the name of the job's cgroup, or by its id where Slurm uses no cgroups.
pub(super) fn members(node: &Node, processes: &[(u32, Cgroup)]) -> BTreeMap<String, Vec<Member>> {
    let stats: BTreeMap<u32, Stat> =
        processes.iter().filter_map(|&(pid, _)| Some((pid, node.stat(pid)?))).collect();
    let is_supervised = |pid: u32| {
        let line = std::iter::successors(stats.get(&pid), |stat| stats.get(&stat.parent));
        line.take(DEEPEST).any(|stat| stat.command.starts_with("slurmstepd"))
    };
    let mut jobs = BTreeMap::<String, Vec<Member>>::new();
    for &(pid, ref cgroup) in processes {
        let by_descent =
            || is_supervised(pid).then(|| supervisor(node, pid))?.map(|(job, step)| (job, Some(step)));
        let place = cgroup.slurm_job.clone().map(|job| (job, cgroup.slurm_step.clone())).or_else(by_descent);
        if let Some(((job, step), stat)) = place.zip(stats.get(&pid)) {
            jobs.entry(job).or_default().push(Member { started: stat.started, pid, step });
        }
    }
    jobs.values_mut().for_each(|members| members.sort_unstable());
    jobs
}

/// The numbers or UUIDs of GPUs that the environment names. Only the oldest process of a step counts, since Slurm
/// set its environment and the job sets that of later ones.
pub(super) fn named_gpus(node: &Node, members: &[Member]) -> Option<BTreeSet<String>> {
    let naming = |member: &Member, variable| {
        let numbers = node.variable(member.pid, variable)?;
        let visible = node.variable(member.pid, "CUDA_VISIBLE_DEVICES");
        let names = visible.filter(|visible| visible.contains("MIG-")).unwrap_or(numbers);
        Some(names.split(',').map(String::from).collect::<BTreeSet<_>>())
    };
    let mut steps = BTreeMap::new();
    for member in members {
        // On every node a step inherits the SLURM_JOB_GPUS of the node that it was started from.
        let is_jobs = match &member.step {
            Some(step) => JOB_STEPS.contains(&step.as_str()),
            None => node.variable(member.pid, "SLURM_STEP_GPUS").is_none(),
        };
        if is_jobs && let Some(gpus) = naming(member, "SLURM_JOB_GPUS") {
            return Some(gpus);
        }
        if !steps.contains_key(&member.step) {
            steps.extend(naming(member, "SLURM_STEP_GPUS").map(|gpus| (member.step.clone(), gpus)));
        }
    }
    steps.into_values().reduce(|all, more| &all | &more)
}

/// The minor numbers of the GPUs that the job's device cgroup allows. Only version 1 shows its rules, and only
/// where they are a list of what is allowed.
pub(super) fn allowed_gpus(node: &Node, members: &[Member]) -> Option<Vec<u32>> {
    const MAJOR: &str = "c 195:";
    /// From here on they are the driver's own files.
    const FIRST_CONTROL: u32 = 254;
    let group = members.iter().find_map(|member| node.cgroup(member.pid).slurm_devices)?;
    let rules = node.text(&format!("sys/fs/cgroup/devices{group}/devices.list"))?;
    if rules.lines().any(|rule| ["a ", "c *:", "c 195:*"].iter().any(|all| rule.starts_with(all))) {
        return None;
    }
    let minors = rules.lines().filter_map(|rule| rule.strip_prefix(MAJOR)?.split(' ').next()?.parse().ok());
    Some(minors.filter(|&minor| minor < FIRST_CONTROL).collect())
}
