//! Names the tenant of a process, or of an allocation that has no process on the GPU.

use crate::node::{Node, Pod};
use crate::options::By;
use crate::slurm::Slurm;
use std::rc::Rc;
use stepscope_process::Stat;

/// The Kubernetes names are empty unless all of the tenant is in one place.
#[derive(Debug, Default, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tenant {
    pub name: String,
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

/// What a scheduler gives a GPU to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Workload {
    Pod(Pod),
    Job(String),
}

/// All that is known of whose something is.
#[derive(Debug, Default, Clone)]
pub(crate) struct Identity {
    pub process: Option<String>,
    pub user: Option<String>,
    pub container: Option<String>,
    pub workload: Option<Workload>,
    pub label: Option<String>,
}

impl Identity {
    pub fn of_process(node: &Node, slurm: &mut Slurm, pid: u32, stat: &Stat, label: Option<&str>) -> Self {
        let cgroup = node.cgroup(pid);
        let job = slurm.job_of(node, pid, &cgroup);
        let pod = cgroup.pod_uid.map(|uid| {
            let named = node.pods().find(|(known, _)| *known == uid).map(|(_, pod)| pod);
            named.unwrap_or(Pod { namespace: "unknown".into(), name: uid })
        });
        Self {
            process: Some(format!("{} ({pid})", stat.command)),
            user: node.uid(pid).map(|uid| node.user(uid)),
            container: cgroup.container.map(|id| node.container(&id)),
            workload: pod.map(Workload::Pod).or(job.map(Workload::Job)),
            label: label.and_then(|name| node.label(pid, name)),
        }
    }

    /// What lacks the kind of name that is asked for goes by its workload, or else by its user.
    pub fn tenant(&self, by: By) -> Rc<Tenant> {
        let named = |name: &str| Tenant { name: name.into(), ..Tenant::default() };
        let workload = || match &self.workload {
            Some(Workload::Pod(Pod { namespace, name })) => Tenant {
                namespace: namespace.clone(),
                pod: name.clone(),
                ..named(&format!("{namespace}/{name}"))
            },
            Some(Workload::Job(id)) => named(&format!("job {id}")),
            None => named(&format!("user {}", self.user.as_deref().unwrap_or("unknown"))),
        };
        let container = self.container.clone().unwrap_or_default();
        Rc::new(match (by, self) {
            (_, Self { label: Some(label), .. }) => named(label),
            (By::Process, Self { process: Some(name), .. }) => {
                Tenant { name: name.clone(), container, ..workload() }
            }
            (By::User, Self { user: Some(user), .. }) => named(user),
            (By::Container, Self { container: Some(_), workload: Some(Workload::Pod(_)), .. }) => {
                Tenant { name: format!("{}/{container}", workload().name), container, ..workload() }
            }
            (By::Container, Self { container: Some(name), .. }) => named(name),
            (By::Namespace, Self { workload: Some(Workload::Pod(pod)), .. }) => {
                Tenant { namespace: pod.namespace.clone(), ..named(&pod.namespace) }
            }
            _ => workload(),
        })
    }
}
