//! A break that one rank takes alone stops them all.
//!
//! When only rank 0 saves a checkpoint, the others go on until their next collective and wait there. That wait is
//! the checkpoint's, and no part of a step. So if the last rank to arrive has had a break since its previous
//! collective, each rank that has had none is owed that time. Its next stalls become a break of the same kind, until
//! they add up to what it is owed or its step ends: DDP's wait is spread over several buckets.

use super::Participation;
use super::parts::computing;
use crate::base::intervals::IntervalMap;
use crate::rank::phases::Break;
use crate::rank::trace::RankTrace;
use crate::rank::window::{RankDetail, RankWindow};
use rustc_hash::FxHashMap;
use stepscope_traces::{Interval, Ns, Timestamp};

/// Ranks that take a break together begin and end it this far apart.
const SHORTEST: Ns = 10_000_000;

/// A rank's place, and the index of one of its captures.
type Key = (usize, usize);

struct Debt {
    /// The longest of the other rank's breaks.
    cause: Break,
    owed: Ns,
    expires: Timestamp,
    waits: Vec<Interval>,
}

/// For each rank's place and trace, the breaks that it waited out.
pub(super) fn shared(
    ranks: &[RankDetail],
    collectives: &[Vec<Participation>],
) -> Vec<(usize, usize, Vec<Break>)> {
    let as_breaks = |((place, index), debts): (Key, Vec<Debt>)| {
        let window = &ranks[place].traces[index];
        let computing = IntervalMap::union(computing(window));
        (place, window.place, debts.iter().flat_map(|debt| debt.as_breaks(window, &computing)).collect())
    };
    debts(ranks, collectives).into_iter().map(as_breaks).collect()
}

fn debts(ranks: &[RankDetail], collectives: &[Vec<Participation>]) -> FxHashMap<Key, Vec<Debt>> {
    let (mut debts, mut arrivals) =
        (FxHashMap::<Key, Vec<Debt>>::default(), FxHashMap::<Key, Timestamp>::default());
    for members in collectives {
        let arrive = |member: &Participation| {
            let traces = &ranks[member.rank].traces;
            let index = traces.iter().position(|trace| trace.extent.contains(member.time.end - 1))?;
            let previous = arrivals
                .entry((member.rank, index))
                .or_insert(traces[index].earlier_step_end.unwrap_or(member.time.start));
            let since = Interval::new(*previous, member.time.start.max(*previous));
            *previous = since.end;
            Some((*member, index, longest_and_total(&traces[index], since)))
        };
        let arrived: Vec<_> = members.iter().filter_map(arrive).collect();
        let of_the_last =
            arrived.iter().find(|(member, ..)| member.waiting == 0).and_then(|&(.., taken)| taken);
        for (member, index, taken) in arrived.into_iter().filter(|(member, ..)| member.waiting > 0) {
            let (key, start) = ((member.rank, index), member.time.start);
            let RankWindow { trace: RankTrace { steps, .. }, core, .. } = &ranks[member.rank].traces[index];
            let step = steps.get(steps.partition_point(|step| step.time.end <= start));
            let step = step.filter(|_| core.contains(member.time.end - 1));
            let open = debts.get_mut(&key).and_then(|all| all.last_mut()).filter(|debt| start < debt.expires);
            let wait = Interval::new(start, start + member.waiting);
            match (open, of_the_last.filter(|&(_, owed)| owed >= SHORTEST && taken.is_none()), step) {
                (Some(debt), more, _) => {
                    debt.owed = debt.owed.saturating_add(more.map_or(0, |(_, owed)| owed));
                    debt.waits.push(wait);
                }
                (None, Some((cause, owed)), Some(step)) => {
                    debts.entry(key).or_default().push(Debt {
                        cause,
                        owed,
                        expires: step.time.end,
                        waits: vec![wait],
                    });
                }
                _ => {}
            }
        }
    }
    debts
}

/// Of the capture's breaks, as far as they lie in `time`.
fn longest_and_total(window: &RankWindow, time: Interval) -> Option<(Break, Ns)> {
    let later = &window.breaks[window.breaks.partition_point(|each| each.time.end <= time.start)..];
    let inside = later.iter().map_while(|each| Some((*each, each.time.intersection(time)?.len())));
    let (longest, _) = inside.clone().max_by_key(|&(_, length)| length)?;
    Some((longest, inside.map(|(_, length)| length).sum()))
}

impl Debt {
    fn as_breaks(&self, window: &RankWindow, computing: &IntervalMap) -> Vec<Break> {
        let waits = IntervalMap::union(self.waits.iter().copied());
        let waits = waits.times().map(|wait| Interval::new(wait.start, wait.end.min(self.expires)));
        let stalls = waits.flat_map(|wait| computing.pieces(wait)).filter(|(_, compute)| compute.is_none());
        let mut left = self.owed;
        let paid = stalls.flat_map(|(stall, _)| window.without_breaks(stall)).map_while(|stall| {
            let length = stall.len().min(left);
            left -= length;
            (length > 0).then(|| Interval::new(stall.start, stall.start + length))
        });
        // Until it has nothing else to do, a rank only pauses between kernels.
        // This rank's own host does none of that work.
        let waiting =
            |time: Interval| Break { time, on_host: Interval::new(time.start, time.start), ..self.cause };
        paid.filter(|time| time.len() >= SHORTEST / 10).map(waiting).collect()
    }
}
