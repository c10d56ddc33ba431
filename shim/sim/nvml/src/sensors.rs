//! Readings, all derived from the kernels that ran and the memory that is held.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use stepscope_sim_core::ffi::lock;
use stepscope_sim_core::slices::Slices;
use stepscope_sim_core::usage::{self, SPAN_NS, Usage};
use stepscope_sim_core::{machine, now};

/// Real devices average over a sixth of a second to a second.
const SAMPLE_NS: u64 = 200_000_000;
const SAMPLES_KEPT: u64 = 100;
const IDLE_WATTS: u64 = 70;
pub const LIMIT_WATTS: u64 = 700;
const IDLE_CELSIUS: u64 = 30;
const BUSY_CELSIUS: u64 = 70;

fn users(device: u32) -> Vec<Usage> {
    machine::folder().map_or_else(Vec::new, |folder| Usage::all(&folder, device))
}

/// For how much of `time` any of `users` ran a kernel. Those that take turns plan on clocks of their own.
fn busy_ns(device: u32, users: &[Usage], time: Range<u64>) -> u64 {
    let Some(mut slices) = Slices::open(device, false) else { return usage::busy_ns(users, time) };
    let own_times: Vec<Range<u64>> = slices.with(|scheduler| {
        let own =
            |user: &Usage, real| scheduler.tenant_of(user.pid).map_or(real, |tenant| tenant.own_time(real));
        users.iter().map(|user| own(user, time.start)..own(user, time.end)).collect()
    });
    let each = users.chunks(1).zip(own_times).map(|(user, time)| usage::busy_ns(user, time));
    each.sum::<u64>().min(time.end - time.start)
}

/// The point between `idle` and `busy` for the share of a sample period in which `users` ran a kernel.
fn scale_until(device: u32, users: &[Usage], end: u64, idle: u64, busy: u64) -> u32 {
    let busy_ns = busy_ns(device, users, end.saturating_sub(SAMPLE_NS)..end).min(SAMPLE_NS);
    (idle + ((busy - idle) * busy_ns + SAMPLE_NS / 2) / SAMPLE_NS) as u32
}

fn scale(device: u32, idle: u64, busy: u64) -> u32 {
    scale_until(device, &users(device), now(), idle, busy)
}

pub fn busy_fraction(device: u32, time: std::ops::Range<u64>) -> f64 {
    usage::busy_ns(&users(device), time.clone()) as f64 / (time.end - time.start) as f64
}

pub fn utilisation_percent(device: u32) -> u32 {
    scale(device, 0, 100)
}

pub fn milliwatts(device: u32) -> u32 {
    scale(device, IDLE_WATTS * 1000, LIMIT_WATTS * 1000)
}

pub fn celsius(device: u32) -> u32 {
    scale(device, IDLE_CELSIUS, BUSY_CELSIUS)
}

/// A counter with an arbitrary zero. Work more than a minute before a reading is missed.
pub fn millijoules(device: u32) -> u64 {
    /// By device: when it was last read, and how long it had been busy by then.
    static COUNTED: Mutex<BTreeMap<u32, (u64, u64)>> = Mutex::new(BTreeMap::new());
    let mut counted = lock(&COUNTED);
    let ((until, busy_ns), end) = (counted.entry(device).or_default(), now());
    *busy_ns += self::busy_ns(device, &users(device), end.saturating_sub(SPAN_NS / 2).max(*until)..end);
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

/// The ends of the sample periods after `since_us`, in microseconds of the wall clock.
fn sample_ends(since_us: u64) -> impl Iterator<Item = u64> {
    const PERIOD_US: u64 = SAMPLE_NS / 1000;
    let last = wall_clock_ns() / SAMPLE_NS;
    ((since_us / PERIOD_US + 1).max(last.saturating_sub(SAMPLES_KEPT - 1))..=last)
        .map(|period| period * PERIOD_US)
}

fn wall_clock_ns() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

fn percent_until(device: u32, users: &[Usage], end_us: u64) -> u32 {
    let end = now().saturating_sub(wall_clock_ns().saturating_sub(end_us * 1000));
    scale_until(device, users, end, 0, 100)
}

/// The time and the utilisation of each sample after `since_us`.
pub fn samples(device: u32, since_us: u64) -> Vec<(u64, u32)> {
    let users = users(device);
    sample_ends(since_us).map(|end| (end, percent_until(device, &users, end))).collect()
}

/// The pid and the mean of the samples after `since_us` of each process that was busy in them. Zero asks
/// for the sample period that ends now.
pub fn busy_processes(device: u32, since_us: u64) -> Vec<(u32, u32)> {
    let ends: Vec<u64> =
        if since_us == 0 { vec![wall_clock_ns() / 1000] } else { sample_ends(since_us).collect() };
    let mean = |user: Usage| {
        let sum: u32 = ends.iter().map(|&end| percent_until(device, std::slice::from_ref(&user), end)).sum();
        (user.pid, (f64::from(sum) / ends.len().max(1) as f64).round() as u32)
    };
    users(device).into_iter().map(mean).filter(|&(_, percent)| percent > 0).collect()
}
