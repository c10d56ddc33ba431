//! NVML's lists of the processes that have a device open.
//!
//! These are the `_v2` calls, which nvml-wrapper does not make: through `_v3`, drivers 535.43 to 535.86 write
//! entries of 32 bytes where every other writes 24.

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_try};
use nvml_wrapper_sys::bindings::{nvmlDevice_t, nvmlProcessInfo_v2_t};

type Call = unsafe extern "C" fn(nvmlDevice_t, *mut u32, *mut nvmlProcessInfo_v2_t) -> u32;

/// Room for processes that start between asking how many there are and asking which.
const SPARE: u32 = 32;
const MOST: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Compute,
    Graphics,
    MpsClient,
}

/// Each process's pid and bytes of memory.
pub(super) fn list(device: &Device, kind: Kind) -> Result<Vec<(u32, u64)>, NvmlError> {
    let lib = device.nvml().lib();
    let (v2, v3) = match kind {
        Kind::Compute => {
            (&lib.nvmlDeviceGetComputeRunningProcesses_v2, &lib.nvmlDeviceGetComputeRunningProcesses_v3)
        }
        Kind::Graphics => {
            (&lib.nvmlDeviceGetGraphicsRunningProcesses_v2, &lib.nvmlDeviceGetGraphicsRunningProcesses_v3)
        }
        Kind::MpsClient => {
            (&lib.nvmlDeviceGetMPSComputeRunningProcesses_v2, &lib.nvmlDeviceGetMPSComputeRunningProcesses_v3)
        }
    };
    // A driver that has dropped `_v2` is none of the faulty ones.
    let call: Call = *v2.as_ref().or(v3.as_ref()).map_err(|_| NvmlError::FunctionNotFound)?;
    let blank = nvmlProcessInfo_v2_t { pid: 0, usedGpuMemory: 0, gpuInstanceId: 0, computeInstanceId: 0 };
    let mut room = SPARE;
    loop {
        let (mut entries, mut count) = (vec![blank; room as usize], room);
        // SAFETY: the handle is this NVML's, and `entries` has room for `count`.
        match nvml_try(unsafe { call(device.handle(), &mut count, entries.as_mut_ptr()) }) {
            Err(NvmlError::InsufficientSize(_)) if room < MOST => {
                room = count.saturating_add(SPARE).max(room * 2).min(MOST);
            }
            result => {
                let filled = entries.iter().take(count as usize);
                return result.map(|()| filled.map(|entry| (entry.pid, entry.usedGpuMemory)).collect());
            }
        }
    }
}
