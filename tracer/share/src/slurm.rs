//! Slurm's allocations on this node, from the environment that it gives each job. The controller is not asked.

use crate::cgroup::Cgroup;
use crate::node::Node;
use std::collections::{BTreeMap, BTreeSet};

/// Where slurmd keeps its state or its settings.
const SIGNS: [&str; 5] =
    ["var/spool/slurmd", "var/spool/slurm", "var/lib/slurm/slurmd", "run/slurm", "etc/slurm"];

pub(crate) struct Job {
    pub id: String,
    /// The oldest of its processes that name GPUs.
    pub pid: u32,
    /// The numbers of `/dev/nvidiaN`, or UUIDs.
    pub gpus: BTreeSet<String>,
}

pub(crate) fn is_installed(node: &Node) -> bool {
    SIGNS.iter().any(|sign| node.path(sign).exists())
}

/// A job's oldest process counts, since Slurm set its environment and the job sets that of later ones.
pub(crate) fn jobs(node: &Node, processes: &[(u32, Cgroup)]) -> Vec<Job> {
    let mut members = BTreeMap::<&str, Vec<(u64, u32)>>::new();
    for (pid, cgroup) in processes {
        if let Some((job, stat)) = cgroup.slurm_job.as_deref().and_then(|job| Some((job, node.stat(*pid)?))) {
            members.entry(job).or_default().push((stat.started, *pid));
        }
    }
    let job = |(id, mut members): (&str, Vec<(u64, u32)>)| {
        members.sort_unstable();
        let naming =
            |variable| members.iter().filter_map(move |&(_, pid)| Some((pid, gpus(node, pid, variable)?)));
        // Away from its first node a job has only steps, each of which may have other GPUs.
        let (pid, gpus) = naming("SLURM_JOB_GPUS").next().or_else(|| {
            naming("SLURM_STEP_GPUS").reduce(|(oldest, gpus), (_, more)| (oldest, &gpus | &more))
        })?;
        Some(Job { id: id.into(), pid, gpus })
    };
    members.into_iter().filter_map(job).collect()
}

fn gpus(node: &Node, pid: u32, variable: &str) -> Option<BTreeSet<String>> {
    let numbers = node.variable(pid, variable)?;
    let instances = node.variable(pid, "CUDA_VISIBLE_DEVICES").filter(|visible| visible.starts_with("MIG-"));
    Some(instances.unwrap_or(numbers).split(',').map(String::from).collect())
}
