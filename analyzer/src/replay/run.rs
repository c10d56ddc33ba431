//! One capture played again. Every delay that the fix does not touch keeps its recorded length.

use super::graph::{Event, Graph};
use super::meetings::Meetings;
use super::{Effect, Fix};
use crate::rank::Capture;
use crate::track::Track;
use stepscope_traces::{Interval, Ns};

/// What a dependency costs that was not the last to be met in the recording, so that its cost did not show.
const HANDOVER: Ns = 2_000;
/// A longer delay before queued work has no known cause, so no fix removes it.
const LONGEST_KERNEL_GAP: Ns = 200_000;

pub(super) struct Run<'r, 'a> {
    /// The rank's place in the job.
    rank: usize,
    keeps_pace: bool,
    capture: &'r Capture<'a>,
    graph: &'r Graph<'a>,
    fix: &'r dyn Fix,
    /// The time in which the fix applies and its gain is measured.
    windows: Track,
    cuts: Cuts,
    next: usize,
    /// From each instant on, how much later the host is for its waits; never empty.
    delays: Vec<(Ns, Ns)>,
    ends: Vec<Ns>,
    /// When what depends on each operation may start.
    releases: Vec<Ns>,
    /// When the stream for work that is moved aside is free.
    aside: Ns,
}

impl<'r, 'a> Run<'r, 'a> {
    pub fn new(
        (rank, keeps_pace): (usize, bool),
        capture: &'r Capture<'a>,
        graph: &'r Graph<'a>,
        fix: &'r dyn Fix,
        windows: Track,
    ) -> Self {
        let ends: Vec<Ns> = graph.ops.iter().map(|op| op.time.end).collect();
        let cuts = Cuts::new(fix.cuts(capture), &windows);
        let (delays, releases) = (vec![(Ns::MIN, 0)], ends.clone());
        Self {
            rank,
            keeps_pace,
            capture,
            graph,
            fix,
            windows,
            cuts,
            next: 0,
            delays,
            ends,
            releases,
            aside: Ns::MIN,
        }
    }

    pub fn is_done(&self) -> bool {
        self.next == self.graph.events.len()
    }

    /// Plays until it must wait for another rank, and says whether it got anywhere. With `force`, its
    /// first collective goes ahead without those who are missing.
    pub fn play(&mut self, meetings: &mut Meetings, mut force: bool) -> bool {
        let first = self.next;
        while let Some(&event) = self.graph.events.get(self.next) {
            let mut meet = |time: Interval, start: Ns| {
                meetings.arrive(
                    (self.rank, time),
                    time.start - start,
                    self.keeps_pace,
                    std::mem::take(&mut force),
                )
            };
            match event {
                Event::Launch { op, queued, after } => {
                    let start = self.start(op, queued, after);
                    let Some(waited) = meet(self.graph.ops[op as usize].time, start) else { break };
                    self.execute(op as usize, queued, start + waited.now, waited.before);
                }
                Event::HostCollective(time) => {
                    let start = self.host(time.start);
                    let Some(waited) = meet(time, start) else { break };
                    self.resume(time.end, start + waited.now + time.len() - waited.before);
                }
                Event::Block { time, awaited, is_asked } => self.block(time, awaited as usize, is_asked),
            }
            self.next += 1;
        }
        self.next > first
    }

    /// When the host now gets to what it did at `at`.
    fn host(&self, at: Ns) -> Ns {
        let earlier = self.delays.partition_point(|&(from, _)| from <= at);
        at - self.cuts.before(at) + self.delays[earlier - 1].1
    }

    fn resume(&mut self, at: Ns, now: Ns) {
        self.delays.push((at, now - (at - self.cuts.before(at))));
    }

    fn start(&self, op: u32, queued: Option<Ns>, after: [Option<u32>; 2]) -> Ns {
        let start = self.graph.ops[op as usize].time.start;
        let earlier = after.into_iter().flatten().map(|op| op as usize);
        let earlier = earlier.map(|op| (self.graph.ops[op].time.end, self.releases[op]));
        let needs = earlier.chain(queued.map(|at| (at, self.host(at))));
        let Some(last) = needs.clone().map(|(then, _)| then).max() else { return start };
        let least = if start - last > LONGEST_KERNEL_GAP { start - last } else { HANDOVER };
        let delay = |then: Ns| if then == last { start - then } else { least.min(start - then) };
        needs.map(|(then, now)| now + delay(then)).max().unwrap_or(start)
    }

    /// `waited` is the part of its recorded length that it spent waiting for other ranks.
    fn execute(&mut self, index: usize, queued: Option<Ns>, start: Ns, waited: Ns) {
        let op = &self.graph.ops[index];
        let length = op.time.len() - waited;
        let effect =
            self.windows.at(op.time.start).map_or(Effect::Same, |()| self.fix.effect(self.capture, op));
        let release = match effect {
            Effect::Same => start + length,
            Effect::Scaled(factor) => start + (length as f64 * factor) as Ns,
            Effect::Ahead | Effect::Behind => start,
        };
        self.releases[index] = release;
        self.ends[index] = release;
        if matches!(effect, Effect::Ahead | Effect::Behind) {
            let ready =
                queued.filter(|_| effect == Effect::Ahead).map_or(start, |at| self.host(at).min(start));
            self.aside = self.aside.max(ready) + length;
            self.ends[index] = self.aside;
        }
    }

    fn block(&mut self, time: Interval, awaited: usize, is_asked: bool) {
        let op = &self.graph.ops[awaited];
        let tail = time.end - op.time.end;
        let (alone, tail) = if op.time.end > time.start {
            (self.host(time.start) + HANDOVER.min(time.len()), tail)
        } else {
            (self.host(time.end), HANDOVER.min(tail))
        };
        let is_gone = is_asked && self.windows.at(time.start).is_some() && self.fix.unblocks(op);
        self.resume(time.end, if is_gone { alone } else { alone.max(self.releases[awaited] + tail) });
    }

    /// How much shorter the windows have become, by the device's progress or, without one, the host's.
    pub fn saved(&self) -> Ns {
        let Graph { ops, by_end, .. } = self.graph;
        let (mut done, mut then, mut now) = (0, Ns::MIN, Ns::MIN);
        let mut lead = |at: Ns| {
            while let Some(&op) = by_end.get(done).filter(|&&op| ops[op as usize].time.end <= at) {
                (then, now) = (ops[op as usize].time.end, now.max(self.ends[op as usize]));
                done += 1;
            }
            if ops.is_empty() { at - self.host(at) } else { then - now }
        };
        let windows = self.windows.within(Interval::new(-Interval::LIMIT, Interval::LIMIT));
        windows.map(|(window, ())| -lead(window.start) + lead(window.end)).fold(0, Ns::saturating_add)
    }
}

/// Host time that is no longer spent: each stretch, and the total before it.
struct Cuts(Vec<(Interval, Ns)>);

impl Cuts {
    fn new(cuts: Vec<Interval>, windows: &Track) -> Self {
        let inside = Track::union(cuts.into_iter().flat_map(|cut| windows.within(cut).map(|(cut, ())| cut)));
        let mut total = 0;
        let counted = |(cut, ()): (Interval, ())| {
            total += cut.len();
            (cut, total - cut.len())
        };
        Self(inside.within(Interval::new(-Interval::LIMIT, Interval::LIMIT)).map(counted).collect())
    }

    fn before(&self, at: Ns) -> Ns {
        let begun = &self.0[..self.0.partition_point(|(cut, _)| cut.start < at)];
        begun.last().map_or(0, |(cut, earlier)| earlier + (cut.end.min(at) - cut.start))
    }
}
