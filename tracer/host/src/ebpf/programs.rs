//! Loads the kernel programs and copies out what they write. Only this takes privileges.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::{Array, MapData, RingBuf};
use aya::programs::RawTracePoint;
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::{Ebpf, EbpfLoader};

use super::batch::{Batch, Feed};
use super::{config, record, stacks};
use crate::refusal::Permissions;
use crate::source_thread::now;
use stepscope_ebpf_abi::{Block, Caller, Config, Totals, call, kind};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../tracer-ebpf/probes.o");

/// The programs that follow the process tree. Exit is first, so that no dead task stays in the table.
const TREE: [&str; 4] = ["sched_process_exit", "task_rename", "sched_process_fork", "sched_process_exec"];
/// The programs that cost the job time, which are attached only inside the window.
const SCHEDULER: [&str; 2] = ["sched_waking", "sched_switch"];
/// Lets a block in a page fault name its file. It slows every fault on the machine, so it is attached only
/// while the job blocks in some.
const FAULTS: &str = "page_fault_user";
const FAULTS_WATCHED_FOR: Duration = Duration::from_secs(2);

pub struct Programs {
    object: Ebpf,
    _tree_links: Vec<RawTracePointLink>,
    scheduler_links: Vec<RawTracePointLink>,
    /// `None` on kernels where the address of a fault cannot name a file.
    faults: Option<FaultWatch>,
    ring: RingBuf<MapData>,
    totals: Array<MapData, [u8; size_of::<Totals>()]>,
}

struct FaultWatch {
    number: Array<MapData, u64>,
    link: Option<RawTracePointLink>,
    last_block: Instant,
}

fn program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    Ok(object.program_mut(name).with_context(|| format!("find {name}"))?.try_into()?)
}

fn attach(object: &mut Ebpf, name: &str) -> Result<RawTracePointLink> {
    let program = program(object, name)?;
    let link = program.attach(name).with_context(|| format!("attach to {name}"))?;
    Ok(program.take_link(link)?)
}

fn attach_all(object: &mut Ebpf, names: &[&str]) -> Result<Vec<RawTracePointLink>> {
    names.iter().map(|name| attach(object, name)).collect()
}

impl Programs {
    /// With a `caller`, they follow only what is that user's. The error is the cause and the fix.
    pub fn start(root_pid: u32, caller: Option<Caller>) -> Result<Self, String> {
        let permissions = Permissions::of_this_thread();
        if let Some(reason) = permissions.obstacle_to_ebpf() {
            return Err(reason);
        }
        // A new loader parses the kernel's types for itself, needlessly, so ours are found meanwhile.
        let configure = move || config::for_this_kernel(root_pid, caller);
        let beside = std::thread::Builder::new().spawn(configure);
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        let config = beside.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(configure)?;
        Self::load(loader, &config).map_err(|error| permissions.explain_ebpf(&error))
    }

    fn load<'a>(mut loader: EbpfLoader<'a>, config: &'a Config) -> Result<Self> {
        let mut object = loader
            .override_global("CONFIG", bytemuck::bytes_of(config), true)
            .load(OBJECT)
            .context("load")?;
        let names_faults = config.finds_mappings != 0;
        for name in TREE.into_iter().chain(SCHEDULER).chain(names_faults.then_some(FAULTS)) {
            program(&mut object, name)?.load().with_context(|| format!("load {name}"))?;
        }
        let mut map = |name| object.take_map(name).with_context(|| format!("find {name}"));
        let (ring, totals) = (map("RECORDS")?.try_into()?, map("TOTALS")?.try_into()?);
        let faults =
            FaultWatch { number: map("FAULT_WATCH")?.try_into()?, link: None, last_block: Instant::now() };
        Ok(Self {
            _tree_links: attach_all(&mut object, &TREE)?,
            scheduler_links: attach_all(&mut object, &SCHEDULER)?,
            faults: names_faults.then_some(faults),
            object,
            ring,
            totals,
        })
    }

    /// Whether the kernel still answers this process about what it has loaded.
    pub fn are_in_reach(&self) -> bool {
        self.totals.get(&0, 0).is_ok()
    }
}

impl FaultWatch {
    /// If the probe cannot be attached, faults only go unnamed.
    fn start(&mut self, object: &mut Ebpf) {
        self.last_block = Instant::now();
        if self.link.is_none() {
            self.link = attach(object, FAULTS).ok().filter(|_| self.number.set(0, now() as u64, 0).is_ok());
        }
    }

    fn stop(&mut self) {
        if self.link.is_some() && self.number.set(0, 0, 0).is_ok() {
            self.link = None;
        }
    }
}

fn is_block_in_fault(bytes: &[u8]) -> bool {
    record::split::<Block>(bytes)
        .is_some_and(|(block, _)| block.header.kind == kind::BLOCK && block.call == call::FAULT)
}

impl Feed for Programs {
    fn read(&mut self, batch: &mut Batch) -> Result<(), String> {
        batch.begin(self.totals.get(&0, 0).map(bytemuck::cast).unwrap_or_default(), now());
        let mut blocks_in_faults = false;
        while !batch.is_full()
            && let Some(record) = self.ring.next()
        {
            blocks_in_faults |= is_block_in_fault(&record);
            stacks::explain(&record).iter().for_each(|record| batch.push(record));
        }
        match &mut self.faults {
            Some(faults) if blocks_in_faults && !self.scheduler_links.is_empty() => {
                faults.start(&mut self.object)
            }
            Some(faults) if faults.last_block.elapsed() > FAULTS_WATCHED_FOR => faults.stop(),
            _ => {}
        }
        Ok(())
    }

    fn watch_scheduler(&mut self, on: bool) -> Result<(), String> {
        self.scheduler_links.clear();
        self.faults.iter_mut().for_each(FaultWatch::stop);
        if on {
            self.scheduler_links = attach_all(&mut self.object, &SCHEDULER)
                .map_err(|error| format!("eBPF failed to {error:#}"))?;
        }
        Ok(())
    }
}
