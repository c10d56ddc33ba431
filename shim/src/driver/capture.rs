//! Hooks on the start and the end of stream capture.

use super::call::around_unrecorded;
use crate::cuda::DRIVER;
use crate::cuda::capture::{begun, ended, is_capturing};
use crate::cuda::types::{Handle, Pointer, Stream};
use crate::interpose::{Code, Intercepted, hooks};
use crate::thread::guarded;
use crate::timing;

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

fn begin(call: Intercepted) -> Code {
    around_unrecorded(call, |api, shm| {
        guarded(|| timing::ensure_started(api, shm));
        begun();
        guarded(|| timing::wait_for_reader(api));
        let result = call.forward();
        if result != 0 {
            ended();
        }
        result
    })
}

/// A call that fails may still end a capture, or leave it going.
fn end(call: Intercepted, stream: Stream) -> Code {
    around_unrecorded(call, |_, _| {
        let capturing = || guarded(|| is_capturing(call.meaning_of(stream))) == Some(true);
        let was_capturing = capturing();
        let result = call.forward();
        if result == 0 || (was_capturing && !capturing()) {
            ended();
        }
        result
    })
}
