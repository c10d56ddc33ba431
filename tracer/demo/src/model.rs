//! The kernels of a small convolutional network. Each only spins for as long as a real one might take.

use std::ffi::CString;

use anyhow::Result;

use crate::driver::{Gpu, Handle};

const LAYERS: usize = 8;
const GRADIENT_BYTES: usize = 4 << 20;

/// Each kernel's name and microseconds.
type Pass = &'static [(&'static str, u64)];

const LAYER_FORWARD: Pass =
    &[("conv2d_fprop_bf16", 560), ("batch_norm_forward", 140), ("relu_elementwise_forward", 50)];
const HEAD_FORWARD: Pass = &[("classifier_gemm_bf16", 300), ("cross_entropy_forward", 60)];
const HEAD_BACKWARD: Pass = &[("cross_entropy_backward", 60), ("classifier_gemm_backward_bf16", 600)];
const LAYER_BACKWARD: Pass = &[
    ("relu_elementwise_backward", 60),
    ("batch_norm_backward", 190),
    ("conv2d_dgrad_bf16", 580),
    ("conv2d_wgrad_bf16", 620),
];
const OPTIMIZER: Pass = &[("gradient_norm_reduce", 250), ("fused_adam_update", 1100)];
const PASSES: [Pass; 5] = [LAYER_FORWARD, HEAD_FORWARD, HEAD_BACKWARD, LAYER_BACKWARD, OPTIMIZER];

pub const PTX_HEADER: &str = ".version 6.0\n.target sm_50\n.address_size 64\n";
pub const SPIN: &str = "(.param .u64 nanoseconds)
{
    .reg .u64 %end, %now;
    .reg .pred %early;
    ld.param.u64 %end, [nanoseconds];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}
";

fn ptx() -> String {
    let kernels = PASSES.concat().into_iter().map(|(name, _)| format!(".visible .entry {name}{SPIN}"));
    format!("{PTX_HEADER}{}", kernels.collect::<String>())
}

/// Each kernel and its nanoseconds, in the order of launching.
type Launches = Vec<(Handle, u64)>;

pub struct Model<'a> {
    gpu: &'a Gpu,
    forward: Launches,
    backward: Launches,
    optimizer: Launches,
    gradients: Handle,
    loss: Handle,
}

impl<'a> Model<'a> {
    pub fn load(gpu: &'a Gpu) -> Result<Self> {
        let module = gpu.load_module(&CString::new(ptx())?)?;
        let find =
            |&(name, micros): &(&str, u64)| Ok((gpu.function(module, &CString::new(name)?)?, micros * 1000));
        let launches =
            |parts: &[&[(&str, u64)]]| parts.concat().iter().map(find).collect::<Result<Launches>>();
        Ok(Self {
            gpu,
            forward: launches(&[&LAYER_FORWARD.repeat(LAYERS), HEAD_FORWARD])?,
            backward: launches(&[HEAD_BACKWARD, &LAYER_BACKWARD.repeat(LAYERS)])?,
            optimizer: launches(&[OPTIMIZER])?,
            gradients: gpu.allocate(GRADIENT_BYTES)?,
            loss: gpu.allocate(size_of::<f32>())?,
        })
    }

    fn launch(&self, launches: &Launches) -> Result<()> {
        launches.iter().try_for_each(|&(kernel, nanoseconds)| self.gpu.launch(kernel, nanoseconds))
    }

    #[inline(never)]
    pub fn forward(&self) -> Result<()> {
        self.launch(&self.forward)
    }

    #[inline(never)]
    pub fn backward(&self) -> Result<()> {
        self.gpu.clear(self.gradients, GRADIENT_BYTES)?;
        self.launch(&self.backward)
    }

    #[inline(never)]
    pub fn optimize(&self) -> Result<()> {
        self.launch(&self.optimizer)
    }

    pub fn read_loss(&self) -> Result<f32> {
        self.gpu.download(self.loss)
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use stepscope_testkit::{need, site_package, tool};

    #[test]
    fn nvidias_assemblers_take_the_kernels_for_old_and_new_gpus() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("model.ptx"), super::ptx()).unwrap();
        let old = need!(tool("cuda-12/nvidia/cuda_nvcc/bin/ptxas"));
        let new = need!(site_package("triton/backends/nvidia/bin/ptxas-blackwell"));
        for (ptxas, gpu) in [(&old, "sm_60"), (&old, "sm_90"), (&new, "sm_120")] {
            let ended =
                Command::new(ptxas).args(["-arch", gpu, "model.ptx"]).current_dir(&folder).output().unwrap();
            assert!(ended.status.success(), "{gpu}: {}", String::from_utf8_lossy(&ended.stderr));
        }
    }
}
