//! Finds the parts of each collective by their ends: ranks arrive when they will, but leave together.
//!
//! That needs no sequence numbers or names of groups, and a missing record costs one match.

use super::parts::{HORIZON, Part, Participant};
use rustc_hash::FxHashMap;
use stepscope_traces::Ns;

/// How many parts in a row judge an offset between clocks.
const WINDOW: usize = 64;
/// How many collectives on either side of where a part is expected are tried as its match.
const REACH: usize = 256;
/// Any one part matches under some offset, and two may by chance.
const MIN_MATCHES_FOR_AN_OFFSET: usize = 3;

#[derive(Clone, Copy)]
pub(super) struct Member {
    pub rank: usize,
    pub part: usize,
    /// When it arrived, on the common clock.
    pub arrival: Ns,
}

pub(super) struct Collective {
    /// On the common clock.
    pub end: Ns,
    shortest: Ns,
    pub members: Vec<Member>,
}

/// The collectives found so far, by class, each list by end.
#[derive(Default)]
struct Pool(FxHashMap<u64, Vec<Collective>>);

/// The collectives in which several ranks were seen, by end.
pub(super) fn match_parts(participants: &[Participant]) -> Vec<Collective> {
    let mut pool = Pool::default();
    let active = || participants.iter().enumerate().filter(|(_, participant)| !participant.parts.is_empty());
    let origin = active().next().map_or(0, |(_, first)| first.origin);
    for (rank, participant) in active() {
        let by_the_clocks = (participant.origin - origin).clamp((-HORIZON).into(), HORIZON.into()) as Ns;
        let found =
            if pool.agrees(participant, by_the_clocks) { None } else { pool.find_offset(participant) };
        pool.add(rank, participant, found.unwrap_or((0, by_the_clocks)));
    }
    let mut all: Vec<Collective> =
        pool.0.into_values().flatten().filter(|found| found.members.len() > 1).collect();
    all.sort_by_key(|collective| (collective.end, collective.members[0].rank, collective.members[0].part));
    all
}

impl Pool {
    /// The collective that ends nearest to `part` under `offset`, and how much later it does.
    fn nearest(&self, part: &Part, offset: Ns) -> Option<(usize, Ns)> {
        let (collectives, end) = (self.0.get(&part.class)?, part.time.end + offset);
        let split = collectives.partition_point(|collective| collective.end < end);
        let neighbours = split.saturating_sub(1)..(split + 1).min(collectives.len());
        neighbours.map(|index| (index, collectives[index].end - end)).min_by_key(|(_, miss)| miss.abs())
    }

    /// Whether `part` ends between the first and the last collective of its class.
    fn spans(&self, part: &Part, offset: Ns) -> bool {
        let edges =
            self.0.get(&part.class).and_then(|collectives| collectives.first().zip(collectives.last()));
        edges.is_some_and(|(first, last)| (first.end..=last.end).contains(&(part.time.end + offset)))
    }

    /// As `nearest`, if the two can be one collective: ends differ by less than the transfer takes.
    fn matching(&self, part: &Part, offset: Ns, slack: Ns) -> Option<(usize, Ns)> {
        self.nearest(part, offset).filter(|&(index, miss)| {
            miss.abs() <= slack + self.0[&part.class][index].shortest.min(part.time.len()) / 2
        })
    }

    /// Whether the parts of some one stream mostly end with collectives under `offset`. Those of other
    /// streams may belong to groups that are not in the pool yet.
    fn agrees(&self, participant: &Participant, offset: Ns) -> bool {
        let fewest = participant.parts.len().min(2);
        let is_close =
            |part: &Part| self.nearest(part, offset).is_some_and(|(_, miss)| miss.abs() <= participant.slack);
        tally(&participant.parts, is_close).values().any(|&(hits, all)| hits >= fewest && hits * 5 >= all * 3)
    }

    /// The index of a part, and the offset under which the parts around it fit the pool best.
    fn find_offset(&self, participant: &Participant) -> Option<(usize, Ns)> {
        let parts = &participant.parts;
        let mut best: Option<(f64, usize, Ns)> = None;
        let all: Vec<usize> = (0..parts.len()).collect();
        let rarest = rarest_stream(parts);
        for (indices, quarter) in [(&all, 2), (&all, 1), (&all, 3), (&rarest, 2)] {
            let middle = indices.len() * quarter / 4;
            let Some(&probe) = indices.get(middle) else { continue };
            let first = middle.saturating_sub(WINDOW / 2);
            let window = &indices[first..indices.len().min(first + WINDOW)];
            for offset in self.offsets_for(parts, probe) {
                let misses = window
                    .iter()
                    .filter_map(|&index| self.matching(&parts[index], offset, participant.slack));
                let closeness = |miss: Ns| 1.0 / (1.0 + miss.abs() as f64 / participant.slack as f64);
                let (matches, score) =
                    misses.fold((0, 0.0), |(count, sum), (_, miss)| (count + 1, sum + closeness(miss)));
                let is_credible = matches >= MIN_MATCHES_FOR_AN_OFFSET && score * 4.0 >= window.len() as f64;
                if is_credible && best.is_none_or(|best| score > best.0) {
                    best = Some((score, probe, offset));
                }
            }
        }
        best.map(|(_, probe, offset)| (probe, offset))
    }

