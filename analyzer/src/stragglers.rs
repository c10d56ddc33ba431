//! Collectives matched across ranks: who waits for whom.

mod alignment;
mod breaks;
mod clocks;
mod crowd;
mod ledger;
mod matching;
mod order;
mod parts;
mod pool;

pub(crate) use clocks::{Clock, CommonClock};

use crate::merge::{Attempt, RankSet, attempts};
use crate::owners::accumulate;
use crate::rank::Rank;
use parts::Participant;
use std::cmp::Reverse;
use stepscope_traces::{Interval, Ns};

#[derive(Debug, Default)]
pub(crate) struct Comparison {
    /// Worst first; empty for a healthy job.
    pub stragglers: Vec<Straggler>,
    /// In the order of the ranks; missing or `None` where a rank's collectives match no other's.
    pub splits: Vec<Option<CollectiveSplit>>,
    /// Those in which several ranks were seen.
    pub collectives: Vec<Vec<Attendance>>,
    pub clocks: Vec<Clock>,
    /// The ranks whose collectives, in some attempt, match no other's.
    unmatched: Vec<u32>,
}

/// One rank's part in a collective.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attendance {
    /// Its place among the ranks.
    pub rank: usize,
    /// On its capture's clock.
    pub time: Interval,
    /// Before the last rank arrived.
    pub waiting: Ns,
}

#[derive(Debug, Clone)]
pub(crate) struct Straggler {
    /// Its `Rank::number`.
    pub rank: u32,
    /// The time that another rank, on average, waited for it over all the steps that are not warm-up.
    pub cost_ns: Ns,
    /// Where it ran while it straggled.
    pub hosts: Vec<String>,
}

/// The time in a rank's matched collectives, hidden under compute or not, over all the steps that are
/// not warm-up (or the whole capture, if it has no steps).
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct CollectiveSplit {
    pub transfer_ns: Ns,
    /// Before the last rank arrived.
    pub waiting_ns: Ns,
    /// The part of that in which it had no compute to run.
    pub stalled_ns: Ns,
}

/// Like [`compare`], once a rank that waits out another's checkpoint, evaluation or pause has that break too.
pub(crate) fn share_breaks_and_compare(ranks: &mut [Rank]) -> Comparison {
    let comparison = compare(ranks);
    if breaks::share(ranks, &comparison.collectives) { compare(ranks) } else { comparison }
}

pub(crate) fn compare(ranks: &[Rank]) -> Comparison {
    if ranks.len() < 2 {
        return Comparison::default();
    }
    let mut comparison = Comparison { splits: vec![None; ranks.len()], ..Comparison::default() };
    let mut stragglers = vec![None; ranks.len()];
    for (index, attempt) in attempts(ranks).iter().enumerate() {
        comparison.add(ranks, index, attempt, &mut stragglers);
    }
    comparison.stragglers = stragglers.into_iter().flatten().collect();
    comparison.stragglers.sort_by_key(|straggler| Reverse(straggler.cost_ns));
    comparison
}

impl Comparison {
    fn add(&mut self, ranks: &[Rank], index: usize, attempt: &Attempt, stragglers: &mut [Option<Straggler>]) {
        let participants = Participant::all(ranks, attempt);
        let matched = matching::match_parts(&participants);
        self.clocks.extend(clocks::measure(&participants, &matched, index));
        let accounts = ledger::accounts(&participants, &matched);
        let behind_the_crowd = crowd::lateness(&participants, &accounts);
        for ((participant, account), late) in participants.iter().zip(accounts).zip(behind_the_crowd) {
            if let Some(cost) = account.straggling_ns(participant.wall_ns).or(late) {
                let new = Straggler { rank: participant.number, cost_ns: 0, hosts: Vec::new() };
                let straggler = stragglers[participant.place].get_or_insert(new);
                accumulate(&mut straggler.cost_ns, cost);
                straggler
                    .hosts
                    .extend(participant.source.host.clone().filter(|it| !straggler.hosts.contains(it)));
            }
            if let Some(split) = account.split {
                let sum = self.splits[participant.place].get_or_insert_default();
                accumulate(&mut sum.transfer_ns, split.transfer_ns);
                accumulate(&mut sum.waiting_ns, split.waiting_ns);
                accumulate(&mut sum.stalled_ns, account.stalled_ns as Ns);
            } else if !participant.parts.is_empty() {
                self.unmatched.push(participant.number);
            }
        }
        self.collectives
            .extend(matched.into_iter().map(|collective| ledger::attendance(&participants, &collective)));
    }

    pub fn is_partial(&self) -> bool {
        !self.unmatched.is_empty()
    }

    pub fn warning(&self) -> Option<String> {
        let unmatched: RankSet = self.unmatched.iter().copied().collect();
        (!unmatched.is_empty()).then(|| {
            format!(
                "The collectives of {} match no other rank's, so their clocks cannot be aligned and it is unknown \
                 whether there is a straggler. Give traces of the same steps from every rank.",
                unmatched.words()
            )
        })
    }
}
