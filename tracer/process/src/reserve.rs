//! The part of the output disk that stepscope leaves to the job, whose checkpoints often go there too.

use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

const SHARE_OF_DISK: u64 = 20;
const LEAST_BYTES: u64 = 4 << 30;
/// On a cluster's file system, asking for the free space is a call to its servers.
const ASK_EVERY: Duration = Duration::from_secs(2);
/// The other tasks of a job write too, so only this share of the spare bytes is used without asking again.
const SHARE_UNASKED: u64 = 1024;

pub struct Reserve {
    bytes: u64,
    /// What may be written before the disk is asked again.
    allowance: u64,
    asked_at: Instant,
}

struct Space {
    total: u64,
    free: u64,
}

impl Reserve {
    /// 5% of the file's disk or 4 GiB, whichever is more, but at most half of what is free now.
    pub fn on_disk_of(file: &File) -> Self {
        let bytes =
            space(file).map_or(0, |disk| (disk.total / SHARE_OF_DISK).max(LEAST_BYTES).min(disk.free / 2));
        Self { bytes, allowance: 0, asked_at: Instant::now() }
    }

    /// Fails if `bytes` more in the file would come out of the reserve.
    pub fn admit(&mut self, file: &File, bytes: u64) -> io::Result<()> {
        if bytes > self.allowance || self.asked_at.elapsed() > ASK_EVERY {
            let free = space(file).map_or(u64::MAX, |disk| disk.free);
            let spare = free.saturating_sub(self.bytes);
            if bytes > spare {
                let megabytes = free as f64 / 1e6;
                let message = format!(
                    "the output disk is nearly full, and its last {megabytes:.1} MB are left to the job"
                );
                return Err(io::Error::new(io::ErrorKind::StorageFull, message));
            }
            (self.allowance, self.asked_at) = ((spare / SHARE_UNASKED).max(bytes), Instant::now());
        }
        self.allowance -= bytes;
        Ok(())
    }
}

/// `None` where the file system does not say, as with some mounts of object stores.
fn space(file: &File) -> Option<Space> {
    let disk = nix::sys::statvfs::fstatvfs(file).ok().filter(|disk| disk.blocks() > 0)?;
    let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
    Some(Space { total: bytes(disk.blocks()), free: bytes(disk.blocks_available()) })
}
