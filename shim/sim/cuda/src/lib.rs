//! A stand-in for NVIDIA's `libcuda.so.1`, whose streams run in real time.
//!
//! Nothing executes. Each operation gets its start and end when it is queued, and waits sleep until then.
//! Only what waits for another rank gets them later.

// The exported functions and their arguments are NVIDIA's.
#![allow(non_snake_case, clippy::too_many_arguments)]

#[macro_use]
mod entry;

mod allocation;
mod capture;
mod clock;
mod context;
mod copy;
mod deferred;
mod device;
mod effects;
mod error;
mod event;
mod gpu;
mod graph;
mod group;
mod handle;
mod launch;
mod log;
mod lookup;
mod memory;
mod memset;
mod module;
mod moment;
mod objects;
mod schedule;
mod settling;
mod shaped_copy;
mod stream;
mod work;
