//! The attempts of a job that was requeued or restarted. Only ranks of one attempt meet in collectives.

use crate::rank::trace::{Rank, RankTrace};
use stepscope_traces::Timestamp;

pub(crate) struct Attempt<'r, 'a> {
    /// Each rank's place in the job and its captures, in order of place.
    pub members: Vec<(usize, &'r [RankTrace<'a>])>,
}

/// In order of time. The captures of an imported rank are windows on one attempt.
pub(crate) fn attempts<'r, 'a>(ranks: &'r [Rank<'a>]) -> Vec<Attempt<'r, 'a>> {
    let is_window = |_: &RankTrace, next: &RankTrace| next.timeline.origin.producer.is_window;
    let of_rank =
        |(place, rank): (usize, &'r Rank<'a>)| rank.traces.chunk_by(is_window).map(move |run| (place, run));
    let mut runs: Vec<_> = ranks.iter().enumerate().flat_map(of_rank).collect();
    runs.sort_by_key(|(_, run)| run[0].place_in_time());
    // Otherwise a gap between ranks says only that their clocks differ.
    let some_rank_ran_again = runs.len() > ranks.len();

    let mut attempts: Vec<Attempt> = Vec::new();
    let (mut restart, mut ends_at) = (None, Timestamp::MIN);
    let mut last_seen_in = vec![0; ranks.len()];
    for (place, run) in runs {
        let (time, own_restart) = (run[0].on_wall_clock(), Some(run[0].timeline.restart));
        let follows = last_seen_in[place] == attempts.len() || (some_rank_ran_again && time.start > ends_at);
        if follows || own_restart != restart {
            attempts.push(Attempt { members: Vec::new() });
            (restart, ends_at) = (own_restart, time.end);
        }
        ends_at = ends_at.max(time.end);
        last_seen_in[place] = attempts.len();
        attempts.last_mut().into_iter().for_each(|attempt| attempt.members.push((place, run)));
    }
    attempts.iter_mut().for_each(|attempt| attempt.members.sort_by_key(|&(place, _)| place));
    attempts
}
