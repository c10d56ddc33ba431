//! How many events lie between two instants, as far as an index tells without reading them.

use stepscope_traces::{Interval, Ns, Timestamp};

/// The count of events up to each of some instants. In between, they are taken to be spread evenly.
#[derive(Debug, Default)]
pub(crate) struct Density(Vec<(Timestamp, f64)>);

impl Density {
    /// So many events start in each of these intervals.
    pub fn new(blocks: impl IntoIterator<Item = (Interval, u64)>) -> Self {
        // Rates are whole numbers, in events per 2^64 ns, so that a block's end takes back exactly what its start added.
        const UNIT: f64 = (1_u128 << 64) as f64;
        let mut changes = Vec::new();
        for (time, count) in blocks {
            let end = time.end.saturating_add(1);
            let rate =
                (i128::from(count.min(u32::MAX.into())) << 64) / i128::from(end.abs_diff(time.start).max(1));
            changes.extend([(time.start, rate), (end, -rate)]);
        }
        changes.sort_unstable();
        let (mut points, mut rate) = (Vec::<(Timestamp, f64)>::new(), 0_i128);
        for (at, change) in changes {
            match points.last().copied() {
                Some((last, _)) if last == at => {}
                Some((last, count)) => {
                    points.push((at, count + rate as f64 / UNIT * at.abs_diff(last) as f64))
                }
                None => points.push((at, 0.0)),
            }
            rate += change;
        }
        Self(points)
    }

    pub fn total(&self) -> u64 {
        self.0.last().map_or(0, |&(_, count)| count.round() as u64)
    }

    pub fn before(&self, at: Timestamp) -> u64 {
        let next = self.0.partition_point(|&(instant, _)| instant <= at);
        let Some(&(start, low)) = next.checked_sub(1).map(|index| &self.0[index]) else { return 0 };
        let Some(&(end, high)) = self.0.get(next) else { return self.total() };
        (low + (high - low) * at.abs_diff(start) as f64 / end.abs_diff(start) as f64).round() as u64
    }

    pub fn within(&self, time: Interval) -> u64 {
        self.before(time.end).saturating_sub(self.before(time.start))
    }

    /// The instant by which there have been so many. None and all of them are as far off as time goes.
    pub fn reaching(&self, count: u64) -> Timestamp {
        let next = self.0.partition_point(|&(_, so_far)| so_far < count as f64);
        let Some(&(start, low)) = next.checked_sub(1).map(|index| &self.0[index]) else {
            return Interval::ALL.start;
        };
        let Some(&(end, high)) = self.0.get(next).filter(|_| count < self.total()) else {
            return Interval::ALL.end;
        };
        start
            .saturating_add_unsigned(
                (end.abs_diff(start) as f64 * (count as f64 - low) / (high - low)) as u64,
            )
            .min(end)
    }

    /// `time` with so many more events on each side.
    pub fn widened(&self, time: Interval, events: u64) -> Interval {
        let start = self.reaching(self.before(time.start).saturating_sub(events));
        Interval::new(start, self.reaching(self.before(time.end) + events)).hull(time)
    }

    /// Cuts `time` into parts that have the same number of events, and at most `events`.
    pub fn split(&self, time: Interval, events: u64) -> Vec<Interval> {
        let (first, all) = (self.before(time.start), self.within(time));
        let parts = all.div_ceil(events.max(1)).max(1);
        let place = |part: u64| first + (u128::from(all) * u128::from(part) / u128::from(parts)) as u64;
        let inner = (1..parts).map(|part| self.reaching(place(part)).clamp(time.start, time.end));
        let mut cuts: Vec<Timestamp> = std::iter::once(time.start).chain(inner).chain([time.end]).collect();
        cuts.dedup();
        cuts.windows(2).map(|pair| Interval::new(pair[0], pair[1])).collect()
    }
}

/// `time` on a clock that is ahead by so much.
pub(crate) fn shifted(time: Interval, by: Ns) -> Interval {
    let shift = |at: Timestamp| at.saturating_add(by).clamped();
    Interval::new(shift(time.start), shift(time.end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_follow_the_events_and_not_the_time() {
        let at = Timestamp::from_ns;
        let density =
            Density::new([(Interval::new(at(0), at(999)), 100), (Interval::new(at(9000), at(9099)), 300)]);
        assert_eq!([0, 500, 5000, 9050, 20_000].map(|ns| density.before(at(ns))), [0, 50, 100, 250, 400]);
        let parts = density.split(Interval::ALL, 200);
        assert_eq!(
            parts,
            [Interval::new(Interval::ALL.start, at(9033)), Interval::new(at(9033), Interval::ALL.end)]
        );
    }
}
