//! The cycles in a sequence, at every scale. A cycle runs from one occurrence of an anchor, a short run of
//! launches, to the next.

use super::launches::Token;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::ops::Range;

/// A step in which every kernel occurs twice still has some run that occurs once.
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

pub(super) struct Cycle {
    /// Where the anchor occurs.
    pub anchors: Vec<usize>,
    /// The stretches between anchors that are like `typical`; at least two.
    pub turns: Vec<Range<usize>>,
    pub typical: Range<usize>,
    pub bag: Bag,
}

impl Cycle {
    pub fn length(&self) -> usize {
        self.typical.len()
    }

    /// Whether `stretch` is a turn of this cycle, give or take a few launches.
    pub fn is_like(&self, stretch: &[Token]) -> bool {
        let longer = stretch.len().max(self.length());
        is_near(stretch.len(), self.length())
            && longer - Bag::of(stretch).shared_with(&self.bag) <= allowance(self.length())
    }

    /// How many launches the turns explain, counting the one that the two ends make up.
    pub fn explained(&self) -> usize {
        self.turns.iter().map(Range::len).sum::<usize>() + self.length()
    }

    /// A few turns from all over.
    pub fn samples(&self) -> impl Iterator<Item = Range<usize>> {
        spread(&self.turns).cloned()
    }

    /// Whether `test` holds for nearly all of the sampled turns.
    pub fn usually(&self, test: impl Fn(Range<usize>) -> bool) -> bool {
        self.samples().filter(|turn| test(turn.clone())).count() * 4 >= self.samples().count() * 3
    }

    fn from_anchors(tokens: &[Token], anchors: Vec<usize>, length: usize) -> Option<Self> {
        let stretches: Vec<Range<usize>> = anchors
            .windows(2)
            .map(|pair| pair[0]..pair[1])
            .filter(|stretch| is_near(stretch.len(), length))
            .collect();
        let bags: Vec<(&Range<usize>, Bag)> =
            spread(&stretches).map(|stretch| (stretch, Bag::of(&tokens[stretch.clone()]))).collect();
        let unlikeness = |(stretch, bag): &&(&Range<usize>, Bag)| -> usize {
            bags.iter()
                .map(|(other, its_bag)| stretch.len() + other.len() - 2 * bag.shared_with(its_bag))
                .sum()
        };
        let (typical, bag) = bags.iter().min_by_key(unlikeness)?;
        let mut cycle = Self { anchors, turns: Vec::new(), typical: (*typical).clone(), bag: bag.clone() };
        cycle.turns =
            stretches.iter().filter(|&stretch| cycle.is_like(&tokens[stretch.clone()])).cloned().collect();
        let is_convincing = is_convincing(cycle.turns.len(), cycle.anchors.len(), length, tokens.len());
        (is_convincing && cycle.keeps_its_order(tokens)).then_some(cycle)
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
pub(super) fn find(tokens: &[Token], seams: [Vec<usize>; 2]) -> Vec<Cycle> {
    // By scale: the anchors with the most even stretches, with the usual length of those.
    let mut best: BTreeMap<u32, Vec<(usize, usize, Vec<usize>)>> = BTreeMap::new();
    let seams = seams.into_iter().filter(|anchors| anchors.len() >= 3);
    for anchors in ANCHOR_LENGTHS.into_iter().flat_map(|run| occurrences(tokens, run)).chain(seams) {
        let mut lengths: Vec<usize> = anchors.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let middle = (lengths.len() - 1) / 2;
        let length = *lengths.select_nth_unstable(middle).1;
        let even = lengths.iter().filter(|&&other| is_near(other, length)).count();
        if is_convincing(even, anchors.len(), length, tokens.len()) {
            let rivals = best.entry(((length as f64).log2() * 4.0) as u32).or_default();
            rivals.insert(rivals.partition_point(|rival| rival.0 >= even), (even, length, anchors));
            rivals.truncate(ANCHORS_A_SCALE);
        }
    }
    let anchors = best.into_values().flatten();
    let mut cycles: Vec<Cycle> =
        anchors.filter_map(|(_, length, anchors)| Cycle::from_anchors(tokens, anchors, length)).collect();
    cycles.sort_by_key(Cycle::length);
    cycles.dedup_by(|next, kept| {
        let is_same = is_near(next.length(), kept.length());
        if is_same && next.turns.len() > kept.turns.len() {
            std::mem::swap(next, kept);
        }
        is_same
    });
    cycles
}

/// Where each run of `run` tokens occurs, for those that occur at least three times, in order of appearance.
fn occurrences(tokens: &[Token], run: usize) -> Vec<Vec<usize>> {
    let mut runs: Vec<(u64, usize)> =
        tokens.windows(run).map(|run| FxBuildHasher.hash_one(run)).zip(0..).collect();
    runs.sort_unstable();
    let repeated = runs.chunk_by(|one, next| one.0 == next.0).filter(|same| same.len() >= 3);
    let mut places: Vec<Vec<usize>> = repeated.map(|same| same.iter().map(|&(_, at)| at).collect()).collect();
    places.sort_unstable_by_key(|places| places[0]);
    places
}
