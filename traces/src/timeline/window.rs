//! Which events belong to a window. Every kind of trace gathers at least those, and [`cut`] drops the rest.

use super::lists::{Listed, each_list};
use super::{Call, Interval, Ns, StateChange, Thread, Timeline};
use std::ops::Range;

impl Timeline {
    /// A thread's state is known at the start of a window if it began no longer than this before.
    pub const LOOK_BACK: Ns = 500_000_000;
}

/// Gives `window` the events of `whole` that it needs for `time`.
pub(crate) fn gather(whole: &Timeline, window: &mut Timeline, time: Interval) {
    each_list!(T => for (list, all) in T::lists_mut(window).zip(T::lists(whole)) {
        list.extend(all[range_in(all, time)].iter().filter(|&event| is_wanted(event, time)));
    });
    set_calls(window, |index, thread, launches| {
        let all = &whole.threads[index].calls;
        let range = calls_in(all, time, launches);
        thread.calls = all[range.clone()].to_vec();
        range.start
    });
}

pub(crate) fn cut(window: &mut Timeline, time: Interval) {
    each_list!(T => for list in T::lists_mut(window) {
        match T::IS_CHANGE {
            true => keep(list, range_in(list, time)),
            false => list.retain(|event| is_wanted(event, time)),
        }
    });
    set_calls(window, |_, thread, launches| {
        let range = calls_in(&thread.calls, time, launches);
        keep(&mut thread.calls, range.clone());
        range.start
    });
    for thread in &mut window.threads {
        let oldest = time.start.saturating_sub(Timeline::LOOK_BACK);
        if let Some(first) = thread.states.first_mut().filter(|first| first.at < oldest) {
            *first = StateChange { at: time.start, waker: first.waker, ..StateChange::default() };
        }
        if thread.stacks_sampled && thread.stacks.first().is_some_and(|first| first.at < time.start) {
            thread.stacks.remove(0);
        }
    }
}

/// Changes are chosen by their place in the list, and not one by one.
#[inline]
pub(crate) fn is_wanted<T: Listed>(event: &T, time: Interval) -> bool {
    T::IS_CHANGE || time.meets(event.time())
}

/// Lets `choose` give each thread a stretch of its calls, and makes the operations point into that.
///
/// It is told which indices the operations point at now, and gives the index of the first call that it chose.
pub(crate) fn set_calls(
    window: &mut Timeline,
    mut choose: impl FnMut(usize, &mut Thread, Option<Range<usize>>) -> usize,
) {
    let mut bounds = vec![(u32::MAX, 0); window.threads.len()];
    for launch in window.devices.iter().flat_map(|device| &device.ops).filter_map(|op| op.launch) {
        let (lowest, highest) = &mut bounds[launch.thread.index()];
        (*lowest, *highest) = (launch.index.min(*lowest), launch.index.max(*highest));
    }
    let mut are_in_place = true;
    let chosen: Vec<Range<usize>> = (window.threads.iter_mut().zip(bounds).enumerate())
        .map(|(index, (thread, (lowest, highest)))| {
            let launches = (lowest <= highest).then(|| lowest as usize..highest as usize + 1);
            let first = choose(index, thread, launches.clone());
            are_in_place &= launches.is_none_or(|it| first == 0 && it.end <= thread.calls.len());
            first..first + thread.calls.len()
        })
        .collect();
    if are_in_place {
        return;
    }
    for op in window.devices.iter_mut().flat_map(|device| &mut device.ops) {
        op.launch = op.launch.and_then(|mut launch| {
            // Only a read that failed leaves one out.
            let range =
                Some(&chosen[launch.thread.index()]).filter(|it| it.contains(&(launch.index as usize)))?;
            launch.index -= range.start as u32;
            Some(launch)
        });
    }
}

/// From the first event that meets `time`, or the change that holds at its start, to the last that starts in it.
fn range_in<T: Listed>(list: &[T], time: Interval) -> Range<usize> {
    let list = &list[..list.partition_point(|event| event.time().start < time.end)];
    let first = match T::IS_CHANGE {
        true => list.partition_point(|change| change.time().start < time.start).saturating_sub(1),
        false => list.iter().position(|event| time.meets(event.time())).unwrap_or(list.len()),
    };
    first..list.len()
}

fn calls_in(calls: &[Call], time: Interval, launches: Option<Range<usize>>) -> Range<usize> {
    let range = range_in(calls, time);
    launches.map_or(range.clone(), |launches| range.start.min(launches.start)..range.end.max(launches.end))
}

fn keep<T>(list: &mut Vec<T>, range: Range<usize>) {
    list.truncate(range.end);
    list.drain(..range.start);
}
