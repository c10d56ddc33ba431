//! Nodes that were started by hand have no launcher in common, so they are known by what they recorded.

use super::read_recording;
use super::search::PassedOver;
use crate::output_dir::layout;
use std::collections::BTreeSet;
use std::path::Path;
use stepscope_traces::Timeline;
use stepscope_traces::{Interval, Ns};

/// How far apart two nodes' wall clocks may be.
const SKEW: Ns = 10_000_000_000;

/// The part of a job that some recordings hold.
struct Part {
    world_size: u32,
    ranks: BTreeSet<u32>,
    /// On the wall clock.
    time: Interval,
}

/// Moves into `job` the later runs that hold other ranks of the folder's own run, from the same time.
pub fn adopt(job: &mut Vec<Timeline>, rest: &mut PassedOver) {
    let own = layout::recording(&rest.folder);
    let own = job.iter().find(|timeline| Path::new(&timeline.origin.label) == own);
    let Some(mut known) = own.and_then(Part::of) else { return };
    rest.others.retain(|run| {
        if known.ranks.len() >= known.world_size as usize || !layout::is_later_run(&run.folder) {
            return true;
        }
        let read = read_recording(&layout::recording(&run.folder), &|_| {}).ok();
        let adopted = read.filter(|timeline| Part::of(timeline).is_some_and(|part| known.absorb(part)));
        adopted.map(|timeline| job.push(timeline)).is_none()
    });
}

impl Part {
    /// A launcher that has a number counts nodes, and so has a smaller world than its workers.
    fn of(timeline: &Timeline) -> Option<Self> {
        let world_size = timeline.processes.iter().filter_map(|process| process.world_size).max()?;
        let workers = timeline.processes.iter().filter(|process| process.world_size == Some(world_size));
        let (recorded, offset) = (timeline.origin.recorded, timeline.origin.epoch_offset?);
        Some(Self {
            world_size,
            ranks: workers.filter_map(|process| process.rank).collect(),
            time: Interval::new(recorded.start + offset, (recorded.end + offset).saturating_add(SKEW)),
        })
    }

    fn absorb(&mut self, other: Self) -> bool {
        let fits = self.world_size == other.world_size
            && self.ranks.is_disjoint(&other.ranks)
            && self.time.intersection(other.time).is_some();
        if fits {
            self.ranks.extend(other.ranks);
            self.time = self.time.hull(other.time);
        }
        fits
    }
}
