//! Who holds which GPU, according to the kubelet and Slurm.
//!
//! Where a scheduler's word does not single out a device, the workload holds those that it has had open and that
//! nobody else holds.

use crate::Options;
use crate::cgroup::Cgroup;
use crate::device_id::DeviceId;
use crate::kubelet;
use crate::node::{Node, Pod};
use crate::nvml::Reading;
use crate::slurm::{self, Slurm};
use crate::tenant::{Identity, Tenant, Workload};
use crate::time::nanoseconds;
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;
use stepscope_traces::Ns;

const KUBELET_SOCKET: &str = "var/lib/kubelet/pod-resources/kubelet.sock";
/// Asking is dearer than reading NVML, so it is done once in this many intervals…
const INTERVALS: Ns = 5;
/// …or in this time, if that is shorter.
const OFTEN: Ns = 5_000_000_000;
/// How long the kubelet's last answer stands while it restarts.
const GRACE: Ns = 60_000_000_000;
const UNKNOWN_REPLICAS: &str =
    "the kubelet did not say how many replicas there are, so the holders pay for all";
const UNPLACED: &str = "the scheduler does not say who holds this MIG instance, so it counts as \
    unallocated until its holder opens it";

pub(crate) struct Allocation {
    pub workload: Workload,
    pub container: Option<String>,
    /// Whose it is while none of its processes has the device open.
    pub tenant: Rc<Tenant>,
    /// Each with its number of replicas.
    parts: Vec<(DeviceId, u32)>,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    DevicePlugin,
    Claim,
    Slurm,
}

/// How one device is handed out.
pub(crate) struct Holdings<'a> {
    pub replicas: u32,
    /// Each with the replicas that it holds.
    pub holders: Vec<(&'a Allocation, u32)>,
    pub note: Option<&'static str>,
}

#[derive(Default)]
pub(crate) struct Schedulers {
    asked: Option<Ns>,
    answered: Option<Ns>,
    pods: Vec<Allocation>,
    /// The replicas that device plugins can hand out.
    offered: Vec<DeviceId>,
    /// Whether a claim has been seen. The kubelet does not tell what else could be claimed.
    has_claims: bool,
    kubelet_failure: Option<String>,
    pub slurm: Slurm,
    jobs: Vec<Allocation>,
    /// The UUIDs of the devices that each holder has had open.
    opened: BTreeMap<Workload, BTreeSet<String>>,
}

impl Allocation {
    fn replicas_of(&self, device: &Reading) -> u32 {
        self.parts
            .iter()
            .filter(|(id, _)| id.is_of(device))
            .fold(0, |sum, (_, count)| sum.saturating_add(*count))
    }

    /// The replicas of a part that is none of the `devices`.
    fn unplaced(&self, devices: &[Reading]) -> Option<u32> {
        let is_placed = |id: &DeviceId| devices.iter().any(|device| id.is_of(device));
        self.parts.iter().find(|(id, _)| !is_placed(id)).map(|&(_, replicas)| replicas)
    }
}

impl Schedulers {
    /// One of the `newcomers` that holds nothing yet may have taken over another's GPU, so it cannot wait.
    pub fn refresh(
        &mut self,
        node: &Node,
        options: &Options,
        now: Ns,
        devices: &[Reading],
        newcomers: &[Workload],
    ) {
        let wait = nanoseconds(options.interval).saturating_mul(INTERVALS).min(OFTEN);
        let holds = |workload: &Workload| self.all().any(|allocation| allocation.workload == *workload);
        if self.asked.is_some_and(|asked| now - asked < wait) && newcomers.iter().all(holds) {
            return;
        }
        self.asked = Some(now);
        let usual = Some(node.path(KUBELET_SOCKET))
            .filter(|socket| self.answered.is_some() || socket.try_exists().unwrap_or(true));
        let socket = options.kubelet.clone().or(usual);
        let has_slurm = self.slurm.is_here(node);
        let processes = if has_slurm || socket.is_some() && options.label.is_some() {
            node.processes()
        } else {
            Vec::new()
        };
        if let Some(socket) = socket {
            let failure = self.ask_kubelet(&socket, node, options, &processes).err();
            self.kubelet_failure = failure.map(|error| {
                format!("the kubelet at {} does not say who holds the GPUs: {error:#}", socket.display())
            });
            if self.answered.is_some_and(|answered| now - answered > GRACE) {
                (self.pods, self.offered, self.has_claims) = Default::default();
            }
        }
        if has_slurm {
            let jobs = self.slurm.jobs(node, options, now, &processes, devices).into_iter();
            self.jobs =
                jobs.filter(|_| self.slurm.has_gpus).map(|job| job_allocation(job, node, options)).collect();
        }
        let holders: BTreeSet<Workload> = self.all().map(|allocation| allocation.workload.clone()).collect();
        self.opened.retain(|workload, _| holders.contains(workload));
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.kubelet_failure.clone().into_iter().chain(self.slurm.problem())
    }

