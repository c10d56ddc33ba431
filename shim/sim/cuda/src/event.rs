//! Events.

use stepscope_sim_core::ffi::Out;
use stepscope_sim_core::tool::GAP_NS;

use crate::clock;
use crate::entry::Call;
use crate::error::{Error, Result, put, require};
use crate::gpu::{Gpu, gpu};
use crate::handle::Handle;
use crate::moment::Moment;
use crate::objects::{Capturing, Event, Recorded};
use crate::schedule;

const DISABLE_TIMING: u32 = 2;

impl Gpu {
    /// When an event that the caller asks about happens, if it was ever recorded.
    fn asked_event_time(&mut self, event: Handle) -> Result<Option<Moment>> {
        let time = match self.events.get(event)?.last.clone() {
            Recorded::Never => None,
            Recorded::At(time) => Some(time),
            Recorded::InCapture(Capturing { capture, .. }) => {
                return self.invalidate(capture, Error::CAPTURED_EVENT);
            }
        };
        self.forbid_during_capture().map(|()| time)
    }
}

fn record(call: Call, event: Handle, stream: Handle) -> Result {
    let mut gpu = gpu()?;
    let stream = gpu.stream_for_work(call, stream)?;
    require(gpu.events.get(event)?.context == gpu.streams.get(stream)?.context, Error::INVALID_HANDLE)?;
    let recorded = match gpu.streams.get(stream)?.capturing.clone() {
        Some(capturing) => Recorded::InCapture(capturing),
        None => {
            // It falls in the gap before the next operation, which it does not delay.
            let (placed, after) = gpu.next_place(call, stream)?;
            let time = gpu.deferred.later_of(&after, &Moment::At(placed.start - GAP_NS));
            gpu.occupy(stream, &time)?;
            Recorded::At(time)
        }
    };
    gpu.events.get(event)?.last = recorded;
    Ok(())
}

fn wait_in_stream(call: Call, stream: Handle, event: Handle) -> Result {
    let mut gpu = gpu()?;
    let stream = gpu.stream_for_work(call, stream)?;
    let capture = gpu.streams.get(stream)?.capturing.as_ref().map(|capturing| capturing.capture);
    match (gpu.events.get(event)?.last.clone(), capture) {
        (Recorded::Never, _) => Ok(()),
        (Recorded::At(time), None) => gpu.occupy(stream, &time),
        (Recorded::At(_), Some(capture)) => gpu.invalidate(capture, Error::STREAM_CAPTURE_ISOLATION),
        (Recorded::InCapture(point), _) => gpu.join_capture(stream, point),
    }
}

fn elapsed_ms(start: Handle, end: Handle) -> Result<f32> {
    let mut gpu = gpu()?;
    let mut time = |event| {
        let time = gpu.asked_event_time(event)?;
        let Event { timed, context, .. } = *gpu.events.get(event)?;
        time.filter(|_| timed).map(|time| (time, context)).ok_or(Error::INVALID_HANDLE)
    };
    let ((start, context), (end, end_context)) = (time(start)?, time(end)?);
    require(context == end_context, Error::INVALID_HANDLE)?;
    let passed = |moment: Moment| moment.known().filter(|_| schedule::has_passed(&moment));
    let (start, end) = passed(start).zip(passed(end)).ok_or(Error::NOT_READY)?;
    let (start, end) = (clock::real_start(start), clock::real_start(end));
    Ok(((end as i64 - start as i64) as f64 / 1e6) as f32)
}

entries! { call;
    2000 cuEventCreate(event: Out<Handle>, flags: u32) {
        let mut gpu = gpu()?;
        let context = gpu.context(0)?.0;
        let timed = flags & DISABLE_TIMING == 0;
        put(event, gpu.events.add(Event { context, timed, last: Recorded::Never }))
    }
    4000 cuEventDestroy_v2(event: Handle) {
        gpu()?.events.remove(event).map(drop)
    }
    2000 cuEventRecord / cuEventRecord_ptsz(event: Handle, stream: Handle) {
        record(call, event, stream)
    }
    11010 cuEventRecordWithFlags / cuEventRecordWithFlags_ptsz(event: Handle, stream: Handle, flags: u32) {
        require(flags == 0, Error::NOT_SUPPORTED)?;
        record(call, event, stream)
    }
    3020 cuStreamWaitEvent / cuStreamWaitEvent_ptsz(stream: Handle, event: Handle, flags: u32) {
        require(flags == 0, Error::NOT_SUPPORTED)?;
        wait_in_stream(call, stream, event)
    }
    2000 cuEventQuery(event: Handle) {
        let time = gpu()?.asked_event_time(event)?;
        require(time.as_ref().is_none_or(schedule::has_passed), Error::NOT_READY)
    }
    2000 cuEventSynchronize(event: Handle) {
        let mut gpu = gpu()?;
        let time = gpu.asked_event_time(event)?;
        schedule::wait(gpu, &time.unwrap_or_default());
        Ok(())
    }
    2000 cuEventElapsedTime(milliseconds: Out<f32>, start: Handle, end: Handle) {
        put(milliseconds, elapsed_ms(start, end)?)
    }
    12080 cuEventElapsedTime_v2(milliseconds: Out<f32>, start: Handle, end: Handle) {
        put(milliseconds, elapsed_ms(start, end)?)
    }
}
