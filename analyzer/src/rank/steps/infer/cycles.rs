//! The cycles in a sequence, at every scale. A cycle runs from one occurrence of an anchor, a short run of
//! launches, to the next.

use super::launches::Token;
use super::runs::Runs;
use crate::base::parallel;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::ops::Range;

/// A step in which every kernel occurs twice still has some run that occurs once. Each is a power of two.
const ANCHOR_LENGTHS: [usize; 3] = [1, 2, 8];
/// How many anchors are examined for each length of cycle. It keeps the work linear.
const ANCHORS_A_SCALE: usize = 3;
const SAMPLES: usize = 7;

/// How often each token occurs in a stretch.
#[derive(Default, Clone)]
pub(super) struct Bag(pub FxHashMap<Token, usize>);

impl Bag {
    pub fn of(tokens: &[Token]) -> Self {
        let mut bag = Self::default();
        tokens.iter().for_each(|&token| *bag.0.entry(token).or_default() += 1);
        bag
    }

    pub fn count(&self, token: Token) -> usize {
        self.0.get(&token).copied().unwrap_or(0)
    }

    fn shared_with(&self, other: &Self) -> usize {
        self.0.iter().map(|(&token, &count)| count.min(other.count(token))).sum()
    }
}

/// Tells whether a stretch is like a typical one, give or take a few launches.
pub(super) struct Likeness<'t> {
    typical: &'t [Token],
    /// By token, how often it occurs in `typical`.
    counts: Vec<i64>,
}

impl<'t> Likeness<'t> {
    pub fn new(typical: &'t [Token]) -> Self {
        let mut counts = vec![0; typical.iter().max().map_or(0, |&most| most as usize + 1)];
        typical.iter().for_each(|&token| counts[token as usize] += 1);
        Self { typical, counts }
    }

    pub fn holds(&mut self, stretch: &[Token]) -> bool {
        let length = self.typical.len();
        stretch == self.typical
            || is_near(stretch.len(), length)
                && stretch.len().max(length) - self.shared(stretch) <= allowance(length)
    }

    fn shared(&mut self, stretch: &[Token]) -> usize {
        let kinds = self.counts.len();
        let known = stretch.iter().map(|&token| token as usize).filter(|&token| token < kinds);
        let mut shared = 0;
        for token in known.clone() {
            shared += usize::from(self.counts[token] > 0);
            self.counts[token] -= 1;
        }
        known.for_each(|token| self.counts[token] += 1);
        shared
    }
}

pub(super) struct Cycle {
    /// Where the anchor occurs.
    pub anchors: Vec<u32>,
    /// How many stretches between anchors are like `typical`; at least two.
    pub turns: usize,
    /// Where the first of them starts.
    pub first_turn: usize,
    launches_in_turns: usize,
    samples: Vec<Range<usize>>,
    pub typical: Range<usize>,
    pub bag: Bag,
}

impl Cycle {
    pub fn length(&self) -> usize {
        self.typical.len()
    }

    pub fn last_anchor(&self) -> usize {
        self.anchors[self.anchors.len() - 1] as usize
    }

    /// How many launches the turns explain, counting the one that the two ends make up.
    pub fn explained(&self) -> usize {
        self.launches_in_turns + self.length()
    }

    /// A few turns from all over.
    pub fn samples(&self) -> impl Iterator<Item = Range<usize>> {
        self.samples.iter().cloned()
    }

    /// Whether `test` holds for nearly all of the sampled turns.
    pub fn usually(&self, test: impl Fn(Range<usize>) -> bool) -> bool {
        self.samples().filter(|turn| test(turn.clone())).count() * 4 >= self.samples().count() * 3
    }

    fn from_anchors(tokens: &[Token], anchors: Vec<u32>, length: usize) -> Option<Self> {
        let after = |&anchor: &u32| anchors[anchor as usize] as usize..anchors[anchor as usize + 1] as usize;
        // Each by the index of the anchor that opens it.
        let mut turns: Vec<u32> =
            (0..anchors.len() as u32 - 1).filter(|anchor| is_near(after(anchor).len(), length)).collect();
        let bags: Vec<(Range<usize>, Bag)> =
            spread(&turns).map(after).map(|stretch| (stretch.clone(), Bag::of(&tokens[stretch]))).collect();
        let unlikeness = |(stretch, bag): &&(Range<usize>, Bag)| -> usize {
            bags.iter()
                .map(|(other, its_bag)| stretch.len() + other.len() - 2 * bag.shared_with(its_bag))
                .sum()
        };
        let (typical, bag) = bags.iter().min_by_key(unlikeness)?.clone();
        let mut likeness = Likeness::new(&tokens[typical.clone()]);
        turns.retain(|anchor| likeness.holds(&tokens[after(anchor)]));
        is_convincing(turns.len(), anchors.len(), length, tokens.len()).then_some(())?;
        let cycle = Self {
            turns: turns.len(),
            first_turn: after(&turns[0]).start,
            launches_in_turns: turns.iter().map(|anchor| after(anchor).len()).sum(),
            samples: spread(&turns).map(after).collect(),
            anchors,
            typical,
            bag,
        };
        cycle.keeps_its_order(tokens).then_some(cycle)
    }

