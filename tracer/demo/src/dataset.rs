//! Images in files, each stored as the differences between neighbouring pixels.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;
use stepscope_process::thread_cpu_time;

use anyhow::{Context, Result};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use tempfile::TempDir;

pub const IMAGE_BYTES: usize = 3 * 224 * 224;
const FILES: usize = 32;
/// Decoding goes on for this much CPU time, so that the loader is the bottleneck on fast machines too.
const DECODE_TIME: Duration = Duration::from_millis(16);

pub struct Dataset {
    folder: TempDir,
}

impl Dataset {
    pub fn create() -> Result<Self> {
        // Unlike `/tmp`, this is seldom in memory.
        let builder = || tempfile::Builder::new().prefix("stepscope-demo-").to_owned();
        let on_disk = std::env::var_os("TMPDIR").is_none().then(|| builder().tempdir_in("/var/tmp").ok());
        let folder = on_disk.flatten().map_or_else(|| builder().tempdir(), Ok);
        let dataset =
            Self { folder: folder.context("cannot make a temporary folder for the demo's images")? };
        let mut pixels: Vec<_> = (0..IMAGE_BYTES).map(|at| (at * at % 251) as u8).collect();
        for path in (0..FILES).map(|index| dataset.path(index)) {
            pixels.rotate_left(1);
            fs::write(&path, &pixels).with_context(|| format!("cannot write {}", path.display()))?;
        }
        // Only what has reached the disk can leave the page cache.
        (0..FILES).try_for_each(|index| File::open(dataset.path(index))?.sync_data())?;
        (0..FILES).for_each(|index| dataset.evict(index));
        Ok(dataset)
    }

    fn path(&self, index: usize) -> PathBuf {
        self.folder.path().join(format!("image-{:03}.raw", index % FILES))
    }

    /// Makes the next read of an image go to the disk, as with a data set larger than memory.
    fn evict(&self, index: usize) {
        if let Ok(file) = File::open(self.path(index)) {
            let _ = posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED);
        }
    }

    pub fn image(&self, index: usize) -> Result<Vec<u8>> {
        let path = self.path(index);
        let mut pixels = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        self.evict(index);
        decode_image(&mut pixels);
        Ok(pixels)
    }
}

#[inline(never)]
fn decode_image(pixels: &mut [u8]) {
    let done = thread_cpu_time() + DECODE_TIME;
    while thread_cpu_time() < done {
        let mut previous = 0_u8;
        for pixel in &mut *pixels {
            previous = previous.wrapping_add(*pixel);
            *pixel = previous;
        }
    }
}
