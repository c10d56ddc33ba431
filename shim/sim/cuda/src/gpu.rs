//! The driver's state in this process, under one lock that is never held while waiting.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, OnceLock};

use rustc_hash::FxHashMap;
use stepscope_sim_core::{ffi, machine};

use crate::allocation::Allocations;
use crate::deferred::Deferred;
use crate::effects;
use crate::error::{Error, Result, require};
use crate::handle::{Handle, Objects};
use crate::log::Log;
use crate::objects::{Capture, Context, Device, Event, Executable, Membership, Module, Stream};
use crate::work::{Function, Graph};

#[derive(Default)]
pub struct Gpu {
    /// By ordinal.
    pub devices: Vec<Device>,
    pub contexts: Objects<Context>,
    /// For each thread, the contexts under its current one.
    pub pushed_contexts: FxHashMap<Handle, Vec<Handle>>,
    pub streams: Objects<Stream>,
    pub events: Objects<Event>,
    pub modules: Objects<Module>,
    pub functions: Objects<&'static Function>,
    pub captures: Objects<Capture>,
    pub graphs: Objects<Graph>,
    pub executables: Objects<Executable>,
    pub allocations: Allocations,
    /// By their ids.
    pub groups: FxHashMap<u64, Membership>,
    pub deferred: Deferred,
    pub log: Log,
    pub last_context_id: u32,
    pub last_stream_id: u32,
    pub last_graph_id: u32,
}

static GPU: OnceLock<Mutex<Gpu>> = OnceLock::new();
static FORKED: AtomicBool = AtomicBool::new(false);

pub fn init() -> Result {
    require(!FORKED.load(Relaxed), Error::NOT_INITIALIZED)?;
    if GPU.get().is_none() {
        let visible = visible_devices();
        require(!visible.is_empty(), Error::NO_DEVICE)?;
        GPU.get_or_init(|| start(&visible));
    }
    Ok(())
}

/// The devices that `CUDA_VISIBLE_DEVICES` names, up to the first that does not exist.
fn visible_devices() -> Vec<u32> {
    let all = 0..machine::device_count();
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return all.collect() };
    let named = |name: &str| {
        all.clone().find(|&index| name.parse() == Ok(index) || name == machine::uuid_text(index))
    };
    list.split(',').map(str::trim).map_while(named).collect()
}

fn start(visible: &[u32]) -> Mutex<Gpu> {
    extern "C" fn forked() {
        FORKED.store(true, Relaxed);
    }
    extern "C" fn exiting() {
        if let Ok(mut gpu) = gpu() {
            gpu.log.stop_buffering();
        }
    }
    // SAFETY: both handlers are plain functions of a library that is never unloaded.
    unsafe {
        libc::pthread_atfork(None, None, Some(forked));
        libc::atexit(exiting);
    }
    let devices = visible.iter().copied().map(Device::new).collect();
    Mutex::new(Gpu { devices, log: Log::open(), ..Gpu::default() })
}

pub fn gpu() -> Result<MutexGuard<'static, Gpu>> {
    require(!effects::in_host_function(), Error::NOT_PERMITTED)?;
    GPU.get().filter(|_| !FORKED.load(Relaxed)).map(ffi::lock).ok_or(Error::NOT_INITIALIZED)
}
