//! Finds the offset under which a rank's collectives end with those of the ranks before it, if there is one.
//!
//! Steps repeat, so an offset that is wrong by a whole step fits too. The right one fits more closely.

use super::parts::{HORIZON, Part, Participant};
use super::pool::{Anchor, Pool};
use crate::base::intervals::median;
use rustc_hash::FxHashMap;
use stepscope_traces::Ns;

/// How many parts in a row judge a proposed offset, before the best are tried on all.
const WINDOW: usize = 16;
/// How many collectives are proposed as a part's match, on either side of the same place in the capture and
/// of the same time by the wall clocks.
const REACH_BY_PLACE: usize = 256;
const REACH_BY_TIME: usize = 64;
/// Any one part matches under some offset, and two may by chance.
const FEWEST_HITS: usize = 3;
/// By chance, a part has an evidence of at most one on average, with a deviation of one.
const MORE_THAN_CHANCE: f64 = 1.3;
/// How many deviations more it takes to believe the wall clocks, and the best of many offsets.
const DEVIATIONS_FOR_THE_WALL: f64 = 1.0;
const DEVIATIONS_FOR_A_SEARCH: f64 = 3.0;
/// Another offset must fit this much better to overrule the wall clocks.
const CLEARLY_BETTER: f64 = 1.1;

/// How a participant's parts fall under one anchor.
pub(super) struct Trial {
    pub anchor: Anchor,
    by_stream: FxHashMap<(u64, u32), Tally>,
    whole: Tally,
}

#[derive(Default)]
struct Tally {
    parts: usize,
    /// Those that have a collective or fall between two.
    tried: usize,
    hits: usize,
    /// Hits within the slack.
    close: usize,
    /// The most collectives of a class that it has.
    offered: usize,
    evidence: f64,
    strongest: f64,
}

/// `None` if no offset fits better than chance.
pub(super) fn best(pool: &Pool, participant: &Participant, by_the_wall: Ns) -> Option<Trial> {
    let wall = Trial::new(pool, participant, Anchor { part: 0, offset: by_the_wall });
    let wall_score =
        wall.score(|tally| tally.score(DEVIATIONS_FOR_THE_WALL).or(tally.has_few_that_agree(&wall.whole)));
    if wall_score.is_some()
        && wall
            .by_stream
            .values()
            .all(|stream| stream.close == stream.parts && stream.parts == stream.offered)
    {
        return Some(wall);
    }
    let scored = |anchor| {
        let trial = Trial::new(pool, participant, anchor);
        let overlaps = |tally: &Tally| tally.hits * 4 >= tally.parts.min(tally.offered);
        Some((trial.score(|tally| tally.score(DEVIATIONS_FOR_A_SEARCH).filter(|_| overlaps(tally)))?, trial))
    };
    let found = proposals(pool, participant, by_the_wall).into_iter().filter_map(scored);
    let found = found.reduce(|best, next| if next.0 > best.0 { next } else { best });
    let overrules = |(score, trial): &(f64, Trial)| {
        let leaves_none_over = trial.whole.hits == trial.whole.parts && wall.whole.hits < trial.whole.hits;
        wall_score.is_none_or(|wall| *score > wall * if leaves_none_over { 1.0 } else { CLEARLY_BETTER })
    };
    found.filter(overrules).map(|(_, trial)| trial).or(wall_score.map(|_| wall))
}

impl Trial {
    pub fn new(pool: &Pool, participant: &Participant, anchor: Anchor) -> Self {
        let mut trial = Self { anchor, by_stream: FxHashMap::default(), whole: Tally::default() };
        for landing in pool.land(participant, anchor, |_, _| true) {
            let part = &participant.parts[landing.anchor.part];
            let miss = landing.hit.map(|(_, miss)| miss);
            let evidence = miss.map_or(0.0, |miss| evidence(pool, participant, part, miss));
            let is_tried = miss.is_some() || pool.spans(part, landing.anchor.offset);
            for tally in [trial.by_stream.entry(part.stream()).or_default(), &mut trial.whole] {
                tally.parts += 1;
                tally.tried += usize::from(is_tried);
                tally.hits += usize::from(miss.is_some());
                tally.close += usize::from(miss.is_some_and(|miss| miss.abs() <= participant.slack));
                tally.offered = tally.offered.max(pool.of_class(part.class).len());
                tally.evidence += evidence;
                tally.strongest = tally.strongest.max(evidence);
            }
        }
        trial
    }

    pub fn hits(&self) -> usize {
        self.whole.hits
    }

    /// Whether its ends agree more closely than by chance.
    pub fn is_credible(&self) -> bool {
        self.score(|tally| tally.score(DEVIATIONS_FOR_THE_WALL)).is_some()
    }

    /// A stream that often hits nothing belongs to a group that is new to the pool, and hits by chance.
    pub fn knows_group_of(&self, part: &Part) -> bool {
        self.by_stream.get(&part.stream()).is_some_and(|tally| (tally.tried - tally.hits) * 10 <= tally.parts)
    }

    /// The sum over its streams, each of which counts alike, or that of all together. A stream that has none
    /// may belong to a group that is not in the pool yet.
    fn score(&self, of: impl Fn(&Tally) -> Option<f64>) -> Option<f64> {
        let streams = self.by_stream.values().filter_map(&of).reduce(|sum, score| sum + score);
        streams.into_iter().chain(of(&self.whole)).reduce(f64::max)
    }
}

