//! What queued work does to the host: moving bytes, computing kernels' values and calling host functions.
//!
//! Effects happen one at a time, in the order of their starts. Bytes move as early as that allows, which a
//! program without races cannot notice; a host function waits for its time. A thread is started only for a
//! host function or a large copy, and a caller that waits moves the bytes itself.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use stepscope_sim_core::ffi::lock;
use stepscope_sim_core::machine;

use crate::clock::now;
use crate::work::{Fill, Op, Transfer};

/// Fewer bytes than this move sooner than a thread wakes.
const SMALL_BYTES: u64 = 32 << 10;
/// The end of a wait is spun, as the kernel's timers are about this late.
const SPIN_NS: u64 = 60_000;

enum Effect {
    Copy(Transfer),
    Memset(Fill),
    /// A kernel's, which is quick and never calls the driver.
    Computation(Arc<dyn Fn() + Send + Sync>),
    Host(Arc<dyn Fn() + Send + Sync>),
}

struct Effects {
    /// By start, then by the order of queueing.
    pending: BTreeMap<(u64, u64), Effect>,
    queued: u64,
    /// The start of the effect that some thread is busy with.
    running: Option<u64>,
}

static EFFECTS: Mutex<Effects> = Mutex::new(Effects { pending: BTreeMap::new(), queued: 0, running: None });
static CHANGED: Condvar = Condvar::new();

thread_local!(static IS_WORKER: Cell<bool> = const { Cell::new(false) });

type Guard = MutexGuard<'static, Effects>;

impl Effects {
    fn first(&self) -> Option<(u64, &Effect)> {
        self.pending.first_key_value().map(|(&(start, _), effect)| (start, effect))
    }

    fn any_due_by(&self, time: u64) -> bool {
        self.running.into_iter().chain(self.first().map(|(start, _)| start)).any(|start| start <= time)
    }
}

pub fn in_host_function() -> bool {
    IS_WORKER.get()
}

pub fn queue(op: &Op, start: u64) {
    static MOST_BYTES: LazyLock<u64> = LazyLock::new(machine::most_bytes_moved);
    let effect = match (op, op.behaviour().cloned()) {
        (Op::Copy(copy), _) if copy.bytes() <= *MOST_BYTES => Effect::Copy(copy.clone()),
        (Op::Memset(fill), _) if fill.bytes() <= *MOST_BYTES => Effect::Memset(fill.clone()),
        (Op::Host(function), _) => Effect::Host(function.clone()),
        (_, Some(behaviour)) => Effect::Computation(Arc::new(move || behaviour.compute())),
        _ => return,
    };
    add(effect, start);
}

pub fn queue_computation(computation: Arc<dyn Fn() + Send + Sync>, start: u64) {
    add(Effect::Computation(computation), start);
}

fn add(effect: Effect, start: u64) {
    let small = match &effect {
        Effect::Copy(copy) => copy.bytes() <= SMALL_BYTES,
        Effect::Memset(fill) => fill.bytes() <= SMALL_BYTES,
        Effect::Computation(_) => true,
        Effect::Host(_) => false,
    };
    let mut effects = lock(&EFFECTS);
    if small && !effects.any_due_by(start) {
        return apply(&effect);
    }
    effects.queued += 1;
    let key = (start, effects.queued);
    effects.pending.insert(key, effect);
    drop(effects);
    static WORKER: Once = Once::new();
    WORKER.call_once(|| drop(std::thread::Builder::new().name("simulated-gpu".into()).spawn(work)));
    CHANGED.notify_all();
}

fn apply(effect: &Effect) {
    match effect {
        Effect::Copy(copy) => copy.move_bytes(),
        Effect::Memset(fill) => fill.set_bytes(),
        Effect::Computation(function) | Effect::Host(function) => function(),
    }
}

fn apply_first(mut effects: Guard) -> Guard {
    let Some(((start, _), effect)) = effects.pending.pop_first() else { return effects };
    effects.running = Some(start);
    drop(effects);
    apply(&effect);
    let mut effects = lock(&EFFECTS);
    effects.running = None;
    CHANGED.notify_all();
    effects
}

fn await_change(effects: Guard, at_most_ns: u64) -> Guard {
    CHANGED.wait_timeout(effects, Duration::from_nanos(at_most_ns)).unwrap_or_else(PoisonError::into_inner).0
}

fn work() {
    IS_WORKER.set(true);
    // SAFETY: it changes only this thread's policy, so that waking it never preempts a launcher.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_BATCH, &std::mem::zeroed()) };
    let mut effects = lock(&EFFECTS);
    loop {
        let delay = match effects.first().filter(|_| effects.running.is_none()) {
            Some((start, Effect::Host(_))) => start.saturating_sub(now()),
            Some(_) => 0,
            None => u64::MAX,
        };
        effects = if delay == 0 { apply_first(effects) } else { await_change(effects, delay) };
    }
}

/// Returns once every effect that starts by `time` has happened.
pub fn finish(time: u64) {
    let mut effects = lock(&EFFECTS);
    while effects.any_due_by(time) {
        let ours = effects.running.is_none() && !matches!(effects.first(), Some((_, Effect::Host(_))));
        effects = if ours { apply_first(effects) } else { await_change(effects, u64::MAX) };
    }
}

pub fn are_finished(time: u64) -> bool {
    !lock(&EFFECTS).any_due_by(time)
}

pub fn sleep_until(time: u64) {
    while let Some(left) = time.checked_sub(now()) {
        match left.checked_sub(SPIN_NS) {
            Some(asleep) => std::thread::sleep(Duration::from_nanos(asleep)),
            None => std::hint::spin_loop(),
        }
    }
}
