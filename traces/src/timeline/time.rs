/// Nanoseconds on a timeline's own clock, or a length of time.
pub type Ns = i64;

/// The half-open interval `start..end`.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Interval {
    pub start: Ns,
    pub end: Ns,
}

impl Interval {
    /// Readers keep every time within this distance of zero, so that a difference of two never overflows.
    pub const LIMIT: Ns = Ns::MAX / 2;

    pub const ALL: Self = Self { start: -Self::LIMIT, end: Self::LIMIT };

    /// An interval that ends before it starts becomes empty.
    #[inline]
    pub fn new(start: Ns, end: Ns) -> Self {
        Self { start, end: end.max(start) }
    }

    pub fn len(self) -> Ns {
        self.end - self.start
    }

    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    pub fn contains(self, at: Ns) -> bool {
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
