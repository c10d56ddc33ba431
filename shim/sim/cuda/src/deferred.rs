//! Work whose times cannot be settled when it is queued.
//!
//! A collective ends some time after the last rank has started it, which that rank's host may not have asked
//! for yet. So the collective, and all that waits for it, goes on a list and gets a [`Moment::Deferred`] as its
//! end, and the call returns. Whenever a rank starts a collective, each of the others goes through its list and
//! settles what it now can. The times are those that the work would have got at once, however late that is.

use std::sync::{Arc, OnceLock};

use stepscope_sim_core::tool::Placed;

use crate::group::Group;
use crate::moment::Moment;
use crate::work::Op;

/// Each entry waits only for earlier ones.
#[derive(Default)]
pub struct Deferred {
    pub entries: Vec<Entry>,
    pub last_id: u64,
}

pub struct Entry {
    pub after: Moment,
    pub task: Task,
    pub end: Arc<OnceLock<u64>>,
}

pub enum Task {
    /// No work: it ends at the later of two moments.
    Join(Moment),
    Run(Op, Placed),
    /// A collective's kernel, with its round in the group once this rank has started it.
    Meet(Op, Placed, &'static Group, Option<u32>),
}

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
