//! Other tools' traces, read into timelines.

mod capture;
mod error;
mod kineto;
mod nsys;
mod vocabulary;

pub use error::ImportError;
pub use kineto::KINETO;
pub use nsys::NSYS;

use crate::Limit;
use crate::Timeline;
use error::Cause;
use std::fs::File;
use std::io::Read;
use std::path::Path;

const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
const NSIGHT_REPORT_MAGIC: &[u8] = b"NVIDIA Tegra Profiler Report";

/// Reads a Kineto trace or an Nsight Systems SQLite export, whatever the file is called.
///
/// `progress` is given each further number of bytes of the file that has been consumed.
pub fn read(path: &Path, progress: &(dyn Fn(u64) + Sync)) -> Result<Timeline, ImportError> {
    let refuse = |cause| ImportError::new(path, refine(cause, path));
    let mut timeline = import(path, progress).map_err(refuse)?;
    Limit::check_devices(&timeline).map_err(|limit| refuse(limit.into()))?;
    timeline.origin.label = path.display().to_string();
    Ok(timeline)
}

fn import(path: &Path, progress: &(dyn Fn(u64) + Sync)) -> Result<Timeline, Cause> {
    let mut file = File::open(path)?;
    let mut head = Vec::new();
    file.by_ref().take(NSIGHT_REPORT_MAGIC.len() as u64).read_to_end(&mut head)?;
    if head.starts_with(NSIGHT_REPORT_MAGIC) {
        return Err(Cause::NsightReport);
    }
    if !head.starts_with(SQLITE_MAGIC) {
        return kineto::read(&head, file, progress);
    }
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(Cause::PipedDatabase);
    }
    let timeline = nsys::read(path)?;
    progress(metadata.len());
    Ok(timeline)
}

/// Nsight's own formats are undocumented, so where the content says nothing the name picks the advice.
fn refine(cause: Cause, path: &Path) -> Cause {
    let named_like_a_report =
        path.extension().is_some_and(|ending| ending == "nsys-rep" || ending == "qdrep");
    match cause {
        Cause::Other(_) if named_like_a_report => Cause::NsightReport,
        cause => cause,
    }
}

/// Such as `1 event` or `2 events`.
fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
