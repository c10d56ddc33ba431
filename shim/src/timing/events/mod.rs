//! Device timing from a pair of CUDA events around each piece of work.
//!
//! Launching threads record the events; only the reader asks for their times, and never waits for one.

mod clock;
mod context;
pub(crate) mod graphs;
mod timed;

use super::{activity_writer, lock};
use crate::cuda::types::{Handle, Stream};
use crate::cuda::{Api, Teardown, Work};
use crate::library::output;
use context::Context;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use stepscope_wire::now;
use stepscope_wire::record::CallKind;
use timed::{Content, Timed};

/// Set in our correlation ids, which keeps them apart from those that CUPTI gave earlier in the process.
const OUR_IDS: u32 = 1 << 31;

static CONTEXTS: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());
static LAST_ID: AtomicU32 = AtomicU32::new(0);

/// A call whose first event has been recorded, if that was possible.
pub(crate) struct Bracket {
    api: &'static Api,
    opened: Option<Opened>,
}

struct Opened {
    context: Arc<Context>,
    stream: Stream,
    events: [Handle; 2],
    at: u64,
}

impl Bracket {
    pub(super) fn open(api: &'static Api, stream: Option<Stream>) -> Self {
        let opened = stream.and_then(|stream| {
            let context = context_of(api, stream)?;
            let events = context.take_events(api)?;
            let at = now();
            api.record_event(events[0], stream).inspect_err(|_| context.return_events(api, [events])).ok()?;
            Some(Opened { context, stream, events, at })
        });
        Self { api, opened }
    }

    pub(super) fn close(self, kind: CallKind, work: Option<Work>, call: Range<u64>) -> u32 {
        let Self { api, opened } = self;
        let is_recorded = |opened: &Opened| api.record_event(opened.events[1], opened.stream).is_ok();
        let recorded = work.is_some() && opened.as_ref().is_some_and(is_recorded);
        let closed_at = now();
        match (opened, work.and_then(|work| Content::new(api, kind, work))) {
            (Some(Opened { context, stream, events, at }), Some(content)) if recorded => {
                let correlation = LAST_ID.fetch_add(1, Relaxed) | OUR_IDS;
                let bracketed = at..closed_at;
                context.submit(
                    api,
                    stream,
                    Timed { events, content, correlation, bracketed, returned_at: call.end },
                );
                correlation
            }
            (opened, content) => {
                if let Some(Opened { context, events, .. }) = opened {
                    context.return_events(api, [events]);
                }
                if let Some(content) = content {
                    activity_writer::write(api, |activity| activity.lose(call.start, content.operations()));
                }
                0
            }
        }
    }
}

/// A stream need not belong to the current context, and its events must belong to its own.
fn context_of(api: &Api, stream: Stream) -> Option<Arc<Context>> {
    let handle = output(|context| api.stream_context(stream, context))
        .or_else(|_| output(|context| api.current_context(context)))
        .ok()
        .filter(|&handle| handle != 0)?;
    let mut contexts = lock(api, &CONTEXTS);
    if !contexts.iter().any(|context| context.handle == handle) {
        contexts.push(Arc::new(api.within(handle, || Context::new(api, handle)).ok()?));
    }
    contexts.iter().find(|context| context.handle == handle).cloned()
}

pub(super) fn read(api: &Api) {
    let contexts = lock(api, &CONTEXTS).clone();
    for context in contexts {
        let _ = api.within(context.handle, || context.read(api));
    }
}

/// Our events went with the contexts that `teardown` has ended.
pub(super) fn forget_contexts(api: &Api, teardown: Teardown) {
    forget(api, |context| match teardown {
        Teardown::Destroy(handle) => context.handle == handle,
        Teardown::Reset(device) => context.device == device,
        Teardown::Release(device) => context.device == device && !api.has_primary_context(device),
    });
}

/// Counts the work that has not finished as lost.
pub(super) fn abandon(api: &Api) {
    forget(api, |_| true);
}

fn forget(api: &Api, has_ended: impl Fn(&Context) -> bool) {
    let ended: Vec<_> = lock(api, &CONTEXTS).extract_if(.., |context| has_ended(context)).collect();
    for context in ended {
        context.abandon(api);
    }
}
