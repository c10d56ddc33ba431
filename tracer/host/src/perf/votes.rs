//! Estimates the reason of a block that was too short to be sampled.
//!
//! Each sample of a blocked thread is a vote for a reason. Samples fall at random, so each reason gets votes in
//! proportion to the time spent on it. An unsampled block takes its reason from the votes of the same thread's blocks of
//! similar length. Its file or peer comes from recent votes only, since a job moves on from one to the next; if too few
//! of those are of similar length, the thread's other votes decide.

use std::collections::VecDeque;
use std::sync::Arc;

use stepscope_traces::Ns;

use crate::process_table::Activity;

/// How many of the latest samples of each class of length are kept.
const KEPT: usize = 16;
const QUORUM: usize = 3;
/// The share of the samples that must agree, in percent.
const MAJORITY: usize = 80;
/// Names come from the samples this long before the latest, and from a quorum at least. It is about how long a
/// block waits for its verdict, so they lie around it.
const NAMES_HOLD: Ns = 400_000_000;

/// Lengths of one class are within a factor of two.
fn class_of(length: Ns) -> u32 {
    length.max(1).ilog2()
}

#[derive(Default)]
pub struct Votes {
    samples: Vec<(u32, VecDeque<(Ns, Activity)>)>,
    /// The latest samples that named something, whatever the length of their blocks.
    named: VecDeque<(Ns, Activity)>,
    /// Worked out since the last sample.
    verdicts: Vec<(u32, Option<Activity>)>,
}

impl Votes {
    pub fn add(&mut self, at: Ns, length: Ns, activity: Activity) {
        let class = class_of(length);
        let index = self.samples.iter().position(|(other, _)| *other == class).unwrap_or_else(|| {
            self.samples.push((class, VecDeque::new()));
            self.samples.len() - 1
        });
        let samples = &mut self.samples[index].1;
        samples.truncate(KEPT - 1);
        samples.push_front((at, activity));
        self.verdicts.clear();
    }

    /// A sample still names what the thread works on if its block ended too soon for it to vote.
    pub fn add_name(&mut self, at: Ns, activity: &Activity) {
        if activity.resource.is_some() {
            self.named.truncate(KEPT - 1);
            self.named.push_front((at, activity.clone()));
            self.verdicts.clear();
        }
    }

    pub fn verdict(&mut self, length: Ns) -> Option<Activity> {
        let class = class_of(length);
        if let Some((_, verdict)) = self.verdicts.iter().find(|(other, _)| *other == class) {
            return verdict.clone();
        }
        // The nearest classes that have enough samples decide.
        let within = |reach| {
            let near = self.samples.iter().filter(|(other, _)| other.abs_diff(class) <= reach);
            near.flat_map(|(_, samples)| samples).collect::<Vec<_>>()
        };
        let verdict = (0..=2)
            .map(within)
            .find(|samples| samples.len() >= QUORUM)
            .and_then(|samples| self.count(&samples));
        self.verdicts.push((class, verdict.clone()));
        verdict
    }

    /// Whether more samples might give a `verdict` the name that it lacks.
    pub fn may_name(&self, verdict: &Activity) -> bool {
        verdict.resource.is_none()
            && self.named.front().is_some_and(|(_, latest)| latest.state == verdict.state)
    }

    /// Whether the name that a block of this length would get `at` that time needs a new sample to bear it out.
    pub fn is_name_stale(&mut self, length: Ns, at: Ns) -> bool {
        let Some(verdict) = self.verdict(length) else { return false };
        self.named
            .front()
            .is_some_and(|(named_at, latest)| latest.state == verdict.state && at - named_at > NAMES_HOLD / 4)
    }

    fn count(&self, samples: &[&(Ns, Activity)]) -> Option<Activity> {
        let like = |state| samples.iter().copied().filter(move |(_, sample)| sample.state == state);
        let mut states = samples.iter().map(|(_, sample)| sample.state);
        let state = states.find(|&state| like(state).count() * 100 >= samples.len() * MAJORITY)?;
        let named = || self.named.iter().filter(|(_, sample)| sample.state == state);
        let latest = named().chain(like(state)).map(|&(at, _)| at).max()?;
        let is_recent = |(at, _): &&(Ns, Activity)| latest - at <= NAMES_HOLD;
        let mut witnesses: Vec<_> = like(state).filter(is_recent).collect();
        if witnesses.len() < QUORUM && named().next().is_some_and(|sample| is_recent(&sample)) {
            witnesses = named().take(named().filter(is_recent).count().max(QUORUM)).collect();
        }
        let resource =
            unanimous(witnesses.iter().filter_map(|(_, sample)| sample.resource.as_ref()).collect());
        let mount = unanimous(witnesses.iter().filter_map(|(_, sample)| sample.mount.as_ref()).collect());
        Some(Activity { state, resource, mount, bytes: 0 })
    }
}

fn unanimous(names: Vec<&Arc<str>>) -> Option<Arc<str>> {
    (names.len() >= QUORUM && names.iter().all(|name| *name == names[0])).then(|| names[0].clone())
}

#[cfg(test)]
mod tests {
    use stepscope_traces::ThreadState::{self, Network, Sleep, Storage};

    use super::*;

    fn votes(samples: &[(Ns, ThreadState, usize)]) -> Votes {
        let mut votes = Votes::default();
        for &(length, state, times) in samples {
            (0..times).for_each(|_| votes.add(0, length, state.into()));
        }
        votes
    }

    #[test]
    fn only_blocks_of_like_length_count() {
        let mut votes = votes(&[(100_000, Storage, 5), (1_000_000, Sleep, 9)]);
        assert_eq!(votes.verdict(120_000), Some(Storage.into()));
        assert_eq!(votes.verdict(900_000), Some(Sleep.into()));
        assert_eq!(votes.verdict(5_000), None);
    }

    #[test]
    fn too_few_or_divided_samples_give_no_reason() {
        assert_eq!(votes(&[(100_000, Storage, 2)]).verdict(100_000), None);
        assert_eq!(votes(&[(100_000, Network, 7), (100_000, Sleep, 3)]).verdict(100_000), None);
    }

    #[test]
    fn a_file_that_was_read_long_ago_lends_the_next_no_name() {
        let (mut votes, file) =
            (Votes::default(), |name: &str| Activity { resource: Some(name.into()), ..Storage.into() });
        (0..5).for_each(|_| votes.add(0, 100_000, file("libtorch.so")));
        let mut after = |seconds: Ns| {
            votes.add_name(seconds * 1_000_000_000, &file("data"));
            votes.verdict(100_000).unwrap().resource
        };
        assert_eq!([after(5), after(6), after(7)], [None, None, Some("data".into())]);
    }

    #[test]
    fn files_that_differ_leave_their_mount() {
        let mut votes = Votes::default();
        let on_mount = Activity { mount: Some("/data".into()), ..Storage.into() };
        for file in ["/data/a", "/data/b", "/data/a"] {
            votes.add(0, 100_000, Activity { resource: Some(file.into()), ..on_mount.clone() });
        }
        assert_eq!(votes.verdict(100_000), Some(on_mount));
    }
}
