//! How far each clock is from the first rank's, by the ends of the collectives that were matched.
//!
//! A collective ends at one instant on all of its ranks. So where a node shares collectives with the first rank, the
//! differences between their ends are its clock's lead; a line through them gives the lead and its drift. Nodes that
//! meet only other nodes are reached through those, outwards from the first rank.

use super::parts::{HORIZON, Part, Participant};
use super::pool::Collective;
use crate::base::intervals::median;
use crate::job::merge::RankSet;
use crate::rank::trace::RankTrace;
use rustc_hash::FxHashMap;
use serde::Serialize;
use std::collections::VecDeque;
use stepscope_traces::{Ns, Timestamp};

const FEWEST_COLLECTIVES: usize = 3;
/// Drift is told from the medians of this many runs of collectives, each at least this long.
const RUNS: usize = 4;
const SHORTEST_RUN: usize = 8;

/// The clock of one trace, or of one node's recordings, in one attempt.
#[derive(Debug, Serialize)]
pub(crate) struct Clock {
    pub ranks: RankSet,
    pub host: Option<String>,
    attempt: usize,
    pub reference_rank: u32,
    /// How far the capture's own times are ahead of the reference's, halfway through.
    offset_ns: Option<Ns>,
    /// The same for their wall clocks.
    pub wall_offset_ns: Option<Ns>,
    drift_ppm: Option<f64>,
    /// How far from that a typical collective ends.
    scatter_ns: Ns,
    /// How large an offset the way that ranks leave collectives could feign.
    uncertainty_ns: Ns,
    collectives: usize,
    /// By the wall clocks, or by the captures' own if they have none.
    #[serde(skip)]
    lead: Ns,
    /// About when it was measured.
    #[serde(skip)]
    at: i128,
    /// Each member's `Participant::timeline`.
    #[serde(skip)]
    timelines: Vec<usize>,
}

/// A clock's lead over the reference, as a function of its own time.
#[derive(Default)]
struct Line {
    middle: Timestamp,
    lead: Ns,
    slope: Option<f64>,
    scatter: Ns,
    /// Nine points in ten are no further from it.
    reach: Ns,
    points: usize,
}

/// The ranks that share a clock.
#[derive(Default)]
struct Node<'p> {
    members: Vec<usize>,
    /// Each part that was matched: its collective, and its end by the wall clock.
    ends: Vec<(usize, Timestamp, &'p Part)>,
    /// How many of those have a time on the reference's clock.
    known: usize,
}

/// One for each clock that collectives lead to from another.
pub(super) fn measure(
    participants: &[Participant],
    collectives: &[Collective],
    attempt: usize,
) -> Vec<Clock> {
    let Some(first) = participants.iter().find(|it| !it.parts.is_empty()) else { return Vec::new() };
    let mut places = FxHashMap::default();
    let mut nodes: Vec<Node> = Vec::new();
    let mut node_of = Vec::new();
    for (rank, participant) in participants.iter().enumerate() {
        let place = *places.entry(participant.clock).or_insert(nodes.len());
        nodes.resize_with(nodes.len().max(place + 1), Node::default);
        nodes[place].members.push(rank);
        node_of.push(place);
    }
    for (index, collective) in collectives.iter().enumerate().filter(|_| places.len() > 1) {
        for member in &collective.members {
            let (participant, node) = (&participants[member.rank], &mut nodes[node_of[member.rank]]);
            let part = &participant.parts[member.part];
            // Of times that were years apart, it is lost by how much.
            if participant.lead_over(first).abs() == HORIZON {
                continue;
            }
            node.ends.push((
                index,
                part.time.end - participant.delay_in(part) + participant.lead_over(first),
                part,
            ));
        }
    }

    let mut common: Vec<Option<Timestamp>> = vec![None; collectives.len()];
    let mut clocks = Vec::new();
    for reference in 0..nodes.len() {
        // A node that is done has no ends left.
        let mut queue = VecDeque::from([reference]);
        while let Some(place) = queue.pop_front() {
            let ends = std::mem::take(&mut nodes[place].ends);
            let line = if place == reference { Some(Line::default()) } else { Line::best(&ends, &common) };
            let Some(line) = line else { continue };
            for (index, end, _) in ends {
                if common[index].is_some() {
                    continue;
                }
                common[index] = Some(end - line.at(end));
                for other in collectives[index].members.iter().map(|member| node_of[member.rank]) {
                    nodes[other].known += 1;
                    if nodes[other].known == FEWEST_COLLECTIVES && !nodes[other].ends.is_empty() {
                        queue.push_back(other);
                    }
                }
            }
            if place != reference {
                let members = nodes[place].members.iter().map(|&rank| &participants[rank]).collect();
                clocks.push(Clock::new(members, &participants[nodes[reference].members[0]], &line, attempt));
            }
        }
    }
    clocks
}

