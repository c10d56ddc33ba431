//! Contexts, and each thread's stack of them.

use std::cell::Cell;
use std::ffi::c_void;

use stepscope_sim_core::ffi::{self, Out};

use crate::error::{Error, Result, put, require};
use crate::gpu::{Gpu, gpu};
use crate::handle::{Handle, new_handle, thread};
use crate::objects::Context;
use crate::schedule;

thread_local!(static CURRENT: Cell<Handle> = const { Cell::new(0) });

impl Gpu {
    /// `handle`'s context, or for null the calling thread's, with its handle.
    pub fn context(&mut self, handle: Handle) -> Result<(Handle, &mut Context)> {
        let handle = if handle == 0 { CURRENT.get() } else { handle };
        Ok((handle, self.contexts.get(handle).map_err(|_| Error::INVALID_CONTEXT)?))
    }

    pub fn current_device(&mut self) -> Result<u32> {
        Ok(self.context(0)?.1.device)
    }

    fn open_context(&mut self, handle: Handle, ordinal: u32) -> Result {
        let device = self.device(ordinal)?;
        device.contexts += 1;
        device.publish();
        self.last_context_id += 1;
        let legacy_stream = self.create_stream(handle, 0, 0);
        let context =
            Context { id: self.last_context_id, device: ordinal, legacy_stream, ..Context::default() };
        self.contexts.0.insert(handle, context);
        Ok(())
    }

    fn close_context(&mut self, handle: Handle) -> Result {
        let ordinal = self.contexts.remove(handle).map_err(|_| Error::INVALID_CONTEXT)?.device;
        self.streams.0.retain(|_, stream| stream.context != handle);
        self.events.0.retain(|_, event| event.context != handle);
        let freed = self.allocations.free_context(handle);
        let device = self.device(ordinal)?;
        device.contexts -= 1;
        device.allocated_bytes -= freed;
        device.publish();
        self.log.flush();
        Ok(())
    }

    fn push_context(&mut self, handle: Handle) {
        self.pushed_contexts.entry(thread()).or_default().push(CURRENT.replace(handle));
    }

    fn pop_context(&mut self) -> Handle {
        CURRENT.replace(self.pushed_contexts.get_mut(&thread()).and_then(Vec::pop).unwrap_or(0))
    }
}

fn create(context: Out<Handle>, device: u32) -> Result {
    let (mut gpu, handle) = (gpu()?, new_handle());
    put(context, handle)?;
    gpu.open_context(handle, device)?;
    gpu.push_context(handle);
    Ok(())
}

fn destroy(handle: Handle) -> Result {
    let mut gpu = gpu()?;
    gpu.close_context(handle)?;
    if CURRENT.get() == handle {
        gpu.pop_context();
    }
    Ok(())
}

fn retain_primary(ordinal: u32) -> Result<Handle> {
    let mut gpu = gpu()?;
    let device = gpu.device(ordinal)?;
    device.primary_users += 1;
    if device.primary_context == 0 {
        device.primary_context = new_handle();
    }
    let handle = device.primary_context;
    if gpu.contexts.get(handle).is_err() {
        gpu.open_context(handle, ordinal)?;
    }
    Ok(handle)
}

fn release_primary(ordinal: u32) -> Result {
    let mut gpu = gpu()?;
    let device = gpu.device(ordinal)?;
    device.primary_users = device.primary_users.checked_sub(1).ok_or(Error::INVALID_CONTEXT)?;
    if device.primary_users == 0 { reset_primary(&mut gpu, ordinal) } else { Ok(()) }
}

fn reset_primary(gpu: &mut Gpu, ordinal: u32) -> Result {
    let handle = gpu.device(ordinal)?.primary_context;
    if gpu.contexts.get(handle).is_ok() { gpu.close_context(handle) } else { Ok(()) }
}

