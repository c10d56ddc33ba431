//! The append-only recording: events in, a timeline out.

pub mod event;
mod sink;

pub use event::Event;
pub use sink::{Sink, TextId};
