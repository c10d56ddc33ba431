//! Readings, all derived from the kernels that ran and the memory that is held.

use std::collections::BTreeMap;
use std::sync::Mutex;

use stepscope_sim_core::ffi::lock;
use stepscope_sim_core::usage::{self, SPAN_NS, Usage};
use stepscope_sim_core::{machine, now};

/// Real devices average over a sixth of a second to a second.
const SAMPLE_NS: u64 = 200_000_000;
const IDLE_WATTS: u64 = 70;
pub const LIMIT_WATTS: u64 = 700;
const IDLE_CELSIUS: u64 = 30;
const BUSY_CELSIUS: u64 = 70;

fn users(device: u32) -> Vec<Usage> {
    machine::folder().map_or_else(Vec::new, |folder| Usage::all(&folder, device))
}

/// The point between `idle` and `busy` for the share of the last sample period in which `users` ran a kernel.
fn scale(users: &[Usage], idle: u64, busy: u64) -> u32 {
    let end = now();
    let busy_ns = usage::busy_ns(users, end.saturating_sub(SAMPLE_NS)..end).min(SAMPLE_NS);
    (idle + ((busy - idle) * busy_ns + SAMPLE_NS / 2) / SAMPLE_NS) as u32
}

pub fn utilisation_percent(device: u32) -> u32 {
    scale(&users(device), 0, 100)
}

pub fn milliwatts(device: u32) -> u32 {
    scale(&users(device), IDLE_WATTS * 1000, LIMIT_WATTS * 1000)
}

pub fn celsius(device: u32) -> u32 {
    scale(&users(device), IDLE_CELSIUS, BUSY_CELSIUS)
}

/// A counter with an arbitrary zero. Work more than a minute before a reading is missed.
pub fn millijoules(device: u32) -> u64 {
    /// By device: when it was last read, and how long it had been busy by then.
    static COUNTED: Mutex<BTreeMap<u32, (u64, u64)>> = Mutex::new(BTreeMap::new());
    let mut counted = lock(&COUNTED);
    let ((until, busy_ns), end) = (counted.entry(device).or_default(), now());
    *busy_ns += usage::busy_ns(&users(device), end.saturating_sub(SPAN_NS / 2).max(*until)..end);
    *until = end;
    (end / 1000 * IDLE_WATTS + *busy_ns / 1000 * (LIMIT_WATTS - IDLE_WATTS)) / 1000
}

/// The pid and the memory of each process that has a context.
pub fn processes(device: u32) -> Vec<(u32, u64)> {
    let mut held: Vec<_> =
        users(device).iter().filter_map(|user| Some((user.pid, user.held_bytes()?))).collect();
    held.sort_unstable();
    held
}

/// The pid and the utilisation of each process that was busy in the last sample period.
pub fn busy_processes(device: u32) -> Vec<(u32, u32)> {
    let busy = users(device).into_iter().map(|user| (user.pid, scale(&[user], 0, 100)));
    busy.filter(|&(_, percent)| percent > 0).collect()
}