/// Of each clock's measurements in order of time, the middle one, with the drift from the first half to the second.
pub(super) fn over_all_windows(measured: Vec<Clock>) -> Vec<Clock> {
    let (mut places, mut series) = (FxHashMap::default(), Vec::<Vec<Clock>>::new());
    for clock in measured {
        let place = *places.entry((clock.attempt, clock.timelines.first().copied())).or_insert(series.len());
        series.resize_with(series.len().max(place + 1), Vec::new);
        series[place].push(clock);
    }
    let whole = |mut all: Vec<Clock>| {
        let reference = all.iter().map(|clock| clock.reference_rank).min();
        all.retain(|clock| Some(clock.reference_rank) == reference);
        let (early, late) = all.split_at(all.len() / 2);
        let slope = |(a, b): (&Clock, &Clock)| (b.lead - a.lead) as f64 / (b.at - a.at).max(1) as f64;
        let mut slopes: Vec<f64> = early.iter().zip(late).map(slope).collect();
        slopes.sort_by(f64::total_cmp);
        let middle = all.swap_remove(all.len() / 2);
        Clock {
            drift_ppm: slopes.get(slopes.len() / 2).map(|slope| slope * 1e6).or(middle.drift_ppm),
            ..middle
        }
    };
    series.into_iter().map(whole).collect()
}

impl Clock {
    fn new(members: Vec<&Participant>, reference: &Participant, line: &Line, attempt: usize) -> Self {
        let (own, theirs) = (members[0].source, reference.source);
        let epochs = i128::from(own.epoch_offset.unwrap_or(0)) - i128::from(theirs.epoch_offset.unwrap_or(0));
        let lead = i128::from(line.lead);
        Self {
            ranks: members.iter().map(|member| member.number).collect(),
            host: own.host.clone(),
            attempt,
            reference_rank: reference.number,
            offset_ns: (lead - epochs).try_into().ok(),
            wall_offset_ns: own.epoch_offset.and(theirs.epoch_offset).and(lead.try_into().ok()),
            drift_ppm: line.slope.map(|slope| slope * 1e6),
            scatter_ns: line.scatter,
            // A scheduler may wake the same rank late every time.
            uncertainty_ns: line.scatter.saturating_mul(4).max(line.reach).max(members[0].slack),
            collectives: line.points,
            lead: line.lead,
            at: reference.origin,
            timelines: members.iter().map(|member| member.timeline).collect(),
        }
    }

    /// Whether the ends say more than the wall clocks do.
    pub fn is_out(&self) -> bool {
        self.lead.saturating_abs() > self.uncertainty_ns
    }
}

/// One clock for all timelines: their wall clocks, set right where the collectives show them to be out.
pub(crate) struct CommonClock(FxHashMap<usize, i128>);

impl CommonClock {
    pub fn new(clocks: &[Clock]) -> Self {
        let out = clocks.iter().filter(|clock| clock.is_out());
        Self(out.flat_map(|clock| clock.timelines.iter().map(|&it| (it, clock.lead.into()))).collect())
    }

    /// What to add to the times of a trace.
    pub fn offset(&self, trace: &RankTrace) -> i128 {
        i128::from(trace.timeline.origin.epoch_offset.unwrap_or(0)) - self.0.get(&trace.source).unwrap_or(&0)
    }
}

impl Line {
    /// By the stream whose collectives agree most closely, or by all of them.
    fn best(ends: &[(usize, Timestamp, &Part)], common: &[Option<Timestamp>]) -> Option<Self> {
        let mut streams = FxHashMap::<_, Vec<(Timestamp, Ns)>>::default();
        for &(index, end, part) in ends {
            for stream in [Some(part.stream()), None] {
                streams.entry(stream).or_default().extend(common[index].map(|common| (end, end - common)));
            }
        }
        let error = |line: &Self| (line.scatter as f64 / (line.points - 2).isqrt() as f64) as Ns;
        streams.into_values().filter_map(Self::through).min_by_key(|line| (error(line), line.lead))
    }

    /// `points` are times and leads. Medians keep a rank that now and then wakes late from moving it.
    fn through(mut points: Vec<(Timestamp, Ns)>) -> Option<Self> {
        (points.len() >= FEWEST_COLLECTIVES).then_some(())?;
        points.sort_unstable();
        let (start, end) = (points[0].0, points[points.len() - 1].0);
        let fit = |slope: Option<f64>| {
            let mut line =
                Self { middle: start.midpoint(end), slope, points: points.len(), ..Self::default() };
            line.lead = median(points.iter().map(|&(at, lead)| lead - line.at(at)))?;
            let mut errors: Vec<Ns> = points.iter().map(|&(at, lead)| (lead - line.at(at)).abs()).collect();
            line.reach = *errors.select_nth_unstable((points.len() - 1) * 9 / 10).1;
            line.scatter = median(errors)?;
            Some(line)
        };
        let level = fit(None)?;
        let sloped = slope(&points).and_then(|slope| fit(Some(slope)));
        Some(sloped.filter(|sloped| sloped.scatter < level.scatter / 2).unwrap_or(level))
    }

    fn at(&self, time: Timestamp) -> Ns {
        self.lead + (self.slope.unwrap_or(0.0) * (time - self.middle) as f64) as Ns
    }
}

/// From the first run to the last. A slope that no clock has is none.
fn slope(points: &[(Timestamp, Ns)]) -> Option<f64> {
    let length = Some(points.len() / RUNS).filter(|&length| length >= SHORTEST_RUN)?;
    let centre = |run: &[(Timestamp, Ns)]| {
        median(run.iter().map(|it| it.0.ns())).zip(median(run.iter().map(|it| it.1)))
    };
    let (early, late) = (centre(&points[..length])?, centre(&points[points.len() - length..])?);
    Some((late.1 - early.1) as f64 / (late.0 - early.0) as f64).filter(|slope| slope.abs() < 0.01)
}
