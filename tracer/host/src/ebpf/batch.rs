//! The kernel's records as plain bytes, which are the same in this process and from a collector's socket.

use stepscope_traces::Ns;

use super::record;
use stepscope_ebpf_abi::Totals;

/// The kernel programs, wherever they were loaded. Errors are the cause and the fix.
pub trait Feed: Send {
    /// Replaces `batch` with what has been written since the last call, as far as that fits.
    fn read(&mut self, batch: &mut Batch) -> Result<(), String>;

    /// It starts on.
    fn watch_scheduler(&mut self, on: bool) -> Result<(), String>;
}

/// The totals and when they were read, then each record after its length.
#[derive(Default)]
pub struct Batch(pub Vec<u8>);

impl Batch {
    /// The last record may go beyond it.
    pub const FULL_BYTES: usize = 1 << 20;

    pub fn begin(&mut self, totals: Totals, counted_at: Ns) {
        self.0.clear();
        self.0.extend(bytemuck::bytes_of(&totals));
        self.0.extend(counted_at.to_ne_bytes());
    }

    pub fn push(&mut self, record: &[u8]) {
        self.0.extend((record.len() as u32).to_ne_bytes());
        self.0.extend(record);
    }

    /// If it is not, it holds every record that was written before the totals were read.
    pub fn is_full(&self) -> bool {
        self.0.len() >= Self::FULL_BYTES
    }

    pub fn open(&self) -> Option<(Totals, Ns, impl Iterator<Item = &[u8]>)> {
        let (totals, rest) = record::split::<Totals>(&self.0)?;
        let (counted_at, mut rest) = record::split::<Ns>(rest)?;
        let records = std::iter::from_fn(move || {
            let (length, after) = record::split::<u32>(rest)?;
            let (record, after) = after.split_at_checked(length as usize)?;
            rest = after;
            Some(record)
        });
        Some((totals, counted_at, records))
    }
}
