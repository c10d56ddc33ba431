//! One of several jobs on a GPU: each step queues some kernels, waits for them, and pauses.

use std::ffi::{CString, OsString};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::driver::Gpu;
use crate::model::{PTX_HEADER, SPIN};
use crate::nvtx::Nvtx;

const USAGE: &str = "a tenant takes a kernel's µs, the kernels of a step, a pause's µs, and the job's ms";
const MEMORY_BYTES: usize = 512 << 20;

pub fn run(arguments: &[OsString]) -> Result<()> {
    let numbers: Option<Vec<u32>> =
        arguments.iter().map(|argument| argument.to_str()?.parse().ok()).collect();
    let numbers: [u32; 4] = numbers.and_then(|numbers| numbers.try_into().ok()).context(USAGE)?;
    let [kernel_us, kernels, pause_us, job_ms] = numbers.map(u64::from);
    let (gpu, nvtx) = (Gpu::open()?, Nvtx::connect());
    let module = gpu.load_module(&CString::new(format!("{PTX_HEADER}.visible .entry gemm_bf16{SPIN}"))?)?;
    let kernel = gpu.function(module, c"gemm_bf16")?;
    gpu.allocate(MEMORY_BYTES)?;
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(job_ms) {
        nvtx.range(c"step", || {
            std::thread::sleep(Duration::from_micros(pause_us));
            (0..kernels).try_for_each(|_| gpu.launch(kernel, kernel_us * 1000))?;
            gpu.synchronize()
        })?;
    }
    Ok(())
}
