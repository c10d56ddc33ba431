//! The one timeline model, and every way to fill it: recordings and other tools' traces.

pub mod import;
pub mod ledger;
mod limit;
pub mod ordered;
pub mod recording;
pub mod timeline;
mod trace;

pub use limit::Limit;
pub use timeline::*;
pub use trace::Trace;
