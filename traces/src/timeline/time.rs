use std::cmp::Ordering;
use std::fmt;
use std::ops::{Add, AddAssign, Sub, SubAssign};

/// A length of time, or an offset between two clocks, in nanoseconds. An instant is a [`Timestamp`].
pub type Ns = i64;

/// An instant on a timeline's own clock.
#[derive(Default, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Timestamp(i64);

impl Timestamp {
    pub const MIN: Self = Self(i64::MIN);
    pub const MAX: Self = Self(i64::MAX);
    pub const ZERO: Self = Self(0);

    /// The instant this long after the clock's zero.
    #[inline(always)]
    pub const fn from_ns(ns: Ns) -> Self {
        Self(ns)
    }

    /// How long after the clock's zero it is.
    #[inline(always)]
    pub const fn ns(self) -> Ns {
        self.0
    }

    #[inline]
    pub fn saturating_add(self, length: Ns) -> Self {
        Self(self.0.saturating_add(length))
    }

    #[inline]
    pub fn saturating_add_unsigned(self, length: u64) -> Self {
        Self(self.0.saturating_add_unsigned(length))
    }

    #[inline]
    pub fn saturating_sub(self, length: Ns) -> Self {
        Self(self.0.saturating_sub(length))
    }

    /// As `self - earlier`, but saturating.
    #[inline]
    pub fn since(self, earlier: Self) -> Ns {
        self.0.saturating_sub(earlier.0)
    }

    #[inline]
    pub fn abs_diff(self, other: Self) -> u64 {
        self.0.abs_diff(other.0)
    }

    #[inline]
    pub fn midpoint(self, other: Self) -> Self {
        Self(self.0.midpoint(other.0))
    }

    /// The nearest instant within [`Interval::LIMIT`] of zero.
    #[inline]
    pub fn clamped(self) -> Self {
        Self(self.0.clamp(-Interval::LIMIT, Interval::LIMIT))
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl Ord for Timestamp {
    #[inline(always)]
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

// Not derived: in an unoptimised build, each derived comparison is a chain of calls.
impl PartialOrd for Timestamp {
    #[inline(always)]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }

    #[inline(always)]
    fn lt(&self, other: &Self) -> bool {
        self.0 < other.0
    }

    #[inline(always)]
    fn le(&self, other: &Self) -> bool {
        self.0 <= other.0
    }

    #[inline(always)]
    fn gt(&self, other: &Self) -> bool {
        self.0 > other.0
    }

    #[inline(always)]
    fn ge(&self, other: &Self) -> bool {
        self.0 >= other.0
    }
}

impl Sub for Timestamp {
    type Output = Ns;

    #[inline(always)]
    fn sub(self, earlier: Self) -> Ns {
        self.0 - earlier.0
    }
}

impl Add<Ns> for Timestamp {
    type Output = Self;

    #[inline(always)]
    fn add(self, length: Ns) -> Self {
        Self(self.0 + length)
    }
}

impl AddAssign<Ns> for Timestamp {
    #[inline(always)]
    fn add_assign(&mut self, length: Ns) {
        self.0 += length;
    }
}

impl Sub<Ns> for Timestamp {
    type Output = Self;

    #[inline(always)]
    fn sub(self, length: Ns) -> Self {
        Self(self.0 - length)
    }
}

impl SubAssign<Ns> for Timestamp {
    #[inline(always)]
    fn sub_assign(&mut self, length: Ns) {
        self.0 -= length;
    }
}

/// The half-open interval `start..end`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval {
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Interval {
    /// Readers keep every time within this distance of zero, so that a difference of two never overflows.
    pub const LIMIT: Ns = Ns::MAX / 2;

    pub const ALL: Self = Self { start: Timestamp(-Self::LIMIT), end: Timestamp(Self::LIMIT) };

    /// An interval that ends before it starts becomes empty.
    #[inline]
    pub fn new(start: Timestamp, end: Timestamp) -> Self {
        Self { start, end: end.max(start) }
    }

    pub fn len(self) -> Ns {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    pub fn contains(self, at: Timestamp) -> bool {
        self.start <= at && at < self.end
    }

    pub fn encloses(self, other: Self) -> bool {
        self.start <= other.start && other.end <= self.end
    }

    /// Whether an event at `time` belongs to this window. One that ends at its start does, as an instant must.
    #[inline]
    pub(crate) fn meets(self, time: Self) -> bool {
        time.start < self.end && time.end >= self.start
    }

    /// The time in both, if there is any.
    #[inline]
    pub fn intersection(self, other: Self) -> Option<Self> {
        let both = Self::new(self.start.max(other.start), self.end.min(other.end));
        (!both.is_empty()).then_some(both)
    }

    /// The smallest interval that holds both.
    #[inline]
    pub fn hull(self, other: Self) -> Self {
        Self::new(self.start.min(other.start), self.end.max(other.end))
    }
}

/// Sorted, with those that overlap or touch joined.
pub(crate) fn disjoint(mut intervals: Vec<Interval>) -> Vec<Interval> {
    intervals.sort_unstable();
    intervals.dedup_by(|next, merged| {
        let touches = next.start <= merged.end;
        if touches {
            *merged = merged.hull(*next);
        }
        touches
    });
    intervals
}
