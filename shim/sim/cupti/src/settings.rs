//! What is traced, and by which clock.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::UNIX_EPOCH;

use stepscope_sim_core::ffi::lock;
use stepscope_sim_core::tool::Table;
use stepscope_sim_core::{callbacks, now};

pub type Clock = extern "C" fn() -> u64;

/// A bit for each activity kind that is on.
pub static KINDS: AtomicU64 = AtomicU64::new(0);
/// By callback id, whether calls of that function are recorded.
pub static TRACED_CALLS: [AtomicBool; callbacks::COUNT as usize] = [const { AtomicBool::new(false) }; _];
pub static TRACED_RUNTIME_CALLS: [AtomicBool; callbacks::RUNTIME_COUNT as usize] =
    [const { AtomicBool::new(false) }; _];
pub static SYSTEM_THREAD_IDS: AtomicBool = AtomicBool::new(false);
pub static CLOCK: Mutex<Clock> = Mutex::new(real_time);
pub static DRIVER_TABLE: OnceLock<&Table> = OnceLock::new();

pub fn is_on(kind: u32) -> bool {
    KINDS.load(Relaxed) & 1 << kind != 0
}

pub fn switch_all_off() {
    KINDS.store(0, Relaxed);
    TRACED_CALLS.iter().chain(&TRACED_RUNTIME_CALLS).for_each(|traced| traced.store(false, Relaxed));
}

pub extern "C" fn real_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

pub fn client_time() -> u64 {
    let clock = *lock(&CLOCK);
    clock()
}

/// What to add, wrapping, to a time of `CLOCK_MONOTONIC` for the client's clock.
pub fn clock_offset() -> u64 {
    let readings = (0..5).map(|_| (now(), client_time(), now()));
    match readings.min_by_key(|(before, _, after)| after - before) {
        Some((before, client, after)) if !(before..=after).contains(&client) => {
            client.wrapping_sub(before.midpoint(after))
        }
        _ => 0,
    }
}
