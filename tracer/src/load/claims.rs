//! A script may export one `RANK` to all its tasks. Their own numbers then say more.

use std::collections::{BTreeMap, BTreeSet};
use stepscope_traces::Timeline;
use stepscope_wire::launcher::Place;

/// Gives tasks their own numbers as ranks, in each attempt where several claim the same. `places` go with `job`.
pub fn settle(job: &mut [Timeline], places: &[Option<Place>]) {
    let mut claimants = BTreeMap::<_, BTreeSet<u32>>::new();
    let mut tasks = Vec::new();
    for (timeline, place) in job.iter_mut().zip(places) {
        if let Some(((index, count), rank)) = place.zip(only_rank(timeline)) {
            claimants.entry((timeline.restart, rank)).or_default().insert(index);
            tasks.push((timeline, index, count));
        }
    }
    let disputes = claimants.iter().filter(|(_, indices)| indices.len() > 1);
    let disputed: BTreeSet<u32> = disputes.map(|(&(restart, _), _)| restart).collect();
    for (timeline, index, count) in tasks.into_iter().filter(|task| disputed.contains(&task.0.restart)) {
        for process in timeline.processes.iter_mut().filter(|process| process.rank.is_some()) {
            (process.rank, process.world_size) = (Some(index), count);
        }
    }
}

/// `None` if something inside the task, such as torchrun, gave out numbers of its own.
fn only_rank(timeline: &Timeline) -> Option<u32> {
    let mut ranks = timeline.processes.iter().filter_map(|process| process.rank);
    ranks.next().filter(|&first| ranks.all(|rank| rank == first))
}
