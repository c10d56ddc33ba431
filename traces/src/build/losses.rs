//! What a trace lacks: each gap is named in a warning, and untimed work is never passed off as idle time.

use super::counted;
use super::launches::Captures;
use crate::timeline::disjoint;
use crate::{Call, CallKind, Device, DeviceOp, Interval, Ns, ProcessId, Timeline, Timestamp};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// How much earlier than its launch the skew of clocks can make work start.
const MOST_SKEW: Ns = 10_000_000;

/// It is shown each thread's calls in order, each after its operations.
#[derive(Default)]
pub(super) struct Losses {
    /// Whether records are known to be missing. Otherwise a launch without work is normal at a capture's edges.
    lacks_work: bool,
    captures: Captures,
    usual_devices: FxHashMap<ProcessId, usize>,
    /// Of each device.
    last_ops: Vec<Option<Interval>>,
    launchers: BTreeSet<ProcessId>,
    has_calls: bool,
    ops_without_launch: u64,
    launches_without_work: u64,
    early_ops: u64,
    false_starts: u64,
    skew: Ns,
    thread: OfThread,
}

#[derive(Default)]
struct OfThread {
    process: ProcessId,
    queues_work: bool,
    /// How many launches have had no work since the last call that had, once one has.
    idle_launches: Option<u64>,
    /// The first call since then whose work is lost.
    lost_since: Option<Timestamp>,
}

impl Losses {
    pub fn new(timeline: &Timeline, captures: Captures, lacks_work: bool) -> Self {
        let usual_devices =
            timeline.devices.iter().enumerate().map(|(index, it)| (it.process, index)).collect();
        Self {
            lacks_work,
            captures,
            usual_devices,
            last_ops: vec![None; timeline.devices.len()],
            ..Self::default()
        }
    }

    pub fn begin_thread(&mut self, process: ProcessId) {
        self.thread = OfThread { process, ..OfThread::default() };
    }

    /// Says whether its start can be true. A skewed clock moves the end too, and a spoilt start does not.
    #[inline]
    pub fn check_start(
        &mut self,
        device: usize,
        op: &DeviceOp,
        launched: Timestamp,
        timeline: &mut Timeline,
    ) -> bool {
        let is_false = launched - op.time.start > MOST_SKEW && op.time.end > launched;
        if is_false {
            self.false_starts += 1;
            timeline.processes[self.thread.process.index()].lost += 1;
            timeline.devices[device].gaps.push(Interval::new(launched, op.time.end));
        }
        !is_false
    }

    #[inline]
    pub fn note_op(&mut self, device: usize, op: &DeviceOp, launched: Option<Timestamp>) {
        self.last_ops[device] = self.last_ops[device].max(Some(op.time));
        match launched.map(|at| at - op.time.start) {
            None => self.ops_without_launch += 1,
            Some(lead) if lead > 0 => (self.early_ops, self.skew) = (self.early_ops + 1, self.skew.max(lead)),
            Some(_) => {}
        }
    }

    /// `first_work` is the device and the start of the first work that the call queued.
    #[inline]
    pub fn note_call(
        &mut self,
        call: &mut Call,
        first_work: Option<(usize, Timestamp)>,
        timeline: &mut Timeline,
    ) {
        self.has_calls = true;
        if let Some((device, start)) = first_work {
            self.launches_without_work += self.thread.idle_launches.replace(0).unwrap_or(0);
            self.end_gap(&mut timeline.devices[device], start);
        } else if call.kind.queues_work() && self.is_capturing(call.time.start) {
            call.kind = CallKind::Captured;
        } else if call.kind.queues_work() {
            let thread = &mut self.thread;
            thread.queues_work = true;
            thread.idle_launches = thread.idle_launches.map(|count| count + u64::from(call.kind.is_launch()));
            if self.lacks_work && self.usual_devices.contains_key(&thread.process) {
                thread.lost_since.get_or_insert(call.time.start);
                timeline.processes[thread.process.index()].lost += 1;
            }
        }
    }

    pub fn end_thread(&mut self, timeline: &mut Timeline) {
        self.launchers.extend(self.thread.queues_work.then_some(self.thread.process));
        if let Some(&device) = self.usual_devices.get(&self.thread.process) {
            self.end_gap(&mut timeline.devices[device], timeline.origin.recorded.end);
        }
    }

    /// Work whose record is lost ran between its launch and the next work that its thread queued.
    fn end_gap(&mut self, device: &mut Device, end: Timestamp) {
        device.gaps.extend(self.thread.lost_since.take().map(|start| Interval::new(start, end)));
    }

    /// Calls made while any thread of their process captures a graph run nothing.
    fn is_capturing(&self, at: Timestamp) -> bool {
        let marks = self.captures.get(&self.thread.process).map_or(&[][..], Vec::as_slice);
        marks[..marks.partition_point(|&(marked, _)| marked <= at)].last().is_some_and(|&(_, begins)| begins)
    }

    pub fn finish(self, timeline: &mut Timeline, cut_short: bool) {
        self.warn_of_links(&mut timeline.warnings);
        if timeline.devices.is_empty() {
            return self.account_for_no_work(timeline);
        }
        if self.launches_without_work > 0 {
            let calls = counted(self.launches_without_work, "launch call");
            let warning =
                format!("The trace has no GPU work for {calls}: the profiler may have dropped records.");
            timeline.warnings.push(warning);
        }
        for (device, last) in timeline.devices.iter_mut().zip(self.last_ops) {
            let last = last.filter(|_| self.lacks_work && cut_short);
            device.gaps.extend(last.map(|last| Interval::new(last.end, timeline.origin.recorded.end)));
            device.gaps.retain(|gap| !gap.is_empty());
            device.gaps = disjoint(std::mem::take(&mut device.gaps));
        }
    }

    fn warn_of_links(&self, warnings: &mut Vec<String>) {
        if self.ops_without_launch > 0 && !self.has_calls {
            warnings.push(
                "The trace has no host events for its launches, so it cannot say what launched the GPU's work or why \
                 the GPU waited."
                    .into(),
            );
        } else if self.ops_without_launch > 0 {
            let ops = counted(self.ops_without_launch, "GPU operation");
            warnings
                .push(format!("The trace has no launch for {ops}: the time counts, but has no call site."));
        }
        if self.false_starts > 0 {
            let ops = counted(self.false_starts, "GPU operation");
            warnings.push(format!(
                "The figures leave out {ops} stamped long before the launch: that time is unknown."
            ));
        }
        if self.early_ops > 0 {
            warnings.push(format!(
                "The GPU's clock is skewed against the host's: {} stamped up to {:.1} µs before the launch. Causes of \
                 waits that short are uncertain.",
                counted(self.early_ops, "operation"),
                self.skew as f64 / 1e3,
            ));
        }
    }

    /// A process that launched work of which nothing was timed has a device that is unknown throughout.
    fn account_for_no_work(&self, timeline: &mut Timeline) {
        timeline.warnings.push(if self.launchers.is_empty() {
            "The trace has no GPU events: the job used no GPU, or GPU activity was not profiled.".into()
        } else {
            "The trace has launches but no GPU events, so the GPU's time is unknown.".into()
        });
        let device = |&process| Device { process, gaps: vec![timeline.origin.recorded], ..Device::default() };
        timeline.devices = self.launchers.iter().map(device).collect();
    }
}
