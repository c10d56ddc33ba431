//! Slurm's allocations on this node.
//!
//! The controller is believed first (`controller`), since it also knows jobs that have no process here. A job of
//! which it says nothing goes by its device cgroup, and last by its environment, which the job can change (`steps`).

mod controller;
mod hostlist;
mod numbering;
mod steps;

use crate::Options;
use crate::cgroup::Cgroup;
use crate::device_id::{CardId, DeviceId};
use crate::node::Node;
use crate::nvml::Reading;
use crate::time::nanoseconds;
use controller::Controller;
use numbering::Numbering;
use std::collections::{BTreeMap, BTreeSet};
use steps::Member;
use stepscope_traces::Ns;

/// The parts that a GPU is counted in, since jobs may hold shards of it.
pub(crate) const WHOLE: u32 = 720_720;
/// Where slurmd keeps its state or its settings.
const SIGNS: [&str; 5] =
    ["var/spool/slurmd", "var/spool/slurm", "var/lib/slurm/slurmd", "run/slurm", "etc/slurm"];
/// While the same jobs have processes here, the controller is asked once in this many intervals…
const INTERVALS: Ns = 30;
/// …or in this time, if that is shorter.
const OFTEN: Ns = 30_000_000_000;
/// While the controller is silent, how long a job with no process is taken to hold on.
const GRACE: Ns = 120_000_000_000;
const HIDDEN_JOBS: &str = "Slurm has allocated GPUs to jobs that it does not show this user (PrivateData), so \
    those with no process here are missing: run as root or as an operator";

pub(crate) struct Job {
    pub id: String,
    pub uid: Option<u32>,
    /// Its processes, oldest first.
    pub pids: Vec<u32>,
    /// Each with how much of [`WHOLE`] it has.
    pub gpus: Vec<(DeviceId, u32)>,
}

#[derive(Default)]
pub(crate) struct Slurm {
    controller: Controller,
    /// When it was last asked, and which jobs had processes then.
    asked: Option<(Ns, BTreeSet<String>)>,
    answered: Ns,
    failure: Option<String>,
    /// Each job's id, by the name of its cgroup.
    ids: BTreeMap<String, String>,
    /// Whether Slurm has been seen to hand out this node's GPUs.
    pub has_gpus: bool,
}

impl Slurm {
    /// Whether the node may have jobs.
    pub fn is_here(&self, node: &Node) -> bool {
        self.asked.is_none()
            || self.has_gpus
            || self.failure.is_some()
            || !self.ids.is_empty()
            || SIGNS.iter().any(|sign| node.path(sign).exists())
    }

    pub fn problem(&self) -> Option<String> {
        self.failure.clone().or_else(|| self.controller.hides_jobs().then(|| HIDDEN_JOBS.into()))
    }

    /// The id of the job that a process belongs to.
    pub fn job_of(&mut self, node: &Node, pid: u32, cgroup: &Cgroup) -> Option<String> {
        let Some(name) = &cgroup.slurm_job else {
            return steps::supervisor(node, pid).map(|(job, _)| job);
        };
        if !self.ids.contains_key(name) {
            self.find_jobs(node, &node.processes());
        }
        Some(self.ids.get(name).unwrap_or(name).clone())
    }

    /// The processes of each job, by its id.
    fn find_jobs(&mut self, node: &Node, processes: &[(u32, Cgroup)]) -> BTreeMap<String, Vec<Member>> {
        let groups = steps::members(node, processes);
        self.ids.retain(|name, _| groups.contains_key(name));
        // A cgroup that is named by a SLUID has the id in the title of its slurmstepd.
        let is_id = |name: &String| name.parse::<u32>().is_ok();
        for (name, members) in &groups {
            let titled = || members.iter().find_map(|member| Some(steps::supervisor(node, member.pid)?.0));
            if !self.ids.contains_key(name) {
                self.ids
                    .extend(Some(name.clone()).filter(is_id).or_else(titled).map(|id| (name.clone(), id)));
            }
        }
        let mut jobs = BTreeMap::<String, Vec<Member>>::new();
        for (name, members) in groups {
            if !self.ids.contains_key(&name) {
                let claimed = members.iter().find_map(|member| node.variable(member.pid, "SLURM_JOB_ID"));
                let claimed = claimed.filter(|id| is_id(id) && self.ids.values().all(|taken| taken != id));
                self.ids.insert(name.clone(), claimed.unwrap_or(name.clone()));
            }
            jobs.entry(self.ids[&name].clone()).or_default().extend(members);
        }
        jobs
    }

