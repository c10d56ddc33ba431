//! Collectives matched across ranks: who waits for whom.

mod ledger;
mod matching;
mod parts;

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
    /// Lines for the report's warnings.
    pub warnings: Vec<String>,
    /// Those in which several ranks were seen.
    pub collectives: Vec<Vec<Attendance>>,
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

#[derive(Debug, Clone, Copy)]
pub(crate) struct Straggler {
    /// Its `Rank::number`.
    pub rank: u32,
    /// The time that another rank, on average, waited for it over all the steps that are not warm-up.
    pub cost_ns: Ns,
}

/// The time in a rank's matched collectives, hidden under compute or not, over all the steps that are
/// not warm-up (or the whole capture, if it has no steps).
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct CollectiveSplit {
    pub transfer_ns: Ns,
    /// Before the last rank arrived.
    pub waiting_ns: Ns,
}

pub(crate) fn compare(ranks: &[Rank]) -> Comparison {
    if ranks.len() < 2 {
        return Comparison::default();
    }
    let participants: Vec<Participant> = ranks.iter().map(Participant::of).collect();
    let matched = matching::match_parts(&participants);
    let accounts = ledger::accounts(&participants, &matched);
    let collectives =
        matched.iter().map(|collective| ledger::attendance(&participants, collective)).collect();
    let mut comparison = Comparison { collectives, ..Comparison::default() };
    let mut unmatched = Vec::new();
    for ((rank, participant), account) in ranks.iter().zip(&participants).zip(accounts) {
        let cost = account.straggling_ns(participant.wall_ns);
        comparison.stragglers.extend(cost.map(|cost_ns| Straggler { rank: rank.number, cost_ns }));
        comparison.splits.push(account.split);
        if account.split.is_none() && !participant.parts.is_empty() {
            unmatched.push(rank.number);
        }
    }
    comparison.stragglers.sort_by_key(|straggler| Reverse(straggler.cost_ns));
    comparison.warnings.extend(unmatched_warning(&unmatched));
    comparison
}

fn unmatched_warning(ranks: &[u32]) -> Option<String> {
    let whose = match ranks {
        [] => return None,
        [only] => format!("rank {only}"),
        [first, others @ ..] => format!("rank {first} and {} more", others.len()),
    };
    Some(format!(
        "The collectives of {whose} match no other rank's, so a straggler there would go unnamed. Give traces \
         of the same steps from every rank."
    ))
}
