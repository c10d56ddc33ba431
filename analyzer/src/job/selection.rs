//! Narrows a job's ranks to the part that was asked for. Steps keep their indices.

use super::merge::RankSet;
use crate::base::intervals::hull;
use crate::base::text::duration;
use crate::rank::trace::{Rank, RankTrace};
use crate::{Error, Options, Part};
use stepscope_traces::{Interval, Ns, Timestamp};

/// `end` is that of the job, on the wall clock.
pub(crate) fn select(ranks: &mut Vec<Rank>, options: &Options, end: Timestamp) -> Result<(), Error> {
    let is_chosen = |rank: &Rank| options.rank.is_none_or(|wanted| rank.number == wanted);
    if let Some(wanted) = options.rank.filter(|_| !ranks.iter().any(is_chosen)) {
        let present: RankSet = ranks.iter().map(|rank| rank.number).collect();
        return Err(Error::NoSuchRank {
            wanted,
            present: if ranks.is_empty() { "no work".into() } else { present.words() },
        });
    }
    if options.part == Part::Whole {
        return Ok(());
    }
    let count =
        ranks.iter().filter(|rank| is_chosen(rank)).map(|rank| rank.steps().count()).max().unwrap_or(0);
    for rank in ranks.iter_mut() {
        rank.traces.retain_mut(|trace| narrow(trace, &options.part, end));
        if options.counts_warmup || rank.steps().all(|(.., step)| step.warmup) {
            rank.traces.iter_mut().flat_map(|trace| &mut trace.steps).for_each(|step| step.warmup = false);
        }
    }
    ranks.retain(|rank| !rank.traces.is_empty());
    match &options.part {
        Part::Steps(_) if count == 0 => Err(Error::NoSteps),
        Part::Steps(wanted) if !ranks.iter().any(is_chosen) => {
            Err(Error::NoSuchSteps { first: wanted.start, count })
        }
        &Part::Last(time) if !ranks.iter().any(is_chosen) => {
            Err(Error::NoRecentSteps(if time > 0 { duration(time) } else { "0 s".into() }))
        }
        _ => Ok(()),
    }
}

/// Says whether anything is left of it.
fn narrow(trace: &mut RankTrace, part: &Part, end: Timestamp) -> bool {
    let from = |length: Ns| {
        let start =
            end.saturating_sub(length).saturating_sub(trace.timeline.origin.epoch_offset.unwrap_or(0));
        start.clamped()
    };
    let count = trace.steps.len();
    let (chosen, last_part) = match part {
        Part::Whole => return true,
        Part::Steps(wanted) => {
            let place = |index: usize| index.saturating_sub(trace.first_index).min(count);
            (place(wanted.start)..place(wanted.end.max(wanted.start)), None)
        }
        &Part::Last(length) => {
            (trace.steps.partition_point(|step| step.time.end <= from(length))..count, Some(from(length)))
        }
    };
    trace.first_index += chosen.start;
    trace.steps = trace.steps[chosen].to_vec();
    let stepping = hull(trace.steps.iter().map(|step| step.time));
    let time = match (stepping, last_part) {
        (Some(steps), None) => steps,
        (None, Some(_)) if trace.rank_has_steps => return false,
        (steps, Some(start)) => {
            let end = trace.recorded.end.max(trace.extent.end);
            Interval::new(
                steps
                    .map_or(start, |it| it.start.min(start))
                    .max(trace.recorded.start.min(trace.extent.start)),
                end,
            )
        }
        (None, None) => return false,
    };
    trace.starts_late |= time.start > trace.recorded.start;
    trace.ends_early |= time.end < trace.recorded.end;
    trace.recorded = time;
    trace.activity = trace.activity.intersection(time).unwrap_or(Interval::new(time.start, time.start));
    trace.breaks.retain(|each| each.time.intersection(time).is_some());
    stepping.is_some() || !trace.activity.is_empty()
}
