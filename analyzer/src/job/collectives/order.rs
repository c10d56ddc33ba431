//! Matches waits on the host by their order, where a scheduler has scattered their ends too far to go by those.
//!
//! The ranks of a group make the same collectives in the same order. Those of another job or group, or under a
//! wall clock that is out, would not also end near each other time after time.

use super::parts::{HOST_SLACK, Participant};
use super::pool::{Anchor, Landing, Pool};
use crate::base::intervals::median;
use stepscope_traces::{Ns, Timestamp};

const FEWEST_PAIRS: usize = 3;

pub(super) struct Pairing {
    pub landings: Vec<Landing>,
    pub hits: usize,
    /// Whether both ranks have equally many.
    pub is_even: bool,
    /// How far apart the ends of a pair may be.
    pub near: Ns,
}

/// Pairs the parts with the collectives of the rank `first`, from the start or, if records are missing there,
/// from the end. `None` unless, under `offset`, half of the pairs end near each other and the rest do not wander.
pub(super) fn pair(pool: &Pool, first: usize, participant: &Participant, offset: Ns) -> Option<Pairing> {
    let parts = &participant.parts;
    let class = parts.first()?.class;
    (participant.slack == HOST_SLACK && parts.iter().all(|part| part.class == class)).then_some(())?;
    let theirs = pool.of_class(class).iter().enumerate().filter(|(_, it)| it.members[0].rank == first);
    let (places, ends): (Vec<usize>, Vec<Timestamp>) = theirs.map(|(place, it)| (place, it.end)).unzip();
    let pairs = Some(ends.len().min(parts.len())).filter(|&pairs| pairs >= FEWEST_PAIRS)?;
    let near = HOST_SLACK.max(usual_gap(&ends) / 4);
    let paired = |index: usize, shift: isize| {
        let at = index.checked_add_signed(shift)?;
        Some((*places.get(at)?, ends[at] - (parts[index].time.end + offset)))
    };
    let fit = |shift| {
        let misses: Vec<Ns> = (0..parts.len()).filter_map(|index| Some(paired(index, shift)?.1)).collect();
        let hits = misses.iter().filter(|miss| miss.abs() <= near).count();
        (hits * 2 >= pairs && !wanders(&misses)).then_some((hits, shift))
    };
    let (hits, shift) = [ends.len() as isize - parts.len() as isize, 0].into_iter().filter_map(fit).max()?;
    let hit = |part| paired(part, shift).filter(|(_, miss)| miss.abs() <= near);
    let landing = |part| Landing { anchor: Anchor { part, offset }, hit: hit(part) };
    Some(Pairing {
        landings: (0..parts.len()).map(landing).collect(),
        hits,
        is_even: ends.len() == parts.len(),
        near,
    })
}

/// Ranks that meet start afresh each time, so a miss is as far from the last as from any. Between jobs that never
/// meet, the misses add up.
fn wanders(misses: &[Ns]) -> bool {
    let (count, usual) = (misses.len() as f64, median(misses.iter().copied()).unwrap_or(0));
    let spread = misses.iter().map(|miss| miss.abs_diff(usual) as f64).sum::<f64>() / count;
    let change = misses.windows(2).map(|pair| pair[0].abs_diff(pair[1]) as f64).sum::<f64>() / (count - 1.0);
    spread > change.max(HOST_SLACK as f64)
}

/// The mean without the longest tenth, which are pauses such as for checkpoints. There are three ends or more.
fn usual_gap(ends: &[Timestamp]) -> Ns {
    let mut gaps: Vec<Ns> = ends.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort_unstable();
    gaps.truncate(gaps.len() * 9 / 10);
    gaps.iter().sum::<Ns>() / gaps.len() as Ns
}
