//! Watches who holds and uses a node's GPUs, with nothing wrapped.
//!
//! At each interval NVML is read (`nvml`), its pids become tenants (`node`, `tenant`), the schedulers say who
//! holds what (`kubelet`, `slurm`), and the `watcher` makes a record of each device, which goes to the ledger
//! (`journal`) and to Prometheus (`metrics`, `server`).

mod accounts;
mod allocations;
mod cgroup;
mod journal;
mod kubelet;
mod metrics;
mod node;
mod nvml;
mod pace;
mod server;
mod slurm;
mod tenant;
mod watcher;

pub use accounts::Accounts;
pub use journal::{ledger_files, read_ledgers};
pub use nvml::{Gpus, Load, ProcessLoad, Reading};
pub use pace::{Pace, wall_clock};
pub use tenant::By;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, Clone)]
pub struct Options {
    pub by: By,
    /// The environment variable whose value names a process's tenant.
    pub label: Option<String>,
    /// Where the node's `/proc`, `/etc` and `/var` are.
    pub root: PathBuf,
    /// In place of the socket at its usual place under `root`.
    pub kubelet: Option<PathBuf>,
    pub host: String,
    pub price_per_hour: Option<f64>,
    pub ledger: Option<PathBuf>,
    pub listen: Option<SocketAddr>,
    pub interval: Duration,
    /// How long a tenant or a device that has gone is still reported.
    pub expire_after: Duration,
}

fn nanoseconds(duration: Duration) -> stepscope_traces::Ns {
    duration.as_nanos().min(stepscope_traces::Interval::LIMIT as u128) as stepscope_traces::Ns
}
