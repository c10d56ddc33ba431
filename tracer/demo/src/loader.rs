//! Worker processes, each of which decodes its share of every batch and sends it down a pipe.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};

use crate::dataset::{Dataset, IMAGE_BYTES};

const WORKERS: usize = 2;
const SHARE_IMAGES: usize = 2;
const SHARE_BYTES: usize = SHARE_IMAGES * IMAGE_BYTES;
pub const BATCH_BYTES: usize = WORKERS * SHARE_BYTES;

pub struct Loader {
    pipes: Vec<PipeReader>,
    workers: Vec<libc::pid_t>,
}

impl Loader {
    /// Forks the workers. The process may have no other thread, and so cannot have opened the GPU yet.
    pub fn start(dataset: &Dataset, batches: usize) -> Result<Self> {
        let mut loader = Self { pipes: Vec::new(), workers: Vec::new() };
        for worker in 0..WORKERS {
            let (reader, writer) = io::pipe()?;
            // SAFETY: it only sizes our pipe, so that a worker can be a batch or two ahead.
            unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, SHARE_BYTES as i32) };
            loader.pipes.push(reader);
            // SAFETY: there is no other thread, and the child never returns from here.
            match unsafe { libc::fork() } {
                -1 => return Err(io::Error::last_os_error()).context("cannot start a loader worker"),
                0 => {
                    loader.pipes.clear();
                    run_worker(|| produce(dataset, worker, batches, writer))
                }
                pid => loader.workers.push(pid),
            }
        }
        Ok(loader)
    }

    pub fn next_batch(&mut self, batch: &mut [u8]) -> Result<()> {
        let mut shares = self.pipes.iter_mut().zip(batch.chunks_mut(SHARE_BYTES));
        shares.try_for_each(|(pipe, share)| pipe.read_exact(share)).context("a loader worker stopped")
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        // A worker that has batches left ends when it finds its pipe closed.
        self.pipes.clear();
        for &pid in &self.workers {
            // SAFETY: it is our child, and its status is not wanted.
            unsafe { libc::waitpid(pid, std::ptr::null_mut(), 0) };
        }
    }
}

fn run_worker(work: impl FnOnce() -> Result<()>) -> ! {
    // SAFETY: the name is terminated.
    unsafe { libc::prctl(libc::PR_SET_NAME, c"loader-worker".as_ptr()) };
    let result = work().inspect_err(|error| eprintln!("loader worker: {error:#}"));
    // SAFETY: it ends the child without the parent's destructors, which would remove the data set.
    unsafe { libc::_exit(result.is_err().into()) }
}

fn produce(dataset: &Dataset, worker: usize, batches: usize, mut pipe: PipeWriter) -> Result<()> {
    for batch in 0..batches {
        let first = (batch * WORKERS + worker) * SHARE_IMAGES;
        let images =
            (first..first + SHARE_IMAGES).map(|index| dataset.image(index)).collect::<Result<Vec<_>>>()?;
        if pipe.write_all(&images.concat()).is_err() {
            break;
        }
    }
    Ok(())
}
