//! A time in the device's schedule.

use std::sync::{Arc, OnceLock};

#[derive(Clone)]
pub enum Moment {
    At(u64),
    /// It depends on a collective that some rank has yet to start.
    Deferred(Arc<OnceLock<u64>>),
}

impl Default for Moment {
    fn default() -> Self {
        Self::At(0)
    }
}

impl Moment {
    pub fn known(&self) -> Option<u64> {
        match self {
            Self::At(time) => Some(*time),
            Self::Deferred(time) => time.get().copied(),
        }
    }
}
