//! What every kind of finding asks of one rank.

use crate::base::intervals::{IntervalMap, starting_in};
use crate::base::text::{counted, duration, listed, percent, shortened};
use crate::catalog::owners::{Cause, Owner, Usage, Wait};
use crate::job::replay::Sampled;
use crate::rank::index::places::Framework;
use crate::rank::steps::StepSource;
use crate::rank::trace::{Rank, RankTrace};
use crate::rank::window::RankWindow;
use crate::report::rank::RankReport;
use crate::report::stalls::{Resource, Site, Stalls};
use stepscope_traces::{DeviceOp, Interval, Ns, SpanKind};

/// A fix that gains less of the measured time is no finding.
pub(super) const WORTHWHILE: f64 = 0.05;

/// `'o` is the life of the job's outlines, and `'a` that of the sample's events.
#[derive(Clone, Copy)]
pub(super) struct Member<'j, 'o, 'a> {
    pub place: usize,
    pub rank: &'j Rank<'o>,
    pub report: &'j RankReport,
    pub sample: &'j [Sampled<'j, 'a>],
    pub is_alone: bool,
}

impl<'j, 'o, 'a> Member<'j, 'o, 'a> {
    pub fn first(&self) -> &'j RankTrace<'o> {
        &self.rank.traces[0]
    }

    pub fn waited(&self, cause: Cause) -> Ns {
        self.report.summary.time.waiting[cause]
    }

    pub fn unseen(&self) -> Ns {
        self.report.owned(Owner::Unknown).saturating_add(self.waited(Cause::Unexplained))
    }

    pub fn share(&self, time: Ns) -> f64 {
        time as f64 / self.report.summary.wall_ns.max(1) as f64
    }

    /// Its measured steps and the time between them, but for pauses.
    pub fn stretch(&self) -> Ns {
        let hulls = self.rank.traces.iter().filter_map(|trace| Some((trace, trace.training()?)));
        total(hulls.flat_map(|(trace, time)| trace.without_pauses(time)))
    }

    /// Its windows in the sample.
    pub fn windows(&self) -> impl Iterator<Item = &'j RankWindow<'a>> + use<'j, 'a> {
        let place = self.place;
        self.sample.iter().flat_map(move |sampled| &sampled.ranks[place].traces)
    }

    /// Each with the time that summaries cover.
    pub fn measured(&self) -> Vec<(&'j RankWindow<'a>, Vec<Interval>)> {
        self.windows().map(|window| (window, window.measured())).collect()
    }

    /// For each window, the time that is in no steady step, evaluation, checkpoint or pause: between two steps, or, if
    /// it has none, before the device's first work.
    pub fn gaps(&self) -> Vec<(&'j RankWindow<'a>, Vec<Interval>)> {
        let of_window = |window: &'j RankWindow<'a>| {
            let training = window.training.unwrap_or(window.activity);
            let time = match window.rank_has_steps {
                true => window.own_training(),
                false => Interval::new(window.extent.start, training.start).intersection(window.core),
            };
            let steps =
                IntervalMap::topmost(window.steps.iter().map(|step| (step.time, ())).collect(), |_| ());
            let gaps =
                time.into_iter().flat_map(|time| steps.pieces(time)).filter(|(_, step)| step.is_none());
            (window, gaps.flat_map(|(gap, _)| window.without_breaks(gap)).collect())
        };
        self.windows().map(of_window).collect()
    }

    /// Its waits for `cause` in the measured time of the sample.
    pub fn waits(
        &self,
        cause: Cause,
    ) -> impl Iterator<Item = (&'j RankWindow<'a>, Interval, Wait)> + use<'j, 'a> {
        self.measured().into_iter().flat_map(move |(window, steps)| {
            let segments = steps.into_iter().flat_map(|step| window.attribution.segments.within(step));
            segments.filter_map(move |segment| match segment.usage {
                Usage::Waiting(wait) if wait.cause == cause => Some((window, segment.time, wait)),
                _ => None,
            })
        })
    }

