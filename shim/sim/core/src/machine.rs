//! The simulated hardware, as every stand-in describes it.

use std::path::PathBuf;
use std::sync::LazyLock;

pub const CUDA_VERSION: i32 = 13020;
pub const MEMORY_BYTES: u64 = 80 << 30;
pub const MULTIPROCESSORS: i32 = 132;
pub const COMPUTE_CAPABILITY: (i32, i32) = (9, 0);
pub const CORE_MEGAHERTZ: u32 = 1980;
pub const MEMORY_MEGAHERTZ: u32 = 2619;

const MOST_DEVICES: u32 = 64;

/// A report learns from it whether other processes stretch a job's kernels.
pub fn name() -> &'static str {
    if slice_ns().is_some() { "Simulated GPU (time-sliced)" } else { "Simulated GPU" }
}

/// How many devices the machine has. With none, or a setting that is no such number, it has no GPU.
pub fn device_count() -> u32 {
    static COUNT: LazyLock<u32> = LazyLock::new(|| match std::env::var("STEPSCOPE_SIM_DEVICES") {
        Ok(text) => text.parse().ok().filter(|&count| count <= MOST_DEVICES).unwrap_or_else(|| {
            report_error(&format!(
                "STEPSCOPE_SIM_DEVICES is {text:?}, not a number from 0 to {MOST_DEVICES}"
            ));
            0
        }),
        Err(_) => 1,
    });
    *COUNT
}

/// How long a turn lasts, if processes take turns.
pub fn slice_ns() -> Option<u64> {
    static SLICE: LazyLock<Option<u64>> = LazyLock::new(|| {
        let text = std::env::var("STEPSCOPE_SIM_SLICE_US").ok()?;
        let microseconds = text.parse::<u64>().ok().filter(|length| (100..=1_000_000).contains(length));
        if microseconds.is_none() {
            report_error(&format!("STEPSCOPE_SIM_SLICE_US is {text:?}, not a number from 100 to 1000000"));
        }
        Some(microseconds? * 1000)
    });
    *SLICE
}

/// Larger copies and memsets take their time but move nothing.
pub fn most_bytes_moved() -> u64 {
    let Ok(text) = std::env::var("STEPSCOPE_SIM_MOVE_BYTES") else { return u64::MAX };
    text.parse().unwrap_or_else(|_| {
        report_error(&format!("STEPSCOPE_SIM_MOVE_BYTES is {text:?}, not a number"));
        u64::MAX
    })
}

/// Tells the user of a setting or a file that the simulator cannot use.
pub fn report_error(message: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "stepscope's simulated GPU: {message}");
}

/// The folder for the log and for what processes share.
pub fn folder() -> Option<PathBuf> {
    std::env::var_os("STEPSCOPE_SIM_DIR").filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

pub fn uuid(device: u32) -> [u8; 16] {
    let mut uuid = *b"simulated-gpu\0\0\0";
    uuid[15] = device as u8;
    uuid
}

/// The UUID as NVML and `CUDA_VISIBLE_DEVICES` spell it.
pub fn uuid_text(device: u32) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid(device)));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

pub fn pci_bus(device: u32) -> u32 {
    0x10 + device
}
