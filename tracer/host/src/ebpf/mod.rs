//! Exact states, reasons and wakers, from programs on the scheduler's tracepoints.

mod btf;
mod config;
mod record;
mod states;

use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Array, MapData, RingBuf};
use aya::programs::RawTracePoint;
use aya::programs::raw_trace_point::RawTracePointLink;
use aya::{Ebpf, EbpfLoader};

use crate::journal::{Journal, Task};
use crate::procfs::Proc;
use crate::refusal::Standing;
use crate::shared::{Config, Totals};
use crate::worker::{Source, now};
use states::States;

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../tracer-ebpf/probes.o");

/// The programs that follow the process tree. Exit is first, so that no dead task stays in the table.
const TREE: [&str; 4] = ["sched_process_exit", "task_rename", "sched_process_fork", "sched_process_exec"];
/// The programs that cost the job time, which are attached only inside the window.
const SCHEDULER: [&str; 2] = ["sched_waking", "sched_switch"];
/// Attached beside those on kernels where the address of a fault can name a file.
const FAULTS: &str = "page_fault_user";

const PERIOD: Duration = Duration::from_millis(10);
const RECORDS_PER_POLL: usize = 50_000;
const SURVEYS_PER_POLL: usize = 256;

pub struct Probes {
    programs: Ebpf,
    scheduler_programs: Vec<&'static str>,
    scheduler_links: Vec<RawTracePointLink>,
    _tree_links: Vec<RawTracePointLink>,
    ring: RingBuf<MapData>,
    totals: Array<MapData, Totals>,
    states: States,
    proc: Option<Proc>,
    unsurveyed: Vec<Task>,
}

fn program<'a>(programs: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    Ok(programs.program_mut(name).with_context(|| format!("find {name}"))?.try_into()?)
}

fn attach(programs: &mut Ebpf, names: &[&str]) -> Result<Vec<RawTracePointLink>> {
    let attach_one = |name: &&str| {
        let program = program(programs, name)?;
        let link = program.attach(name).with_context(|| format!("attach to {name}"))?;
        Ok(program.take_link(link)?)
    };
    names.iter().map(attach_one).collect()
}

impl Probes {
    /// The error is the cause and the fix.
    pub fn start(root_pid: u32) -> Result<Self, String> {
        let standing = Standing::of_this_thread();
        if let Some(reason) = standing.bars_ebpf() {
            return Err(reason);
        }
        Self::load(&config::for_this_kernel(root_pid)?).map_err(|error| standing.explain_ebpf(&error))
    }

    fn load(config: &Config) -> Result<Self> {
        let mut programs = EbpfLoader::new()
            .btf(None)
            .override_global("CONFIG", config, true)
            .load(OBJECT)
            .context("load")?;
        let faults = (config.finds_mappings != 0).then_some(FAULTS);
        let scheduler_programs: Vec<_> = faults.into_iter().chain(SCHEDULER).collect();
        for name in TREE.iter().chain(&scheduler_programs) {
            program(&mut programs, name)?.load().with_context(|| format!("load {name}"))?;
        }
        let mut map = |name| programs.take_map(name).with_context(|| format!("find {name}"));
        let (ring, totals) = (map("RECORDS")?.try_into()?, map("TOTALS")?.try_into()?);
        let mut probes = Self {
            _tree_links: attach(&mut programs, &TREE)?,
            programs,
            scheduler_programs,
            scheduler_links: Vec::new(),
            ring,
            totals,
            states: States::default(),
            proc: Proc::open().ok(),
            unsurveyed: Vec::new(),
        };
        probes.watch_scheduler()?;
        Ok(probes)
    }

    fn watch_scheduler(&mut self) -> Result<()> {
        self.scheduler_links = attach(&mut self.programs, &self.scheduler_programs)?;
        self.states.watch(Some(now()));
        Ok(())
    }

    /// Says whether it reached the end of the ring.
    fn read_records(&mut self, journal: &mut Journal) -> bool {
        let totals = self.totals.get(&0, 0);
        let counted_at = now();
        for _ in 0..RECORDS_PER_POLL {
            let Some(record) = self.ring.next() else {
                self.states.count_losses(journal, totals.map_or(0, |totals| totals.lost), counted_at);
                return true;
            };
            self.states.record(journal, &record);
        }
        false
    }

    /// Asks `/proc` about the threads that have had no record since the window opened or records were lost.
    fn survey(&mut self, journal: &mut Journal) {
        let Some(proc) = &mut self.proc else { return };
        if std::mem::take(&mut self.states.needs_survey) {
            proc.update_tree(journal);
            self.unsurveyed = journal.tasks();
        }
        let batch = self.unsurveyed.split_off(self.unsurveyed.len().saturating_sub(SURVEYS_PER_POLL));
        let unheard = batch.iter().filter(|&&task| self.states.is_unheard(task));
        let seen: Vec<_> = unheard.filter_map(|&task| Some((task, proc.activity(task)?))).collect();
        // What `/proc` showed holds only for the threads that still have no record.
        if !self.read_records(journal) || self.states.needs_survey {
            return self.unsurveyed.extend(batch);
        }
        for (task, activity) in seen {
            if journal.has(task) {
                self.states.surveyed(journal, task, activity);
            }
        }
    }
}

impl Source for Probes {
    fn poll(&mut self, journal: &mut Journal) -> Duration {
        if !self.read_records(journal) {
            return Duration::ZERO;
        }
        if self.states.needs_survey || !self.unsurveyed.is_empty() {
            self.survey(journal);
        }
        PERIOD
    }

    fn open(&mut self, journal: &mut Journal) {
        match self.watch_scheduler() {
            Ok(()) => self.states.needs_survey = true,
            Err(error) => journal.warn(format!("what threads did is unknown: eBPF failed to {error:#}")),
        }
    }

    fn close(&mut self, journal: &mut Journal) {
        self.scheduler_links.clear();
        while !self.read_records(journal) {}
        self.states.watch(None);
    }

    fn finish(&mut self, journal: &mut Journal) {
        while !self.read_records(journal) {}
        if self.states.lost > 0 {
            journal.warn_of_loss(self.states.lost);
        }
        if let Ok(Totals { unfollowed: count @ 1.., .. }) = self.totals.get(&0, 0) {
            journal.warn(format!("{count} threads were not followed, because the job had too many at once"));
        }
    }
}
