//! The ledger's files. Each interval goes to `HOST.journal` at once. Every five minutes their sum moves to
//! `DATE-HOST.ledger`, and the journal starts again. A crash in between leaves both, and readers count one.

use anyhow::{Context, Result, anyhow};
use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use stepscope_analyzer::billing::Tally;
use stepscope_traces::Ns;
use stepscope_traces::ledger::{self, Record};

const PERIOD: Ns = 300_000_000_000;
/// While the ledger cannot be written, this many sums wait in memory, and the rest in the journal alone.
const MOST_SUMS: usize = 4096;

pub(crate) struct Journal {
    folder: PathBuf,
    host: String,
    file: File,
    sums: Vec<Record>,
    /// Whether the journal holds records that `sums` lacks.
    behind: bool,
    period: Ns,
}

impl Journal {
    pub fn open(folder: &Path, host: &str) -> Result<Self> {
        let host = host.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let path = folder.join(format!("{host}.{}", ledger::JOURNAL_EXTENSION));
        let open = || -> Result<Self> {
            fs::create_dir_all(folder)?;
            let file = open_to_append(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => return Err(anyhow!("another stepscope is writing it")),
                // Some network file systems have no locks, and a second writer's records count once anyway.
                Ok(()) | Err(TryLockError::Error(_)) => {}
            }
            let mut journal =
                Self { folder: folder.into(), host, file, sums: Vec::new(), behind: true, period: 0 };
            journal.fold().map(|()| journal)
        };
        open().with_context(|| format!("cannot keep the ledger in {}", path.display()))
    }

    pub fn append<'a>(&mut self, records: impl Iterator<Item = &'a Record> + Clone) -> Result<()> {
        let period = records.clone().next().map_or(self.period, |record| record.start_ns / PERIOD);
        let folded = if std::mem::replace(&mut self.period, period) == period { Ok(()) } else { self.fold() };
        self.behind |= self.sums.len() > MOST_SUMS;
        if !self.behind {
            records.clone().for_each(|record| add(&mut self.sums, record));
        }
        let written = write(&self.file, records).map_err(Into::into);
        folded.and(written).with_context(|| format!("cannot write the ledger in {}", self.folder.display()))
    }

    /// Moves the sums to the ledger.
    pub fn fold(&mut self) -> Result<()> {
        if self.behind {
            let mut bytes = vec![0; self.file.metadata()?.len() as usize];
            self.file.read_exact_at(&mut bytes, 0)?;
            self.sums.clear();
            ledger::read(bytes.as_slice(), |record| add(&mut self.sums, &record))?;
        }
        if let Some(first) = self.sums.first() {
            let date = jiff::Timestamp::from_nanosecond(first.start_ns.into())?.strftime("%F");
            let file =
                open_to_append(&self.folder.join(format!("{date}-{}.{}", self.host, ledger::EXTENSION)))?;
            write(&file, self.sums.iter())?;
            file.sync_data()?;
            File::open(&self.folder)?.sync_all()?;
        }
        self.sums.clear();
        self.behind = false;
        Ok(self.file.set_len(0)?)
    }
}

fn add(sums: &mut Vec<Record>, record: &Record) {
    let latest = sums.iter_mut().rev().find(|sum| sum.gpu.uuid == record.gpu.uuid);
    if !latest.is_some_and(|sum| sum.absorb(record)) {
        sums.push(record.clone());
    }
}

fn open_to_append(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).append(true).create(true).open(path)
}

/// In one write, which first ends any line that a crash or a full disk left unfinished.
fn write<'a>(mut file: &File, mut records: impl Iterator<Item = &'a Record>) -> io::Result<()> {
    let (length, mut last) = (file.metadata()?.len(), [0]);
    let mut lines: Vec<u8> = match ledger::HEADER.get(length as usize..) {
        Some(rest) => rest.into(),
        None => {
            file.read_exact_at(&mut last, length - 1).map(|()| if last == *b"\n" { "" } else { "\n" })?.into()
        }
    };
    records.try_for_each(|record| ledger::encode(record, &mut lines))?;
    file.write_all(&lines)
}

/// `path` if it is a ledger's file, or those in it and in its folders. What may hold records but cannot be
/// read is a warning in `tally`.
pub fn ledger_files(path: &Path, tally: &mut Tally) -> Vec<PathBuf> {
    if !path.is_dir() {
        return Vec::from_iter(is_ledger(path).then(|| path.into()));
    }
    let (mut files, mut folders, mut seen) = (Vec::new(), vec![path.to_owned()], BTreeSet::new());
    while let Some(folder) = folders.pop() {
        // Links may lead in a circle.
        if !seen.insert(folder.canonicalize().unwrap_or_else(|_| folder.clone())) {
            continue;
        }
        let mut leave_out =
            |path: &Path, why: &dyn Display| tally.warn(format!("{} is left out: {why}", path.display()));
        let entries = fs::read_dir(&folder).inspect_err(|error| leave_out(&folder, error));
        for path in entries.into_iter().flatten().flatten().map(|entry| entry.path()) {
            match fs::metadata(&path) {
                Ok(found) if found.is_dir() => folders.push(path),
                Ok(_) if is_ledger(&path) => files.push(path),
                Ok(_) if path.file_stem().is_some_and(|stem| is_named_so(stem.as_ref())) => {
                    leave_out(&path, &"it is not a ledger; unpack it if it is compressed");
                }
                Ok(_) => {}
                Err(error) => leave_out(&path, &error),
            }
        }
    }
    files.sort();
    files
}

fn is_ledger(path: &Path) -> bool {
    let mut start = Vec::new();
    let mut peek = || File::open(path).and_then(|file| file.take(32).read_to_end(&mut start));
    is_named_so(path) || path.is_file() && peek().is_ok() && ledger::is_ledger(&start)
}

fn is_named_so(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == ledger::EXTENSION) || is_journal(path)
}

fn is_journal(path: &Path) -> bool {
    path.extension().is_some_and(|end| end == ledger::JOURNAL_EXTENSION)
}

/// Adds the records of `files` to `tally`, oldest first.
pub fn read_ledgers(files: &[PathBuf], tally: &mut Tally) -> Result<()> {
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let (journals, mut ledgers): (Vec<&PathBuf>, _) = files.iter().partition(|path| is_journal(path));
    ledgers.sort_by_key(|path| path.file_name());
    // First, or a journal could move to a ledger that has been read already.
    let latest = journals.iter().map(|path| fs::read(path).with_context(|| cannot_read(path)));
    let latest = latest.collect::<Result<Vec<_>>>()?;
    let mut read = |path: &Path, file: &mut dyn io::BufRead| -> Result<()> {
        let damaged = ledger::read(file, |record| tally.add(&record)).with_context(|| cannot_read(path))?;
        if damaged > 0 {
            tally.warn(format!(
                "{}: damaged lines: {damaged}; time that no other record has is unobserved",
                path.display()
            ));
        }
        Ok(())
    };
    for path in ledgers {
        read(
            path,
            &mut BufReader::with_capacity(1 << 16, File::open(path).with_context(|| cannot_read(path))?),
        )?;
    }
    journals.iter().zip(&latest).try_for_each(|(path, bytes)| read(path, &mut bytes.as_slice()))
}
