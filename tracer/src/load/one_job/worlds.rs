//! Which series are the ranks of one job.
//!
//! Series fit together if their world sizes agree and no rank is there twice. Those without a rank number must
//! take part in collectives instead. First those that overlap in time are joined. Then, since the clocks of nodes
//! differ, the rest are joined to the nearest that they fit, if it is close or their collectives end together.

use super::capture::Capture;
use super::series::Series;
use std::collections::BTreeSet;
use std::path::Path;
use stepscope_traces::{Interval, Ns, Timestamp};

/// How far apart two nodes' wall clocks are taken to be without further evidence.
const SKEW: Ns = 10_000_000_000;
/// Ranks typically leave a collective within this time of each other. Two runs do not repeat so exactly.
const SCATTER: Ns = 100_000;
const FEWEST_COLLECTIVES: usize = 3;

pub(super) struct World {
    /// Not empty.
    pub series: Vec<Series>,
    pub time: Interval,
    size: Option<u32>,
    ranks: BTreeSet<u32>,
    /// How many of its processes have no rank.
    unnumbered: usize,
    on_gpu: bool,
}

pub(super) fn gather(mut all: Vec<Series>) -> Vec<World> {
    // Of two jobs that run at once, each has a folder of its own or pids that follow each other.
    all.sort_by_cached_key(|Series(captures)| {
        let (folder, first) = (Path::new(captures[0].label()).parent(), captures[0].processes.first());
        (!captures[0].on_gpu(), folder.map(Path::to_owned), first.map(|process| process.pid))
    });
    let mut worlds: Vec<World> = Vec::new();
    for new in all.into_iter().map(World::from) {
        match worlds.iter_mut().rev().find(|world| world.distance(&new) == 0 && world.fits(&new)) {
            Some(world) => world.absorb(new),
            None => worlds.push(new),
        }
    }
    while let Some((earlier, later)) = nearest_on_other_clocks(&worlds) {
        let later = worlds.remove(later);
        worlds[earlier].absorb(later);
    }
    worlds
}

fn nearest_on_other_clocks(worlds: &[World]) -> Option<(usize, usize)> {
    let pairs = (0..worlds.len()).flat_map(|later| (0..later).map(move |earlier| (earlier, later)));
    pairs
        .filter(|&(a, b)| worlds[a].fits(&worlds[b]) && worlds[a].may_be_simultaneous_with(&worlds[b]))
        .min_by_key(|&(a, b)| worlds[a].distance(&worlds[b]))
}

impl From<Series> for World {
    fn from(series: Series) -> Self {
        let first = &series.0[0];
        Self {
            time: series.time(),
            size: first.world_size,
            ranks: first.processes.iter().filter_map(|process| process.rank).collect(),
            unnumbered: first.processes.iter().filter(|process| process.rank.is_none()).count(),
            on_gpu: series.0.iter().any(Capture::on_gpu),
            series: vec![series],
        }
    }
}

impl World {
    pub fn captures(&self) -> impl Iterator<Item = &Capture> {
        self.series.iter().flat_map(|series| &series.0)
    }

    pub fn on_gpu(&self) -> bool {
        self.on_gpu
    }

    pub fn only_evaluates(&self) -> bool {
        self.series.iter().all(Series::only_evaluates)
    }

    fn first(&self) -> &Capture {
        &self.series[0].0[0]
    }

    fn absorb(&mut self, other: Self) {
        self.series.extend(other.series);
        self.time = self.time.hull(other.time);
        self.size = self.size.or(other.size);
        self.ranks.extend(other.ranks);
        self.unnumbered += other.unnumbered;
        self.on_gpu |= other.on_gpu;
    }

    fn distance(&self, other: &Self) -> Ns {
        (self.time.start - other.time.end).max(other.time.start - self.time.end).max(0)
    }

    fn collective_ends(&self) -> &[Timestamp] {
        self.first().collective_ends()
    }

    /// A damaged file gets the benefit of the doubt.
    fn communicates(&self) -> bool {
        self.first().is_damaged() || !self.collective_ends().is_empty()
    }

    fn is_named_with(&self, other: &Self) -> bool {
        self.first().is_named && other.first().is_named
    }

    fn fits(&self, other: &Self) -> bool {
        let unnumbered = self.unnumbered + other.unnumbered;
        let count = self.ranks.len() + other.ranks.len() + unnumbered;
        let has_room = self.size.zip(other.size).is_none_or(|(own, theirs)| own == theirs)
            && self.size.or(other.size).is_none_or(|size| count <= size as usize);
        if !has_room
            || !self.ranks.is_disjoint(&other.ranks)
            || self.first().producer() != other.first().producer()
        {
            return false;
        }
        if self.on_gpu != other.on_gpu {
            let on_cpu = if self.on_gpu { other } else { self };
            let is_recorded = !on_cpu.first().producer().is_window;
            let takes_steps = on_cpu.first().step_numbers().is_some();
            return unnumbered == 0 && (is_recorded || takes_steps || on_cpu.communicates());
        }
        unnumbered == 0 || self.is_named_with(other) || (self.communicates() && other.communicates())
    }

    fn may_be_simultaneous_with(&self, other: &Self) -> bool {
        let hosts = self.first().host().zip(other.first().host());
        let is_numbered = self.unnumbered + other.unnumbered == 0;
        // Without numbers, two runs look just like two ranks, unless they are known to be on two nodes.
        let clocks_may_differ = hosts.map_or(is_numbered, |(own, theirs)| own != theirs);
        (is_numbered && self.is_named_with(other))
            || ((is_numbered || clocks_may_differ) && self.distance(other) <= SKEW)
            || (clocks_may_differ && end_together(self.collective_ends(), other.collective_ends()))
    }
}

/// Whether one offset between the clocks makes most collectives end at the same time.
fn end_together(first: &[Timestamp], second: &[Timestamp]) -> bool {
    let mut offsets: Vec<Ns> = first.iter().zip(second).map(|(&a, &b)| a - b).collect();
    offsets.sort_unstable();
    offsets.len() >= FEWEST_COLLECTIVES
        && offsets
            .windows(offsets.len() / 2 + 1)
            .any(|most| most[most.len() - 1] <= most[0].saturating_add(SCATTER))
}