pub fn synchronize(context: Handle) -> Result {
    let mut gpu = gpu()?;
    let (handle, context) = gpu.context(context)?;
    let all_done = context.all_done.clone();
    gpu.forbid_captures_in(handle)?;
    schedule::wait(gpu, &all_done);
    Ok(())
}

entries! { call;
    3020 cuCtxCreate_v2(context: Out<Handle>, _flags: u32, device: u32) {
        create(context, device)
    }
    11040 cuCtxCreate_v3(
        context: Out<Handle>, _affinities: *const c_void, _count: i32, _flags: u32, device: u32,
    ) {
        create(context, device)
    }
    12050 cuCtxCreate_v4(context: Out<Handle>, _parameters: *const c_void, _flags: u32, device: u32) {
        create(context, device)
    }
    2000 cuCtxDestroy(context: Handle) {
        destroy(context)
    }
    4000 cuCtxDestroy_v2(context: Handle) {
        destroy(context)
    }
    7000 cuDevicePrimaryCtxRetain(context: Out<Handle>, device: u32) {
        put(context, retain_primary(device)?)
    }
    7000 cuDevicePrimaryCtxRelease(device: u32) {
        release_primary(device)
    }
    7000 cuDevicePrimaryCtxReset(device: u32) {
        reset_primary(&mut *gpu()?, device)
    }
    11000 cuDevicePrimaryCtxRelease_v2(device: u32) {
        release_primary(device)
    }
    11000 cuDevicePrimaryCtxReset_v2(device: u32) {
        reset_primary(&mut *gpu()?, device)
    }
    11000 cuDevicePrimaryCtxSetFlags_v2(device: u32, flags: u32) {
        gpu()?.device(device)?.primary_flags = flags;
        Ok(())
    }
    7000 cuDevicePrimaryCtxGetState(device: u32, flags: Out<u32>, active: Out<i32>) {
        let mut gpu = gpu()?;
        put(flags, gpu.device(device)?.primary_flags)?;
        let handle = gpu.device(device)?.primary_context;
        put(active, gpu.contexts.get(handle).is_ok().into())
    }
    4000 cuCtxGetCurrent(context: Out<Handle>) {
        drop(gpu()?);
        put(context, CURRENT.get())
    }
    4000 cuCtxSetCurrent(context: Handle) {
        let mut gpu = gpu()?;
        if context == 0 {
            gpu.pop_context();
        } else {
            CURRENT.set(gpu.context(context)?.0);
        }
        Ok(())
    }
    4000 cuCtxPushCurrent_v2(context: Handle) {
        let mut gpu = gpu()?;
        require(gpu.contexts.get(context).is_ok(), Error::INVALID_CONTEXT)?;
        gpu.push_context(context);
        Ok(())
    }
    4000 cuCtxPopCurrent_v2(context: Out<Handle>) {
        let popped = gpu()?.pop_context();
        ffi::put(context, popped);
        require(popped != 0, Error::INVALID_CONTEXT)
    }
    2000 cuCtxGetDevice(device: Out<u32>) {
        put(device, gpu()?.current_device()?)
    }
    13000 cuCtxGetDevice_v2(device: Out<u32>, context: Handle) {
        put(device, gpu()?.context(context)?.1.device)
    }
    12000 cuCtxGetId(context: Handle, id: Out<u64>) {
        put(id, gpu()?.context(context)?.1.id.into())
    }
    3020 cuCtxGetApiVersion(context: Handle, version: Out<u32>) {
        gpu()?.context(context)?;
        put(version, 3020)
    }
    5050 cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        gpu()?.context(0)?;
        ffi::put(least, 0);
        ffi::put(greatest, -5);
        Ok(())
    }
    4000 cuCtxEnablePeerAccess(peer: Handle, _flags: u32) {
        let mut gpu = gpu()?;
        require(gpu.context(peer)?.1.device != gpu.current_device()?, Error::INVALID_DEVICE)
    }
    2000 cuCtxSynchronize() {
        synchronize(0)
    }
    13000 cuCtxSynchronize_v2(context: Handle) {
        synchronize(context)
    }
}
