//! When each of several processes really had a time-sliced GPU.
//!
//! A kernel's start or end proves that its process had the device at that instant. Between two such
//! boundaries, the process with the latest keeps the device for the rest of its slice, and all that have a
//! kernel under way then take whole slices in turn, which is an equal split where kernels are long.

use crate::base::intervals::IntervalMap;
use stepscope_traces::ledger::Method;
use stepscope_traces::{Device, Timestamp};
use stepscope_traces::{Interval, Ns, OpKind};

/// Taken where the boundaries fit it as well as any other length.
const USUAL_SLICE: Ns = 2_000_000;
const SLICES: std::ops::RangeInclusive<Ns> = 500_000..=50_000_000;
/// A process whose next kernel starts sooner has kept the device.
const PAUSE: Ns = 100_000;
/// How many contested boundaries a slice length is tried on.
const TRIAL: usize = 20_000;

/// One process's kernels on a clock that it shares with the others.
pub(crate) struct Contender<'a> {
    pub device: &'a Device,
    pub offset: Ns,
}

pub(crate) struct TimeSlices {
    pub method: Method,
    /// When its kernels were under way, on the shared clock. Sorted and disjoint.
    pub claimed: Vec<Interval>,
    /// The part of that in which they ran.
    pub ran: Vec<Interval>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Boundary {
    at: Timestamp,
    starts: bool,
    owner: usize,
}

/// `None` if the processes plainly ran at the same time, as under MPS.
pub(crate) fn split(contenders: &[Contender]) -> Option<Vec<TimeSlices>> {
    let mut boundaries = Vec::new();
    for (owner, contender) in contenders.iter().enumerate() {
        let both = |time: Interval| {
            [(time.start, true), (time.end, false)].map(|(at, starts)| Boundary { at, starts, owner })
        };
        boundaries.extend(contender.kernels().flat_map(both));
    }
    boundaries.sort_unstable();
    let evidence = Evidence::new(&boundaries, contenders.len());
    if evidence.concurrent() {
        return None;
    }
    let slice = evidence.slice(&boundaries, contenders.len());
    let inferred = Replay::run(&boundaries, contenders.len(), slice, usize::MAX).ran;
    let switched: Vec<_> = contenders.iter().map(Contender::ran_by_switches).collect();
    let known = IntervalMap::union(switched.iter().flatten().flatten().copied());
    let slices = |((contender, inferred), switched): ((&Contender, Vec<Interval>), Option<_>)| {
        let (method, ran) = match switched {
            Some(ran) => (Method::ContextSwitches, ran),
            None => (Method::KernelBoundaries, parts(inferred, &known, false)),
        };
        TimeSlices { method, claimed: contender.claimed().collect(), ran }
    };
    Some(contenders.iter().zip(inferred).zip(switched).map(slices).collect())
}

/// The parts of `times` that are inside `track`, or else outside it.
pub(crate) fn parts(
    times: impl IntoIterator<Item = Interval>,
    track: &IntervalMap,
    inside: bool,
) -> Vec<Interval> {
    let pieces = times.into_iter().flat_map(|time| track.pieces(time));
    pieces.filter(|(_, found)| found.is_some() == inside).map(|(time, _)| time).collect()
}

impl Contender<'_> {
    pub fn shifted(&self, time: Interval) -> Interval {
        let shift = |at: Timestamp| at.saturating_add(self.offset).clamped();
        Interval::new(shift(time.start), shift(time.end))
    }

    fn kernels(&self) -> impl Iterator<Item = Interval> {
        let kernels = self.device.ops.iter().copied().filter(|op| op.kind == OpKind::Kernel);
        kernels.map(|op| self.shifted(op.time)).filter(|time| !time.is_empty())
    }

    /// When its kernels were under way. Sorted and disjoint.
    pub fn claimed(&self) -> impl Iterator<Item = Interval> {
        let mut kernels = self.kernels().peekable();
        std::iter::from_fn(move || {
            let mut joined = kernels.next()?;
            while let Some(next) = kernels.next_if(|next| next.start <= joined.end) {
                joined = joined.hull(next);
            }
            Some(joined)
        })
    }

    /// When context switches say that it had the device, if they were seen.
    pub fn resident(&self) -> Option<IntervalMap> {
        let times = self.device.resident.iter().map(|&time| self.shifted(time));
        (!self.device.resident.is_empty()).then(|| IntervalMap::union(times))
    }

