//! When a cause on the host keeps the device waiting: inside each step, and outside the steps.

use super::bursts::bursts;
use super::member::{Member, total, waits};
use crate::owners::{Cause, Usage, Wait, accumulate};
use crate::rank::Capture;
use crate::report::stalls::Stalls;
use crate::track::Track;
use stepscope_traces::{Interval, Ns};

/// When the device waits for `cause`. The cost of launching is another finding's.
pub(super) fn stalls(capture: &Capture, cause: Cause) -> Vec<Interval> {
    match cause {
        Cause::HostCpu => between_bursts(capture, |wait| wait.cause == cause),
        _ => waits(capture, move |wait| wait.cause == cause).collect(),
    }
}

/// The waits that `wanted` accepts, while the host is not busy launching.
pub(super) fn between_bursts(capture: &Capture, wanted: impl Fn(&Wait) -> bool) -> Vec<Interval> {
    let pieces = bursts(capture).pieces(Interval::new(Ns::MIN, Ns::MAX));
    let between = pieces.filter(|(_, burst)| burst.is_none()).map(|(time, _)| time);
    between
        .flat_map(|time| capture.attribution.segments.within(time))
        .filter(|segment| matches!(&segment.usage, Usage::Waiting(wait) if wanted(wait)))
        .map(|segment| segment.time)
        .collect()
}

/// How much of `times` is in each of the rank's steady steps; if it has none, their total alone.
pub(super) fn by_step(member: &Member, times: impl Fn(&Capture) -> Vec<Interval>) -> Vec<Ns> {
    let mut sums = vec![0; member.report.summary.steps.max(1) as usize];
    for (capture, parts) in member.parts() {
        let times = Track::union(times(capture));
        parts.into_iter().for_each(|(step, part)| accumulate(&mut sums[step], times.covered(part)));
    }
    sums
}

/// Where in the code, and on what, the device waits during those of `times` that are in the measured time.
pub(super) fn places_of(member: &Member, times: impl Fn(&Capture) -> Vec<Interval>) -> Stalls {
    let mut measured = member.rank.measured(None);
    for (capture, steps) in &mut measured {
        let times = Track::union(times(capture));
        *steps = steps.iter().flat_map(|&step| times.within(step)).map(|(time, ())| time).collect();
    }
    Stalls::new(&measured)
}

/// Stalls in time that the summary leaves out, and that no evaluation, checkpoint or pause accounts for.
pub(super) struct Outside<'j, 'a> {
    stalls: Vec<(&'j Capture<'a>, Vec<Interval>)>,
    pub time: Ns,
    /// How many of the gaps have a real part of it.
    pub gaps: usize,
    /// Of the measured time and the gaps together.
    pub share: f64,
}

impl<'j, 'a> Outside<'j, 'a> {
    /// `None` unless they take `least` of the time.
    pub fn of(
        member: &Member<'j, 'a>,
        least: f64,
        times: impl Fn(&Capture) -> Vec<Interval>,
    ) -> Option<Self> {
        let all = member.gaps();
        let outside = total(all.iter().flat_map(|(_, gaps)| gaps).copied());
        let share =
            |time: Ns| time as f64 / member.report.summary.wall_ns.saturating_add(outside).max(1) as f64;
        (share(outside) >= least).then_some(())?;
        let (mut stalls, mut by_gap) = (Vec::new(), Vec::new());
        for (capture, gaps) in all {
            let times = Track::union(times(capture));
            by_gap.extend(gaps.iter().map(|&gap| times.covered(gap)));
            stalls.push((capture, gaps.iter().flat_map(|&gap| times.within(gap)).map(|it| it.0).collect()));
        }
        let time = by_gap.iter().copied().fold(0, Ns::saturating_add);
        (share(time) >= least).then(|| Self { stalls, time, gaps: affected(&by_gap), share: share(time) })
    }

    pub fn places(&self) -> Stalls {
        Stalls::new(&self.stalls)
    }
}

/// How many of `times` are at least a quarter of their mean.
pub(super) fn affected(times: &[Ns]) -> usize {
    let least = times.iter().copied().fold(0, Ns::saturating_add) / (4 * times.len() as Ns).max(1);
    times.iter().filter(|&&time| time >= least.max(1)).count()
}
