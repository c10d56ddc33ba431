//! Turns the paths that the user names into the timelines of one job.

use crate::terminal::notice;
use anyhow::{Context, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use stepscope_traces::{Timeline, import, recording};

struct TraceFile {
    path: PathBuf,
    bytes: u64,
    /// Found in a folder, where other files are to be expected.
    found: bool,
}

enum Loaded {
    Trace(Box<Timeline>),
    SomethingElse(anyhow::Error),
}

pub fn job(paths: &[PathBuf]) -> Result<Vec<Timeline>> {
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for path in paths {
        collect(path, false, &mut seen, &mut files)?;
    }
    let (mut timelines, mut skipped) = (Vec::new(), Vec::new());
    for (file, loaded) in files.iter().zip(read_in_parallel(&files)) {
        match loaded? {
            Loaded::Trace(timeline) if is_packed_copy(&timeline, &timelines) => {
                notice(format_args!("skipped {}: it is also there unpacked", file.path.display()))
            }
            Loaded::Trace(timeline) => timelines.push(*timeline),
            Loaded::SomethingElse(error) if file.found => skipped.push(error),
            Loaded::SomethingElse(error) => return Err(error),
        }
    }
    if timelines.is_empty() {
        let folders: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let example = skipped.first().map(|error| format!(" ({error:#})")).unwrap_or_default();
        bail!("{} holds no recording or trace{example}", folders.join(", "));
    }
    skipped.iter().for_each(|error| notice(format_args!("skipped {error:#}")));
    Ok(timelines)
}

/// Whether this is `NAME.gz`, and `NAME` holds the same capture. It would count as one more rank.
fn is_packed_copy(packed: &Timeline, others: &[Timeline]) -> bool {
    let name = packed.origin.label.strip_suffix(".gz");
    others
        .iter()
        .any(|other| Some(&*other.origin.label) == name && other.origin.recorded == packed.origin.recorded)
}

/// `seen` keeps a file that is named twice from becoming two ranks, and a link from leading in a circle.
fn collect(
    path: &Path,
    found: bool,
    seen: &mut HashSet<(u64, u64)>,
    files: &mut Vec<TraceFile>,
) -> Result<()> {
    let cannot_read = || format!("cannot read {}", path.display());
    let metadata = match fs::metadata(path).with_context(cannot_read) {
        Err(dangling) if found => {
            notice(format_args!("{dangling:#}"));
            return Ok(());
        }
        metadata => metadata?,
    };
    if !seen.insert((metadata.dev(), metadata.ino())) {
        return Ok(());
    }
    if !metadata.is_dir() {
        if metadata.is_file() || !found {
            files.push(TraceFile { path: path.to_owned(), bytes: metadata.len(), found });
        }
        return Ok(());
    }
    let own_recording = path.join(recording::FILE_NAME);
    if own_recording.exists() {
        if path.join("run-2").join(recording::FILE_NAME).exists() {
            let (folder, later) = (path.display(), path.join("run-*"));
            let later = later.display();
            notice(format_args!(
                "{folder} is the first of several recordings: later runs or tasks are in {later}"
            ));
        }
        return collect(&own_recording, false, seen, files);
    }
    let entries = fs::read_dir(path).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(cannot_read)?;
    entries.retain(|entry| entry.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    entries.sort();
    entries.iter().try_for_each(|entry| collect(entry, true, seen, files))
}

fn read_in_parallel(files: &[TraceFile]) -> Vec<Result<Loaded>> {
    let bar = ProgressBar::new(files.iter().map(|file| file.bytes).sum());
    if let Ok(style) = ProgressStyle::with_template("reading {wide_bar} {bytes} of {total_bytes}") {
        bar.set_style(style);
    }
    let mut results: Vec<Result<Loaded>> =
        files.iter().map(|_| Err(anyhow!("a file was not read"))).collect();
    let queue = Mutex::new(files.iter().zip(&mut results));
    let work = || {
        while let Some((file, result)) = queue.lock().ok().and_then(|mut queue| queue.next()) {
            *result = read(&file.path, &|bytes| bar.inc(bytes));
        }
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(files.len());
    std::thread::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(work);
        }
        work();
    });
    bar.finish_and_clear();
    results
}

fn read(path: &Path, progress: &(dyn Fn(u64) + Sync)) -> Result<Loaded> {
    if is_recording(path) {
        return read_recording(path, progress).map(|timeline| Loaded::Trace(timeline.into()));
    }
    match import::read_file(path, progress) {
        Ok(timeline) => Ok(Loaded::Trace(timeline.into())),
        Err(error) if error.is_not_a_trace() => Ok(Loaded::SomethingElse(anyhow!("{error}"))),
        Err(error) => Err(anyhow!("{error}")),
    }
}

fn is_recording(path: &Path) -> bool {
    let mut start = Vec::new();
    // Looking into a pipe would take its first bytes from the importer.
    let peeked =
        path.is_file() && File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).is_ok();
    path.ends_with(recording::FILE_NAME) || peeked && recording::is_recording(&start)
}

pub fn read_recording(path: &Path, progress: &dyn Fn(u64)) -> Result<Timeline> {
    let cannot_read = || format!("cannot read {}", path.display());
    let bytes = fs::read(path).with_context(cannot_read)?;
    ensure!(!bytes.is_empty(), "{} is empty: nothing of the job was recorded", path.display());
    let mut timeline = recording::read(&bytes, progress).with_context(cannot_read)?;
    timeline.origin.label = path.display().to_string();
    Ok(timeline)
}
