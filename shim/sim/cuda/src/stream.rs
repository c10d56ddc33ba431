//! Streams.

use stepscope_sim_core::ffi::{self, Out};

use crate::entry::Call;
use crate::error::{Error, Result, put, require};
use crate::gpu::{Gpu, gpu};
use crate::handle::{Handle, thread};
use crate::moment::Moment;
use crate::objects::{NON_BLOCKING, Stream};
use crate::schedule;

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
/// On real devices too, the first stream that a program sees is number 7.
const FIRST_ID: u32 = 7;

pub fn is_legacy(call: Call, stream: Handle) -> bool {
    stream == LEGACY || (stream == 0 && !call.per_thread)
}

impl Gpu {
    pub fn create_stream(&mut self, context: Handle, flags: u32, priority: i32) -> Handle {
        self.last_stream_id = FIRST_ID.max(self.last_stream_id + 1);
        self.streams.add(Stream { id: self.last_stream_id, context, flags, priority, ..Stream::default() })
    }

    /// The stream that the caller means by `handle`, which may be one of the default streams.
    pub fn resolve_stream(&mut self, call: Call, handle: Handle) -> Result<Handle> {
        if handle > PER_THREAD {
            return self.streams.get(handle).map(|_| handle);
        }
        let (context_handle, context) = self.context(0)?;
        if is_legacy(call, handle) {
            return Ok(context.legacy_stream);
        }
        if let Some(&own) = context.per_thread_streams.get(&thread()) {
            return Ok(own);
        }
        let own = self.create_stream(context_handle, 0, 0);
        self.context(0)?.1.per_thread_streams.insert(thread(), own);
        Ok(own)
    }

    pub fn stream(&mut self, call: Call, handle: Handle) -> Result<&mut Stream> {
        let handle = self.resolve_stream(call, handle)?;
        self.streams.get(handle)
    }

    /// When the work in a stream that the caller asks about ends.
    fn asked_stream_done(&mut self, call: Call, handle: Handle) -> Result<Moment> {
        let stream = self.uncaptured_stream(call, handle)?;
        self.forbid_during_capture()?;
        self.stream_done(stream)
    }
}

fn create(stream: Out<Handle>, flags: u32, priority: i32) -> Result {
    let mut gpu = gpu()?;
    let context = gpu.context(0)?.0;
    require(flags <= NON_BLOCKING, Error::INVALID_VALUE)?;
    put(stream, gpu.create_stream(context, flags, priority))
}

entries! { call;
    2000 cuStreamCreate(stream: Out<Handle>, flags: u32) {
        create(stream, flags, 0)
    }
    5050 cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, priority: i32) {
        create(stream, flags, priority)
    }
    4000 cuStreamDestroy_v2(stream: Handle) {
        gpu()?.streams.remove(stream).map(drop)
    }
    2000 cuStreamQuery / cuStreamQuery_ptsz(stream: Handle) {
        let done = gpu()?.asked_stream_done(call, stream)?;
        require(schedule::has_passed(&done), Error::NOT_READY)
    }
    2000 cuStreamSynchronize / cuStreamSynchronize_ptsz(stream: Handle) {
        let mut gpu = gpu()?;
        let done = gpu.asked_stream_done(call, stream)?;
        schedule::wait(gpu, &done);
        Ok(())
    }
    12000 cuStreamGetId / cuStreamGetId_ptsz(stream: Handle, id: Out<u64>) {
        put(id, gpu()?.stream(call, stream)?.id.into())
    }
    5050 cuStreamGetFlags / cuStreamGetFlags_ptsz(stream: Handle, flags: Out<u32>) {
        put(flags, gpu()?.stream(call, stream)?.flags)
    }
    5050 cuStreamGetPriority / cuStreamGetPriority_ptsz(stream: Handle, priority: Out<i32>) {
        put(priority, gpu()?.stream(call, stream)?.priority)
    }
    9020 cuStreamGetCtx / cuStreamGetCtx_ptsz(stream: Handle, context: Out<Handle>) {
        put(context, gpu()?.stream(call, stream)?.context)
    }
    12050 cuStreamGetCtx_v2 / cuStreamGetCtx_v2_ptsz(
        stream: Handle, context: Out<Handle>, green: Out<Handle>,
    ) {
        ffi::put(green, 0);
        put(context, gpu()?.stream(call, stream)?.context)
    }
    12080 cuStreamGetDevice / cuStreamGetDevice_ptsz(stream: Handle, device: Out<u32>) {
        let mut gpu = gpu()?;
        let context = gpu.stream(call, stream)?.context;
        put(device, gpu.context(context)?.1.device)
    }
}
