//! A GPU's context switches, paired into the turns that each process had.
//!
//! A turn can last for the whole job, so the switches around a window may be any distance from it. Each of them is
//! either in a batch that meets the window, or is the first or last of its context in its own batch. Those edges are
//! kept in memory.

use super::event::ContextSwitch;
use crate::build::Ids;
use crate::{Interval, Timeline, Timestamp};
use rustc_hash::FxHashMap;

fn order(switch: &ContextSwitch) -> (u32, u32, i64, bool) {
    (switch.pid, switch.context, switch.at, switch.resident)
}

fn are_of_one_context(a: &ContextSwitch, b: &ContextSwitch) -> bool {
    (a.pid, a.context) == (b.pid, b.context)
}

#[derive(Debug, Default)]
pub struct Edges {
    all: Vec<ContextSwitch>,
    of_batch: FxHashMap<(u32, u32), [ContextSwitch; 2]>,
}

impl Edges {
    pub fn add(&mut self, switch: ContextSwitch) {
        let [first, last] = self.of_batch.entry((switch.pid, switch.context)).or_insert([switch; 2]);
        *first = std::cmp::min_by_key(*first, switch, order);
        *last = std::cmp::max_by_key(*last, switch, order);
    }

    pub fn end_batch(&mut self) {
        self.all.extend(self.of_batch.drain().flat_map(|(_, edges)| edges));
    }

    pub fn sorted(mut self) -> Self {
        self.all.sort_unstable_by_key(order);
        self
    }

    /// Of each context, the last before `time` and the first after it.
    pub fn around(&self, time: Interval) -> impl Iterator<Item = ContextSwitch> {
        self.all.chunk_by(are_of_one_context).flat_map(move |edges| {
            let before = edges[..edges.partition_point(|edge| edge.at < time.start.ns())].last();
            let after = edges.get(edges.partition_point(|edge| edge.at < time.end.ns()));
            before.into_iter().chain(after).copied()
        })
    }
}

/// A switch does not name its device, so only a process with one device gets its turns.
pub fn pair(mut switches: Vec<ContextSwitch>, ids: &Ids, timeline: &mut Timeline) {
    switches.sort_by_key(order);
    for switches in switches.chunk_by(are_of_one_context) {
        let process = ids.process(switches[0].pid.into());
        let mut own = timeline.devices.iter_mut().filter(|device| Some(device.process) == process);
        let (Some(device), None) = (own.next(), own.next()) else { continue };
        let ends = switches[1..].iter().map(|next| (!next.resident).then_some(Timestamp::from_ns(next.at)));
        let turns = switches.iter().zip(ends.chain([Some(Interval::ALL.end)]));
        let turns = turns.filter(|(switch, _)| switch.resident);
        device.resident.extend(
            turns.filter_map(|(switch, end)| Some(Interval::new(Timestamp::from_ns(switch.at), end?))),
        );
        device.resident.sort_unstable();
    }
}
