//! What every kind of finding asks of one rank.

use crate::host::places::Framework;
use crate::owners::{Cause, Owner, Usage, Wait};
use crate::rank::{Capture, Rank};
use crate::report::rank::RankReport;
use crate::report::stalls::{Resource, Site, Stalls};
use crate::steps::StepSource;
use crate::text::{counted, duration, listed, percent, shortened};
use crate::track::{Track, hull};
use stepscope_traces::{DeviceOp, Interval, Ns, SpanKind};

/// A fix that gains less of the measured time is no finding.
pub(super) const WORTHWHILE: f64 = 0.05;

#[derive(Clone, Copy)]
pub(super) struct Member<'j, 'a> {
    pub place: usize,
    pub rank: &'j Rank<'a>,
    pub report: &'j RankReport,
    pub is_alone: bool,
}

impl<'j, 'a> Member<'j, 'a> {
    pub fn first(&self) -> &'j Capture<'a> {
        &self.rank.captures[0]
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
        let hulls =
            self.rank.measured(None).into_iter().filter_map(|(capture, steps)| Some((capture, hull(steps)?)));
        total(hulls.flat_map(|(capture, time)| capture.without_pauses(time)))
    }

    /// For each capture, the time that is in no steady step, evaluation, checkpoint or pause: between two steps, or, if
    /// it has none, before the device's first work.
    pub fn gaps(&self) -> Vec<(&'j Capture<'a>, Vec<Interval>)> {
        let of_capture = |capture: &'j Capture<'a>| {
            let steady = capture.steps.windows(2).filter(|pair| !pair[0].warmup && !pair[1].warmup);
            let between = steady.map(|pair| Interval::new(pair[0].time.end, pair[1].time.start));
            let before = capture.attribution.segments.within(Interval::new(Ns::MIN, capture.activity.start));
            let before = (self.report.summary.steps == 0).then(|| hull(before.map(|it| it.time))).flatten();
            let gaps = between.chain(before).filter(|gap| !gap.is_empty());
            (capture, gaps.flat_map(|gap| capture.without_breaks(gap)).collect())
        };
        self.rank.captures.iter().map(of_capture).collect()
    }

    /// Its waits for `cause` in the measured time.
    pub fn waits(
        &self,
        cause: Cause,
    ) -> impl Iterator<Item = (&'j Capture<'a>, Interval, Wait)> + use<'j, 'a> {
        self.rank.measured(None).into_iter().flat_map(move |(capture, steps)| {
            let segments = steps.into_iter().flat_map(|step| capture.attribution.segments.within(step));
            segments.filter_map(move |segment| match segment.usage {
                Usage::Waiting(wait) if wait.cause == cause => Some((capture, segment.time, wait)),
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

    /// For each capture, its measured intervals, each with the place of its step among the steady ones. A step that
    /// a pause cuts has several, and a rank without steps has only the place zero.
    pub fn parts(&self) -> Vec<(&'j Capture<'a>, Vec<(usize, Interval)>)> {
        let mut earlier = 0;
        let of_capture = |(capture, parts): (&'j Capture<'a>, Vec<Interval>)| {
            let ends: Vec<Ns> =
                capture.steps.iter().filter(|it| !it.warmup).map(|step| step.time.end).collect();
            let step = |part: Interval| earlier + ends.partition_point(|&end| end <= part.start);
            let parts =
                parts.into_iter().filter(|part| !part.is_empty()).map(|part| (step(part), part)).collect();
            earlier += ends.len();
            (capture, parts)
        };
        self.rank.measured(None).into_iter().map(of_capture).collect()
    }

    /// The operations that start in its measured time.
    pub fn ops(&self) -> impl Iterator<Item = (&'j Capture<'a>, DeviceOp)> + use<'j, 'a> {
        self.rank.measured(None).into_iter().flat_map(|(capture, steps)| {
            let first_at = |at: Ns| capture.ops().partition_point(|op| op.time.start < at);
            let ranges: Vec<_> =
                Track::union(steps).times().map(|time| first_at(time.start)..first_at(time.end)).collect();
            ranges
                .into_iter()
                .flat_map(move |range| capture.ops()[range].iter().copied().map(move |op| (capture, op)))
        })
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

    /// A count as that of a step.
    pub fn per_step(&self, count: usize) -> u64 {
        (count as f64 / self.report.summary.steps.max(1) as f64).round().max(1.0) as u64
    }
}

/// Whether nothing shows that it trains or runs a loop of its own, so that it may answer requests.
pub(super) fn may_serve(rank: &Rank, report: &RankReport) -> bool {
    let trains = |it: &Capture| it.host.has_span(it.process, &[SpanKind::Optimizer, SpanKind::Backward]);
    matches!(report.step_source, StepSource::Inferred | StepSource::None) && !rank.captures.iter().any(trains)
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
pub(super) fn waits(capture: &Capture, wanted: impl Fn(&Wait) -> bool) -> impl Iterator<Item = Interval> {
    capture.attribution.segments.waits(wanted)
}

pub(super) fn total(times: impl IntoIterator<Item = Interval>) -> Ns {
    times.into_iter().map(Interval::len).fold(0, Ns::saturating_add)
}
