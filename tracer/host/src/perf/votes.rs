//! Gives a block that was too short to sample the reason of the thread's sampled blocks of like length.
//!
//! Samples fall at random, so they hit each reason in proportion to the time spent on it.

use std::collections::VecDeque;
use std::sync::Arc;

use stepscope_traces::Ns;

use crate::journal::Activity;

/// How many of the latest samples of each class of length are kept.
const KEPT: usize = 16;
const QUORUM: usize = 3;
/// The share of the samples that must agree, in percent.
const MAJORITY: usize = 80;

/// Lengths of one class are within a factor of two.
fn class_of(length: Ns) -> u32 {
    length.max(1).ilog2()
}

#[derive(Default)]
pub struct Votes {
    samples: Vec<(u32, VecDeque<Activity>)>,
    /// Worked out since the last sample.
    verdicts: Vec<(u32, Option<Activity>)>,
}

impl Votes {
    pub fn add(&mut self, length: Ns, activity: Activity) {
        let class = class_of(length);
        let index = self.samples.iter().position(|(other, _)| *other == class).unwrap_or_else(|| {
            self.samples.push((class, VecDeque::new()));
            self.samples.len() - 1
        });
        let samples = &mut self.samples[index].1;
        samples.truncate(KEPT - 1);
        samples.push_front(activity);
        self.verdicts.clear();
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
        let verdict =
            (0..=2).map(within).find(|samples| samples.len() >= QUORUM).and_then(|samples| count(&samples));
        self.verdicts.push((class, verdict.clone()));
        verdict
    }
}

fn count(samples: &[&Activity]) -> Option<Activity> {
    let like = |state| samples.iter().filter(move |sample| sample.state == state);
    let mut states = samples.iter().map(|sample| sample.state);
    let state = states.find(|&state| like(state).count() * 100 >= samples.len() * MAJORITY)?;
    let resource = unanimous(like(state).filter_map(|sample| sample.resource.as_ref()).collect());
    let mount = unanimous(like(state).filter_map(|sample| sample.mount.as_ref()).collect());
    Some(Activity { state, resource, mount, bytes: 0 })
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
            (0..times).for_each(|_| votes.add(length, state.into()));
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
    fn files_that_differ_leave_their_mount() {
        let mut votes = Votes::default();
        let on_mount = Activity { mount: Some("/data".into()), ..Storage.into() };
        for file in ["/data/a", "/data/b", "/data/a"] {
            votes.add(100_000, Activity { resource: Some(file.into()), ..on_mount.clone() });
        }
        assert_eq!(votes.verdict(100_000), Some(on_mount));
    }
}
