//! What to watch, and where its accounts go.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum By {
    #[default]
    Process,
    User,
    Container,
    Pod,
    Namespace,
    Job,
}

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
