//! Gives deferred work its times, as the other ranks start their collectives.

use std::sync::{Arc, Condvar, MutexGuard, PoisonError};

use crate::deferred::{Entry, Task};
use crate::effects;
use crate::gpu::Gpu;
use crate::group::Group;
use crate::moment::Moment;
use crate::work::Op;

static SETTLED: Condvar = Condvar::new();

impl Gpu {
    /// Gives its times to all that can have them by now.
    pub fn settle(&mut self) {
        let mut entries = std::mem::take(&mut self.deferred.entries);
        entries.retain_mut(|entry| self.end_of(entry).map(|end| entry.end.set(end)).is_none());
        self.deferred.entries = entries;
        SETTLED.notify_all();
    }

    fn end_of(&mut self, entry: &mut Entry) -> Option<u64> {
        let after = entry.after.known()?;
        match &mut entry.task {
            Task::Join(other) => Some(after.max(other.known()?)),
            Task::Run(op, placed) => Some(self.carry_out(op, placed.after(after), 0)),
            Task::Meet(op, placed, group, round) => {
                let (placed, group) = (placed.after(after), *group);
                let round = *round.get_or_insert_with(|| start_collective(op, placed.start, group));
                Some(self.carry_out(op, placed, group.last_start(round)?))
            }
        }
    }
}

/// The other ranks learn of the start only once what this rank sends is there for them to read.
fn start_collective(op: &Op, start: u64, group: &'static Group) -> u32 {
    let (round, behaviour) = (group.next_round(), op.behaviour().cloned());
    let arrive = move || {
        behaviour.iter().for_each(|behaviour| behaviour.send());
        group.arrive(round, start);
    };
    effects::queue_computation(Arc::new(arrive), start);
    round
}

/// Blocks until `moment` is known, which it never is if a rank never comes.
pub fn await_known<'a>(mut gpu: MutexGuard<'a, Gpu>, moment: &Moment) -> (MutexGuard<'a, Gpu>, u64) {
    loop {
        match moment.known() {
            Some(time) => return (gpu, time),
            None => gpu = SETTLED.wait(gpu).unwrap_or_else(PoisonError::into_inner),
        }
    }
}
