//! A file that was merged from several ranks' traces. It keeps the header of only one of them.
//!
//! SGLang puts a label before each pid, as in `[TP01-PP00] 4711`, on the host's tracks and the GPU's alike. Such
//! a label stands for one process, and gives its rank.

use super::header::Header;
use super::number::integer;
use crate::{Process, ProcessId, Trace};
use std::collections::{BTreeMap, BTreeSet};

/// The labelled processes of a file.
#[derive(Default)]
pub(super) struct Parts(BTreeMap<ProcessId, Part>);

struct Part {
    pid: Option<i64>,
    tensor_rank: Option<u32>,
    pipeline_rank: u32,
}

/// Splits `[TP01] 4711` after the bracket.
#[inline]
pub(super) fn split_label(pid: &[u8]) -> Option<(&[u8], &[u8])> {
    pid.starts_with(b"[").then(|| pid.split_at_checked(memchr::memchr(b']', pid)? + 1))?
}

impl Parts {
    /// Notes a thread's pid as it stands in the file.
    #[inline]
    pub fn note(&mut self, process: ProcessId, pid: &[u8]) {
        let Some((label, pid)) = split_label(pid) else { return };
        self.0.entry(process).or_insert_with(|| {
            let label = String::from_utf8_lossy(label);
            let number = |kind: &str| {
                label.split(['[', '-', ']']).find_map(|word| word.strip_prefix(kind)?.parse().ok())
            };
            Part { pid: integer(pid), tensor_rank: number("TP"), pipeline_rank: number("PP").unwrap_or(0) }
        });
    }

    /// Gives the timeline's processes their pids, ranks and world size.
    pub fn identify(&self, trace: &mut Trace, header: &Header) {
        let ranks = self.ranks();
        let working = working_processes(trace);
        let timeline = &mut trace.timeline;
        let is_one_rank = working <= 1;
        // Without numbers, the ranks that are there would be called missing.
        let world_size = header.world_size.filter(|_| is_one_rank || ranks.is_some());
        if let Some(size) = header.world_size.filter(|&size| world_size.is_none() && working < size as usize)
        {
            timeline.warnings.push(format!(
                "The file was merged from {working} of {size} ranks and does not say which, so they are numbered \
                 by their GPUs."
            ));
        }
        for (id, process) in (0..).map(ProcessId).zip(&mut timeline.processes) {
            let labelled = ranks.as_ref().and_then(|ranks| ranks.get(&id).copied());
            *process = Process {
                pid: self.0.get(&id).and_then(|part| part.pid).unwrap_or(process.pid),
                rank: header.rank.filter(|_| is_one_rank).or(labelled),
                world_size,
                ..process.clone()
            };
        }
    }

    /// `None` unless the labels give each a different one. Replicas of a model each count from zero.
    fn ranks(&self) -> Option<BTreeMap<ProcessId, u32>> {
        let stage_size = self.0.values().filter_map(|part| part.tensor_rank).max()?.checked_add(1)?;
        let rank = |part: &Part| part.pipeline_rank.checked_mul(stage_size)?.checked_add(part.tensor_rank?);
        let ranks: BTreeMap<_, _> = self.0.iter().filter_map(|(&id, part)| Some((id, rank(part)?))).collect();
        (ranks.values().collect::<BTreeSet<_>>().len() == ranks.len()).then_some(ranks)
    }
}

/// How many have a GPU or, if none has, marked spans.
fn working_processes(trace: &Trace) -> usize {
    let mut working: BTreeSet<ProcessId> =
        trace.timeline.devices.iter().map(|device| device.process).collect();
    if working.is_empty() && trace.timeline.processes.len() > 1 {
        let threads = trace.spans(&|_| true).threads;
        working.extend(threads.iter().filter(|it| !it.spans.is_empty()).map(|it| it.process));
    }
    working.len()
}
