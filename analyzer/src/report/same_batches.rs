//! Finds the ranks that load the same batches, as those of a tensor-parallel group do.

use crate::rank::steps::CALL;
use crate::rank::trace::{Rank, RankTrace};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use stepscope_traces::{Span, SpanKind};

/// For each of these ranks, the part of its samples that counts for the job.
pub(super) fn shares(ranks: &[&Rank]) -> Vec<f64> {
    let marks: Vec<Option<&Span>> = ranks.iter().map(|rank| usual_mark(&rank.traces[0])).collect();
    let mut loaders = FxHashMap::<u64, u64>::default();
    marks.iter().flatten().for_each(|mark| *loaders.entry(mark.id).or_default() += 1);
    let share = |mark: &Span| {
        let alike = loaders[&mark.id];
        // Data-parallel ranks that all have the same batches run a benchmark, and each trains on its own copy.
        let copies = if loaders.len() == 1 { mark.amount.clamp(1, alike) } else { 1 };
        copies as f64 / alike as f64
    };
    marks.into_iter().map(|mark| mark.map_or(1.0, share)).collect()
}

/// The mark that most of its steps' batches have. `None` also where the job counts its samples itself.
fn usual_mark<'a>(trace: &RankTrace<'a>) -> Option<&'a Span> {
    let mut counts = FxHashMap::<u64, (usize, &Span)>::default();
    let is_outside_breaks = |span: &Span| {
        let next = trace.breaks.partition_point(|each| each.on_host.end <= span.time.start);
        trace.breaks.get(next).is_none_or(|each| !each.on_host.contains(span.time.start))
    };
    for span in trace.host.spans(trace.process) {
        match span.kind {
            SpanKind::Batch if is_outside_breaks(span) => counts.entry(span.id).or_insert((0, span)).0 += 1,
            SpanKind::Range if span.amount > 0 && trace.timeline.names.text(span.name) == CALL => {
                return None;
            }
            _ => {}
        }
    }
    counts
        .into_values()
        .max_by_key(|&(count, first)| (count, Reverse(first.time.start)))
        .map(|(_, first)| first)
}
