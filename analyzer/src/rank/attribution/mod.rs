//! Gives every instant of a rank an owner, and every wait a cause.

mod blame;
mod cpu;
mod device;
mod launcher;
mod loader;
mod round_trips;

pub(crate) use blame::stalls;
pub(crate) use cpu::is_gloo;
pub(crate) use round_trips::{FEWEST_ROUND_TRIPS, LONGEST_ROUND_TRIP, MOST_OPERATIONS};

use super::contention::Contention;
use super::index::Host;
use super::segments::{Segments, Sink};
use super::steps::Step;
use super::target::RankTarget;
use crate::base::intervals::IntervalMap;
use crate::catalog::owners::Owner;
use stepscope_traces::{Interval, Ns};

#[derive(Debug, Default)]
pub(crate) struct Attribution {
    pub segments: Segments,
    /// When communication runs hidden under compute; sorted and disjoint.
    pub overlap: Vec<Interval>,
    /// When a GPU idles for a collective that runs on the host, which is communication without a kernel.
    pub host_collectives: IntervalMap,
    /// When operations were under way, but another process had the device.
    preempted: IntervalMap,
}

impl Attribution {
    /// The parts of `windows` that an operation can own: neighbours' slices are waiting.
    pub fn own_turns(&self, windows: &[Interval]) -> Vec<Interval> {
        let pieces = windows.iter().flat_map(|&window| self.preempted.pieces(window));
        pieces.filter(|(_, preempted)| preempted.is_none()).map(|(time, _)| time).collect()
    }

    pub fn overlap_in(&self, time: Interval) -> Ns {
        let rest = &self.overlap[self.overlap.partition_point(|hidden| hidden.end <= time.start)..];
        rest.iter().map_while(|hidden| hidden.intersection(time)).map(Interval::len).sum()
    }
}

/// `is_timed` says whether any of the device's work was, in this window or another.
pub(crate) fn attribute(
    host: &Host,
    target: &RankTarget,
    is_timed: bool,
    steps: &[Step],
    window: Interval,
    contention: Contention,
) -> Attribution {
    let mut attribution = Attribution::default();
    match (target.device, target.ordinal, target.trainer) {
        _ if window.is_empty() => {}
        (Some(device), ..) if is_timed => {
            return device::attribute(host, target, device, steps, window, contention);
        }
        (_, None, Some(trainer)) => cpu::attribute(host, trainer, window, &mut attribution.segments),
        _ => attribution.segments.own(window, Owner::Unknown),
    }
    attribution
}
