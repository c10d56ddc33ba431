//! Searching and sorting for lists of events, which are asked for and arrive nearly in order of time.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Where the last search of one list ended. The next starts there, and so costs the logarithm of the
/// distance between the two rather than that of the list's length. No result depends on it.
#[derive(Debug, Default)]
pub struct SearchHint(AtomicUsize);

impl SearchHint {
    /// As [`slice::partition_point`].
    #[inline(always)]
    pub fn search<T>(&self, items: &[T], is_before: impl Fn(&T) -> bool) -> usize {
        self.search_indices(items.len(), |index| is_before(&items[index]))
    }

    /// The first of `0..count` that is not before the point sought, or `count`.
    #[inline(always)]
    pub fn search_indices(&self, count: usize, is_before: impl Fn(usize) -> bool) -> usize {
        let near = self.0.load(Relaxed).min(count);
        let found = search_from(near, count, is_before);
        if found != near {
            self.0.store(found, Relaxed);
        }
        found
    }
}

#[inline(always)]
fn search_from(near: usize, count: usize, is_before: impl Fn(usize) -> bool) -> usize {
    if near < count && is_before(near) {
        let is_next = near + 1 == count || !is_before(near + 1);
        if is_next { near + 1 } else { gallop(near + 2, count, true, is_before) }
    } else if near == 0 || is_before(near - 1) {
        near
    } else {
        gallop(0, near - 1, false, is_before)
    }
}

/// Finds a point in `low..=high` by strides that double from one end, and then by halves.
#[inline(never)]
fn gallop(mut low: usize, mut high: usize, upwards: bool, is_before: impl Fn(usize) -> bool) -> usize {
    let mut stride = 1_usize;
    while low < high {
        let reach = (stride - 1).min((high - low - 1) / 2);
        let probe = if upwards { low + reach } else { high - 1 - reach };
        if is_before(probe) {
            low = probe + 1;
        } else {
            high = probe;
        }
        stride = stride.saturating_mul(2);
    }
    low
}

/// A stable sort that takes one pass and no memory where items are near their places, as those of
/// concurrent streams are.
pub fn sort_nearly_sorted<T, K: Ord>(items: &mut [T], key: impl Fn(&T) -> K) {
    const MOVES_AN_ITEM: usize = 32;
    let Some(mut greatest) = items.first().map(&key) else { return };
    let mut moves_left = MOVES_AN_ITEM * items.len();
    for index in 1..items.len() {
        let own = key(&items[index]);
        if greatest <= own {
            greatest = own;
            continue;
        }
        let place = search_from(index - 1, index - 1, |earlier| key(&items[earlier]) <= own);
        let Some(left) = moves_left.checked_sub(index - place) else { return items.sort_by_key(key) };
        moves_left = left;
        items[place..=index].rotate_right(1);
    }
}
