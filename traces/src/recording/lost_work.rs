//! The gaps that damage leaves in the work of devices.
//!
//! Device records reach the file late, so a damaged chunk can hold work from before it was begun: its gap starts with
//! the device's last operation before that. And a kernel whose name is lost may be compute or communication, so its
//! time is a gap too.

use super::assemble::Assembled;
use super::event::{self, Event};
use super::read::Recording;
use super::survey::{NewOpName, interval};
use crate::timeline::disjoint;
use crate::{Interval, Timeline, Timestamp};

/// Beyond this many, a device's gaps are joined in pairs.
const MOST_GAPS: usize = 1 << 16;

pub fn add_gaps(recording: &Recording, timeline: &mut Timeline, assembled: &Assembled) {
    let (handles, damaged) = (&recording.handles, assembled.coverage.damaged());
    // A recording that was only cut, as one that still grows may be, needs no more than its last operations.
    let needs_all = assembled.lacks_op_names || assembled.coverage.is_damaged_inside();
    let cut = damaged.first().map(|damaged| damaged.start).filter(|_| !needs_all);
    if !needs_all && cut.is_none() {
        return;
    }
    // By device: the start of its last operation between each damage and the one before.
    let mut last_known = vec![vec![Timestamp::ZERO; damaged.len()]; timeline.devices.len()];
    for (&device, &last) in assembled.last_ops.iter().filter(|&(_, &last)| Some(last) < cut) {
        last_known[device][0] = last;
    }

    let (mut reader, mut previous) = (recording.reader(), None);
    for entry in recording.index.iter().rev().filter(|entry| entry.kind == event::DeviceOp::KIND) {
        let may_gain = |(&device, &last): (&usize, &Timestamp)| {
            last_known[device][0] < entry.extent.last_start.min(last)
        };
        let is_needed =
            cut.is_none_or(|cut| entry.extent.first_start < cut && assembled.last_ops.iter().any(may_gain));
        if !is_needed || previous.replace(entry.place) == Some(entry.place) {
            continue;
        }
        reader.for_each(entry, |event| {
            let Event::DeviceOp(op) = event else { return };
            let Some(index) = handles.device(op.pid, op.device) else { return };
            let start = Timestamp::from_ns(op.start);
            if handles.op_names.get(&NewOpName::of(&op).key()) == Some(&None) {
                let device = &mut timeline.devices[index];
                add_gap(&mut device.gaps, interval(op.start, op.duration));
                let lost = &mut timeline.processes[device.process.index()].lost;
                *lost = lost.saturating_add(1);
            } else if let Some(last) =
                last_known[index].get_mut(damaged.partition_point(|it| it.start <= start))
            {
                *last = start.max(*last);
            }
        });
    }

    for (device, last_known) in timeline.devices.iter_mut().zip(last_known) {
        let mut start = Timestamp::ZERO;
        for (damaged, last) in damaged.iter().zip(last_known) {
            start = last.max(start);
            device.gaps.push(Interval::new(start, damaged.end));
        }
    }
}

fn add_gap(gaps: &mut Vec<Interval>, gap: Interval) {
    if gaps.len() >= MOST_GAPS {
        *gaps =
            disjoint(std::mem::take(gaps)).chunks(2).map(|pair| pair[0].hull(pair[pair.len() - 1])).collect();
    }
    gaps.push(gap);
}
