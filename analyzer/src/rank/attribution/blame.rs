//! The stacks behind a wait.

use crate::catalog::owners::{Cause, Wait};
use crate::rank::index::Host;
use stepscope_traces::{Interval, StackId, ThreadId};

/// A part of a wait in which neither stack changes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Stall {
    pub time: Interval,
    pub stalled: Option<(ThreadId, StackId)>,
    /// The producer of the batch or the holder of the lock, if that is another thread.
    pub awaited: Option<(ThreadId, StackId)>,
}

/// Cuts all of `time` by the stacks of the threads that `wait` names.
pub(crate) fn stalls(host: &Host, wait: Wait, time: Interval, mut visit: impl FnMut(Stall)) {
    let Some(thread) = wait.thread else { return visit(Stall { time, stalled: None, awaited: None }) };
    let other = wait.awaited.filter(|&other| other != thread);
    let mut with_stack = |time, stack| {
        let stalled = Some((thread, stack));
        match other {
            Some(other) => host.stacks(other, time, |time, stack| {
                visit(Stall { time, stalled, awaited: Some((other, stack)) });
            }),
            None => visit(Stall { time, stalled, awaited: None }),
        }
    };
    // A synchronisation is paid for elsewhere than it is made. Where the thread only waits for a worker, or
    // is in or about to make a call, the site says more than a sample.
    let site_is_best = match wait.cause {
        Cause::Dataloader => {
            wait.awaited != Some(thread) && host.view(thread).producing.at(time.start).is_none()
        }
        Cause::HostCpu | Cause::Alloc => host.timeline.thread(thread).stacks_sampled,
        _ => false,
    };
    if wait.cause == Cause::Sync || (site_is_best && wait.site != StackId::EMPTY) {
        with_stack(time, wait.site);
    } else {
        host.stacks(thread, time, |time, stack| {
            with_stack(time, if stack == StackId::EMPTY { wait.site } else { stack })
        });
    }
}
