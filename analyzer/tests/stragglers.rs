//! Stragglers planted in seeded jobs of many ranks.

use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::Value;
use std::cmp::Reverse;
use stepscope_analyzer::{Options, Survey};
use stepscope_traces::{
    Device, DeviceOp, Interval, Ns, Process, Span, SpanKind, Thread, Timeline, Timestamp,
};

const MS: Ns = 1_000_000;
const SEEDS: u64 = 8;
const STEPS: Ns = 12;
const TRANSFER: Ns = MS;

fn nanos(start: i64, end: i64) -> Interval {
    Interval::new(Timestamp::from_ns(start), Timestamp::from_ns(end))
}

/// Each step has a stall, then four rounds of compute with an all-reduce within each group of `group`
/// ranks, then an all-reduce across the groups.
#[derive(Clone)]
struct Plan {
    ranks: usize,
    group: usize,
    /// The ranks that stall in each step, and for how long.
    stalls: Vec<(usize, Ns)>,
    /// Whether a stall is spread over the step's rounds, as that of a slow GPU is.
    spread: bool,
    on_cpu: bool,
    /// Whether each rank's clock has an offset and a drift of its own.
    unaligned: bool,
    /// Whether captures lack collectives at their edges, and a few in between.
    ragged: bool,
}

const HEALTHY: Plan = Plan {
    ranks: 8,
    group: 8,
    stalls: Vec::new(),
    spread: false,
    on_cpu: false,
    unaligned: false,
    ragged: false,
};

impl Plan {
    /// How much of a stall must be found. Lost records hide some.
    fn least_share(&self) -> f64 {
        if self.ragged { 0.72 } else { 0.9 }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Compute,
    AllReduce { stream: u32 },
    Step,
}

struct Simulation {
    random: StdRng,
    now: Vec<Ns>,
    events: Vec<Vec<(Event, Interval)>>,
}

impl Simulation {
    fn spend(&mut self, rank: usize, event: Event, until: Ns) {
        self.events[rank].push((event, nanos(self.now[rank], until)));
        self.now[rank] = until;
    }

    fn all_reduce(&mut self, members: Vec<usize>, stream: u32) {
        let end = members.iter().map(|&rank| self.now[rank]).max().unwrap() + TRANSFER;
        for &rank in members.iter().filter(|_| members.len() > 1) {
            let until = end + self.random.random_range(0..5000);
            self.spend(rank, Event::AllReduce { stream }, until);
        }
    }

    fn step(&mut self, plan: &Plan) {
        let starts = self.now.clone();
        let pieces = if plan.spread { 4 } else { 1 };
        for round in 0..4 {
            if round < pieces {
                plan.stalls.iter().for_each(|&(rank, stall)| self.now[rank] += stall / pieces);
            }
            for rank in 0..plan.ranks {
                let until = self.now[rank] + self.random.random_range(19 * MS..21 * MS);
                self.spend(rank, Event::Compute, until);
            }
            (0..plan.ranks)
                .step_by(plan.group)
                .for_each(|first| self.all_reduce((first..first + plan.group).collect(), 1));
        }
        (0..plan.group)
            .for_each(|first| self.all_reduce((first..plan.ranks).step_by(plan.group).collect(), 2));
        for (rank, start) in starts.into_iter().enumerate() {
            self.events[rank].push((Event::Step, nanos(start, self.now[rank])));
        }
    }

