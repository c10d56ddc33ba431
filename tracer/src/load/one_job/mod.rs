//! Picks one job from all that was read, and says what it left out.
//!
//! Captures are one job only if they are different ranks of one world at one time, or successive captures of
//! those ranks. Log folders hold much else, so the choice goes in four stages:
//!
//! 1. A file whose processes are all in other files, at the same time, is a copy (`copies`).
//! 2. The captures of one process make a series, in which some may be evaluation (`series`).
//! 3. Series that fit together as the ranks of a world make a job (`worlds`).
//! 4. The latest job is read. One on GPUs comes before one on CPUs, and one that trains before an evaluation.

mod capture;
mod copies;
mod series;
mod worlds;

pub use capture::Capture;
pub use copies::without_copies;

use stepscope_traces::Timeline;
use worlds::World;

const MOST_NAMED: usize = 4;

/// Gives the job's timelines, and warnings that name the other jobs.
pub fn choose(captures: Vec<Capture>) -> (Vec<Timeline>, Vec<String>) {
    let mut worlds = worlds::gather(series::link(captures));
    worlds.sort_by_key(|world| (world.on_gpu(), !world.only_evaluates(), world.time.end));
    let Some(chosen) = worlds.pop() else { return Default::default() };
    let is_front_end =
        |other: &World| chosen.on_gpu() && !other.on_gpu() && chosen.time.intersection(other.time).is_some();
    let (front_ends, others): (Vec<World>, _) = worlds.into_iter().rev().partition(is_front_end);

    let mut warnings = Vec::new();
    if !others.is_empty() {
        warnings.push(format!(
            "the files are of {} jobs, and this is {}. To see another, name its files: {}",
            others.len() + 1,
            files(&chosen),
            listed(others.iter().map(files), "; ")
        ));
    }
    if !front_ends.is_empty() {
        warnings.push(format!(
            "a process without GPU work, such as a server's front end, is no rank. Name it alone to see it: {}",
            listed(front_ends.iter().map(files), "; ")
        ));
    }
    let mut captures: Vec<Capture> = chosen.series.into_iter().flat_map(|it| it.into_captures()).collect();
    captures.sort_by_key(|capture| capture.place);
    (captures.into_iter().flat_map(|capture| capture.timelines).collect(), warnings)
}

fn files(world: &World) -> String {
    listed(world.captures().map(|capture| capture.label().to_owned()), ", ")
}

fn listed(names: impl Iterator<Item = String>, separator: &str) -> String {
    let names: Vec<String> = names.collect();
    match names.split_at_checked(MOST_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(separator), rest.len()),
        _ => names.join(separator),
    }
}
