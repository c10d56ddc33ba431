//! Plays a job again with one cause removed, so that whatever is next in line limits the gain.
//!
//! Each capture becomes a graph of launches and blocking calls (`graph`). It is played in the host's order
//! (`run`), and ranks hold each other up in their collectives (`meetings`).

mod graph;
mod lags;
mod meetings;
mod run;

use crate::rank::{Capture, Rank};
use crate::stragglers::Attendance;
use crate::track::{Track, hull};
use graph::{Graph, Wait};
use meetings::Meetings;
use run::Run;
use std::sync::OnceLock;
use stepscope_traces::{DeviceOp, Interval, Ns};

/// What changes. By default, nothing does.
pub(crate) trait Fix {
    /// Host time that is no longer spent.
    fn cuts(&self, _: &Capture) -> Vec<Interval> {
        Vec::new()
    }

    fn effect(&self, _: &Capture, _: &DeviceOp) -> Effect {
        Effect::Same
    }

    /// Whether the host no longer waits where it asked to wait for this.
    fn unblocks(&self, _awaited: &DeviceOp) -> bool {
        false
    }

    /// Whether the rank of this number no longer holds the others up.
    fn keeps_pace(&self, _rank: u32) -> bool {
        false
    }

    /// Whether the time between steps counts too.
    fn spans_interludes(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    Same,
    Scaled(f64),
    /// It moves to a stream of its own and runs once it is launched, as a prefetch does.
    Ahead,
    /// It moves to a stream of its own, and the work after it does not wait for it.
    Behind,
}

/// The fix that only takes host time away.
pub(crate) struct Cut<F>(pub F);

impl<F: Fn(&Capture) -> Vec<Interval>> Fix for Cut<F> {
    fn cuts(&self, capture: &Capture) -> Vec<Interval> {
        self.0(capture)
    }
}

pub(crate) struct Replay<'r, 'a> {
    ranks: &'r [Rank<'a>],
    collectives: &'r [Vec<Attendance>],
    /// For each rank and capture. A healthy job never needs them.
    graphs: OnceLock<Vec<Vec<Graph>>>,
    is_plausible: OnceLock<bool>,
}

impl<'r, 'a> Replay<'r, 'a> {
    pub fn new(ranks: &'r [Rank<'a>], collectives: &'r [Vec<Attendance>]) -> Self {
        Self { ranks, collectives, graphs: OnceLock::new(), is_plausible: OnceLock::new() }
    }

    fn graphs(&self) -> &[Vec<Graph>] {
        let of_rank = |rank: &Rank<'a>| rank.captures.iter().map(Graph::new).collect();
        self.graphs.get_or_init(|| self.ranks.iter().map(of_rank).collect())
    }

    /// Each time that the rank at this place asked to wait for its device, and for what.
    pub fn synchronisations(&self, rank: usize) -> impl Iterator<Item = (Interval, DeviceOp)> {
        self.graphs()[rank].iter().zip(&self.ranks[rank].captures).flat_map(|(graph, capture)| {
            graph.waits.iter().filter_map(|&(_, wait)| match wait {
                Wait::Block { time, awaited, is_asked: true } => {
                    Some((time, capture.ops()[awaited as usize]))
                }
                _ => None,
            })
        })
    }

    /// For each rank, how much shorter its measured time becomes. `None` for times that no job has.
    pub fn saved(&self, fix: &dyn Fix) -> Option<Vec<Ns>> {
        let judge = || self.ranks.iter().flat_map(|rank| &rank.captures).all(is_plausible);
        self.is_plausible.get_or_init(judge).then_some(())?;
        let mut runs = Vec::new();
        for (place, (rank, graphs)) in self.ranks.iter().zip(self.graphs()).enumerate() {
            let who = (place, fix.keeps_pace(rank.number));
            for ((capture, steps), graph) in rank.measured(None).into_iter().zip(graphs) {
                let windows =
                    if fix.spans_interludes() { Track::union(hull(steps)) } else { Track::union(steps) };
                runs.push((place, Run::new(who, capture, graph, fix, windows)));
            }
        }
        let mut meetings = Meetings::new(self.collectives);
        while let Some(unfinished) = runs.iter().position(|(_, run)| !run.is_done()) {
            if !runs.iter_mut().fold(false, |moved, (_, run)| run.play(&mut meetings, false) | moved) {
                // Ranks may launch the collectives of different groups in different orders.
                runs[unfinished].1.play(&mut meetings, true);
            }
        }
        let mut saved = vec![0; self.ranks.len()];
        runs.iter().for_each(|(place, run)| crate::owners::accumulate(&mut saved[*place], run.saved()));
        Some(saved)
    }
}

/// Whether it lasts, and its work adds up to, under two years, so that no time in a replay overflows.
fn is_plausible(capture: &Capture) -> bool {
    let length = capture.timeline.origin.recorded.hull(capture.activity).len();
    capture.ops().iter().copied().map(|op| op.time.len()).fold(length, Ns::saturating_add) < 1 << 56
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Options, analyze, stragglers};
    use stepscope_testkit::{need, real_traces};
    use stepscope_traces::import::read;

    #[test]
    fn with_nothing_removed_every_real_job_takes_its_recorded_time() {
        let entries =
            |folder: std::path::PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        for folder in entries(need!(real_traces())).filter(|path| path.is_dir()) {
            let job: Vec<_> = entries(folder.clone()).map(|file| read(&file, &|_| {}).unwrap()).collect();
            let ranks = analyze(&job, &[], &Options::default()).ranks;
            let collectives = stragglers::compare(&ranks).collectives;
            let saved = Replay::new(&ranks, &collectives).saved(&Cut(|_: &Capture| Vec::new()));
            assert_eq!(saved, Some(vec![0; ranks.len()]), "{}", folder.display());
        }
    }
}
