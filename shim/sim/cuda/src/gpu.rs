//! The driver's state in this process, under one lock that is never held while waiting.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, OnceLock};

use rustc_hash::FxHashMap;
use stepscope_sim_core::ffi;

use crate::capture::Capture;
use crate::context::Context;
use crate::device::{self, Device};
use crate::effects;
use crate::error::{Error, Result, require};
use crate::event::Event;
use crate::graph::{Executable, Graph};
use crate::log::Log;
use crate::memory::Allocations;
use crate::module::{Function, Module};
use crate::stream::Stream;

/// What the caller holds for a context, a stream or any other object. None is ever used twice.
pub type Handle = u64;

/// Objects of one kind.
pub struct Objects<T>(pub FxHashMap<Handle, T>);

impl<T> Default for Objects<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Objects<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        self.0.get_mut(&handle).ok_or(Error::INVALID_HANDLE)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.0.remove(&handle).ok_or(Error::INVALID_HANDLE)
    }
}

pub fn new_handle() -> Handle {
    static NEXT: AtomicU64 = AtomicU64::new(0x5100_0000_0000);
    NEXT.fetch_add(16, Relaxed)
}

/// A number for the calling thread.
pub fn thread() -> Handle {
    thread_local!(static THREAD: Cell<Handle> = const { Cell::new(0) });
    if THREAD.get() == 0 {
        THREAD.set(new_handle());
    }
    THREAD.get()
}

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
        let visible = device::visible();
        require(!visible.is_empty(), Error::NO_DEVICE)?;
        GPU.get_or_init(|| start(&visible));
    }
    Ok(())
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
