//! The spans of a training loop that say where its steps are.

use crate::base::intervals::{self, IntervalMap};
use crate::rank::index::Host;
use crate::rank::target::RankTarget;
use stepscope_traces::{CallKind, Interval, Span, SpanKind, Timestamp};

/// Each list is sorted by start, and leaves out what happens in an evaluation.
pub(crate) struct Marks<'a> {
    pub fetches: Vec<&'a Span>,
    pub loader_starts: Vec<&'a Span>,
    pub backward: Vec<&'a Span>,
    /// Calls of optimizers and of the gradient scaler that were run.
    pub updates: Vec<&'a Span>,
    /// Those that were only captured into a graph.
    pub captured_updates: Vec<&'a Span>,
    pub graph_launches: Vec<Timestamp>,
    pub evaluations: IntervalMap,
    pub has_optimizer: bool,
}

impl<'a> Marks<'a> {
    pub fn of(host: &Host<'a>, target: &RankTarget) -> Self {
        let of_kinds = |kinds: &[SpanKind]| {
            let mut spans: Vec<&Span> =
                host.spans(target.process).filter(|span| kinds.contains(&span.kind)).collect();
            spans.sort_by_key(|span| span.time.start);
            spans
        };
        let evaluations = IntervalMap::union(of_kinds(&[SpanKind::Eval]).iter().map(|span| span.time));
        let in_training = |mut spans: Vec<&'a Span>| {
            spans.retain(|span| evaluations.at(span.time.start).is_none());
            spans
        };
        let all_updates = of_kinds(&[SpanKind::Optimizer, SpanKind::ScalerUpdate]);
        let updating = IntervalMap::union(all_updates.iter().map(|span| span.time));
        let (mut captured_calls, mut graph_launches) = (Vec::new(), Vec::new());
        for call in host.threads(target.process).flat_map(|(_, thread)| thread.calls.iter().copied()) {
            match call.kind {
                CallKind::Captured => captured_calls.push(call.time),
                CallKind::GraphLaunch if updating.at(call.time.start).is_none() => {
                    graph_launches.push(call.time.start);
                }
                _ => {}
            }
        }
        graph_launches.sort_unstable();
        let capturing = IntervalMap::union(captured_calls);
        let has_optimizer =
            !all_updates.is_empty() || host.has_span(target.process, &[SpanKind::OptimizerInit]);
        // The hook says so itself, since calls are not recorded outside a window.
        let (captured_updates, updates) =
            all_updates.into_iter().partition(|span| span.amount != 0 || capturing.covered(span.time) > 0);
        let fetches = target.trainer.map(|trainer| host.view(trainer).fetches.clone());
        Self {
            fetches: in_training(fetches.unwrap_or_default()),
            loader_starts: in_training(of_kinds(&[SpanKind::LoaderStart])),
            backward: in_training(of_kinds(&[SpanKind::Backward])),
            updates,
            captured_updates,
            graph_launches,
            evaluations,
            has_optimizer,
        }
    }

    /// Whether gradients are made or used in `time`. A graph may do either.
    pub fn trains_in(&self, time: Interval) -> bool {
        !starting_in(&self.backward, time).is_empty()
            || !starting_in(&self.updates, time).is_empty()
            || !intervals::starting_in(&self.graph_launches, |&at| at, time).is_empty()
    }
}

/// The spans that start in `time`.
pub(super) fn starting_in<'s, 'a>(spans: &'s [&'a Span], time: Interval) -> &'s [&'a Span] {
    intervals::starting_in(spans, |span| span.time.start, time)
}

/// When the process launched each kernel or graph, in order. An outline has only the first and last between marks.
pub(super) fn launch_times(host: &Host, target: &RankTarget, time: Interval) -> Vec<Timestamp> {
    let mut times = Vec::new();
    for (_, thread) in host.threads(target.process) {
        let calls = intervals::calls_in(thread, time);
        times.extend(calls.filter(|call| call.kind.is_launch()).map(|call| call.time.start));
    }
    times.sort_unstable();
    times
}

/// As [`launch_times`], from the trace itself. Of very many, only the last.
pub(super) fn every_launch(host: &Host, target: &RankTarget, time: Interval) -> Vec<Timestamp> {
    const MOST: usize = 1 << 20;
    let mut times = Vec::new();
    if target.ordinal.is_some() {
        host.in_detail(time, |detail, part| {
            times.drain(..times.len().saturating_sub(MOST));
            times.extend(launch_times(detail, target, part));
        });
    }
    times
}
