//! The one timeline model, and every way to fill it: recordings and other tools' traces.

pub mod import;
pub mod ledger;
pub mod recording;
pub mod timeline;

pub use timeline::*;
