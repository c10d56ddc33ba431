//! Steps from the repeating sequence of launches, for jobs that mark none.
//!
//! Each launch becomes a token. `cycles` finds the stretches of tokens that repeat, at every scale; `choice`
//! decides which scale is the step, as layers repeat inside it and logging around it; and `boundaries` decides
//! where in that cycle a step begins. Evaluation, compilation and the initialisation of weights are left out first.

mod boundaries;
mod choice;
mod cycles;
mod launches;
mod runs;
mod setup;

pub(crate) use launches::is_optimizer;

use crate::base::intervals::IntervalMap;
use crate::rank::index::{Host, Inferred};
use cycles::{Cycle, is_near};
use launches::Launches;
use stepscope_traces::Device;

/// What one step launches, in order. With it, all windows of a trace find the same step and begin it alike.
pub(crate) struct Pattern {
    contents: Vec<u64>,
    /// Whether it begins merely where its window did, somewhere in the middle of the capture.
    pub begins_anywhere: bool,
}

impl Pattern {
    /// The flags say whether the capture starts and ends with this window.
    pub fn find(
        host: &Host,
        device: &Device,
        evaluations: &IntervalMap,
        [is_the_start, is_the_end]: [bool; 2],
    ) -> Option<Self> {
        let (launches, cycle) = step_cycle(host, device, evaluations)?;
        let breaks_off = !is_the_end || host.timeline.origin.incomplete;
        let opener = boundaries::opener(&launches, &cycle, breaks_off);
        let begins_anywhere =
            !is_the_start && boundaries::opener_without_the_start(&launches, &cycle, breaks_off).is_none();
        let typical = &cycle.typical;
        let turn = (opener.min(typical.end)..typical.end).chain(typical.start..opener.min(typical.end));
        Some(Self { contents: turn.map(|index| launches.content(index)).collect(), begins_anywhere })
    }

    pub fn is_like(&self, other: &Self) -> bool {
        is_near(self.contents.len(), other.contents.len())
    }

    /// The steps of a window, if it has this pattern.
    pub fn steps(&self, host: &Host, device: &Device, evaluations: &IntervalMap) -> Option<Inferred> {
        let (launches, cycle) = step_cycle(host, device, evaluations)?;
        is_near(cycle.length(), self.contents.len()).then_some(())?;
        let agreement = |&first: &usize| {
            let own = (first..launches.tokens.len()).map(|index| launches.content(index));
            own.zip(&self.contents).take_while(|(own, usual)| own == *usual).count()
        };
        inferred(&launches, &cycle, (cycle.typical.start + 1..=cycle.typical.end).max_by_key(agreement)?)
    }
}

/// `None` where the launches on `device` do not repeat clearly.
pub(super) fn steps(host: &Host, device: &Device, evaluations: &IntervalMap) -> Option<Inferred> {
    if let Some(outline) = host.outline() {
        return outline.inferred[host.place_of(device)?].clone();
    }
    let (launches, cycle) = step_cycle(host, device, evaluations)?;
    inferred(&launches, &cycle, boundaries::opener(&launches, &cycle, host.timeline.origin.incomplete))
}

fn step_cycle<'a>(
    host: &'a Host,
    device: &'a Device,
    evaluations: &IntervalMap,
) -> Option<(Launches<'a>, Cycle)> {
    let timeline = host.timeline;
    let launches =
        Launches::of(timeline, device, host.kinds, setup::finder(host, device.process, evaluations));
    let cycles = cycles::find(&launches.tokens, || launches.seams());
    let cycle = choice::step_cycle(timeline, device, &launches, cycles)?;
    Some((launches, cycle))
}

fn inferred(launches: &Launches, cycle: &Cycle, opener: usize) -> Option<Inferred> {
    let times = boundaries::steps(launches, cycle, opener);
    (times.len() >= 2).then_some(Inferred { times, in_device_time: !launches.by_call })
}
