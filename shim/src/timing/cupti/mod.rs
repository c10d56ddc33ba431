//! Device timing from CUPTI's activity records.

mod api;
mod buffers;
mod locate;
pub(super) mod other_subscriber;
mod records;
mod validation;

use crate::cuda::types::Handle;
use crate::cuda::{Api, queues_work};
use crate::library::{ABSENT, output};
use api::{Functions, describe};
use records::kind;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::SystemTime;

const DEVICE_KINDS: [u32; 3] = [kind::CONCURRENT_KERNEL, kind::MEMCPY, kind::MEMSET];
const VERSION_WITH_SWITCHES: u32 = 130100;
const THREAD_ID_SYSTEM: u32 = 1;
const FLUSH_FORCED: u32 = 1;
const ATTRIBUTE_POOL_LIMIT: u32 = 2;
/// Of 3.2 MB and 100,000 records each. CUPTI's own limit of 250 would let it take 800 MB from a job that needs them.
const MOST_DEVICE_BUFFERS: usize = 20;
/// Above every callback id.
const CALLBACK_IDS: u32 = 2048;

/// For the callbacks, which get no argument of ours.
static LIBRARY: OnceLock<Library> = OnceLock::new();
/// A timestamp callback cannot be taken back, so for the next profiler ours tells CUPTI's default time.
static STOPPED: AtomicBool = AtomicBool::new(false);
/// When the first kernel was launched under CUPTI; zero before.
static FIRST_LAUNCH: AtomicU64 = AtomicU64::new(0);

struct Library {
    functions: Functions,
    version: u32,
    /// The driver's, then the runtime's.
    apis: [TracedApi; 2],
}

/// Hooks never see CUPTI's correlation ids. Its records of the calls that queue work have them.
struct TracedApi {
    kind: u32,
    /// The callback ids of those calls, sorted; none if CUPTI does not name them.
    calls: Vec<u32>,
}

impl TracedApi {
    fn new(functions: &Functions, kind: u32, domain: u32) -> Self {
        let name = |id| output(|name| functions.callback_name(domain, id, name));
        let calls = (1..CALLBACK_IDS).filter(|&id| name(id).is_ok_and(|name| queues_work(name.bytes())));
        Self { kind, calls: calls.collect() }
    }

    /// Older versions of CUPTI record all calls or none.
    fn set(&self, functions: &Functions, on: bool) -> Result<(), i32> {
        let one = if self.kind == kind::DRIVER {
            Functions::trace_driver_call
        } else {
            Functions::trace_runtime_call
        };
        let accepted = self.calls.iter().filter(|&&id| one(functions, id, on.into()).is_ok()).count();
        match (accepted, on) {
            (0, true) => functions.enable(self.kind),
            (0, false) => functions.disable(self.kind),
            _ => Ok(()),
        }
    }

    fn is_wanted(&self, id: u32) -> bool {
        self.calls.is_empty() || self.calls.binary_search(&id).is_ok()
    }
}

/// Our hold on CUPTI.
pub(super) struct Cupti {
    library: &'static Library,
    subscriber: Option<Handle>,
    /// The settings as they were found.
    thread_id_type: u32,
    pool_limit: Option<usize>,
}

impl Cupti {
    /// On failure, gives the reason for the report.
    pub fn start(api: &Api) -> Result<Self, String> {
        if other_subscriber::seen() {
            return Err(other_subscriber::REASON.into());
        }
        let functions = Functions::new(&locate::cupti(api)?);
        // Subscribing is how CUPTI's clients claim it, and how they learn of Nsight.
        let subscriber = match output(|subscriber| functions.subscribe(subscriber, ignore_callback, 0)) {
            Err(ABSENT) => None,
            other => Some(other.map_err(|error| describe(&functions, error))?),
        };
        let version = output(|version| functions.version(version)).unwrap_or(0);
        let apis = [(kind::DRIVER, 1), (kind::RUNTIME, 2)]
            .map(|(kind, domain)| TracedApi::new(&functions, kind, domain));
        let thread_id_type = output(|kind| functions.thread_id_type(kind)).unwrap_or(0);
        let pool_limit =
            output(|limit| functions.attribute(ATTRIBUTE_POOL_LIMIT, &mut size_of::<usize>(), limit)).ok();
        let library = LIBRARY.get_or_init(|| Library { functions, version, apis });
        let cupti = Self { library, subscriber, thread_id_type, pool_limit };
        validation::start();
        cupti.configure().and_then(|()| cupti.enable()).inspect_err(|_| cupti.stop(api))?;
        Ok(cupti)
    }