    /// Context switches are believed only if nearly all kernels start and end while they say it is resident.
    pub fn agrees_with(&self, resident: &IntervalMap) -> bool {
        const SLACK: Ns = 5_000;
        let is_resident = |at: Timestamp| resident.covered(Interval::new(at - SLACK, at + SLACK)) > 0;
        let astray = self.kernels().filter(|time| !is_resident(time.start) || !is_resident(time.end)).count();
        astray * 100 <= self.kernels().count()
    }

    fn ran_by_switches(&self) -> Option<Vec<Interval>> {
        let resident = self.resident().filter(|resident| self.agrees_with(resident))?;
        Some(parts(self.claimed(), &resident, true))
    }
}

/// What the boundaries say of the scheduler.
#[derive(Default)]
struct Evidence {
    /// When the device was seen to have left a process in the middle of a kernel.
    preemptions: Vec<Timestamp>,
    /// Times from the start of one turn to the start of a later one, with only whole slices between.
    whole_slices: Vec<Ns>,
}

impl Evidence {
    fn new(boundaries: &[Boundary], owners: usize) -> Self {
        let mut evidence = Self::default();
        let (mut under_way, mut last_end) = (vec![0; owners], vec![Interval::ALL.start; owners]);
        let (mut all, mut turn_start) = (0, Timestamp::ZERO);
        for (index, &Boundary { at, starts, owner }) in boundaries.iter().enumerate() {
            let before = index.checked_sub(1).map(|before| boundaries[before].owner);
            if before.is_some_and(|before| before != owner && under_way[before] > 0) {
                evidence.preemptions.push(at);
            }
            if starts && under_way[owner] == 0 && at - last_end[owner] > PAUSE {
                evidence.whole_slices.extend((all > 0).then_some(at - turn_start));
                turn_start = at;
            }
            let change = if starts { 1 } else { -1 };
            under_way[owner] += change;
            all += change;
            if under_way[owner] == 0 {
                last_end[owner] = at;
                let goes_on = boundaries
                    .get(index + 1)
                    .is_some_and(|next| next.owner == owner && next.at - at <= PAUSE);
                turn_start = if goes_on { turn_start } else { at };
            }
        }
        evidence.whole_slices.retain(|time| time >= SLICES.start());
        evidence.whole_slices.sort_unstable();
        evidence
    }

    /// Between three preemptions lies a whole slice.
    fn concurrent(&self) -> bool {
        let hasty =
            self.preemptions.windows(3).filter(|three| three[2] - three[0] < SLICES.start() / 2).count();
        hasty > 2 && hasty * 10 > self.preemptions.len()
    }

    /// The slice length that the fewest boundaries contradict.
    fn slice(&self, boundaries: &[Boundary], owners: usize) -> Ns {
        let typical = [1, 4, 8]
            .into_iter()
            .filter_map(|sixteenths| self.whole_slices.get(self.whole_slices.len() * sixteenths / 16));
        let mut lengths: Vec<Ns> =
            typical.flat_map(|&time| (1..=8).map(move |slices| time / slices)).collect();
        lengths.retain(|length| SLICES.contains(length));
        lengths.sort_unstable();
        lengths.dedup();
        let misfit = |&length: &Ns| {
            (Replay::run(boundaries, owners, length, TRIAL).contradictions, (length - USUAL_SLICE).abs())
        };
        lengths.into_iter().chain([USUAL_SLICE]).min_by_key(misfit).unwrap_or(USUAL_SLICE)
    }
}

/// Round-robin scheduling, played again from boundary to boundary.
struct Replay {
    slice: Ns,
    /// The processes with a kernel under way, the one that has waited longest first.
    queue: Vec<usize>,
    turn_start: Timestamp,
    ran: Vec<Vec<Interval>>,
    contradictions: u64,
}

impl Replay {
    fn run(boundaries: &[Boundary], owners: usize, slice: Ns, mut contested: usize) -> Self {
        let turn_start = boundaries.first().map_or(Timestamp::ZERO, |first| first.at);
        let mut replay =
            Self { slice, queue: Vec::new(), turn_start, ran: vec![Vec::new(); owners], contradictions: 0 };
        let mut under_way = vec![0; owners];
        for (&last, &next) in boundaries.iter().zip(boundaries.iter().skip(1)) {
            under_way[last.owner] += if last.starts { 1 } else { -1 };
            replay.queue.retain(|&owner| owner != last.owner);
            replay.queue.extend((under_way[last.owner] > 0).then_some(last.owner));
            contested -= usize::from(replay.queue.iter().any(|&owner| owner != last.owner));
            if contested == 0 {
                break;
            }
            replay.between(last, next);
        }
        replay
    }

