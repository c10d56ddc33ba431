//! Keeps the calls that are made on our account out of the recording.

use std::cell::Cell;

/// Marks this thread as in the shim. Hooks that it reaches meanwhile only forward, so neither our own calls
/// nor those of a wrapper behind us are recorded.
pub(crate) struct ReentrancyGuard(());

thread_local! {
    static IN_SHIM: Cell<bool> = const { Cell::new(false) };
}

impl ReentrancyGuard {
    #[inline]
    pub fn enter() -> Option<Self> {
        (!IN_SHIM.replace(true)).then(|| Self(()))
    }
}

impl Drop for ReentrancyGuard {
    #[inline]
    fn drop(&mut self) {
        IN_SHIM.set(false);
    }
}