    /// Long stretches of launches in no order have much the same bag, but share few runs.
    fn keeps_its_order(&self, tokens: &[Token]) -> bool {
        let kinds = self.bag.0.len().max(2);
        let run = ((16 * self.length()).ilog(kinds) as usize + 1).min(self.length());
        let typical: FxHashSet<&[Token]> = tokens[self.typical.clone()].windows(run).collect();
        self.usually(|turn| {
            let runs = tokens[turn].windows(run);
            self.length() < 2 * run
                || runs.clone().filter(|run| typical.contains(run)).count() * 5 >= runs.len() * 2
        })
    }

    /// Each token's median count in a turn.
    pub fn usual_bag(&self, tokens: &[Token]) -> Bag {
        let bags: Vec<Bag> = self.samples().map(|turn| Bag::of(&tokens[turn])).collect();
        let usual = |&token: &Token| {
            let mut counts: Vec<usize> = bags.iter().map(|bag| bag.count(token)).collect();
            (token, *counts.select_nth_unstable(bags.len() / 2).1)
        };
        Bag(bags.iter().flat_map(|bag| bag.0.keys()).map(usual).collect())
    }
}

/// How many launches of a turn may differ.
pub(super) fn allowance(length: usize) -> usize {
    (length / 8).max((length / 3).min(3))
}

pub(super) fn is_near(length: usize, typical: usize) -> bool {
    length.abs_diff(typical) <= allowance(typical)
}

fn spread<T>(items: &[T]) -> impl Iterator<Item = &T> {
    let count = items.len().min(SAMPLES);
    (0..count).map(move |sample| &items[(2 * sample + 1) * items.len() / (2 * count)])
}

/// Most stretches must be turns, and the turns a fair part of everything.
fn is_convincing(turns: usize, anchors: usize, length: usize, launches: usize) -> bool {
    let has_room_for_three = launches * 4 >= length * 11;
    has_room_for_three && turns >= 2 && turns * 5 >= (anchors - 1) * 3 && (turns + 1) * length * 5 >= launches
}

/// The cycles of `tokens`, shortest first. `seams` are further anchors to try.
pub(super) fn find(tokens: &[Token], seams: impl Fn() -> [Vec<u32>; 2] + Sync) -> Vec<Cycle> {
    // By scale: the anchors with the most even stretches, with the usual length of those.
    let mut best: BTreeMap<u32, Vec<(usize, usize, Vec<u32>)>> = BTreeMap::new();
    let mut examine = |anchors: &[u32]| {
        let Some((length, even)) = evenness(anchors) else { return };
        if is_convincing(even, anchors.len(), length, tokens.len()) {
            let rivals = best.entry(((length as f64).log2() * 4.0) as u32).or_default();
            let place = rivals.partition_point(|rival| rival.0 >= even);
            if place < ANCHORS_A_SCALE {
                rivals.truncate(ANCHORS_A_SCALE - 1);
                rivals.insert(place, (even, length, anchors.to_vec()));
            }
        }
    };
    let examine_runs = || {
        let mut runs = Runs::new(tokens);
        for length in ANCHOR_LENGTHS {
            runs.grow_to(length);
            runs.occurrences(&mut examine);
        }
    };
    let ((), seams) = parallel::join(tokens.len(), examine_runs, seams);
    seams.iter().for_each(|anchors| examine(anchors));
    let anchors = best.into_values().flatten();
    let mut cycles: Vec<Cycle> =
        anchors.filter_map(|(_, length, anchors)| Cycle::from_anchors(tokens, anchors, length)).collect();
    cycles.sort_by_key(Cycle::length);
    cycles.dedup_by(|next, kept| {
        let is_same = is_near(next.length(), kept.length());
        if is_same && next.turns > kept.turns {
            std::mem::swap(next, kept);
        }
        is_same
    });
    cycles
}

/// The median length of the stretches between three or more anchors, and how many are about that long.
fn evenness(anchors: &[u32]) -> Option<(usize, usize)> {
    let middle = anchors.len().checked_sub(2).filter(|&inner| inner > 0)? / 2;
    let mut lengths: Vec<u32> = anchors.windows(2).map(|pair| pair[1] - pair[0]).collect();
    let length = *lengths.select_nth_unstable(middle).1 as usize;
    Some((length, lengths.iter().filter(|&&other| is_near(other as usize, length)).count()))
}