    fn timeline(&mut self, plan: &Plan, rank: usize) -> Timeline {
        let random = &mut self.random;
        let (offset, drift) = match plan.unaligned {
            true => (random.random_range(-5000 * MS..5000 * MS), random.random_range(-50..50)),
            false => (0, 0),
        };
        let clock = |at: Ns| at + offset + at * drift / 1_000_000;
        let mut events = self.events[rank].clone();
        if plan.ragged {
            let seen =
                nanos(random.random_range(0..100 * MS), self.now[rank] - random.random_range(0..100 * MS));
            events.retain(|(event, time)| {
                !matches!(event, Event::AllReduce { .. })
                    || (seen.encloses(*time) && random.random_bool(0.98))
            });
        }
        events.iter_mut().for_each(|(_, time)| *time = nanos(clock(time.start.ns()), clock(time.end.ns())));
        timeline(rank, &events, plan.on_cpu)
    }
}

fn timeline(rank: usize, events: &[(Event, Interval)], on_cpu: bool) -> Timeline {
    let mut timeline = Timeline::default();
    let (mut spans, mut ops) = (Vec::new(), Vec::new());
    for &(event, time) in events {
        let mut span = |kind, name| {
            spans.push(Span { time, kind, name: timeline.names.intern(name), ..Span::default() })
        };
        match event {
            Event::Step => span(SpanKind::Range, "ProfilerStep#1"),
            Event::AllReduce { .. } if on_cpu => [SpanKind::Collective, SpanKind::CollectiveWait]
                .into_iter()
                .for_each(|kind| span(kind, "all_reduce")),
            Event::AllReduce { stream } => ops.push((time, "ncclDevKernel_AllReduce", stream)),
            Event::Compute => ops.push((time, "gemm", 0)),
        }
    }
    spans.sort_by_key(|span| (span.time.start, Reverse(span.time.end)));
    ops.sort();
    let op = |(time, name, stream)| DeviceOp {
        time,
        name: timeline.names.intern(name),
        stream,
        count: 1,
        ..DeviceOp::default()
    };
    let ops = ops.into_iter().map(op).collect();
    timeline.devices.extend((!on_cpu).then(|| Device { ops, ..Device::default() }));
    timeline.add_process(Process { pid: rank as i64, rank: Some(rank as u32), ..Process::default() });
    timeline.add_thread(Thread { tid: rank as i64, spans, ..Thread::default() });
    timeline.origin.producer = stepscope_traces::import::KINETO;
    timeline.origin.recorded = events.iter().map(|&(_, time)| time).reduce(Interval::hull).unwrap();
    timeline
}

fn report(job: &[Timeline]) -> Value {
    serde_json::to_value(Survey::new(job.to_vec(), &Options::default()).unwrap().analyze().unwrap().report())
        .unwrap()
}

fn run(plan: &Plan, seed: u64) -> Value {
    let (now, events) = (vec![0; plan.ranks], vec![Vec::new(); plan.ranks]);
    let mut simulation = Simulation { random: StdRng::seed_from_u64(seed), now, events };
    (0..STEPS).for_each(|_| simulation.step(plan));
    report(&(0..plan.ranks).map(|rank| simulation.timeline(plan, rank)).collect::<Vec<_>>())
}

fn stragglers(report: &Value) -> Vec<(usize, Ns)> {
    let entry =
        |found: &Value| (found["rank"].as_u64().unwrap() as usize, found["cost_ns"].as_i64().unwrap());
    report["stragglers"].as_array().unwrap().iter().map(entry).collect()
}

fn plans() -> impl Iterator<Item = Plan> {
    let layouts = [(2, 2, false), (8, 8, false), (4, 2, false), (16, 4, false), (2, 2, true), (4, 4, true)];
    layouts.into_iter().flat_map(|(ranks, group, on_cpu)| {
        [(false, false), (true, false), (false, true), (true, true)].map(|(unaligned, ragged)| Plan {
            ranks,
            group,
            on_cpu,
            unaligned,
            ragged,
            ..HEALTHY
        })
    })
}

fn describe(plan: &Plan, seed: u64) -> String {
    let Plan { ranks, group, on_cpu, unaligned, ragged, .. } = plan;
    format!(
        "seed {seed}, {ranks} ranks in groups of {group}, on_cpu {on_cpu}, unaligned {unaligned}, ragged {ragged}"
    )
}

#[test]
fn a_healthy_job_has_none() {
    for (plan, seed) in plans().flat_map(|plan| (0..SEEDS).map(move |seed| (plan.clone(), seed))) {
        assert_eq!(stragglers(&run(&plan, seed)), [], "{}", describe(&plan, seed));
    }
}

#[test]
fn one_long_stall_on_another_rank_hides_no_steady_straggler() {
    let plan = Plan { ranks: 2, group: 2, stalls: vec![(1, 20 * MS)], ..HEALTHY };
    for stall in [400 * MS, 1500 * MS] {
        let mut job =
            Simulation { random: StdRng::seed_from_u64(1), now: vec![0; 2], events: vec![Vec::new(); 2] };
        for step in 0..60 {
            job.step(&Plan {
                stalls: if step == 30 { vec![(0, stall)] } else { plan.stalls.clone() },
                ..plan.clone()
            });
        }
        let found = stragglers(&report(&[0, 1].map(|rank| job.timeline(&plan, rank))));
        let cost = found.iter().find(|&&(rank, _)| rank == 1).map_or(0.0, |&(_, cost)| cost as f64);
        assert!((0.9..1.15).contains(&(cost / (59 * 20 * MS) as f64)), "{found:?}");
    }
}

#[test]
fn the_planted_straggler_is_named_alone_with_its_cost() {
    let mut wrong = Vec::new();
    for (plan, seed) in plans().flat_map(|plan| (0..SEEDS).map(move |seed| (plan.clone(), seed))) {
        let (slow, stall) = (seed as usize % plan.ranks, 15 * MS + seed as Ns * 4 * MS);
        let found = stragglers(&run(&Plan { stalls: vec![(slow, stall)], ..plan.clone() }, seed));
        let shares: Vec<(usize, f64)> =
            found.iter().map(|&(rank, cost)| (rank, cost as f64 / (STEPS * stall) as f64)).collect();
        if !matches!(shares[..], [(rank, share)] if rank == slow && (plan.least_share()..1.15).contains(&share))
        {
            wrong.push(format!("{}: {shares:.2?} of rank {slow}'s stall", describe(&plan, seed)));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_rank_that_is_late_in_every_round_is_blamed_in_other_groups_too() {
    const STALL: Ns = 32 * MS;
    for seed in 0..SEEDS {
        let (slow, unaligned) = (2 * seed as usize, seed % 2 == 1);
        let plan =
            Plan { ranks: 16, group: 4, stalls: vec![(slow, STALL)], spread: true, unaligned, ..HEALTHY };
        let found = stragglers(&run(&plan, seed));
        let is_right = |cost: Ns| (0.85..1.1).contains(&(cost as f64 / (STEPS * STALL) as f64));
        assert!(
            matches!(found[..], [(rank, cost)] if rank == slow && is_right(cost)),
            "seed {seed}: {found:?}"
        );
    }
}

#[test]
fn among_many_groups_of_ranks_one_is_named_or_none() {
    for (unaligned, stalls) in [(false, vec![]), (true, vec![(53, 30 * MS)])] {
        let plan = Plan { ranks: 96, group: 8, unaligned, stalls, ..HEALTHY };
        let found: Vec<usize> = stragglers(&run(&plan, 5)).into_iter().map(|(rank, _)| rank).collect();
        assert_eq!(
            found,
            plan.stalls.iter().map(|&(rank, _)| rank).collect::<Vec<_>>(),
            "{}",
            describe(&plan, 5)
        );
    }
}

#[test]
fn two_ranks_that_are_equally_late_are_both_named() {
    let found = stragglers(&run(&Plan { stalls: vec![(2, 60 * MS), (5, 60 * MS)], ..HEALTHY }, 1));
    let mut ranks: Vec<usize> = found.iter().map(|&(rank, _)| rank).collect();
    ranks.sort_unstable();
    assert!(ranks == [2, 5] && found[0].1 >= found[1].1, "{found:?}");
}

#[test]
fn a_late_rank_that_is_never_last_is_named_too() {
    for (ranks, group) in [(4, 4), (8, 8), (16, 4)] {
        for seed in 0..SEEDS {
            let stalls = vec![(0, 60 * MS), (ranks - 1, 40 * MS)];
            let found = stragglers(&run(&Plan { ranks, group, stalls, ..HEALTHY }, seed));
            let mut named: Vec<usize> = found.iter().map(|&(rank, _)| rank).collect();
            named.sort_unstable();
            assert_eq!(named, [0, ranks - 1], "seed {seed}, {ranks} ranks: {found:?}");
        }
    }
}

/// Eight ranks with twelve all-reduces a step, to each of which the next of `late` comes 10 ms late.
fn late_by_turns(late: &[usize]) -> Value {
    let rank = |rank: usize| {
        let round = |round: Ns| {
            let start = round * 15 * MS;
            let delay = if late[round as usize % late.len()] == rank { 10 * MS } else { 0 };
            let at = |from: Ns, to: Ns| nanos(start + from, start + to);
            let step = (round % 12 == 0).then(|| (Event::Step, at(0, 180 * MS)));
            let all_reduce = (Event::AllReduce { stream: 1 }, at(delay + 4 * MS, 15 * MS));
            step.into_iter().chain([(Event::Compute, at(delay, delay + 4 * MS)), all_reduce])
        };
        timeline(rank, &(0..12 * STEPS).flat_map(round).collect::<Vec<_>>(), false)
    };
    report(&(0..8).map(rank).collect::<Vec<_>>())
}

#[test]
fn two_ranks_that_are_late_by_turns_make_one_finding() {
    let report = late_by_turns(&[1, 6]);
    assert_eq!(stragglers(&report), [(1, STEPS * 60 * MS), (6, STEPS * 60 * MS)]);
    let title = &report["findings"][0]["title"];
    assert_eq!(title, "Ranks 1, 6 are stragglers: the others wait 120 ms a step for them.");
}

#[test]
fn where_all_are_late_by_turns_none_is_named() {
    assert_eq!(stragglers(&late_by_turns(&[0, 1, 2, 3, 4, 5, 6, 7])), []);
}

/// Two ranks on the CPU whose steps take 6 ms, and more by the `delays` of each.
fn delayed_pair(delays: impl IntoIterator<Item = [Ns; 2]>) -> Vec<(usize, Ns)> {
    let (mut events, mut now) = ([Vec::new(), Vec::new()], 0);
    for delays in delays {
        let end = now + 5 * MS + delays[0].max(delays[1]) + TRANSFER;
        for (events, delay) in events.iter_mut().zip(delays) {
            events.push((Event::Step, nanos(now, end)));
            events.push((Event::AllReduce { stream: 1 }, nanos(now + 5 * MS + delay, end)));
        }
        now = end;
    }
    let report = report(&[0, 1].map(|rank| timeline(rank, &events[rank], true)));
    assert!(report["ranks"][0]["collectives"].is_object(), "{}", report["warnings"]);
    stragglers(&report)
}

/// In one step of five, each rank is kept off the CPU for up to 10 ms.
fn time_slices(seed: u64) -> impl Iterator<Item = [Ns; 2]> {
    let mut random = StdRng::seed_from_u64(seed);
    let mut delay = move || if random.random_bool(0.2) { random.random_range(MS..10 * MS) } else { 0 };
    (0..15).map(move |_| [delay(), delay()])
}

#[test]
fn time_slices_make_no_straggler_of_a_tiny_job() {
    let named: Vec<u64> = (0..200).filter(|&seed| !delayed_pair(time_slices(seed)).is_empty()).collect();
    assert!(named.is_empty(), "seeds {named:?}");
}

#[test]
fn one_long_stall_is_told_from_time_slices() {
    for seed in 0..50 {
        // At the start it would be warm-up.
        let stall = |step| if step == 5 + seed % 10 { 100 * MS } else { 0 };
        let found = delayed_pair((0..).zip(time_slices(seed)).map(|(step, [a, b])| [a, b + stall(step)]));
        assert!(matches!(found[..], [(1, cost)] if cost >= 90 * MS), "seed {seed}: {found:?}");
    }
}

#[test]
fn few_steps_show_a_large_stall_and_many_a_small_one() {
    for (steps, stall) in [(1, 30 * MS), (2, 15 * MS), (15, MS)] {
        assert_eq!(delayed_pair((0..steps).map(|_| [0, stall])), [(1, steps * stall)]);
    }
}

#[test]
fn transfer_is_told_from_waiting() {
    let report = run(&Plan { ranks: 2, group: 2, stalls: vec![(1, 30 * MS)], ..HEALTHY }, 3);
    let figure = |rank: usize, name: &str| report["ranks"][rank]["collectives"][name].as_i64().unwrap();
    for rank in 0..2 {
        assert!(
            (figure(rank, "transfer_ns") - 4 * STEPS * TRANSFER).abs() < MS,
            "{}",
            figure(rank, "transfer_ns")
        );
    }
    let more = figure(0, "waiting_for_ranks_ns") - figure(1, "waiting_for_ranks_ns");
    assert!((more - STEPS * 30 * MS).abs() < 20 * MS, "{more}");
}

#[test]
fn waiting_that_compute_hides_costs_nothing() {
    let rank = |rank: usize, arrival: Ns| {
        let step = |step: Ns| {
            let at = |from: Ns, to: Ns| nanos((100 * step + from) * MS, (100 * step + to) * MS);
            [
                (Event::Step, at(0, 100)),
                (Event::Compute, at(0, 100)),
                (Event::AllReduce { stream: 1 }, at(arrival, 90)),
            ]
        };
        timeline(rank, &(0..STEPS).flat_map(step).collect::<Vec<_>>(), false)
    };
    let report = report(&[rank(0, 10), rank(1, 80)]);
    assert_eq!(stragglers(&report), []);
    assert_eq!(report["ranks"][0]["collectives"]["waiting_for_ranks_ns"], STEPS * 70 * MS);
}

#[test]
fn ranks_whose_collectives_do_not_meet_get_a_warning_and_no_blame() {
    let rank = |rank: usize, period: Ns, length: Ns| {
        let all_reduce = |index: Ns| {
            let end = index * index * period + rank as Ns * 7 * MS;
            (Event::AllReduce { stream: 1 }, nanos(end - length, end))
        };
        timeline(rank, &(1..30).map(all_reduce).collect::<Vec<_>>(), false)
    };
    let report = report(&[rank(0, 10 * MS, 9 * MS), rank(1, 13 * MS + 333_333, MS / 10)]);
    assert_eq!(stragglers(&report), []);
    assert!(report["warnings"].to_string().contains("match no other rank's"), "{}", report["warnings"]);
}