    pub fn framework(&self) -> Option<Framework> {
        self.report.stalls.framework
    }

    pub fn may_serve(&self) -> bool {
        may_serve(self.rank, self.report)
    }

    /// Whether only a profiler's events show what its training thread does.
    pub fn is_profiled_without_states(&self) -> bool {
        let first = self.first();
        let thread = first.trainer.map(|trainer| first.timeline.thread(trainer));
        thread.is_some_and(|thread| {
            thread.states.is_empty() && !thread.stacks.is_empty() && !thread.stacks_sampled
        })
    }

    /// The operations that start in the measured time of the sample.
    pub fn ops(&self) -> impl Iterator<Item = (&'j RankWindow<'a>, DeviceOp)> + use<'j, 'a> {
        self.measured().into_iter().flat_map(|(window, steps)| {
            let ops = steps.into_iter().flat_map(|step| starting_in(window.ops(), |op| op.time.start, step));
            ops.map(move |&op| (window, op))
        })
    }

    /// How many steady steps the sample stands for, or one if there are none.
    pub fn sampled_steps(&self) -> f64 {
        self.windows().map(|window| window.steady_steps * window.weight).sum::<f64>().max(1.0)
    }

    /// `the GPU`, `the CPU` or `rank 3's GPU`.
    pub fn device(&self) -> String {
        let kind = if self.report.is_on_cpu() { "training thread" } else { "GPU" };
        if self.is_alone { format!("the {kind}") } else { format!("rank {}'s {kind}", self.rank.number) }
    }

    /// A total, such as `58 ms a step (32%)`.
    pub fn amount(&self, time: Ns) -> String {
        let share = percent(time, self.report.summary.wall_ns);
        format!("{}{} ({share})", duration(self.report.per_step(time)), self.each())
    }

    /// Its waits for `cause` in each steady step; if it has no steps, their total alone.
    pub fn by_step(&self, cause: Cause) -> Vec<Ns> {
        let steady =
            self.report.steps.iter().filter(|step| !step.warmup).map(|step| step.time.waiting[cause]);
        steady.chain((self.report.summary.steps == 0).then(|| self.waited(cause))).collect()
    }

    /// The numbers of the steps with more than their share of a time, unless the typical step has half of its share.
    pub fn stalled_steps(&self, by_step: &[Ns]) -> Option<Vec<usize>> {
        let mean = by_step.iter().copied().fold(0, Ns::saturating_add) / by_step.len().max(1) as Ns;
        let without = by_step.iter().filter(|&&time| time < mean / 2).count();
        let steady = self.report.steps.iter().filter(|step| !step.warmup);
        let stalled = steady.zip(by_step).filter(|&(_, &time)| time > mean).map(|(step, _)| step.index);
        (self.report.summary.steps > 1 && 2 * without >= by_step.len()).then(|| stalled.collect())
    }

    /// As `amount` where the typical step has it. Else such as `1.20 s (32%), mostly in 2 of 40 steps: 12 and 24`.
    pub fn amount_in(&self, by_step: &[Ns]) -> String {
        const NAMED: usize = 5;
        let time = by_step.iter().copied().fold(0, Ns::saturating_add);
        let Some(stalled) = self.stalled_steps(by_step) else { return self.amount(time) };
        let mut numbers: Vec<String> = stalled.iter().take(NAMED).map(usize::to_string).collect();
        numbers.extend((stalled.len() > NAMED).then(|| format!("{} more", stalled.len() - NAMED)));
        format!(
            "{} in all ({}), mostly in {} of {}: {} {}",
            duration(time),
            percent(time, self.report.summary.wall_ns),
            stalled.len(),
            counted(by_step.len() as u64, "step"),
            if stalled.len() == 1 { "step" } else { "steps" },
            listed(&numbers)
        )
    }

