//! Turns each interval's readings into records, and keeps the ledger and the metrics up to date.

use crate::journal::Journal;
use crate::metrics::Metrics;
use crate::nvml::Reading;
use crate::watcher::Watcher;
use crate::{Options, Tick, server};
use anyhow::Result;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use stepscope_traces::ledger::Record;

pub struct Accounts {
    watcher: Watcher,
    journal: Option<Journal>,
    metrics: Arc<Mutex<Metrics>>,
    address: Option<SocketAddr>,
}

impl Accounts {
    pub fn open(options: &Options) -> Result<Self> {
        let metrics = Arc::new(Mutex::new(Metrics::new(options)));
        Ok(Self {
            watcher: Watcher::new(options)?,
            journal: options
                .ledger
                .as_ref()
                .map(|folder| Journal::open(folder, &options.host))
                .transpose()?,
            address: options.listen.map(|address| server::start(address, metrics.clone())).transpose()?,
            metrics,
        })
    }

    /// Where the metrics are served.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// Finds out whose these processes are, in case they end before the interval does.
    pub fn meet(&mut self, pids: Vec<u32>) {
        pids.into_iter().for_each(|pid| self.watcher.meet(pid));
    }

    /// What goes wrong is added to `problems`, and stops nothing.
    pub fn enter(&mut self, tick: Tick, readings: Vec<Reading>, problems: &mut Vec<String>) -> Vec<Record> {
        let entries = self.watcher.account(tick, readings, problems);
        let written =
            self.journal.as_mut().map(|journal| journal.append(entries.iter().map(|entry| &entry.record)));
        problems.extend(written.and_then(Result::err).map(|error| format!("{error:#}")));
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner).update(
            tick.steady,
            &entries,
            problems.len(),
        );
        entries.into_iter().map(|entry| entry.record).collect()
    }

    pub fn close(self) -> Result<()> {
        self.journal.map_or(Ok(()), |mut journal| journal.fold())
    }
}