    fn ask(&mut self, options: &Options, now: Ns, present: BTreeSet<String>) {
        let wait = nanoseconds(options.interval).saturating_mul(INTERVALS).min(OFTEN);
        // A controller that is down holds the watch up, so it is not asked sooner for any job.
        let is_same = |known: &BTreeSet<String>| *known == present || self.failure.is_some();
        if self.asked.as_ref().is_some_and(|(asked, known)| now - asked < wait && is_same(known)) {
            return;
        }
        let failure = self.controller.ask(&options.host, &present).err();
        self.failure = failure.map(|error| format!("Slurm does not say who holds the GPUs: {error:#}"));
        if self.failure.is_none() {
            self.answered = now;
        }
        let (_, before) = self.asked.replace((now, present.clone())).unwrap_or_default();
        let may_hold_on =
            |id: &String| self.failure.is_none() || now - self.answered < GRACE && !before.contains(id);
        let ended: Vec<String> = self
            .controller
            .jobs
            .keys()
            .filter(|id| !present.contains(*id) && !may_hold_on(id))
            .cloned()
            .collect();
        self.controller.jobs.retain(|id, _| !ended.contains(id));
    }

    pub fn jobs(
        &mut self,
        node: &Node,
        options: &Options,
        now: Ns,
        processes: &[(u32, Cgroup)],
        devices: &[Reading],
    ) -> Vec<Job> {
        let mut present = self.find_jobs(node, processes);
        self.ask(options, now, present.keys().cloned().collect());
        let short = options.host.split('.').next().unwrap_or_default();
        let numbering = Numbering::of(node, self.controller.node.as_deref().unwrap_or(short), devices);
        for id in self.controller.jobs.keys() {
            present.entry(id.clone()).or_default();
        }
        let job = |(id, members): (String, Vec<Member>)| {
            let grant = self.controller.jobs.get(&id);
            let gpus = match grant {
                Some(grant) if grant.gpus.is_empty() || !matches!(numbering, Numbering::Unknown) => {
                    grant.gpus.iter().map(|&(number, part)| (numbering.device(number), part)).collect()
                }
                None if self.controller.is_complete() && self.failure.is_none() => Vec::new(),
                _ => by_the_node(node, &members, &numbering).into_iter().map(|gpu| (gpu, WHOLE)).collect(),
            };
            let pids: Vec<u32> = members.iter().map(|member| member.pid).collect();
            // Slurm's own processes in a job are root's.
            let uid = || pids.iter().filter_map(|&pid| node.uid(pid)).min_by_key(|&uid| uid == 0);
            Job { id, uid: grant.map(|grant| grant.uid).or_else(uid), pids, gpus }
        };
        let jobs: Vec<Job> = present.into_iter().map(job).collect();
        let names_gpu = |job: &Job| job.gpus.iter().any(|(gpu, _)| *gpu != DeviceId::Unknown);
        self.has_gpus |= self.controller.node.is_some() || jobs.iter().any(names_gpu);
        jobs
    }
}

fn by_the_node(node: &Node, members: &[Member], numbering: &Numbering) -> Vec<DeviceId> {
    // A rule for a card does not say which of its MIG instances is meant.
    let allowed = steps::allowed_gpus(node, members).filter(|_| !matches!(numbering, Numbering::Unknown));
    if let Some(minors) = allowed {
        return minors.into_iter().map(|minor| DeviceId::Whole(CardId::Minor(minor))).collect();
    }
    let device =
        |name: String| name.parse().map(|n| numbering.device(n)).ok().or_else(|| DeviceId::of_cuda(&name));
    // It may have more than its environment admits.
    steps::named_gpus(node, members)
        .into_iter()
        .flatten()
        .filter_map(device)
        .chain([DeviceId::Unknown])
        .collect()
}
