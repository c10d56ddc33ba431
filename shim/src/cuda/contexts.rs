//! The contexts that the job has used since the last one was torn down.

use super::Api;
use super::types::Handle;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

/// Zero is a free place.
static USED: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];

pub(crate) fn note(context: Handle) {
    let _ = USED.iter().find(|place| {
        place.compare_exchange(0, context, SeqCst, SeqCst).unwrap_or_else(|other| other) == 0
            || place.load(SeqCst) == context
    });
}

pub(crate) fn forget_all() {
    USED.iter().for_each(|place| place.store(0, SeqCst));
}

/// Returns once the work that they have been given so far has ended.
pub(crate) fn wait_for_work(api: &Api) {
    for context in USED.iter().map(|place| place.load(SeqCst)).filter(|&context| context != 0) {
        let _ = api.within(context, || api.synchronize_context());
    }
}
