//! The shared memory between the job and the tracer: fixed-size records in per-thread rings.
//!
//! The tracer makes one [`Area`] and names it in the job's environment. Each thread that has something to
//! say claims a ring through a [`Writer`]; a [`Reader`] drains them all. A full ring drops and counts.

mod area;
mod clock;
mod door;
pub mod launcher;
mod mapping;
mod monotonic;
mod reader;
pub mod record;
mod writer;

pub use area::{Area, GpuTiming, Settings};
pub use clock::QuickClock;
pub use monotonic::now;
pub use reader::{Drained, Loss, Reader, Source};
pub use writer::Writer;

/// The variable that holds the area's address, for [`Area::attach`].
pub const AREA_VARIABLE: &str = "STEPSCOPE_AREA";

/// The variable that holds the path of the preloaded shim, for the Python hook.
pub const SHIM_VARIABLE: &str = "STEPSCOPE_SHIM";

/// Part of the file name of each frame of the Python hook. Stacks leave those frames out.
pub const HOOK_FOLDER: &str = "/_stepscope/";