    fn limit_pool(&self, mut buffers: usize) {
        let _ =
            self.library.functions.set_attribute(ATTRIBUTE_POOL_LIMIT, &mut size_of::<usize>(), &mut buffers);
    }

    fn configure(&self) -> Result<(), String> {
        self.limit_pool(MOST_DEVICE_BUFFERS);
        let functions = &self.library.functions;
        functions
            .set_clock(timestamp)
            .and_then(|()| functions.set_thread_id_type(THREAD_ID_SYSTEM))
            .and_then(|()| functions.set_buffer_callbacks(buffers::requested, buffers::completed))
            .map_err(|error| describe(functions, error))
    }

    pub fn enable(&self) -> Result<(), String> {
        let Library { functions, apis, .. } = self.library;
        buffers::nothing_lost_before_now();
        let [driver, runtime] = apis;
        DEVICE_KINDS
            .into_iter()
            .try_for_each(|kind| functions.enable(kind))
            .and_then(|()| driver.set(functions, true))
            .map_err(|error| describe(functions, error))?;
        // Not every job has a runtime or peers, so these are no reason to fail.
        let _ = (runtime.set(functions, true), functions.enable(kind::PEER_MEMCPY));
        if self.library.version >= VERSION_WITH_SWITCHES {
            let _ = functions.enable(kind::CONTEXT_SWITCH);
        }
        Ok(())
    }

    pub fn disable(&self) {
        let Library { functions, apis, .. } = self.library;
        for kind in DEVICE_KINDS.into_iter().chain([kind::PEER_MEMCPY, kind::CONTEXT_SWITCH]) {
            let _ = functions.disable(kind);
        }
        for api in apis {
            let _ = api.set(functions, false);
        }
    }

    /// Takes the buffers whose work has all finished.
    pub fn read(&self, api: &Api) {
        self.flush(api, 0);
    }

    fn flush(&self, api: &Api, flags: u32) {
        let _ = self.library.functions.flush(flags);
        buffers::count_dropped(api, self.library, 0, 0);
    }

    /// Takes back every buffer and undoes every setting. `cuptiFinalize` is not safe while the job runs.
    pub fn stop(&self, api: &Api) {
        let functions = &self.library.functions;
        self.disable();
        self.flush(api, FLUSH_FORCED);
        STOPPED.store(true, Relaxed);
        let _ = functions.set_thread_id_type(self.thread_id_type);
        self.pool_limit.into_iter().for_each(|limit| self.limit_pool(limit));
        let _ = self.subscriber.map(|subscriber| functions.unsubscribe(subscriber));
    }

    pub fn has_gone_bad(&self) -> bool {
        validation::has_gone_bad()
    }

    /// When the first kernel was launched, if CUPTI has told of none: it may not know this GPU.
    pub fn silent_since(&self) -> Option<u64> {
        Some(FIRST_LAUNCH.load(Relaxed)).filter(|&launch| launch != 0 && !buffers::has_told_of_work())
    }
}

#[inline]
pub(super) fn expects_records() -> bool {
    FIRST_LAUNCH.load(Relaxed) != 0
}

#[inline]
pub(super) fn expect_records(launch: u64) {
    if !expects_records() {
        FIRST_LAUNCH.store(launch, Relaxed);
    }
}

extern "C" fn timestamp() -> u64 {
    if STOPPED.load(Relaxed) {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
    } else {
        stepscope_wire::now()
    }
}

extern "C" fn ignore_callback(_data: usize, _domain: u32, _id: u32, _details: usize) {}