impl Tally {
    /// The mean evidence beyond doubt, if there is enough. The closest hit may be the one that gave the offset.
    fn score(&self, deviations: f64) -> Option<f64> {
        let (evidence, count) = (self.evidence - self.strongest, self.tried.saturating_sub(1) as f64);
        let is_credible =
            self.hits >= FEWEST_HITS && evidence >= MORE_THAN_CHANCE * count + deviations * count.sqrt();
        is_credible.then(|| (evidence - count.sqrt()) / self.parts as f64)
    }

    /// One or two collectives prove nothing, but need not if the wall clocks say the same.
    fn has_few_that_agree(&self, whole: &Self) -> Option<f64> {
        (self.parts < FEWEST_HITS && self.close >= whole.parts.min(2)).then_some(0.0)
    }
}

/// The negative logarithm of the chance that a part ends this near to a collective of its class.
fn evidence(pool: &Pool, participant: &Participant, part: &Part, miss: Ns) -> f64 {
    let (collectives, parts) = (pool.of_class(part.class), &participant.parts);
    let theirs = collectives[collectives.len() - 1].end - collectives[0].end;
    let own = parts[parts.len() - 1].time.end - parts[0].time.start;
    let gap = theirs.max(own) as f64 / collectives.len() as f64;
    (gap / (2.0 * (miss.abs() + participant.precision()) as f64)).ln().max(0.0)
}

/// For each of a few parts, the offset under which its neighbours fit best. A second opinion that agrees will do.
fn proposals(pool: &Pool, participant: &Participant, by_the_wall: Ns) -> Vec<Anchor> {
    let parts = &participant.parts;
    let mut streams = FxHashMap::<_, Vec<usize>>::default();
    parts.iter().enumerate().for_each(|(index, part)| streams.entry(part.stream()).or_default().push(index));
    let all: Vec<usize> = (0..parts.len()).collect();
    let mut by_size: Vec<&Vec<usize>> =
        streams.values().filter(|stream| stream.len() >= FEWEST_HITS).collect();
    by_size.sort_by_key(|stream| (stream.len(), stream[0]));
    // The stream with the fewest parts may be the only group that it shares with the pool.
    let mut probed = vec![*by_size.first().unwrap_or(&&all), *by_size.last().unwrap_or(&&all)];
    probed.dedup();
    let propose = |probe: usize| {
        let peers = Some(&streams[&parts[probe].stream()])
            .filter(|stream| stream.len() >= WINDOW / 2)
            .unwrap_or(&all);
        let first = peers.partition_point(|&index| index < probe).saturating_sub(WINDOW / 2);
        let window: Vec<&Part> = peers[first..].iter().take(WINDOW).map(|&index| &parts[index]).collect();
        let fits =
            offsets_for(pool, parts, probe, by_the_wall).filter_map(|it| fit(pool, participant, &window, it));
        let (_, offset) = fits.reduce(|best, next| if next.0 > best.0 { next } else { best })?;
        Some(Anchor { part: probe, offset })
    };
    let mut anchors: Vec<Anchor> = Vec::new();
    for stream in probed {
        for anchor in [2, 1, 3].into_iter().filter_map(|quarter| propose(stream[stream.len() * quarter / 4]))
        {
            if anchors.iter().any(|known| (known.offset - anchor.offset).abs() <= participant.slack) {
                break;
            }
            anchors.push(anchor);
        }
    }
    anchors
}

/// The evidence of `window` under an offset near `offset`, and that offset. One part's own error is taken out.
fn fit(pool: &Pool, participant: &Participant, window: &[&Part], offset: Ns) -> Option<(f64, Ns)> {
    let hit = |&part| Some((part, pool.hit(part, offset, participant.slack)?.1));
    let hits: Vec<(&Part, Ns)> = window.iter().filter_map(hit).collect();
    (hits.len() >= FEWEST_HITS).then_some(())?;
    let shift = median(hits.iter().map(|&(_, miss)| miss))?;
    let sum = hits.iter().map(|&(part, miss)| evidence(pool, participant, part, miss - shift)).sum();
    Some((sum, offset + shift))
}

/// The offsets that would match `parts[probe]` to a collective, the likeliest first.
fn offsets_for(pool: &Pool, parts: &[Part], probe: usize, by_the_wall: Ns) -> impl Iterator<Item = Ns> {
    let (collectives, end) = (pool.of_class(parts[probe].class), parts[probe].time.end);
    let by_place = probe * collectives.len() / parts.len();
    let by_time = collectives.partition_point(|collective| collective.end < end + by_the_wall);
    let around = |middle: usize, reach: usize| {
        (0..reach)
            .flat_map(move |distance| [middle.checked_add(distance), middle.checked_sub(distance + 1)])
            .flatten()
    };
    let further =
        around(by_time, REACH_BY_TIME).filter(move |index| index.abs_diff(by_place) >= REACH_BY_PLACE);
    (around(by_place, REACH_BY_PLACE).chain(further))
        .filter_map(move |index| Some(collectives.get(index)?.end - end))
        .filter(|offset| offset.abs() <= 2 * HORIZON)
}
