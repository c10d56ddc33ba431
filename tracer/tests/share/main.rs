//! `stepscope share` and `showback`, on the simulated GPU and on a made-up node with a scripted NVML.

mod billing;
mod kubelet;
mod node;
mod prometheus;
mod service;
mod simulated;
mod slurm;
mod tenants;
