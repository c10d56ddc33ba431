//! The append-only recording: events in, a timeline out.

mod assemble;
mod blocks;
mod columns;
mod coverage;
mod definitions;
pub mod event;
mod expansion;
mod file;
mod framing;
mod links;
mod margins;
mod op_names;
mod reader;
mod recent;
#[rustfmt::skip]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, warnings, reason = "flatc writes it")]
mod recording_generated;
mod sink;
mod sources;
mod writer;

pub use event::{Event, TextId};
pub use file::create_new;
pub use framing::{ReadError, is_recording};
pub use reader::{Refusal, read};
pub use recent::Recent;
pub use sink::Sink;
pub use writer::{Job, Writer};

/// The name of the recording inside its folder.
pub const FILE_NAME: &str = "recording.stepscope";
