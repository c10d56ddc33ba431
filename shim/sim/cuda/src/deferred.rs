//! Work whose times cannot be settled when it is queued.
//!
//! A collective ends some time after the last rank has started it, which that rank's host may not have asked
//! for yet. So the collective, and all that waits for it, goes on a list and gets a [`Moment::Deferred`] as its
//! end, and the call returns. Whenever a rank starts a collective, each of the others goes through its list and
//! settles what it now can. The times are those that the work would have got at once, however late that is.

use std::sync::{Arc, Condvar, MutexGuard, OnceLock, PoisonError};

use stepscope_sim_core::tool::Placed;

use crate::effects;
use crate::gpu::Gpu;
use crate::group::Group;
use crate::moment::Moment;
use crate::work::Op;

/// Each entry waits only for earlier ones.
#[derive(Default)]
pub struct Deferred {
    entries: Vec<Entry>,
    pub last_ticket: u64,
}

struct Entry {
    after: Moment,
    task: Task,
    end: Arc<OnceLock<u64>>,
}

pub enum Task {
    /// No work: it ends at the later of two moments.
    Join(Moment),
    Run(Op, Placed),
    /// A collective's kernel, with its round in the group once this rank has started it.
    Meet(Op, Placed, &'static Group, Option<u32>),
}

static SETTLED: Condvar = Condvar::new();

impl Deferred {
    pub fn add(&mut self, after: Moment, task: Task) -> Moment {
        let end = Arc::new(OnceLock::new());
        self.entries.push(Entry { after, task, end: end.clone() });
        Moment::Deferred(end)
    }

    pub fn later_of(&mut self, one: &Moment, other: &Moment) -> Moment {
        match (one.known(), other.known()) {
            (Some(one), Some(other)) => Moment::At(one.max(other)),
            (Some(0), None) => other.clone(),
            (None, Some(0)) => one.clone(),
            _ => self.add(one.clone(), Task::Join(other.clone())),
        }
    }
}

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
