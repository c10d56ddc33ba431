//! Stream capture, under which work goes into a graph and does not run.

use super::call::attend;
use super::types::{Handle, Pointer, Stream};
use super::{Api, DRIVER};
use crate::interpose::{Code, Intercepted, hooks};
use crate::library::output;
use crate::thread::unnoticed;
use crate::timing;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// Captures under way. While there is none, no launch has to ask the driver.
static CAPTURES: AtomicUsize = AtomicUsize::new(0);

hooks! {
    DRIVER;
    fn cuStreamBeginCapture | cuStreamBeginCapture_ptsz(stream: Stream) => |call| begin(call);
    fn cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz(stream: Stream, mode: u32) => |call| begin(call);
    fn cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz(
        stream: Stream, graph: Handle, dependencies: Pointer, edges: Pointer, count: usize, mode: u32,
    ) => |call| begin(call);
    fn cuStreamBeginCaptureToCig | cuStreamBeginCaptureToCig_ptsz(stream: Stream, parameters: Pointer)
        => |call| begin(call);
    fn cuStreamEndCapture | cuStreamEndCapture_ptsz(stream: Stream, graph: Pointer) => |call| end(call, stream);
    fn cuStreamEndCaptureToCig | cuStreamEndCaptureToCig_ptsz(stream: Stream) => |call| end(call, stream);
}

/// Whether any stream is being captured. Reading an event or starting CUPTI would then spoil the capture.
#[inline]
pub(crate) fn under_way() -> bool {
    CAPTURES.load(SeqCst) != 0
}

/// The driver is asked, because a stream also joins a capture by waiting for one of its events.
#[inline]
pub(crate) fn is_capturing(stream: Stream) -> bool {
    let status = |api: &Api| output(|status| api.capture_status(stream, status));
    under_way() && stream != Stream::DEFAULT && Api::get().is_some_and(|api| status(api).unwrap_or(0) != 0)
}

fn begin(call: Intercepted) -> Code {
    attend(call, |api, area| {
        unnoticed(|| {
            if area.recording() {
                timing::ensure_running(api, area);
            }
        });
        CAPTURES.fetch_add(1, SeqCst);
        unnoticed(|| timing::wait_for_reader(api));
        let result = call.forward();
        if result != 0 {
            CAPTURES.fetch_sub(1, SeqCst);
        }
        result
    })
}

/// A call that fails may still end a capture, or leave it going.
fn end(call: Intercepted, stream: Stream) -> Code {
    attend(call, |_, _| {
        let capturing = || unnoticed(|| is_capturing(call.meaning_of(stream))) == Some(true);
        let was_capturing = capturing();
        let result = call.forward();
        if result == 0 || (was_capturing && !capturing()) {
            let _ = CAPTURES.fetch_update(SeqCst, SeqCst, |captures| captures.checked_sub(1));
        }
        result
    })
}
