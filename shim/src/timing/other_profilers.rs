//! Releases CUPTI to another profiler in the process, before its first call reaches CUPTI.
//!
//! CUPTI has one subscriber, one clock and one pair of buffer callbacks, and the job's own profiler comes first.

use super::cupti::other_subscriber;
use super::timer::Timer;
use crate::cuda::types::{Handle, Pointer};
use crate::cuda::{Api, ReentrancyGuard};
use crate::interpose::{Code, Family, Intercepted, hooks};
use crate::process::shared_memory;
use crate::thread::guarded;

static CUPTI: Family = Family {
    file_prefix: "libcupti",
    signature_symbol: c"cuptiActivityFlushAll",
    missing: not_initialized,
    left_unhooked: |_, _| (),
};

extern "C" fn not_initialized() -> Code {
    15
}

hooks! {
    CUPTI;
    fn cuptiSubscribe(subscriber: Pointer, callback: Pointer, data: Pointer) => |call| release_cupti(call);
    fn cuptiSubscribe_v2(subscriber: Pointer, callback: Pointer, data: Pointer, parameters: Pointer)
        => |call| release_cupti(call);
    fn cuptiActivityRegisterCallbacks(requested: Pointer, completed: Pointer) => |call| release_cupti(call);
    fn cuptiActivityRegisterTimestampCallback(clock: Pointer) => |call| release_cupti(call);
    fn cuptiActivityEnable | cuptiActivityDisable | cuptiSetThreadIdType(kind: u32) => |call| release_cupti(call);
    fn cuptiActivityEnableContext(context: Handle, kind: u32) => |call| release_cupti(call);
    fn cuptiFinalize() => |call| release_cupti(call);
}

fn release_cupti(call: Intercepted) -> Code {
    if let Some(_guard) = ReentrancyGuard::enter() {
        other_subscriber::note();
        guarded(|| {
            let (api, shm) = (Api::if_used()?, shared_memory()?);
            Timer::with(api, |timer| timer.abandon_cupti(api, shm, other_subscriber::REASON));
            Some(())
        });
    }
    call.forward()
}