    /// The offsets that would match `parts[probe]` to a collective, starting from the same place in the capture.
    fn offsets_for(&self, parts: &[Part], probe: usize) -> impl Iterator<Item = Ns> {
        let collectives = self.0.get(&parts[probe].class).map_or(&[][..], Vec::as_slice);
        let expected = probe * collectives.len() / parts.len();
        let outwards = (0..REACH)
            .flat_map(move |distance| [expected.checked_add(distance), expected.checked_sub(distance + 1)]);
        let end = parts[probe].time.end;
        outwards
            .filter_map(move |index| Some(collectives.get(index?)?.end - end))
            .filter(|offset| offset.abs() <= 2 * HORIZON)
    }

    /// Adds the parts, outwards from the one at which `offset` is known to hold.
    fn add(&mut self, rank: usize, participant: &Participant, (start, offset): (usize, Ns)) {
        let outwards: [Vec<usize>; 2] =
            [(start..participant.parts.len()).collect(), (0..start).rev().collect()];
        let fits = |part: &Part| {
            !self.spans(part, offset) || self.matching(part, offset, participant.slack).is_some()
        };
        let fits = tally(&participant.parts, fits);
        // A stream that often fits nothing belongs to a group that is new to the pool, and fits by chance.
        let is_known = |part: &Part| {
            fits.get(&(part.class, part.stream)).is_some_and(|&(hits, all)| hits * 10 >= all * 9)
        };
        let unmatched: Vec<_> = outwards
            .iter()
            .flat_map(|indices| self.follow(rank, participant, indices, offset, is_known))
            .collect();
        for (class, collective) in unmatched {
            self.0.entry(class).or_default().push(collective);
        }
        self.0.values_mut().for_each(|collectives| collectives.sort_by_key(|collective| collective.end));
    }

    /// Joins parts to their collectives, and returns new collectives, with their classes, for the rest.
    fn follow(
        &mut self,
        rank: usize,
        participant: &Participant,
        indices: &[usize],
        mut offset: Ns,
        is_known: impl Fn(&Part) -> bool,
    ) -> Vec<(u64, Collective)> {
        let mut unmatched = Vec::new();
        for &index in indices {
            let part = &participant.parts[index];
            let member = Member { rank, part: index, arrival: part.time.start + offset };
            let found = self.matching(part, offset, participant.slack);
            let found = found.filter(|(_, miss)| miss.abs() <= participant.slack || is_known(part));
            let found = found.and_then(|(at, miss)| Some((self.0.get_mut(&part.class)?.get_mut(at)?, miss)));
            match found
                .filter(|(collective, _)| collective.members.last().is_none_or(|last| last.rank != rank))
            {
                Some((collective, miss)) => {
                    collective.members.push(member);
                    collective.shortest = collective.shortest.min(part.time.len());
                    // Clocks drift.
                    offset += (miss / 2).clamp(-participant.slack, participant.slack);
                }
                None => {
                    let (end, shortest) = (part.time.end + offset, part.time.len());
                    unmatched.push((part.class, Collective { end, shortest, members: vec![member] }));
                }
            }
        }
        unmatched
    }
}

/// For each class and stream: how many of its parts pass `test`, and how many it has.
fn tally(parts: &[Part], test: impl Fn(&Part) -> bool) -> FxHashMap<(u64, u32), (usize, usize)> {
    let mut streams: FxHashMap<(u64, u32), (usize, usize)> = FxHashMap::default();
    for part in parts {
        let (hits, all) = streams.entry((part.class, part.stream)).or_default();
        (*hits, *all) = (*hits + usize::from(test(part)), *all + 1);
    }
    streams
}

/// The indices of the parts on the stream that has fewest: it may be the only group shared with the pool.
fn rarest_stream(parts: &[Part]) -> Vec<usize> {
    let mut streams: FxHashMap<(u64, u32), Vec<usize>> = FxHashMap::default();
    for (index, part) in parts.iter().enumerate() {
        streams.entry((part.class, part.stream)).or_default().push(index);
    }
    let enough = streams.into_values().filter(|indices| indices.len() >= MIN_MATCHES_FOR_AN_OFFSET);
    enough.min_by_key(|indices| (indices.len(), indices[0])).unwrap_or_default()
}