    fn between(&mut self, last: Boundary, next: Boundary) {
        let (span, tolerance) = (Interval::new(last.at, next.at), self.slice / 20);
        let goes_on = self.queue.last() == Some(&last.owner);
        let has_rivals = self.queue.len() > usize::from(goes_on);
        let keeps = next.owner == last.owner;
        // A rival would have taken a whole slice, or shown a boundary.
        if !has_rivals || keeps && span.len() < self.slice - tolerance {
            if goes_on {
                self.give(last.owner, span);
            }
            let turn = next.at - self.turn_start;
            let overruns = turn > self.slice + tolerance;
            self.contradictions += u64::from(has_rivals && overruns);
            let resumes = keeps && (goes_on || span.len() <= PAUSE);
            self.turn_start = match resumes {
                true if has_rivals && !overruns => self.turn_start,
                true => next.at - turn % self.slice,
                false => next.at,
            };
            return;
        }
        let mut at = span.start;
        if goes_on {
            // If the device came back to it, every rival had a slice in between.
            let rivals = if keeps { self.queue.len() as Ns - 1 } else { 0 };
            let (due, latest) = (self.turn_start + self.slice, span.end - rivals * self.slice);
            at = due.min(latest).max(span.start);
            self.give(last.owner, Interval::new(span.start, at));
            self.contradictions += u64::from(due > latest + tolerance);
        }
        self.take_turns(Interval::new(at, span.end), next);
    }

    /// Hands out `time`, which begins with a turn and ends in that of `next`'s process.
    fn take_turns(&mut self, time: Interval, next: Boundary) {
        /// Keeps the work bounded for a kernel of any length.
        const MOST_TURNS: Ns = 1 << 12;
        let resumes = self.queue.contains(&next.owner);
        let slice = self.slice.max(time.len() / MOST_TURNS);
        let mut at = time.start;
        let is_rivals_turn = |queue: &[usize]| resumes && queue[0] != next.owner;
        while time.end - at > slice || is_rivals_turn(&self.queue) && time.end - at > slice - slice / 20 {
            let turn = Interval::new(at, time.end.min(at + slice));
            self.next_turn(turn);
            at = turn.end;
        }
        let rest = Interval::new(at, time.end);
        if resumes {
            self.contradictions += u64::from(is_rivals_turn(&self.queue));
            self.give(next.owner, rest);
            self.turn_start = at;
        } else {
            self.contradictions += u64::from(rest.len().min(slice - rest.len()) > slice / 20);
            if rest.len() > slice / 20 || at == time.start {
                self.next_turn(rest);
            } else {
                self.give(self.queue[self.queue.len() - 1], rest);
            }
            self.turn_start = time.end;
        }
    }

    fn next_turn(&mut self, time: Interval) {
        self.give(self.queue[0], time);
        if time.len() > self.slice / 20 {
            self.queue.rotate_left(1);
        }
    }

    fn give(&mut self, owner: usize, time: Interval) {
        match self.ran[owner].last_mut() {
            Some(last) if last.end == time.start => last.end = time.end,
            _ => self.ran[owner].extend((!time.is_empty()).then_some(time)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use stepscope_traces::DeviceOp;

    /// Takes and gives microseconds.
    fn ran(kernels: &[Vec<(Ns, Ns)>]) -> Option<Vec<Ns>> {
        let op = |&(start, end): &(Ns, Ns)| DeviceOp {
            time: Interval::new(Timestamp::from_ns(start * 1000), Timestamp::from_ns(end * 1000)),
            ..DeviceOp::default()
        };
        let devices: Vec<Device> = kernels
            .iter()
            .map(|times| stepscope_traces::Device {
                ops: times.iter().map(op).collect(),
                ..Default::default()
            })
            .collect();
        let contenders: Vec<_> = devices.iter().map(|device| Contender { device, offset: 0 }).collect();
        Some(
            split(&contenders)?
                .iter()
                .map(|slices| slices.ran.iter().map(|time| time.len() / 1000).sum())
                .collect(),
        )
    }

    #[test]
    fn a_short_kernel_inside_a_long_one_ran_alone() {
        assert_eq!(ran(&[vec![(0, 10_000)], vec![(4_000, 4_300)]]).unwrap(), [9_700, 300]);
    }

    #[test]
    fn long_kernels_with_no_boundary_to_go_by_share_equally() {
        assert_eq!(ran(&[vec![(0, 98_000)], vec![(2_000, 100_000)]]).unwrap(), [50_000, 50_000]);
    }

    #[test]
    fn processes_that_ran_at_the_same_time_get_no_time_slice_rule() {
        let stream =
            |phase: Ns| (0..100).map(|kernel| (phase + kernel * 51, phase + kernel * 51 + 50)).collect();
        assert!(ran(&[stream(0), stream(20)]).is_none());
    }
}
