//! The exact partition of a device's busy time among owners, and among operations.

use crate::base::intervals::IntervalMap;
use crate::catalog::kernels::Kinds;
use crate::catalog::owners::Owner;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use stepscope_traces::{CallRef, DeviceOp, Interval, Ns, Timestamp};

const BUSY: [Owner; 3] = [Owner::Compute, Owner::Communication, Owner::Copy];

pub(crate) enum Stretch {
    /// `hides_communication` if a collective runs under this compute.
    Busy { owner: Owner, hides_communication: bool },
    /// Nothing runs until the work of `next_launch` starts, if that is known.
    Idle { next_launch: Option<CallRef> },
}

/// Cuts `window` into stretches in order of time.
pub(crate) fn sweep(
    ops: &[DeviceOp],
    kinds: &Kinds,
    window: Interval,
    mut visit: impl FnMut(Interval, Stretch),
) {
    let mut busy_until = [window.start; BUSY.len()];
    let mut now = window.start;
    let mut ops = ops.iter().copied().filter(|op| !op.time.is_empty());
    loop {
        let next = ops.next();
        let until = next.map_or(window.end, |op| op.time.start.min(window.end));
        while now < until {
            let (end, stretch) = match BUSY.into_iter().find(|&owner| busy_until[owner as usize] > now) {
                Some(owner) => {
                    let hidden_until = busy_until[Owner::Communication as usize];
                    let hides_communication = owner == Owner::Compute && hidden_until > now;
                    let limit = if hides_communication { hidden_until.min(until) } else { until };
                    (busy_until[owner as usize].min(limit), Stretch::Busy { owner, hides_communication })
                }
                None => (until, Stretch::Idle { next_launch: next.and_then(|op| op.launch) }),
            };
            visit(Interval::new(now, end), stretch);
            now = end;
        }
        let Some(op) = next.filter(|_| now < window.end) else { return };
        let busy_until = &mut busy_until[kinds.of(&op).owner() as usize];
        *busy_until = op.time.end.max(*busy_until);
    }
}

/// The operations of one owner that are running.
#[derive(Default)]
struct Running {
    /// Each one's end, its index, and `each` when it started; the first to end is on top.
    ops: BinaryHeap<Reverse<(Timestamp, usize, Ns)>>,
    /// What an operation that had always run would own by now.
    each: Ns,
}

/// The wall time inside `windows` that each of `ops` owns. Concurrent operations of the owner share an
/// instant equally, and the shares sum exactly to the owner's time.
pub(crate) fn shares(ops: &[DeviceOp], kinds: &Kinds, windows: &[Interval]) -> Vec<Ns> {
    let mut shares = vec![0; ops.len()];
    let mut running: [Running; BUSY.len()] = Default::default();
    let windows = IntervalMap::union(windows.iter().copied());
    let mut now = Timestamp::MIN;
    let start_of = |index: usize| if index < ops.len() { ops[index].time.start } else { Timestamp::MAX };
    for index in 0..=ops.len() {
        let until = start_of(index).max(now);
        while let Some(first_end) = running.iter().filter_map(|owner| Some(owner.ops.peek()?.0.0)).min() {
            let end = first_end.clamp(now, until);
            if let Some(owner) = running.iter_mut().find(|owner| !owner.ops.is_empty()) {
                owner.share(windows.covered(Interval::new(now, end)), &mut shares);
            }
            now = end;
            running.iter_mut().for_each(|owner| owner.retire(now, &mut shares));
            if now == until {
                break;
            }
        }
        now = until;
        let Some(op) = (index < ops.len()).then(|| ops[index]) else { break };
        let runs_alone =
            op.time.end <= start_of(index + 1) && running.iter().all(|owner| owner.ops.is_empty());
        if runs_alone {
            shares[index] = windows.covered(Interval::new(now, op.time.end));
        } else {
            let owner = &mut running[kinds.of(&op).owner() as usize];
            owner.ops.push(Reverse((op.time.end, index, owner.each)));
        }
    }
    shares
}

impl Running {
    fn share(&mut self, time: Ns, shares: &mut [Ns]) {
        if let Some(&Reverse((_, first, _))) = self.ops.peek() {
            let count = self.ops.len() as Ns;
            self.each += time / count;
            shares[first] += time % count;
        }
    }

    fn retire(&mut self, now: Timestamp, shares: &mut [Ns]) {
        while let Some(&Reverse((_, index, each_at_start))) = self.ops.peek().filter(|top| top.0.0 <= now) {
            shares[index] += self.each - each_at_start;
            self.ops.pop();
        }
    }
}
