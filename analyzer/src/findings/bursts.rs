//! The stretches in which the host only dispatches work to the device.

use super::member::total;
use crate::rank::Capture;
use crate::track::Track;
use stepscope_traces::{FrameKind, Interval, Ns, StackChange, ThreadState};

/// Host time between two launches this close together is the cost of launching.
pub(super) const LONGEST_DISPATCH: Ns = 1_000_000;

/// When the host does nothing but dispatch: launches, and small operators where a profiler shows them.
pub(super) fn bursts<'c>(capture: &'c Capture) -> &'c Track {
    capture.bursts.get_or_init(|| find_bursts(capture))
}

fn find_bursts(capture: &Capture) -> Track {
    let calls =
        capture.ops().iter().copied().filter_map(|op| op.launch).map(|call| capture.timeline.call(call));
    let launches = calls.filter(|call| call.kind.is_launch() && call.time.len() <= LONGEST_DISPATCH);
    let threads = capture
        .host
        .threads(capture.process)
        .filter(|(_, thread)| !thread.stacks_sampled && !thread.calls.is_empty());
    let in_operator = |change: &&StackChange| {
        capture.timeline.stacks.pop(change.stack).is_some_and(|(_, top)| top.kind == FrameKind::Operator)
    };
    let operators = threads.flat_map(|(_, thread)| &thread.stacks).filter(in_operator);
    let operators = operators.map(|change| Interval::new(change.at, change.at));
    let close = Track::bridging(launches.map(|call| call.time).chain(operators), LONGEST_DISPATCH);
    let pieces = close.pieces(capture.timeline.origin.recorded.hull(capture.activity));
    Track::union(
        pieces.filter(|&(time, burst)| burst.is_some() || is_preemption(capture, time)).map(|(time, _)| time),
    )
}

/// Whether two launches are this far apart only because their thread lost its CPU.
fn is_preemption(capture: &Capture, gap: Interval) -> bool {
    let spells = capture.trainer.into_iter().flat_map(|trainer| capture.host.spells(trainer, gap));
    let queued =
        total(spells.filter(|(_, spell)| spell.change.state == ThreadState::Runnable).map(|(time, _)| time));
    queued > 0 && gap.len() - queued <= LONGEST_DISPATCH
}
