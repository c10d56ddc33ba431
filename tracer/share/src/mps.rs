//! Tells MPS's server, which is no tenant, from a tenant that has taken its name.
//!
//! NVML lists MPS's clients but does not mark its server. So the name is believed only where a tenant could gain
//! little by it: in one process of a device that is no client itself, and that stands beside clients or uses next
//! to nothing. Only where NVML cannot list clients is it enough that the process is small and root's.

use crate::nvml::Load;

/// The name of the server, as far as the kernel keeps it.
pub(crate) const SERVER_NAME: &str = "nvidia-cuda-mps";
/// The server takes some tens of MiB, and a CUDA context some hundreds.
const SERVER_BYTES: u64 = 128 << 20;

/// `namesakes` are the pids on the device that have its name, each with whether it is root's.
pub(crate) fn server(load: &Load, namesakes: impl Iterator<Item = (u32, bool)>) -> Option<u32> {
    let candidates = namesakes.filter_map(|(pid, is_roots)| {
        let usage = load.processes.get(&pid).filter(|usage| !usage.is_mps_client)?;
        let is_small = usage.memory_bytes.is_some_and(|bytes| bytes < SERVER_BYTES);
        let is_idle = usage.busy_percent == 0.0 && !usage.unreadable;
        (load.mps || is_small && (is_idle || is_roots && load.mps_unknown)).then_some((
            !is_roots,
            usage.memory_bytes,
            pid,
        ))
    });
    candidates.min().map(|(.., pid)| pid)
}