    pub fn amount_of(&self, cause: Cause) -> String {
        self.amount_in(&self.by_step(cause))
    }

    pub fn each(&self) -> &'static str {
        if self.report.summary.steps > 0 { " a step" } else { "" }
    }

    /// A count in the sample, with each thing weighted, as that of a step.
    pub fn per_step(&self, count: f64) -> u64 {
        (count / self.sampled_steps()).round().max(1.0) as u64
    }
}

/// Whether nothing shows that it trains or runs a loop of its own, so that it may answer requests.
pub(super) fn may_serve(rank: &Rank, report: &RankReport) -> bool {
    let trains = |it: &RankTrace| it.host.has_span(it.process, &[SpanKind::Optimizer, SpanKind::Backward]);
    matches!(report.step_source, StepSource::Inferred | StepSource::None) && !rank.traces.iter().any(trains)
}

/// Such as ` in decode (data.py:41)`, or up to four places with their shares of `whole`; nothing if none stands out.
pub(super) fn places(stalls: &Stalls, whole: Ns, wanted: impl Fn(&Site) -> bool) -> String {
    let mut totals: Vec<(&str, Ns)> = Vec::new();
    for place in stalls.stalls.iter().filter(|place| wanted(&place.site)) {
        let producer = place.site.waiting_for.as_ref().filter(|_| place.site.cause == Cause::Dataloader);
        let Some(line) = producer.or(place.site.at.as_ref()) else { continue };
        match totals.iter_mut().find(|(label, _)| *label == line.label) {
            Some((_, time)) => *time = time.saturating_add(place.wall_ns),
            None => totals.push((&line.label, place.wall_ns)),
        }
    }
    totals.sort_by_key(|&(_, time)| -time);
    totals.retain(|&(_, time)| time >= whole / 25);
    totals.truncate(4);
    match totals[..] {
        [(label, time), ..] if time >= whole / 10 * 9 => format!(" in {}", quoted(label)),
        _ if totals.iter().map(|&(_, time)| time / 4).sum::<Ns>() < whole / 20 || totals.is_empty() => {
            String::new()
        }
        _ => {
            let share =
                |&(label, time): &(&str, Ns)| format!("{} for {}", quoted(label), percent(time, whole));
            format!(" in {}", listed(&totals.iter().map(share).collect::<Vec<_>>()))
        }
    }
}

/// Such as `, on /data`, if the waits on one resource are a real part of the `whole` that `cause` owns; or nothing.
pub(super) fn resource(resources: &[Resource], cause: Cause, whole: Ns) -> String {
    let own =
        resources.iter().rev().map(|it| (it.usage.by_cause[cause], &it.name)).max_by_key(|&(time, _)| time);
    match own {
        Some((time, name)) if time >= whole / 5 * 4 => format!(", on {}", quoted(name)),
        Some((time, name)) if time >= whole / 5 => {
            format!(", {} of it on {}", percent(time, whole), quoted(name))
        }
        _ => String::new(),
    }
}

/// One of the job's own names, short enough for a sentence.
pub(super) fn quoted(name: &str) -> String {
    shortened(name, 64)
}

/// When the capture's device waits for a reason that `wanted` accepts.
pub(super) fn waits(window: &RankWindow, wanted: impl Fn(&Wait) -> bool) -> impl Iterator<Item = Interval> {
    window.attribution.segments.waits(wanted)
}

/// What these times in a sample's windows stand for in the whole run.
pub(super) fn scaled<'j, 'a: 'j>(times: impl IntoIterator<Item = (&'j RankWindow<'a>, Interval)>) -> Ns {
    times.into_iter().map(|(window, time)| window.scaled(time.len())).fold(0, Ns::saturating_add)
}

pub(super) fn total(times: impl IntoIterator<Item = Interval>) -> Ns {
    times.into_iter().map(Interval::len).fold(0, Ns::saturating_add)
}
