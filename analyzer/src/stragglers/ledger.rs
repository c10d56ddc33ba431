//! Who waited for whom, and whether that is more than chance.

use super::CollectiveSplit;
use super::matching::{Collective, Member};
use super::parts::Participant;
use rustc_hash::FxHashSet;
use stepscope_traces::{Interval, Ns};

/// A rank that holds the others up for less than this share of their time is not worth naming.
const NOTABLE_SHARE: f64 = 0.02;
/// One that holds them up for this much is named even if it did so only once.
const GLARING_SHARE: f64 = 0.10;
/// Between the two, its lateness must be this many standard errors from none.
const STANDARD_ERRORS: f64 = 4.0;

#[derive(Default)]
pub(super) struct Account {
    pub split: Option<CollectiveSplit>,
    /// The time that it stalled for others.
    stalled_ns: f64,
    /// The time that others stalled for it, summed over them.
    caused_ns: f64,
    peers: FxHashSet<usize>,
    /// For each step: the time that another rank stalled for it, less the time that it stalled.
    lateness: Vec<f64>,
    /// Collectives on two streams may wait at once; an instant counts once.
    counted_until: Option<Ns>,
}

pub(super) fn accounts(participants: &[Participant], collectives: &[Collective]) -> Vec<Account> {
    let open = |participant: &Participant| Account {
        lateness: vec![0.0; participant.step_count],
        ..Account::default()
    };
    let mut accounts: Vec<Account> = participants.iter().map(open).collect();
    for collective in collectives {
        enter(&mut accounts, participants, &collective.members);
    }
    accounts
}

fn enter(accounts: &mut [Account], participants: &[Participant], members: &[Member]) {
    let part = |member: &Member| participants[member.rank].parts[member.part];
    let Some(last) = members.iter().max_by_key(|member| member.arrival) else { return };
    let mut caused = 0.0;
    for member in members {
        let (own, account) = (part(member), &mut accounts[member.rank]);
        let split = account.split.get_or_insert_default();
        let Some(step) = own.step else { continue };
        // Lengths need no common clock, and arrivals no common end: believe the smaller.
        let waiting = (own.time.len() - part(last).time.len()).min(last.arrival - member.arrival).max(0);
        split.waiting_ns = split.waiting_ns.saturating_add(waiting);
        split.transfer_ns = split.transfer_ns.saturating_add(own.time.len() - waiting);

        let from = account.counted_until.map_or(own.time.start, |until| until.max(own.time.start));
        let wait = Interval::new(from, own.time.start + waiting);
        let stalled = participants[member.rank].stalled_in(wait) as f64;
        account.counted_until = account.counted_until.max(Some(wait.end).filter(|_| !wait.is_empty()));
        account.stalled_ns += stalled;
        account.lateness[step] -= stalled;
        caused += stalled;
    }
    let account = &mut accounts[last.rank];
    account.caused_ns += caused;
    account.peers.extend(members.iter().map(|member| member.rank).filter(|&rank| rank != last.rank));
    if let Some(step) = part(last).step {
        account.lateness[step] += caused / (members.len() - 1) as f64;
    }
}

impl Account {
    /// The time that one of its peers stalled for it, if it is a straggler. In a healthy job each rank waits
    /// about as much as it is waited for, and so does one that only passes on another's lateness.
    pub fn straggling_ns(&self, wall_ns: Ns) -> Option<Ns> {
        let cost = self.caused_ns / self.peers.len().max(1) as f64;
        let share = (cost - self.stalled_ns) / wall_ns.max(1) as f64;
        let stands_out = share >= GLARING_SHARE || (share >= NOTABLE_SHARE && self.is_steadily_late());
        (stands_out && self.stalled_ns * 2.0 <= cost).then_some(cost as Ns)
    }

    fn is_steadily_late(&self) -> bool {
        let count = self.lateness.len() as f64;
        let mean = self.lateness.iter().sum::<f64>() / count;
        let variance = self.lateness.iter().map(|step| (step - mean).powi(2)).sum::<f64>() / (count - 1.0);
        count >= 3.0 && mean >= STANDARD_ERRORS * (variance / count).sqrt()
    }
}
