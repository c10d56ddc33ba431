//! The library that `stepscope run` preloads into every process of a job.
//!
//! It has no constructor: until a process calls CUDA, NVTX, NCCL or the Python hook, nothing here runs but
//! the few instructions in front of `dlsym`.

mod process;
mod python;
mod text;
mod thread;
