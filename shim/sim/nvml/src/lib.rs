//! A stand-in for NVIDIA's `libnvidia-ml.so.1`, which reports on the simulated devices.

// The exported functions are NVIDIA's.
#![allow(non_snake_case)]

mod gpm;
mod sensors;

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::UNIX_EPOCH;

use stepscope_sim_core::ffi::{self, Array, Out, TextBuffer};
use stepscope_sim_core::machine;

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const DRIVER_NOT_LOADED: u32 = 9;

const GPU_IDLE_REASON: u64 = 1;
const UTILISATION_SAMPLES: u32 = 1;
const UNSIGNED_INT: u32 = 1;
const MEMORY_CLOCK: u32 = 2;

type Result<T = ()> = std::result::Result<T, u32>;

/// How many `nvmlInit` calls have no `nvmlShutdown` yet.
static CLIENTS: AtomicU32 = AtomicU32::new(0);

/// An `nvmlDevice_t`: one more than the device's index, with [`INSTANCE`] set for its MIG instance.
#[repr(transparent)]
#[derive(Clone, Copy)]
struct Device(usize);

const INSTANCE: usize = 1 << 16;

/// Whether each device is the one MIG instance of a card.
fn is_partitioned() -> bool {
    std::env::var_os("STEPSCOPE_SIM_MIG").is_some()
}

impl Device {
    fn uuid(self) -> Result<String> {
        let own = machine::uuid_text(self.index()?);
        Ok(match (is_partitioned(), self.0 & INSTANCE != 0) {
            (false, _) => own,
            (true, true) => own.replacen("GPU", "MIG", 1),
            (true, false) => format!("GPU-00000000-0000-0000-0000-{:012x}", self.0),
        })
    }

    fn index(self) -> Result<u32> {
        let count = device_count()? as usize;
        given((self.0 & !INSTANCE).checked_sub(1).filter(|&index| index < count)).map(|index| index as u32)
    }
}

#[repr(C)]
struct MemoryV2 {
    version: u32,
    /// In all, reserved, free and used.
    bytes: [u64; 4],
}

#[repr(C)]
struct Process {
    pid: u32,
    memory_bytes: u64,
    mig_instances: [u32; 2],
}

#[repr(C)]
struct ProcessSample {
    pid: u32,
    microseconds: u64,
    /// Of the multiprocessors, the memory, the encoder and the decoder.
    percent: [u32; 4],
}

fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or(INVALID_ARGUMENT)
}

fn put<T>(place: Out<T>, value: T) -> Result {
    given(ffi::put(place, value))
}

fn put_text(buffer: TextBuffer, capacity: u32, text: &str) -> Result {
    (text.len() < capacity as usize).then_some(()).ok_or(INSUFFICIENT_SIZE)?;
    given(buffer.put(capacity as usize, text))
}

/// `count` brings the room in `list`, and takes back how many `items` there are.
fn put_list<T>(list: Array<T>, count: Option<&mut u32>, items: impl ExactSizeIterator<Item = T>) -> Result {
    let capacity = std::mem::replace(given(count)?, items.len() as u32) as usize;
    if items.len() > if list.is_null() { 0 } else { capacity } {
        return Err(INSUFFICIENT_SIZE);
    }
    list.fill(capacity, items);
    Ok(())
}

fn init() -> Result {
    (machine::device_count() > 0).then_some(()).ok_or(DRIVER_NOT_LOADED)?;
    CLIENTS.fetch_add(1, Relaxed);
    Ok(())
}

fn device_count() -> Result<u32> {
    (CLIENTS.load(Relaxed) > 0).then(machine::device_count).ok_or(UNINITIALIZED)
}

/// In all, free and used.
fn memory_bytes(device: Device) -> Result<[u64; 3]> {
    let held: u64 = sensors::processes(device.index()?).iter().map(|(_, bytes)| bytes).sum();
    let used = held.min(machine::MEMORY_BYTES);
    Ok([machine::MEMORY_BYTES, machine::MEMORY_BYTES - used, used])
}