    pub fn note_opened(&mut self, workload: &Workload, uuid: &str) {
        if self.all().any(|allocation| allocation.workload == *workload) {
            self.opened.entry(workload.clone()).or_default().insert(uuid.into());
        }
    }

    fn ask_kubelet(
        &mut self,
        socket: &Path,
        node: &Node,
        options: &Options,
        processes: &[(u32, Cgroup)],
    ) -> Result<()> {
        let (list, allocatable) = kubelet::ask(socket)?;
        self.answered = self.asked;
        // A kubelet that is busy, or whose device plugin is restarting, offers nothing.
        let offered = kubelet::gpus(&allocatable.devices);
        if !offered.is_empty() {
            self.offered = offered.into_values().collect();
        }
        let uids: Vec<_> = options.label.iter().flat_map(|_| node.pods()).collect();
        self.pods.clear();
        for resources in list.pods {
            let pod = Pod { namespace: resources.namespace, name: resources.name };
            let is_member = |cgroup: &Cgroup| {
                uids.iter().any(|(uid, known)| cgroup.pod_uid.as_ref() == Some(uid) && *known == pod)
            };
            let mut taken = BTreeSet::new();
            for container in resources.containers {
                let mut gpus = container.claimed_gpus();
                let source = if gpus.is_empty() { Source::DevicePlugin } else { Source::Claim };
                self.has_claims |= source == Source::Claim;
                gpus.extend(kubelet::gpus(&container.devices));
                // An init container hands its devices on, and a pod's containers may share a claim.
                gpus.retain(|name, _| taken.insert(name.clone()));
                if gpus.is_empty() {
                    continue;
                }
                let mut members = processes.iter().filter(|(_, cgroup)| is_member(cgroup));
                let label = options
                    .label
                    .as_ref()
                    .and_then(|name| members.find_map(|(pid, _)| node.label(*pid, name)));
                let workload = Workload::Pod(pod.clone());
                let identity = Identity {
                    container: Some(container.name.clone()),
                    workload: Some(workload.clone()),
                    label,
                    ..Identity::default()
                };
                let (container, tenant) = (Some(container.name), identity.tenant(options.by));
                let parts = gpus.into_values().map(|id| (id, 1)).collect();
                self.pods.push(Allocation { workload, container, tenant, parts, source });
            }
        }
        Ok(())
    }

    fn all(&self) -> impl Iterator<Item = &Allocation> {
        self.pods.iter().chain(&self.jobs)
    }

    /// `None` if no scheduler hands the `device` out. It is one of the node's `devices`.
    pub fn of(&self, device: &Reading, devices: &[Reading]) -> Option<Holdings<'_>> {
        let holders = self.all().map(|allocation| (allocation, allocation.replicas_of(device)));
        let mut holders: Vec<_> = holders.filter(|&(_, held)| held > 0).collect();
        let unplaced =
            || self.all().filter_map(|allocation| Some((allocation, allocation.unplaced(devices)?)));
        let opened = |allocation: &Allocation| self.opened.get(&allocation.workload);
        if holders.is_empty() {
            let has_opened =
                |allocation| opened(allocation).is_some_and(|uuids| uuids.contains(&device.gpu.uuid));
            holders.extend(unplaced().filter(|&(allocation, _)| has_opened(allocation)));
        }
        let comes_from = |source| holders.iter().any(|(allocation, _)| allocation.source == source);
        let offered = self.offered.iter().filter(|id| id.is_of(device)).count() as u32;
        let may_be_here = |allocation: &Allocation| {
            let is_elsewhere = |other: &Reading| allocation.replicas_of(other) > 0;
            opened(allocation).is_none() && !devices.iter().any(is_elsewhere)
        };
        let note = if holders.is_empty() && device.card.mig_instance.is_some() {
            unplaced().any(|(allocation, _)| may_be_here(allocation)).then_some(UNPLACED)
        } else {
            (offered == 0 && comes_from(Source::DevicePlugin)).then_some(UNKNOWN_REPLICAS)
        };
        let replicas = if comes_from(Source::Slurm) { slurm::WHOLE } else { offered };
        let is_handed_out = replicas > 0 || !holders.is_empty() || self.has_claims || self.slurm.has_gpus;
        is_handed_out.then_some(Holdings { replicas, holders, note })
    }
}

fn job_allocation(job: slurm::Job, node: &Node, options: &Options) -> Allocation {
    let workload = Workload::Job(job.id);
    let label =
        options.label.as_ref().and_then(|name| job.pids.iter().find_map(|&pid| node.label(pid, name)));
    let user = job.uid.map(|uid| node.user(uid));
    let identity = Identity { user, workload: Some(workload.clone()), label, ..Identity::default() };
    let tenant = identity.tenant(options.by);
    Allocation { workload, container: None, tenant, parts: job.gpus, source: Source::Slurm }
}
