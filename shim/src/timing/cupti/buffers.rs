//! The buffers that CUPTI fills, and what it drops.

use super::records::{Activity, Record};
use super::validation::Validator;
use super::{LIBRARY, Library};
use crate::cuda::Api;
use crate::cuda::types::Handle;
use crate::library::output;
use crate::text::text_id;
use crate::thread::{guarded, warn};
use crate::timing::activity_writer::{self, ActivityWriter};
use crate::timing::lock;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, Mutex};
use stepscope_wire::now;
use stepscope_wire::record::DeviceOp;

/// About a thousand launches. While the device is busy only full buffers come back, so a larger one would
/// hold more of what a killed job loses.
const BUFFER_BYTES: usize = 256 << 10;

/// The latest end of an operation so far: what is found missing later is taken to come after it.
static KNOWN_UNTIL: AtomicU64 = AtomicU64::new(0);
/// When CUPTI was last asked what it has dropped. Threads' buffers come back out of turn, so this may be the earlier.
static ASKED_AT: AtomicU64 = AtomicU64::new(0);
static VALIDATOR: Mutex<Validator> = Mutex::new(Validator::new());
static TOLD_OF_WORK: AtomicBool = AtomicBool::new(false);

pub(super) fn nothing_lost_before_now() {
    KNOWN_UNTIL.fetch_max(now(), Relaxed);
    ASKED_AT.store(now(), Relaxed);
}

pub(super) fn has_told_of_work() -> bool {
    TOLD_OF_WORK.load(Relaxed)
}

/// From `malloc`, which is what a profiler that takes over would expect of a buffer that it is handed.
pub(super) extern "C" fn requested(buffer: &mut *mut u8, bytes: &mut usize, most_records: &mut usize) {
    // SAFETY: no preconditions.
    *buffer = unsafe { libc::malloc(BUFFER_BYTES) }.cast();
    *bytes = if buffer.is_null() { 0 } else { BUFFER_BYTES };
    *most_records = 0;
}

pub(super) unsafe extern "C" fn completed(
    context: Handle,
    stream: u32,
    buffer: *mut u8,
    _: usize,
    filled: usize,
) {
    guarded(|| {
        let (api, library) = (Api::get()?, LIBRARY.get()?);
        let known_until = KNOWN_UNTIL.load(Relaxed);
        dump(buffer, filled);
        let activities = activities(library, buffer, filled);
        count_dropped(api, library, context, stream);
        let mut has_wrong_times = false;
        activity_writer::write(api, |out| {
            has_wrong_times = publish(out, library, &activities, &mut lock(api, &VALIDATOR), known_until);
        });
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        if has_wrong_times && !HAS_WARNED.swap(true, Relaxed) {
            warn("CUPTI gave some of the GPU's work impossible times. That work counts as lost.");
        }
        Some(())
    });
    // SAFETY: the buffer is from `requested`, and CUPTI has done with it.
    unsafe { libc::free(buffer.cast()) };
}

/// Saves a buffer as it came, to become a test fixture, if `STEPSCOPE_CUPTI_DUMP` names a folder.
fn dump(buffer: *const u8, filled: usize) {
    static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("STEPSCOPE_CUPTI_DUMP").map(PathBuf::from));
    if let Some(folder) = FOLDER.as_ref().filter(|_| filled > 0) {
        // SAFETY: CUPTI has filled that much of it.
        let bytes = unsafe { std::slice::from_raw_parts(buffer, filled) };
        let _ = std::fs::write(folder.join(format!("{}-{}.cupti", std::process::id(), now())), bytes);
    }
}

fn activities(library: &Library, buffer: *mut u8, filled: usize) -> Vec<Activity> {
    let mut activities = Vec::new();
    let mut record = std::ptr::null();
    while filled > 0 && library.functions.next_record(buffer, filled, &mut record).is_ok() {
        // SAFETY: CUPTI has just found the record, and the buffer is freed later.
        activities.extend(unsafe { Record::new(record) }.decode(library.version));
    }
    activities
}

/// Says whether any work had times that cannot be true, other than zeroes.
fn publish(
    out: &mut ActivityWriter,
    library: &Library,
    activities: &[Activity],
    validator: &mut Validator,
    known_until: u64,
) -> bool {
    let delivered = now();
    for activity in activities {
        if let &Activity::Call { kind, id, record } = activity
            && library.apis.iter().any(|api| api.kind == kind && api.is_wanted(id))
            && validator.admit_call(&record, delivered)
        {
            out.correlation(record);
        }
    }
    let (mut untimed, mut untimed_since, mut has_wrong_times) = (0, u64::MAX, false);
    for activity in activities {
        // Switches with holes fit the kernels badly, and are then not believed.
        if let &Activity::Switch(switch) = activity {
            out.writer.try_write(switch);
        }
        let Activity::Op(op, name) = activity else { continue };
        TOLD_OF_WORK.store(true, Relaxed);
        if !validator.admit_op(op, delivered) {
            untimed += 1;
            untimed_since = untimed_since.min(validator.launch_of(op).unwrap_or(known_until));
            has_wrong_times |= op.start != 0 && op.end != 0;
        } else {
            KNOWN_UNTIL.fetch_max(op.end, Relaxed);
            let name = text_id(out.writer, name.bytes());
            out.op(DeviceOp { name, ..*op });
        }
    }
    if untimed > 0 {
        out.lose(untimed_since, untimed);
    }
    has_wrong_times
}

pub(super) fn count_dropped(api: &Api, library: &Library, context: Handle, stream: u32) {
    let since = ASKED_AT.swap(now(), Relaxed).min(KNOWN_UNTIL.load(Relaxed));
    if let Ok(dropped @ 1..) = output(|dropped| library.functions.dropped_records(context, stream, dropped)) {
        TOLD_OF_WORK.store(true, Relaxed);
        let dropped = dropped.try_into().unwrap_or(u32::MAX);
        activity_writer::write(api, |activity| activity.lose(since, dropped));
    }
}
