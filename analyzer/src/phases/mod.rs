//! Decides which of the host's time is outside the steps.

use crate::host::Host;
use crate::track::Track;
use crate::worker::Worker;
use stepscope_traces::{Interval, Ns, SpanKind};

/// Where two overlap, the later kind wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum BreakKind {
    Eval,
    Checkpoint,
    Pause,
}

/// One whole evaluation, one whole checkpoint, or one pause.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Break {
    pub kind: BreakKind,
    pub time: Interval,
}

/// In host time, sorted and disjoint. `step_ends` are the sorted host times at which steps end.
pub(crate) fn breaks(host: &Host, worker: &Worker, _step_ends: &[Ns]) -> Vec<Break> {
    let spans = worker.trainer.map_or(&[][..], |trainer| &host.timeline.thread(trainer).spans);
    let layers = spans.iter().filter_map(|span| match span.kind {
        SpanKind::Eval => Some((span.time, BreakKind::Eval)),
        SpanKind::Checkpoint => Some((span.time, BreakKind::Checkpoint)),
        _ => None,
    });
    let track = Track::topmost(layers.collect(), |&kind| kind);
    track.times().filter_map(|time| Some(Break { kind: track.at(time.start)?, time })).collect()
}
