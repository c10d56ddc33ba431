//! The client's buffers: each thread fills its own as it queues work, and they go back once that work is complete.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, Once};
use std::time::Duration;

use stepscope_sim_core::ffi::lock;
use stepscope_sim_core::tool::{Placed, Table};

use crate::error::{Code, Result};
use crate::faults::Fault;
use crate::records::{DEVICE_TIMES, Record};
use crate::{settings, switches};

/// How often CUPTI's own thread looks for full buffers.
const WORKER_PERIOD: Duration = Duration::from_millis(50);

pub type Request = extern "C" fn(start: &mut *mut u8, bytes: &mut usize, most_records: &mut usize);
pub type Complete =
    extern "C" fn(context: *mut c_void, stream: u32, start: *mut u8, bytes: usize, valid: usize);

struct Buffer {
    start: *mut u8,
    bytes: usize,
    valid: usize,
    records_left: usize,
    /// The offset of each record of device work, and when that work runs.
    work: Vec<(usize, Range<u64>)>,
    /// By deferred id, the offsets of the records of work that has no times yet.
    unsettled: BTreeMap<u64, usize>,
    /// By offset.
    faults: BTreeMap<usize, Fault>,
    complete_at: u64,
}

// SAFETY: the client gave the memory over until we hand it back, from whichever thread.
unsafe impl Send for Buffer {}

impl Buffer {
    fn request(request: Request) -> Option<Self> {
        let (mut start, mut bytes, mut most_records) = (std::ptr::null_mut(), 0, 0);
        request(&mut start, &mut bytes, &mut most_records);
        let records_left = if most_records == 0 { usize::MAX } else { most_records };
        (!start.is_null()).then_some(Self {
            start,
            bytes,
            valid: 0,
            records_left,
            work: Vec::new(),
            unsettled: BTreeMap::new(),
            faults: BTreeMap::new(),
            complete_at: 0,
        })
    }

    fn fits(&self, record: &Record) -> bool {
        self.records_left > 0 && self.valid + record.bytes().len() <= self.bytes
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.bytes);
        // SAFETY: it lies within the memory that the client gave.
        unsafe { self.start.add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    fn set_times(&mut self, offset: usize, placed: &Placed) {
        self.complete_at = self.complete_at.max(placed.end);
        self.work.push((offset, placed.start..placed.end));
    }

    fn append(&mut self, record: &Record, work: Option<(&Placed, Option<Fault>)>) {
        self.write(self.valid, record.bytes());
        self.faults.extend(work.and_then(|(_, fault)| Some((self.valid, fault?))));
        match work.map(|(placed, _)| placed) {
            Some(placed) if placed.deferred_id == 0 => self.set_times(self.valid, placed),
            Some(placed) => drop(self.unsettled.insert(placed.deferred_id, self.valid)),
            None => {}
        }
        self.valid += record.bytes().len();
        self.records_left -= 1;
    }

    /// Gives the work that has finished by `time` its times, on the client's clock.
    fn stamp(&mut self, driver: &Table, time: u64) {
        let clock_offset = settings::clock_offset();
        for (offset, runs) in std::mem::take(&mut self.work).into_iter().filter(|(_, runs)| runs.end <= time)
        {
            let times = [(driver.real_start)(runs.start), (driver.real_end)(runs.end)]
                .map(|time| time.wrapping_add(clock_offset));
            let times = self.faults.get(&offset).map_or(times, |fault| fault.spoil(times));
            self.write(offset + DEVICE_TIMES, times.map(u64::to_ne_bytes).as_flattened());
        }
    }
}

struct Buffers {
    callbacks: Option<(Request, Complete)>,
    /// By thread.
    filling: BTreeMap<libc::pthread_t, Buffer>,
    full: VecDeque<Buffer>,
}

static BUFFERS: Mutex<Buffers> =
    Mutex::new(Buffers { callbacks: None, filling: BTreeMap::new(), full: VecDeque::new() });
/// Held while buffers go back, so that a flush also waits for those that another thread is delivering.
static DELIVERING: Mutex<()> = Mutex::new(());
pub static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// As with NVIDIA's, a later client silently takes the callbacks over, with the buffers that are out.
pub fn register(request: Request, complete: Complete) {
    lock(&BUFFERS).callbacks = Some((request, complete));
    static WORKER: Once = Once::new();
    let work = || loop {
        std::thread::sleep(WORKER_PERIOD);
        let _ = deliver(Which::Full);
    };
    WORKER.call_once(|| drop(std::thread::Builder::new().name("simulated-cupti".into()).spawn(work)));
}

/// Adds `record`, or counts it as dropped. Device work comes with where it is placed, and what will spoil its times.
pub fn append(record: &Record, work: Option<(&Placed, Option<Fault>)>) {
    // SAFETY: it has no preconditions.
    let thread = unsafe { libc::pthread_self() };
    let Buffers { callbacks, filling, full } = &mut *lock(&BUFFERS);
    if !filling.get(&thread).is_some_and(|buffer| buffer.fits(record)) {
        full.extend(filling.remove(&thread));
        filling.extend(callbacks.and_then(|(request, _)| Some((thread, Buffer::request(request)?))));
    }
    match filling.get_mut(&thread).filter(|buffer| buffer.fits(record)) {
        Some(buffer) => buffer.append(record, work),
        None => drop(DROPPED.fetch_add(1, Relaxed)),
    }
}

/// Gives the record with that deferred id its times, unless a forced flush has taken it.
pub fn settle(placed: &Placed) {
    let buffers = &mut *lock(&BUFFERS);
    for buffer in buffers.full.iter_mut().chain(buffers.filling.values_mut()) {
        if let Some(offset) = buffer.unsettled.remove(&placed.deferred_id) {
            return buffer.set_times(offset, placed);
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Which {
    /// Full buffers whose work is all complete.
    Full,
    /// Any buffer whose work is all complete.
    Complete,
    /// Every buffer. Work that is not complete has no times.
    All,
}

pub fn deliver(which: Which) -> Result {
    let _delivering = lock(&DELIVERING);
    let driver = settings::DRIVER_TABLE.get().ok_or(Code::INVALID_OPERATION)?;
    let time = (driver.now)();
    switches::append_new(|record| append(record, None));
    let mut buffers = lock(&BUFFERS);
    let (_, complete) = buffers.callbacks.ok_or(Code::INVALID_OPERATION)?;
    let is_due =
        |buffer: &Buffer| which == Which::All || buffer.unsettled.is_empty() && buffer.complete_at <= time;
    let (mut due, later): (VecDeque<_>, _) = std::mem::take(&mut buffers.full).into_iter().partition(is_due);
    buffers.full = later;
    due.extend(
        buffers.filling.extract_if(.., |_, buffer| which != Which::Full && is_due(buffer)).map(|it| it.1),
    );
    drop(buffers);
    for mut buffer in due {
        buffer.stamp(driver, time);
        complete(std::ptr::null_mut(), 0, buffer.start, buffer.bytes, buffer.valid);
    }
    Ok(())
}
