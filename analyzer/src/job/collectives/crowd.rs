//! Stragglers that hide behind each other.
//!
//! Two ranks that take turns at being last wait for each other, and a rank that is always second to last is never
//! waited for at all, so blame finds neither. But ranks in lock step all take the same time, which is their own
//! time plus their waiting. A rank that waits far less than the median rank is slower by the difference.

use super::wait_blame::{Account, GLARING_SHARE};
use stepscope_traces::Ns;

/// With fewer ranks, the median one is no more usual than another.
const FEWEST_RANKS: usize = 3;
/// It must explain this much of what the median rank waits. Where all are late by turns, none does.
const PART_OF_THE_WAITING: f64 = 0.25;
/// It must stand this many median deviations apart.
const DEVIATIONS: f64 = 4.0;
/// A rank that was seen in fewer of the collectives than this waits less for that reason alone.
const LEAST_ATTENDANCE: f64 = 0.9;

/// For each rank that is a straggler by this rule, how much longer the median rank waited.
pub(super) fn lateness(accounts: &[&Account]) -> Vec<Option<Ns>> {
    let per_ns = |amount: f64, account: &Account| amount / account.wall_ns.max(1) as f64;
    let attending = || accounts.iter().filter(|account| account.attended > 0);
    let shares = sorted(attending().map(|account| per_ns(account.stalled_ns, account)));
    let rates = sorted(attending().map(|account| per_ns(account.attended as f64, account)));
    if shares.len() < FEWEST_RANKS {
        return vec![None; accounts.len()];
    }
    // Of two middle values, those that leave room for half of the ranks to be stragglers.
    let (usual, usual_rate) = (shares[shares.len() / 2], rates[rates.len() / 2]);
    let deviation = sorted(shares.iter().map(|share| (share - usual).abs()))[(shares.len() - 1) / 2];
    let least = GLARING_SHARE.max(PART_OF_THE_WAITING * usual).max(DEVIATIONS * deviation);
    let late = |account: &&Account| {
        let less = usual - per_ns(account.stalled_ns, account);
        let is_comparable = per_ns(account.attended as f64, account) >= LEAST_ATTENDANCE * usual_rate;
        let late_ns = less * account.wall_ns as f64;
        (is_comparable && less >= least && late_ns >= account.least_sure_ns()).then_some(late_ns as Ns)
    };
    accounts.iter().map(late).collect()
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}
