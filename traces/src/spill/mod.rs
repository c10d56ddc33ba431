//! Sorted lists that move to a temporary file when they outgrow their share of memory.

mod block;
mod cells;
mod lists;
mod stored;

pub(crate) use cells::{Cells, cells};
pub(crate) use lists::{Holding, Lists};
pub(crate) use stored::Stored;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

#[derive(Debug, Clone, Copy)]
pub struct SpillLimits {
    /// How much memory one kind of row may take while a trace is imported.
    pub list_bytes: usize,
    /// How many rows are written and read together.
    pub block_rows: usize,
    /// How many events all the imported traces together keep in memory.
    pub whole_events: u64,
}

impl Default for SpillLimits {
    fn default() -> Self {
        Self { list_bytes: 16 << 20, block_rows: 2000, whole_events: 1_500_000 }
    }
}

/// The one temporary file of all the traces that are imported with it. It is made when first needed, and has no name.
///
/// After an error, what is written is dropped and what cannot be read is missing. Whoever relies on the rows asks
/// for the [`failure`](Self::failure) afterwards.
#[derive(Debug, Clone)]
pub struct Spill(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    folder: PathBuf,
    limits: SpillLimits,
    file: OnceLock<Option<File>>,
    length: AtomicU64,
    whole_events: AtomicU64,
    failure: OnceLock<io::Error>,
}

impl Default for Spill {
    fn default() -> Self {
        Self::new(std::env::temp_dir(), SpillLimits::default())
    }
}

impl Spill {
    pub fn new(folder: PathBuf, limits: SpillLimits) -> Self {
        Self(Arc::new(Shared { folder, limits, ..Shared::default() }))
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub(crate) fn failure(&self) -> Option<&io::Error> {
        self.0.failure.get()
    }

    /// Whether a trace of this many events may stay in memory, beside those that were let to before.
    pub(crate) fn lets_stay(&self, events: u64) -> bool {
        let sum = |kept: u64| Some(kept + events).filter(|&sum| sum <= self.0.limits.whole_events);
        self.0.whole_events.fetch_update(Relaxed, Relaxed, sum).is_ok()
    }

    /// Gives the offset of the bytes.
    fn append(&self, bytes: &[u8]) -> u64 {
        let offset = self.0.length.fetch_add(bytes.len() as u64, Relaxed);
        let file = self.0.file.get_or_init(|| self.note(tempfile::tempfile_in(self.folder())));
        if let Some(file) = file.as_ref().filter(|_| self.failure().is_none()) {
            self.note(file.write_all_at(bytes, offset));
        }
        offset
    }

    fn read(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let (file, mut bytes) =
            (self.0.file.get()?.as_ref().filter(|_| self.failure().is_none())?, vec![0; length]);
        self.note(file.read_exact_at(&mut bytes, offset)).map(|()| bytes)
    }

    fn note<T>(&self, outcome: io::Result<T>) -> Option<T> {
        outcome.map_err(|error| self.0.failure.set(error)).ok()
    }
}
