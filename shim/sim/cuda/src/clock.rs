//! The clock that all work is planned on: `CLOCK_MONOTONIC`, less the time spent waiting for a turn.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use stepscope_sim_core::ffi::lock;
use stepscope_sim_core::machine;
use stepscope_sim_core::slices::{self, Slices, Tenant};

struct Member {
    slices: Mutex<Slices>,
    tenant: usize,
    device: u32,
}

/// A process takes turns on the device of its first kernel.
static MEMBER: OnceLock<Option<Member>> = OnceLock::new();

fn with_tenant<T>(look: impl FnOnce(&mut Tenant, u64) -> T) -> Option<T> {
    let member = MEMBER.get()?.as_ref()?;
    Some(lock(&member.slices).with(|scheduler| {
        let now = scheduler.now;
        look(scheduler.tenant(member.tenant), now)
    }))
}

fn join(device: u32) -> Option<Member> {
    let slice = slices::slice_ns()?;
    let member = Slices::open(device, true).and_then(|mut slices| {
        let tenant = slices.with(|scheduler| scheduler.join(slice))?;
        Some(Member { slices: Mutex::new(slices), tenant, device })
    });
    if member.is_none() {
        machine::report_error(
            "this process is not time-sliced: STEPSCOPE_SIM_DIR is unusable, or too many share it",
        );
    }
    member
}

/// `device` is its index in the machine.
pub fn plan_kernel(device: u32, time: Range<u64>) {
    if MEMBER.get_or_init(|| join(device)).as_ref().is_some_and(|member| member.device == device) {
        with_tenant(|tenant, now| tenant.queue(time, now));
    }
}

pub extern "C" fn now() -> u64 {
    with_tenant(|tenant, now| tenant.own_time(now)).unwrap_or_else(stepscope_sim_core::now)
}

pub extern "C" fn real_start(time: u64) -> u64 {
    with_tenant(|tenant, _| tenant.real_time(time)).unwrap_or(time)
}

pub extern "C" fn real_end(time: u64) -> u64 {
    real_start(time - 1) + 1
}

pub extern "C" fn finished_pause(index: u64, times: &mut [u64; 2]) -> bool {
    with_tenant(|tenant, now| tenant.finished_pause(index, now))
        .flatten()
        .map(|pause| *times = [pause.start, pause.end])
        .is_some()
}
