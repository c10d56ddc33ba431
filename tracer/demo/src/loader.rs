//! Worker processes, each of which decodes its share of every batch and sends it down a pipe.

use std::io::{self, PipeReader, PipeWriter, Read, Write};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::{prctl, wait::waitpid};
use nix::unistd::{ForkResult, Pid, fork};

use crate::dataset::{Dataset, IMAGE_BYTES};

const WORKERS: usize = 2;
const SHARE_IMAGES: usize = 2;
const SHARE_BYTES: usize = SHARE_IMAGES * IMAGE_BYTES;
pub const BATCH_BYTES: usize = WORKERS * SHARE_BYTES;

pub struct Loader {
    pipes: Vec<PipeReader>,
    workers: Vec<Pid>,
}

impl Loader {
    /// Forks the workers. The process may have no other thread, and so cannot have opened the GPU yet.
    pub fn start(dataset: &Dataset, batches: usize) -> Result<Self> {
        let mut loader = Self { pipes: Vec::new(), workers: Vec::new() };
        for worker in 0..WORKERS {
            let (reader, writer) = io::pipe()?;
            // So that a worker can be a batch or two ahead.
            let _ = fcntl(&writer, FcntlArg::F_SETPIPE_SZ(SHARE_BYTES as i32));
            loader.pipes.push(reader);
            // SAFETY: there is no other thread, and the child never returns from here.
            match unsafe { fork() }.context("cannot start a loader worker")? {
                ForkResult::Child => {
                    loader.pipes.clear();
                    run_worker(|| produce(dataset, worker, batches, writer))
                }
                ForkResult::Parent { child } => loader.workers.push(child),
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
            let _ = waitpid(pid, None);
        }
    }
}

fn run_worker(work: impl FnOnce() -> Result<()>) -> ! {
    let _ = prctl::set_name(c"loader-worker");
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
