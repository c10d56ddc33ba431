//! The exported functions.

use std::ffi::{c_char, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use stepscope_sim_core::callbacks;
use stepscope_sim_core::ffi::{Out, lock, put};

use crate::buffers::{self, Complete, DROPPED, Request, Which};
use crate::error::{Code, Result, given};
use crate::faults::POOL_LIMIT;
use crate::records;
use crate::settings::{self, CLOCK, Clock, SYSTEM_THREAD_IDS, TRACED_CALLS, TRACED_RUNTIME_CALLS};
use crate::tracing::{self, attach};

const VERSION: u32 = 130_202;
const DRIVER_API_DOMAIN: u32 = 1;
const RUNTIME_API_DOMAIN: u32 = 2;
const FLUSH_FORCED: u32 = 1;
const ATTRIBUTE_POOL_LIMIT: u32 = 2;

/// The handle of the one subscriber, or zero.
static SUBSCRIBER: AtomicUsize = AtomicUsize::new(0);

type Opaque = *const c_void;

macro_rules! exports {
    ($($name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> Code {
            Code::of(|| $body)
        }
    )*};
}

fn subscribe(subscriber: Out<usize>) -> Result {
    static LAST_HANDLE: AtomicUsize = AtomicUsize::new(0x5200_0000_0000);
    attach()?;
    let (subscriber, handle) = (given(subscriber)?, LAST_HANDLE.fetch_add(16, Relaxed));
    SUBSCRIBER
        .compare_exchange(0, handle, Relaxed, Relaxed)
        .map_err(|_| Code::MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)?;
    subscriber.write(handle);
    Ok(())
}

/// Callbacks would tell correlation ids, which are to come from activity records alone.
fn refuse_callbacks(enable: u32, subscriber: usize) -> Result {
    given((subscriber != 0 && SUBSCRIBER.load(Relaxed) == subscriber).then_some(()))?;
    if enable == 0 { Ok(()) } else { Err(Code::NOT_SUPPORTED) }
}

fn next_record(buffer: *const u8, valid: usize, record: &mut *const u8) -> Result {
    let size_at = |offset: usize| {
        (offset + 4 <= valid).then_some(()).ok_or(Code::MAX_LIMIT_REACHED)?;
        // SAFETY: the caller gave `valid` bytes, and each record starts with its kind.
        records::size(unsafe { buffer.add(offset).cast::<u32>().read_unaligned() }).ok_or(Code::INVALID_KIND)
    };
    given((!buffer.is_null()).then_some(()))?;
    let current = (!record.is_null()).then(|| given(record.addr().checked_sub(buffer.addr()))).transpose()?;
    let next = current.map_or(Ok(0), |current| size_at(current).map(|size| current + size))?;
    (next + size_at(next)? <= valid).then_some(()).ok_or(Code::MAX_LIMIT_REACHED)?;
    *record = buffer.wrapping_add(next);
    Ok(())
}

exports! {
    cuptiGetVersion(version: Out<u32>) {
        given(put(version, VERSION))
    }
    cuptiGetResultString(code: Code, name: Out<*const c_char>) {
        given(put(name, given(code.name())?.as_ptr().cast()))
    }
    cuptiGetCallbackName(domain: u32, callback: u32, name: Out<*const c_char>) {
        let known = match domain {
            DRIVER_API_DOMAIN => callbacks::name(callback),
            RUNTIME_API_DOMAIN => callbacks::runtime_name(callback),
            _ => None,
        };
        given(put(name, given(known)?.as_ptr()))
    }
    cuptiGetTimestamp(time: Out<u64>) {
        given(put(time, settings::real_time()))
    }
    cuptiSubscribe(subscriber: Out<usize>, _callback: Opaque, _data: Opaque) {
        subscribe(subscriber)
    }
    cuptiSubscribe_v2(subscriber: Out<usize>, _callback: Opaque, _data: Opaque, _parameters: Opaque) {
        subscribe(subscriber)
    }
    cuptiUnsubscribe(subscriber: usize) {
        let before = SUBSCRIBER.compare_exchange(subscriber, 0, Relaxed, Relaxed);
        given(before.ok().filter(|&handle| handle != 0)).map(drop)
    }
    cuptiEnableCallback(enable: u32, subscriber: usize, _domain: u32, _callback: u32) {
        refuse_callbacks(enable, subscriber)
    }
    cuptiEnableDomain(enable: u32, subscriber: usize, _domain: u32) {
        refuse_callbacks(enable, subscriber)
    }
    cuptiFinalize() {
        attach()?;
        settings::switch_all_off();
        SUBSCRIBER.store(0, Relaxed);
        Ok(())
    }
    cuptiSetThreadIdType(kind: u32) {
        SYSTEM_THREAD_IDS.store(given((kind <= 1).then_some(kind == 1))?, Relaxed);
        Ok(())
    }
    cuptiGetThreadIdType(kind: Out<u32>) {
        given(put(kind, SYSTEM_THREAD_IDS.load(Relaxed).into()))
    }
    cuptiActivityRegisterTimestampCallback(clock: Option<Clock>) {
        attach()?;
        *lock(&CLOCK) = given(clock)?;
        Ok(())
    }
    cuptiActivityRegisterCallbacks(request: Option<Request>, complete: Option<Complete>) {
        attach()?;
        buffers::register(given(request)?, given(complete)?);
        Ok(())
    }
    cuptiActivityEnable(kind: u32) {
        tracing::switch(kind, true)
    }
    cuptiActivityDisable(kind: u32) {
        tracing::switch(kind, false)
    }
    cuptiActivityEnableDriverApi(callback: u32, enable: u8) {
        attach()?;
        given(TRACED_CALLS.get(callback as usize))?.store(enable != 0, Relaxed);
        Ok(())
    }
    cuptiActivityEnableRuntimeApi(callback: u32, enable: u8) {
        attach()?;
        given(TRACED_RUNTIME_CALLS.get(callback as usize))?.store(enable != 0, Relaxed);
        Ok(())
    }
    // The other attributes size buffers on the device, which has none.
    cuptiActivitySetAttribute(attribute: u32, _bytes: Opaque, value: *const usize) {
        attach()?;
        if attribute == ATTRIBUTE_POOL_LIMIT {
            // SAFETY: this attribute's value is a `size_t`.
            POOL_LIMIT.store(*given(unsafe { value.as_ref() })?, Relaxed);
        }
        Ok(())
    }
    cuptiActivityGetAttribute(attribute: u32, _bytes: Opaque, value: Out<usize>) {
        attach()?;
        given(put(value.filter(|_| attribute == ATTRIBUTE_POOL_LIMIT), POOL_LIMIT.load(Relaxed)))
    }
    // It only paces the delivery of full buffers, which is always prompt here.
    cuptiActivityFlushPeriod(_milliseconds: u32) {
        attach()
    }
    cuptiActivityFlushAll(flags: u32) {
        attach()?;
        buffers::deliver(if flags & FLUSH_FORCED == 0 { Which::Complete } else { Which::All })
    }
    cuptiActivityGetNumDroppedRecords(_context: Opaque, _stream: u32, dropped: Out<usize>) {
        given(dropped)?.write(DROPPED.swap(0, Relaxed));
        Ok(())
    }
    cuptiActivityGetNextRecord(buffer: *const u8, valid: usize, record: Option<&mut *const u8>) {
        next_record(buffer, valid, given(record)?)
    }
}
