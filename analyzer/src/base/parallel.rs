//! Uses more cores where there is enough work. No result depends on whether it does.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::sync::Mutex;
use std::thread::{self, Builder};
use stepscope_traces::Timeline;

/// Fewer events take a millisecond or two to go through.
const WORTH_A_THREAD: usize = 100_000;
/// Each holds memory of its own while it works.
const MOST_THREADS: usize = 4;

thread_local! {
    /// Whether this thread is one of several that share some work, so that more threads would gain nothing.
    static IS_SHARING: Cell<bool> = const { Cell::new(false) };
}

/// About how many events a pass over the timeline meets.
pub(crate) fn events(timeline: &Timeline) -> usize {
    let on_host = timeline.threads.iter().map(|thread| thread.states.len() + thread.stacks.len());
    on_host.chain(timeline.devices.iter().map(|device| device.ops.len())).sum()
}

fn is_worth_it(events: usize) -> bool {
    events >= WORTH_A_THREAD && !IS_SHARING.get()
}

/// The results of both, which go through about so many `events`.
pub(crate) fn join<A, B: Send>(
    events: usize,
    one: impl FnOnce() -> A,
    other: impl Fn() -> B + Sync,
) -> (A, B) {
    thread::scope(|scope| {
        let helper = is_worth_it(events).then(|| Builder::new().spawn_scoped(scope, &other).ok());
        (one(), helper.flatten().map_or_else(&other, finish))
    })
}

/// `work` of each item, in their order. Neighbours often wait for the same thing, so threads start from both ends.
pub(crate) fn map<T: Send, R: Send>(events: usize, items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    if !is_worth_it(events) || items.len() < 2 {
        return items.into_iter().map(work).collect();
    }
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS).min(items.len());
    let queue = Mutex::new(items.into_iter().enumerate());
    let worker = |number: usize| {
        let take = || {
            let mut queue = queue.lock().ok()?;
            if number.is_multiple_of(2) { queue.next() } else { queue.next_back() }
        };
        IS_SHARING.set(true);
        let results: Vec<_> = std::iter::from_fn(take).map(|(index, item)| (index, work(item))).collect();
        IS_SHARING.set(false);
        results
    };
    let mut results = thread::scope(|scope| {
        let start = |number| Builder::new().spawn_scoped(scope, move || worker(number)).ok();
        let helpers: Vec<_> = (1..threads).filter_map(start).collect();
        let mut results = worker(0);
        results.extend(helpers.into_iter().flat_map(finish));
        results
    });
    results.sort_unstable_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// As [`map`], but only a few results exist at a time, and work ends with the items that `merge` breaks in.
pub(crate) fn fold<T: Send, R: Send>(
    events: usize,
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
    mut merge: impl FnMut(R) -> ControlFlow<()>,
) {
    let mut items = items.into_iter().peekable();
    // It starts small, since `merge` may want only the first few.
    let mut batch = if is_worth_it(events) { 2 } else { 1 };
    while items.peek().is_some() {
        let results = map(events, items.by_ref().take(batch).collect(), &work);
        if results.into_iter().try_for_each(&mut merge).is_break() {
            return;
        }
        batch = if batch == 1 { 1 } else { (2 * batch).min(8 * MOST_THREADS) };
    }
}

fn finish<T>(helper: thread::ScopedJoinHandle<T>) -> T {
    helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