fn clock_megahertz(device: Device, clock: u32) -> Result<u32> {
    device.index()?;
    Ok(if clock == MEMORY_CLOCK { machine::MEMORY_MEGAHERTZ } else { machine::CORE_MEGAHERTZ })
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(code: u32) -> *const c_char {
    let text = match code {
        0 => c"Success",
        UNINITIALIZED => c"Uninitialized",
        INVALID_ARGUMENT => c"Invalid Argument",
        NOT_SUPPORTED => c"Not Supported",
        NOT_FOUND => c"Not Found",
        INSUFFICIENT_SIZE => c"Insufficient Size",
        DRIVER_NOT_LOADED => c"Driver Not Loaded",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}

/// Exports functions. Names with a slash between them share a body.
macro_rules! exports {
    ($($($name:ident)/+ ($($arguments:tt)*) $body:block)*) => {
        $(exports!(@each [$($name)+] ($($arguments)*) $body);)*
    };
    (@each [$($name:ident)+] $arguments:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name $arguments -> u32 {
            code(|| $body)
        }
    )+};
}

fn code(body: impl FnOnce() -> Result) -> u32 {
    body().err().unwrap_or(0)
}

exports! {
    nvmlInit / nvmlInit_v2() {
        init()
    }
    nvmlInitWithFlags(_flags: u32) {
        init()
    }
    nvmlShutdown() {
        let before = CLIENTS.try_update(Relaxed, Relaxed, |clients| clients.checked_sub(1));
        before.map(drop).map_err(|_| UNINITIALIZED)
    }
    nvmlSystemGetDriverVersion / nvmlSystemGetNVMLVersion(text: TextBuffer, capacity: u32) {
        put_text(text, capacity, "simulated")
    }
    nvmlSystemGetCudaDriverVersion / nvmlSystemGetCudaDriverVersion_v2(version: Out<i32>) {
        put(version, machine::CUDA_VERSION)
    }
    nvmlDeviceGetCount / nvmlDeviceGetCount_v2(count: Out<u32>) {
        put(count, device_count()?)
    }
    nvmlDeviceGetHandleByIndex / nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<Device>) {
        let device = Device(index as usize + 1);
        device.index()?;
        put(handle, device)
    }
    nvmlDeviceGetHandleByUUID(uuid: *const c_char, handle: Out<Device>) {
        // SAFETY: the caller gave a terminated string.
        let uuid = given((!uuid.is_null()).then(|| unsafe { CStr::from_ptr(uuid) }))?.to_bytes();
        let index = (0..device_count()?).find(|&index| machine::uuid_text(index).as_bytes() == uuid);
        put(handle, Device(index.ok_or(NOT_FOUND)? as usize + 1))
    }
    nvmlDeviceGetHandleByPciBusId / nvmlDeviceGetHandleByPciBusId_v2(id: *const c_char, handle: Out<Device>) {
        // SAFETY: the caller gave a terminated string.
        let id = given((!id.is_null()).then(|| unsafe { CStr::from_ptr(id) }))?.to_string_lossy();
        // It is `domain:bus:device.function` in hexadecimal, with or without the domain.
        let bus = given(id.rsplit(':').nth(1).and_then(|bus| u32::from_str_radix(bus, 16).ok()))?;
        let index = (0..device_count()?).find(|&index| machine::pci_bus(index) == bus);
        put(handle, Device(index.ok_or(NOT_FOUND)? as usize + 1))
    }
    nvmlGpmQueryDeviceSupport(device: Device, support: Option<&mut [u32; 2]>) {
        device.index()?;
        given(support).map(|[_version, is_supported]| *is_supported = gpm::while_busy().is_some().into())
    }
    nvmlGpmSampleAlloc(sample: Out<Box<gpm::Sample>>) {
        put(sample, Box::default())
    }
    nvmlGpmSampleFree(sample: Option<Box<gpm::Sample>>) {
        given(sample).map(drop)
    }
    nvmlGpmSampleGet(device: Device, sample: Option<&mut gpm::Sample>) {
        *given(sample)? = gpm::Sample::take(device.index()?)?;
        Ok(())
    }
    nvmlGpmMetricsGet(request: Option<&mut gpm::Request>) {
        given(request)?.answer()
    }
    nvmlDeviceGetIndex(device: Device, index: Out<u32>) {
        put(index, device.index()?)
    }
    nvmlDeviceGetName(device: Device, text: TextBuffer, capacity: u32) {
        device.index()?;
        put_text(text, capacity, machine::name())
    }
    nvmlDeviceGetUUID(device: Device, text: TextBuffer, capacity: u32) {
        put_text(text, capacity, &device.uuid()?)
    }
    nvmlDeviceGetCudaComputeCapability(device: Device, major: Out<i32>, minor: Out<i32>) {
        device.index()?;
        put(major, machine::COMPUTE_CAPABILITY.0)?;
        put(minor, machine::COMPUTE_CAPABILITY.1)
    }
    nvmlDeviceGetMigMode(device: Device, current: Out<u32>, pending: Out<u32>) {
        device.index().and(is_partitioned().then_some(()).ok_or(NOT_SUPPORTED))?;
        put(current, 1).and(put(pending, 1))
    }
    nvmlDeviceGetMaxMigDeviceCount(device: Device, count: Out<u32>) {
        device.index().and(put(count, is_partitioned().into()))
    }
    nvmlDeviceGetMigDeviceHandleByIndex(device: Device, slot: u32, handle: Out<Device>) {
        device.index().and((is_partitioned() && slot == 0).then_some(()).ok_or(NOT_FOUND))?;
        put(handle, Device(device.0 | INSTANCE))
    }
    nvmlGpmMigSampleGet(device: Device, _instance: u32, sample: Option<&mut gpm::Sample>) {
        *given(sample)? = gpm::Sample::take(device.index()?)?;
        Ok(())
    }
    // Traffic to memory is not modelled, and reads as none.
    nvmlDeviceGetUtilizationRates(device: Device, percent: Out<[u32; 2]>) {
        (!is_partitioned()).then_some(()).ok_or(NOT_SUPPORTED)?;
        put(percent, [sensors::utilisation_percent(device.index()?), 0])
    }
    nvmlDeviceGetMemoryInfo(device: Device, bytes: Out<[u64; 3]>) {
        put(bytes, memory_bytes(device)?)
    }
    nvmlDeviceGetMemoryInfo_v2(device: Device, memory: Option<&mut MemoryV2>) {
        let [total, free, used] = memory_bytes(device)?;
        given(memory)?.bytes = [total, 0, free, used];
        Ok(())
    }
    nvmlDeviceGetPowerUsage(device: Device, milliwatts: Out<u32>) {
        put(milliwatts, sensors::milliwatts(device.index()?))
    }
    nvmlDeviceGetEnforcedPowerLimit / nvmlDeviceGetPowerManagementLimit(
        device: Device, milliwatts: Out<u32>,
    ) {
        device.index()?;
        put(milliwatts, sensors::LIMIT_WATTS as u32 * 1000)
    }
    nvmlDeviceGetTotalEnergyConsumption(device: Device, millijoules: Out<u64>) {
        put(millijoules, sensors::millijoules(device.index()?))
    }
    nvmlDeviceGetClockInfo / nvmlDeviceGetMaxClockInfo(device: Device, clock: u32, megahertz: Out<u32>) {
        put(megahertz, clock_megahertz(device, clock)?)
    }
    nvmlDeviceGetClock(device: Device, clock: u32, _which: u32, megahertz: Out<u32>) {
        put(megahertz, clock_megahertz(device, clock)?)
    }
    nvmlDeviceGetTemperature(device: Device, _sensor: u32, celsius: Out<u32>) {
        put(celsius, sensors::celsius(device.index()?))
    }
    nvmlDeviceGetCurrentClocksThrottleReasons / nvmlDeviceGetCurrentClocksEventReasons(
        device: Device, reasons: Out<u64>,
    ) {
        put(reasons, if sensors::utilisation_percent(device.index()?) == 0 { GPU_IDLE_REASON } else { 0 })
    }
    nvmlDeviceGetComputeRunningProcesses_v2 / nvmlDeviceGetComputeRunningProcesses_v3(
        device: Device, count: Option<&mut u32>, list: Array<Process>,
    ) {
        let process = |(pid, memory_bytes)| Process { pid, memory_bytes, mig_instances: [u32::MAX; 2] };
        put_list(list, count, sensors::processes(device.index()?).into_iter().map(process))
    }
    // PyTorch lists other processes with the oldest form when it runs out of memory.
    nvmlDeviceGetComputeRunningProcesses(device: Device, count: Option<&mut u32>, list: Array<[u64; 2]>) {
        let process = |(pid, memory_bytes): (u32, u64)| [pid.into(), memory_bytes];
        put_list(list, count, sensors::processes(device.index()?).into_iter().map(process))
    }
    // There is no NVLink, but PyTorch insists on finding these.
    nvmlDeviceGetNvLinkRemoteDeviceType / nvmlDeviceGetNvLinkRemotePciInfo_v2 / nvmlDeviceGetGpuFabricInfoV(
        device: Device,
    ) {
        device.index().and(Err(NOT_SUPPORTED))
    }
    nvmlDeviceGetGraphicsRunningProcesses_v2 / nvmlDeviceGetGraphicsRunningProcesses_v3
        / nvmlDeviceGetMPSComputeRunningProcesses_v2 / nvmlDeviceGetMPSComputeRunningProcesses_v3(
        device: Device, count: Option<&mut u32>, list: Array<Process>,
    ) {
        device.index()?;
        put_list(list, count, std::iter::empty())
    }
    nvmlDeviceGetSamples(
        device: Device, kind: u32, since: u64, value_type: Out<u32>, count: Option<&mut u32>, list: Array<[u64; 2]>,
    ) {
        (kind == UTILISATION_SAMPLES && !is_partitioned()).then_some(()).ok_or(NOT_SUPPORTED)?;
        let samples = sensors::samples(device.index()?, since);
        put(value_type, UNSIGNED_INT)?;
        let (count, sample) = (given(count)?, |&(time, percent): &(u64, u32)| [time, percent.into()]);
        let room = if list.is_null() { samples.len() } else { samples.len().min(*count as usize) };
        if !list.is_null() {
            list.fill(room, samples.iter().take(room).map(sample));
        }
        *count = room as u32;
        if samples.is_empty() { Err(NOT_FOUND) } else { Ok(()) }
    }
    nvmlDeviceGetProcessUtilization(
        device: Device, list: Array<ProcessSample>, count: Option<&mut u32>, since: u64,
    ) {
        (!is_partitioned()).then_some(()).ok_or(NOT_SUPPORTED)?;
        let busy = sensors::busy_processes(device.index()?, since);
        let microseconds = UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        let sample = |&(pid, busy): &(u32, u32)| ProcessSample { pid, microseconds, percent: [busy, 0, 0, 0] };
        put_list(list, count, busy.iter().map(sample))?;
        if busy.is_empty() { Err(NOT_FOUND) } else { Ok(()) }
    }
}
