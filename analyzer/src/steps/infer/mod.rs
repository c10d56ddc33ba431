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

pub(super) use launches::is_optimizer;

use crate::host::Host;
use crate::track::Track;
use launches::Launches;
use stepscope_traces::Device;
use stepscope_traces::Interval;

pub(super) struct Inferred {
    /// Sorted and disjoint.
    pub times: Vec<Interval>,
    /// Whether they are the times at which the work ran, since its launches were not seen.
    pub in_device_time: bool,
}

/// `None` where the launches on `device` do not repeat clearly.
pub(super) fn steps(host: &Host, device: &Device, evaluations: &Track) -> Option<Inferred> {
    let timeline = host.timeline;
    let launches =
        Launches::of(timeline, device, &host.kinds, setup::finder(host, device.process, evaluations));
    let cycle =
        choice::step_cycle(timeline, device, &launches, cycles::find(&launches.tokens, || launches.seams()))?;
    let times = boundaries::steps(&launches, &cycle, timeline.origin.incomplete);
    (times.len() >= 2).then_some(Inferred { times, in_device_time: !launches.by_call })
}
