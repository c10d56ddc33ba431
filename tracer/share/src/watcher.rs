//! Makes a record of each device from NVML's readings and what the node knows of its processes.

use crate::allocations::{Allocation, Holdings, Schedulers};
use crate::mps;
use crate::node::Node;
use crate::nvml::{Card, Load, Reading};
use crate::options::Options;
use crate::tenant::{Identity, Tenant, Workload};
use crate::time::{Tick, nanoseconds};
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use stepscope_analyzer::billing::{Allocations, Holder, Sample, User, apportion};
use stepscope_process::Stat;
use stepscope_traces::ledger::{Gpu, Record};
use stepscope_traces::{Interval, Ns};

/// For how many intervals a process that has gone is remembered, since its last samples come late.
const REMEMBERED_FOR: u32 = 2;
const FOREIGN_PIDS: &str = "NVML's pids are the host's, and this process is in a pid namespace: use the host's \
    (hostPID, --pid=host), or name a mount of its /proc with --host-root";
const HIDDEN_ENVIRONMENTS: &str = "other users' environments cannot be read, so the teams and GPUs \
    that they name are missing: run as root, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";
const CLOCK_WAS_SET: &str = "the clock was set, so the dates span more or less than the time that is counted";

pub(crate) struct Entry {
    pub record: Record,
    pub card: Card,
    pub tenants: Vec<Rc<Tenant>>,
}

#[derive(Default)]
struct Process {
    started: u64,
    tenant: Rc<Tenant>,
    workload: Option<Workload>,
    container: Option<String>,
    /// If it is named as MPS's server is, whether it is root's.
    like_mps_server: Option<bool>,
    /// Whether another process had its pid in this interval, so that a sample may be either's.
    ambiguous: bool,
    /// The intervals that have ended since it was last on a device.
    age: u32,
}

pub(crate) struct Watcher {
    options: Options,
    node: Node,
    schedulers: Schedulers,
    /// Those that NVML has listed lately.
    processes: BTreeMap<u32, Process>,
    /// Their workloads when the last interval ended.
    workloads: BTreeSet<Workload>,
    /// Each whole card, and when it was last seen.
    cards: BTreeMap<String, (Reading, Ns)>,
}

impl Process {
    /// Where a pod has several of a device's `holdings`, a container is under its own alone.
    fn is_under(&self, allocation: &Allocation, holdings: &[(&Allocation, u32)]) -> bool {
        let of_workload = |held: &Allocation| self.workload.as_ref() == Some(&held.workload);
        let is_own = |held: &Allocation| of_workload(held) && held.container == self.container;
        is_own(allocation) || of_workload(allocation) && !holdings.iter().any(|(held, _)| is_own(held))
    }
}

impl Watcher {
    pub fn new(options: &Options) -> Result<Self> {
        let node = Node::new(&options.root);
        ensure!(node.path("proc").is_dir(), "{} is not a folder", node.path("proc").display());
        let (schedulers, processes, workloads, cards) = Default::default();
        Ok(Self { options: options.clone(), node, schedulers, processes, workloads, cards })
    }

    pub fn account(
        &mut self,
        tick: Tick,
        mut readings: Vec<Reading>,
        problems: &mut Vec<String>,
    ) -> Vec<Entry> {
        self.identify(&readings);
        let workloads = self.processes.values().filter_map(|process| process.workload.clone()).collect();
        let known = std::mem::replace(&mut self.workloads, workloads);
        let newcomers: Vec<_> = self.workloads.difference(&known).cloned().collect();
        self.add_vanished(&mut readings, tick.steady);
        self.schedulers.refresh(&self.node, &self.options, tick.steady, &readings, &newcomers);
        for Reading { gpu, load, .. } in &readings {
            let users =
                load.iter().flat_map(|load| load.processes.keys()).filter_map(|pid| self.processes.get(pid));
            for workload in users.filter(|process| !process.ambiguous).flat_map(|process| &process.workload) {
                self.schedulers.note_opened(workload, &gpu.uuid);
            }
        }

        let mut notes = Vec::from_iter(self.schedulers.problems());
        notes.extend(self.node.hides_environments.get().then(|| HIDDEN_ENVIRONMENTS.into()));
        problems.extend(notes.iter().cloned());
        notes.extend((!tick.clock.is_none()).then(|| CLOCK_WAS_SET.into()));
        let entries = readings.iter().map(|reading| self.entry(tick, reading, &readings, &notes)).collect();
        self.processes.retain(|_, process| {
            process.age += 1;
            process.age <= REMEMBERED_FOR
        });
        entries
    }

