//! Which time a recording covers, and where in it something is missing.

use super::event::{End, Window};
use crate::timeline::disjoint;
use crate::{Device, Timeline};
use crate::{Interval, Ns, ProcessId, StateChange, ThreadState};

#[derive(Default)]
pub struct Coverage {
    reached: Ns,
    first_reached: Option<Ns>,
    end: Option<End>,
    windows: Vec<Window>,
    device_gaps: Vec<(ProcessId, Option<u32>, Interval)>,
    damaged_bytes: usize,
    /// The times that damaged chunks were written in. The last is open until the recording reaches further.
    damaged: Vec<Interval>,
}

const OPEN: Ns = Interval::LIMIT;

impl Coverage {
    pub fn add_window(&mut self, window: Window) {
        self.windows.push(window);
    }

    pub fn add_device_gap(&mut self, process: ProcessId, device: Option<u32>, time: Interval) {
        self.device_gaps.push((process, device, time));
    }

    pub fn reach(&mut self, at: Ns) {
        self.first_reached.get_or_insert(at);
        self.reached = self.reached.max(at);
        if let Some(damaged) = self.damaged.last_mut().filter(|damaged| damaged.end == OPEN) {
            damaged.end = self.reached;
        }
    }

    pub fn end(&mut self, end: End) {
        self.end = Some(end);
    }

    pub fn damage(&mut self, bytes: usize) {
        self.damaged_bytes += bytes;
        if self.damaged.last().is_some_and(|damaged| damaged.end == OPEN) {
            return;
        }
        self.damaged.push(Interval::new(self.reached, OPEN));
    }

    /// Call once calls and operations are sorted and linked.
    pub fn apply(self, timeline: &mut Timeline) {
        self.set_recorded(timeline);
        self.warn(timeline);
        for damaged in &self.damaged {
            forget_threads_during(*damaged, timeline);
        }
        let recorded = timeline.origin.recorded;
        if !self.windows.is_empty() {
            super::margins::trim(timeline, recorded);
        }
        // The work of a window's last step may end after the window.
        let watched = Interval::new(recorded.start, self.reached.max(recorded.end));
        for index in 0..timeline.devices.len() {
            let device = &timeline.devices[index];
            let stated = (self.device_gaps.iter())
                .filter(|(process, ordinal, _)| {
                    *process == device.process && ordinal.is_none_or(|it| it == device.ordinal)
                })
                .map(|&(_, _, time)| time);
            let timing_stopped = stated.clone().filter(|gap| gap.end == OPEN).map(|gap| gap.start).min();
            let damaged = self.damaged.iter().map(|damaged| widened_to_ops(*damaged, device));
            let gaps = (device.gaps.iter().copied().chain(stated).chain(damaged))
                .chain(untimed_tail(device, timeline))
                .filter_map(|gap| gap.intersection(watched));
            timeline.devices[index].gaps = disjoint(gaps.collect());
            timeline.devices[index].timing_stopped = timing_stopped;
        }
        for thread in &mut timeline.threads {
            thread.gaps = disjoint(std::mem::take(&mut thread.gaps));
        }
    }

    fn set_recorded(&self, timeline: &mut Timeline) {
        let origin = &mut timeline.origin;
        let lost_its_start = origin.epoch_offset.is_none();
        let start = if lost_its_start { self.first_reached.unwrap_or(0) } else { origin.recorded.start };
        let end = self.end.map_or(self.reached, |end| end.at);
        let opened = self.windows.iter().find(|window| window.open).map(|window| window.at);
        let closed = self.windows.last().filter(|window| !window.open).map(|window| window.at);
        origin.recorded = Interval::new(opened.unwrap_or(start), closed.unwrap_or(end));
        origin.starts_late = opened.is_some() || lost_its_start;
        origin.ends_early = closed.is_some() || self.end.is_none_or(|end| end.killed);
        origin.incomplete = self.damaged_bytes > 0 || self.end.is_none_or(|end| end.killed);
    }

    fn warn(&self, timeline: &mut Timeline) {
        let cut_off = self.end.is_none();
        let inside = self.damaged.iter().filter(|damaged| damaged.end != OPEN).count();
        if inside > 0 {
            timeline.warnings.push(format!(
                "{} bytes of the recording are damaged; the time that they covered is unknown, and names that \
                 they defined are missing",
                self.damaged_bytes
            ));
        }
        if cut_off {
            let seconds = timeline.origin.recorded.len() as f64 / 1e9;
            timeline.warnings.push(format!(
                "the recording breaks off after {seconds:.1} s: stepscope is still running or was killed, \
                 the disk filled, or the file was cut"
            ));
        } else if self.end.is_some_and(|end| end.killed) {
            timeline.warnings.push("the job was killed: what it had not yet handed over is missing".into());
        }
    }
}

/// Device records reach the file late, so a chunk can hold work from before it was begun.
fn widened_to_ops(damaged: Interval, device: &Device) -> Interval {
    let before = device.ops.partition_point(|op| op.time.start < damaged.start);
    let last_known = before.checked_sub(1).map_or(0, |index| device.ops[index].time.start);
    Interval::new(last_known, damaged.end)
}

fn forget_threads_during(damaged: Interval, timeline: &mut Timeline) {
    for thread in &mut timeline.threads {
        thread.gaps.push(damaged);
        let next = thread.states.partition_point(|change| change.at <= damaged.start);
        if next > 0 {
            let unknown =
                StateChange { at: damaged.start, state: ThreadState::Unknown, ..StateChange::default() };
            thread.states.insert(next, unknown);
        }
    }
}

/// A process that ends abruptly takes the timings of its last launches with it.
fn untimed_tail(device: &Device, timeline: &Timeline) -> Option<Interval> {
    // An operation that stands for several is linked to only one of their launches.
    let timed_until = (device.ops.iter().copied())
        .map(|op| {
            op.launch.filter(|_| op.count <= 1).map_or(op.time.end, |call| timeline.call(call).time.start)
        })
        .max()
        .unwrap_or(0);
    let untimed = timeline.threads_of(device.process).filter_map(|(_, thread)| {
        let mut later = thread.calls[thread.calls.partition_point(|call| call.time.start <= timed_until)..]
            .iter()
            .copied();
        let here = |ordinal: u8| u32::from(ordinal) == device.ordinal;
        later.find(|call| call.kind.is_launch() && call.device.is_none_or(here))
    });
    untimed.map(|call| Interval::new(call.time.start, OPEN)).min()
}
