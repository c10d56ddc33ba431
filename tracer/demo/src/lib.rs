//! The job behind `stepscope demo`: a training loop that its data loader starves.
//!
//! It is written as a C++ program would be, against the CUDA driver and NVTX, and knows nothing of stepscope.

mod dataset;
mod driver;
mod interrupt;
mod loader;
mod model;
mod nvtx;
mod tenant;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use dataset::Dataset;
use driver::Gpu;
use loader::{BATCH_BYTES, Loader};
use model::Model;
use nvtx::Nvtx;

const STEPS: usize = 40;
/// Reading the loss waits for the GPU, after which all batch buffers are free again.
const STEPS_PER_LOSS: usize = 20;
const PROBE: &str = "probe";

/// Whether the demo can use a real GPU.
///
/// The driver is tried in another process, and only where its kernel module is loaded already.
pub fn gpu_present() -> bool {
    let kernel_has_driver =
        ["/proc/driver/nvidia/version", "/dev/dxg"].iter().any(|path| Path::new(path).exists());
    let probe = |program| {
        Command::new(program)
            .args(["demo-job", PROBE])
            .stdin(Stdio::null())
            .output()
            .map(|ended| ended.status)
    };
    kernel_has_driver && std::env::current_exe().and_then(probe).is_ok_and(|status| status.success())
}

/// Runs the job, as `<this program> demo-job ARGS…`. It forks, so call it before starting any thread.
pub fn run_job(args: &[OsString]) -> Result<()> {
    match args {
        [] => interrupt::defer(train),
        [only] if only == PROBE => Gpu::open().map(drop),
        [first, load @ ..] if first == "tenant" => tenant::run(load),
        _ => bail!("the demo's job takes no arguments, but was given {args:?}"),
    }
}

fn train() -> Result<()> {
    let dataset = Dataset::create()?;
    let mut loader = Loader::start(&dataset, STEPS)?;
    let (gpu, nvtx) = (Gpu::open()?, Nvtx::connect());
    let model = Model::load(&gpu)?;
    let input = gpu.allocate(BATCH_BYTES)?;
    let mut batches =
        (0..STEPS_PER_LOSS).map(|_| gpu.allocate_pinned(BATCH_BYTES)).collect::<Result<Vec<_>>>()?;

    for step in 0..STEPS {
        interrupt::check()?;
        let batch = &mut *batches[step % STEPS_PER_LOSS];
        nvtx.range(c"step", || {
            nvtx.range(c"dataloader", || loader.next_batch(batch))?;
            gpu.upload(input, batch)?;
            nvtx.range(c"forward", || model.forward())?;
            nvtx.range(c"backward", || model.backward())?;
            nvtx.range(c"optimizer", || model.optimize())?;
            if (step + 1) % STEPS_PER_LOSS == 0 { model.read_loss().map(drop) } else { Ok(()) }
        })?;
    }
    gpu.synchronize()
}
