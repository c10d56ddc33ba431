//! The one timeline model, and every way to fill it: recordings and other tools' traces.

mod build;
mod events;
pub mod import;
pub mod ledger;
mod limit;
pub mod ordered;
pub mod recording;
mod spill;
pub mod timeline;
mod trace;

pub use limit::Limit;
pub use spill::{Spill, SpillLimits};
pub use timeline::*;
pub use trace::Trace;