    fn identify(&mut self, readings: &[Reading]) {
        let processes = readings.iter().flat_map(|reading| &reading.load).flat_map(|load| &load.processes);
        let listed: BTreeSet<u32> = processes.filter(|(_, load)| load.listed).map(|(&pid, _)| pid).collect();
        listed.iter().for_each(|&pid| self.meet(pid));
        for (&pid, known) in self.processes.iter_mut().filter(|(pid, _)| !listed.contains(pid)) {
            known.ambiguous |= self.node.stat(pid).is_some_and(|stat| stat.started != known.started);
        }
    }

    /// Notes that NVML lists this pid now.
    pub fn meet(&mut self, pid: u32) {
        let Some(stat) = self.node.stat(pid) else { return };
        let known = self.processes.get_mut(&pid);
        let reused = known.is_some();
        match known {
            Some(known) if known.started == stat.started => {
                (known.ambiguous, known.age) = (known.ambiguous && known.age == 0, 0);
            }
            // Where the pid may mean another process, only one that has the driver loaded is believed.
            known if (reused || !self.node.has_host_pids) && !self.node.has_driver_loaded(pid) => {
                known
                    .into_iter()
                    .for_each(|known| *known = Process { ambiguous: true, ..Process::default() });
            }
            _ => {
                let process = self.describe(pid, &stat, reused);
                self.processes.insert(pid, process);
            }
        }
    }

    fn describe(&mut self, pid: u32, stat: &Stat, reused: bool) -> Process {
        let label = self.options.label.as_deref();
        let mut identity = Identity::of_process(&self.node, &mut self.schedulers.slurm, pid, stat, label);
        if reused {
            identity.process = Some(format!("{} ({pid}, started at tick {})", stat.command, stat.started));
        }
        Process {
            started: stat.started,
            tenant: identity.tenant(self.options.by),
            workload: identity.workload,
            container: identity.container,
            like_mps_server: stat.command.starts_with(mps::SERVER_NAME).then(|| self.node.is_roots(pid)),
            ambiguous: reused,
            age: 0,
        }
    }

    /// A card that NVML no longer lists is unobserved for a while. MIG instances come and go by design.
    fn add_vanished(&mut self, readings: &mut Vec<Reading>, now: Ns) {
        for Reading { gpu, card, .. } in readings.iter() {
            match card.mig_instance {
                Some(_) => self.cards.remove(&card.uuid),
                None => self.cards.insert(
                    gpu.uuid.clone(),
                    (Reading { gpu: gpu.clone(), card: card.clone(), load: None }, now),
                ),
            };
        }
        self.cards.retain(|_, (_, seen)| now - *seen <= nanoseconds(self.options.expire_after));
        readings
            .extend(self.cards.values().filter(|(_, seen)| *seen != now).map(|(reading, _)| reading.clone()));
    }

    /// `reading` is of one of the node's `devices`.
    fn entry(&self, tick: Tick, reading: &Reading, devices: &[Reading], notes: &[String]) -> Entry {
        let mut record = Record {
            gpu: Gpu { host: self.options.host.clone(), ..reading.gpu.clone() },
            start_ns: tick.time.start.ns(),
            end_ns: tick.time.end.ns(),
            clock: tick.clock,
            price_per_hour: self.options.price_per_hour,
            notes: notes.to_vec(),
            ..Record::default()
        };
        let tenants = match &reading.load {
            Some(load) => self.fill(&mut record, load, self.schedulers.of(reading, devices)),
            None => {
                record.notes.push("NVML did not answer for this device part of the time".into());
                Vec::new()
            }
        };
        Entry { record, card: reading.card.clone(), tenants }
    }

