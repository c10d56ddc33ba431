//! What a job uses its collectives for, and which remedies it has applied already.
//!
//! It is read from where the host asks for them. Reductions inside a backward pass are a framework's buckets of
//! gradients. Reductions between an optimizer's update and the next backward pass belong to a forward pass, as in
//! tensor parallelism. Several backward passes for one update are gradient accumulation.

use super::transfers::{Kind, Transfer};
use crate::base::intervals::IntervalMap;
use crate::rank::window::RankWindow;
use stepscope_traces::{Interval, SpanKind, Timestamp};

#[derive(Default)]
pub(super) struct Usage<'j, 'a> {
    /// Reductions inside backward passes.
    pub buckets: Vec<Transfer<'j, 'a>>,
    /// Those of them whose gradients the next pass reduces again, before any update.
    pub repeated: Vec<Transfer<'j, 'a>>,
    /// Reductions in forward passes.
    pub activations: Vec<Transfer<'j, 'a>>,
    /// Whether parameters are gathered again for the backward pass.
    pub regathers: bool,
    /// Whether an update follows several backward passes.
    pub accumulates: bool,
}

impl<'j, 'a> Usage<'j, 'a> {
    pub fn of(transfers: &[Transfer<'j, 'a>]) -> Self {
        let mut usage = Self::default();
        for own in transfers.chunk_by(|one, next| std::ptr::eq(one.window, next.window)) {
            usage.add(&Cycle::of(own[0].window), own);
        }
        usage
    }

    fn add(&mut self, cycle: &Cycle, transfers: &[Transfer<'j, 'a>]) {
        let mut by_pass = vec![Vec::new(); cycle.passes.len()];
        let (mut forward, mut after_updates) = (Vec::new(), 0);
        for transfer in transfers {
            let Some((thread, at)) = transfer.call else { continue };
            // Autograd has a thread of its own for each GPU.
            let is_aside = transfer.window.trainer.is_some_and(|trainer| trainer != thread);
            let in_backward = cycle.backward.at(at).is_some() || (cycle.backward.is_empty() && is_aside);
            self.regathers |= in_backward && transfer.kind == Kind::AllGather;
            if transfer.kind.reduces() && in_backward {
                self.buckets.push(*transfer);
                cycle.pass_at(at).into_iter().for_each(|pass| by_pass[pass].push(*transfer));
            } else if transfer.kind.reduces() && !is_metric(transfer) && cycle.is_forward(at) {
                forward.push(*transfer);
                let last_pass = cycle.pass_at(at).map_or(Timestamp::MIN, |pass| cycle.passes[pass]);
                after_updates += usize::from(cycle.updates_between(last_pass, at));
            }
        }
        // Between two passes of one step, a reduction could also be of the first one's gradients.
        if after_updates >= cycle.own_updates {
            self.activations.extend(forward);
        }
        let accumulating = (1..by_pass.len()).filter(|&next| cycle.accumulates_into(next));
        self.accumulates |= accumulating.clone().count() >= cycle.own_updates.div_ceil(2).max(1);
        for next in accumulating {
            let size = |transfer: &Transfer| transfer.bytes;
            if by_pass[next - 1].iter().map(size).eq(by_pass[next].iter().map(size)) {
                self.repeated.extend(&by_pass[next - 1]);
            }
        }
    }
}

/// Such as a loss that is averaged for the log.
fn is_metric(transfer: &Transfer) -> bool {
    (1..4096).contains(&transfer.bytes)
}

/// In order, and without those that begin inside another.
fn starts(times: &[Interval]) -> Vec<Timestamp> {
    let mut times = times.to_vec();
    times.sort_unstable();
    times.dedup_by(|later, earlier| later.start < earlier.end);
    times.iter().map(|time| time.start).collect()
}

/// When the host began each part of its loop.
struct Cycle {
    backward: IntervalMap,
    /// One for each batch that is trained on.
    passes: Vec<Timestamp>,
    updates: Vec<Timestamp>,
    /// How many of those are not in a window's margins.
    own_updates: usize,
}

impl Cycle {
    fn of(window: &RankWindow) -> Self {
        let times = |kind, name: Option<&str>| -> Vec<Interval> {
            let spans = window.host.spans(window.process).filter(|span| span.kind == kind);
            let named =
                spans.filter(|span| name.is_none_or(|name| window.timeline.names.text(span.name) == name));
            // A window also has a few marks from far outside it.
            let is_near = |time: &Interval| window.earlier_step_end.is_none_or(|since| time.end > since);
            named.map(|span| span.time).filter(is_near).collect()
        };
        let backward = times(SpanKind::Backward, None);
        // A trace without Python's stacks does not show the calls of backward().
        let forward = || times(SpanKind::Range, Some("DistributedDataParallel.forward"));
        let updates = starts(&times(SpanKind::Optimizer, None));
        let is_cut = window.weight != 1.0 || window.earlier_step_end.is_some();
        Self {
            own_updates: if is_cut {
                (window.steady_steps as usize).min(updates.len())
            } else {
                updates.len()
            },
            passes: if backward.is_empty() { starts(&forward()) } else { starts(&backward) },
            updates,
            backward: IntervalMap::union(backward),
        }
    }

    fn pass_at(&self, at: Timestamp) -> Option<usize> {
        self.passes.partition_point(|&start| start <= at).checked_sub(1)
    }

    fn updates_between(&self, from: Timestamp, to: Timestamp) -> bool {
        let next = self.updates.partition_point(|&update| update < from);
        self.updates.get(next).is_some_and(|&update| update < to)
    }

    /// Whether no update lies between this pass and the one before.
    fn accumulates_into(&self, pass: usize) -> bool {
        !self.updates.is_empty() && !self.updates_between(self.passes[pass - 1], self.passes[pass])
    }

    /// Whether a backward pass comes next, and not an update.
    fn is_forward(&self, at: Timestamp) -> bool {
        let next = self.backward.clear_until(at);
        next < Timestamp::MAX && !self.updates.is_empty() && !self.updates_between(at, next)
    }
}