    fn fill(&self, record: &mut Record, load: &Load, holdings: Option<Holdings>) -> Vec<Rc<Tenant>> {
        let namesake = |pid: &u32| Some((*pid, self.processes.get(pid)?.like_mps_server?));
        let server = mps::server(load, load.processes.keys().filter_map(namesake));
        // A server that is busy has had clients. Only root's is believed then, where NVML cannot list them.
        let mps = load.mps || server.is_some_and(|pid| load.processes[&pid].busy_percent > 0.0);
        let Load { busy_percent, per_process, .. } = *load;
        let mut sample = Sample { busy_percent, per_process, mps, ..Sample::default() };
        let (mut present, mut unknown_pids, time) = (Vec::new(), 0, record.time());
        for (&pid, usage) in load.processes.iter().filter(|&(&pid, _)| Some(pid) != server) {
            let Some(process) = self.processes.get(&pid).filter(|process| !process.ambiguous) else {
                unknown_pids += 1;
                continue;
            };
            let part = |fraction: f64| (time.len() as f64 * fraction) as Ns;
            sample.users.push(User {
                tenant: &process.tenant.name,
                pid,
                present: Interval::new(
                    time.start + part(usage.absent_before),
                    time.end - part(usage.absent_after),
                ),
                busy_percent: (!usage.unreadable).then_some(usage.busy_percent),
                memory_bytes: usage.memory_bytes,
            });
            present.push(process);
        }
        record.dropped_samples = load.dropped_samples + unknown_pids;
        let are_foreign = unknown_pids > 0 && !self.node.has_host_pids;
        record.notes.extend(are_foreign.then(|| FOREIGN_PIDS.into()));
        sample.has_unknown_users = are_foreign || unknown_pids > 0 && !per_process;

        let mut tenants: Vec<Rc<Tenant>> = present.iter().map(|process| process.tenant.clone()).collect();
        sample.allocations = holdings.map(|Holdings { replicas, holders: holdings, note }| {
            record.notes.extend(note.map(String::from));
            let holders = holdings.iter().map(|&(allocation, replicas)| {
                let members = present.iter().filter(|process| process.is_under(allocation, &holdings));
                let mut names: BTreeSet<&str> = members.map(|process| process.tenant.name.as_str()).collect();
                if names.is_empty() || names.contains(allocation.tenant.name.as_str()) {
                    names = [allocation.tenant.name.as_str()].into();
                    tenants.push(allocation.tenant.clone());
                }
                Holder { tenants: names.into_iter().collect(), replicas }
            });
            Allocations { replicas, holders: holders.collect() }
        });
        apportion(&sample, record);
        tenants
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;
    use tempfile::TempDir;

    const SECOND: Ns = 1_000_000_000;

    fn write(root: &TempDir, name: &str, contents: impl AsRef<[u8]>) {
        let path = root.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    fn watcher(root: &TempDir) -> Watcher {
        write(root, "proc/version", "");
        write(root, "etc/slurm/slurm.conf", "");
        let options = Options {
            by: crate::By::Job,
            label: None,
            root: root.path().into(),
            kubelet: None,
            host: "n1".into(),
            price_per_hour: None,
            ledger: None,
            listen: None,
            interval: Duration::from_secs(1),
            expire_after: Duration::ZERO,
        };
        Watcher::new(&options).unwrap()
    }

    fn record(watcher: &mut Watcher, second: Ns, pid: u32) -> Record {
        let mut load = Load::default();
        load.processes.entry(pid).or_default().listed = true;
        let start = stepscope_traces::Timestamp::from_ns(second * SECOND);
        let time = Interval::new(start, start + SECOND);
        let readings = vec![Reading { load: Some(load), ..Reading::default() }];
        watcher.account(time.into(), readings, &mut Vec::new()).remove(0).record
    }

    #[test]
    fn a_job_that_takes_over_a_gpu_pays_from_its_first_interval() {
        let root = TempDir::new().unwrap();
        let mut watcher = watcher(&root);
        for job in [7, 8] {
            write(&root, &format!("proc/{job}/stat"), format!("{job} (python) S{}", " 0".repeat(20)));
            write(&root, &format!("proc/{job}/cgroup"), format!("0::/slurm/job_{job}"));
            write(&root, &format!("proc/{job}/environ"), "SLURM_JOB_GPUS=0");
            let tenants = record(&mut watcher, 100 + Ns::from(job), job).tenants;
            let shares: Vec<_> = tenants.into_iter().map(|tenant| (tenant.name, tenant.share_ns)).collect();
            assert_eq!(shares, [(format!("job {job}"), SECOND)]);
            std::fs::remove_dir_all(root.path().join(format!("proc/{job}"))).unwrap();
        }
    }
}
