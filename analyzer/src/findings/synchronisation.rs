//! Waits for the device, which keep the host from running ahead.

use super::job::Job;
use super::member::{Member, WORTHWHILE, quoted};
use super::stalls::affected;
use super::{Finding, copies};
use crate::attribution::{FEWEST_ROUND_TRIPS, LONGEST_ROUND_TRIP};
use crate::host::frames::unqualified;
use crate::host::places::{Framework, Places};
use crate::owners::{Cause, Owner};
use crate::rank::Capture;
use crate::replay::Fix;
use crate::text::{counted, listed};
use crate::track::{hull, median};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use stepscope_traces::{CopyDirection, DeviceOp, Interval, Ns, OpKind, StackId};

struct RunAhead;

impl Fix for RunAhead {
    fn unblocks(&self, _: &DeviceOp) -> bool {
        true
    }
}

/// The host's wait for one operation. A copy and the synchronisation that follows it are one.
struct HostWait {
    step: usize,
    time: Interval,
    awaited: DeviceOp,
}

pub(super) fn find(job: &Job) -> Option<Finding> {
    let (member, waited) = job.worst(WORTHWHILE, |member| member.waited(Cause::Sync))?;
    // Waits for a batch's copies are the copies' finding.
    let has_bulk = member.report.owned(Owner::Copy) > 0 && member.ops().any(|(_, op)| copies::is_bulk(&op));
    let steps: Vec<Interval> = member.rank.measured(None).into_iter().flat_map(|(_, steps)| steps).collect();
    let step_of = |time: Interval| {
        let step = steps.partition_point(|step| step.end <= time.start);
        steps.get(step).is_some_and(|step| step.contains(time.start)).then_some(step)
    };
    let own =
        job.replay.synchronisations(member.place).filter(|(_, op)| !(has_bulk && copies::is_prefetched(op)));
    let mut waits: Vec<HostWait> =
        own.filter_map(|(time, awaited)| Some(HostWait { step: step_of(time)?, time, awaited })).collect();
    waits.dedup_by(|later, first| {
        let is_same = later.awaited == first.awaited;
        first.time = if is_same && later.time.len() > first.time.len() { later.time } else { first.time };
        is_same
    });
    let (by_step, with_waits) =
        (member.by_step(Cause::Sync), waits.chunk_by(|a, b| a.step == b.step).count());
    // What happens once says nothing of the steps to come.
    (waits.len() > 1 && (steps.len() == 1 || affected(&by_step) > 1)).then_some(())?;

    let distance = median(waits.windows(2).map(|pair| pair[1].time.start - pair[0].time.end))?;
    let is_piecemeal = distance <= LONGEST_ROUND_TRIP && waits.len() >= FEWEST_ROUND_TRIPS * with_waits;
    let replayed = job.predicted("sync", waited, &RunAhead);
    // Doing in one operation what took thousands of round trips is another program, which no replay shows.
    let is_rewrite = is_piecemeal && replayed.weight() < waited / 2;
    let finding =
        job.gaining(WORTHWHILE, if is_rewrite { job.unpredicted("sync", waited) } else { replayed })?;

    let is_in_every_step =
        steps.len() > 1 && with_waits * 10 >= steps.len() * 9 && member.stalled_steps(&by_step).is_none();
    let often = if with_waits * 2 > steps.len() {
        format!("{}{}", counted(member.per_step(waits.len()), "time"), member.each())
    } else {
        format!("{} in {}", counted(waits.len() as u64, "time"), counted(steps.len() as u64, "step"))
    };
    let sites = sites(&member, &waits);
    let named: Vec<String> = sites.iter().filter_map(|site| site.label.as_deref()).map(quoted).collect();
    let place = if named.is_empty() { String::new() } else { format!(", in {}", listed(&named)) };
    let mut remedies: Vec<&str> = Vec::new();
    for remedy in sites.iter().map(|site| site.remedy(member.framework(), is_piecemeal)) {
        remedies.extend((!remedies.contains(&remedy)).then_some(remedy));
    }
    remedies
        .extend(has_bulk.then(|| copies::is_blocking(job, &member)).filter(|&it| it).map(|_| ASYNCHRONOUS));
    Some(Finding {
        title: format!(
            "Synchronising{} idles {} for {}.",
            if is_in_every_step { " in every step" } else { "" },
            member.device(),
            member.amount_in(&by_step)
        ),
        evidence: format!(
            "The host waits for the GPU {often}{place}. The GPU then has nothing queued while the host catches up."
        ),
        action: remedies.join(" "),
        ..finding
    })
}

const ASYNCHRONOUS: &str = "Make the batch's copies asynchronous too, with non_blocking=True.";

/// A place in the code that waits.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Site {
    label: Option<String>,
    /// The innermost Python function, if it is one of Hugging Face's `Trainer`.
    in_trainer: Option<String>,
    is_upload: bool,
}

/// Up to three, of those that wait often: the longest wait first. Any one of them that stays keeps the host back.
fn sites(member: &Member, waits: &[HostWait]) -> Vec<Site> {
    let mut totals = FxHashMap::<Site, (Ns, usize)>::default();
    for (capture, steps) in member.rank.measured(None) {
        let Some(time) = hull(steps) else { continue };
        let places = Places::new(capture.timeline, capture.trainer, Some(time));
        let mut by_stack = FxHashMap::<(StackId, bool), (Ns, usize)>::default();
        for wait in waits.iter().filter(|wait| time.contains(wait.time.start)) {
            let is_upload = wait.awaited.kind == OpKind::Copy(CopyDirection::HostToDevice);
            let (time, count) = by_stack.entry((stack_of(capture, wait.time), is_upload)).or_default();
            (*time, *count) = (time.saturating_add(wait.time.len()), *count + 1);
        }
        for ((stack, is_upload), (time, count)) in by_stack {
            let label = places.of(stack).map(|(_, label)| label);
            let total =
                totals.entry(Site { label, in_trainer: in_trainer(capture, stack), is_upload }).or_default();
            *total = (total.0.saturating_add(time), total.1 + count);
        }
    }
    let mut sites: Vec<_> = totals.into_iter().collect();
    sites.sort_by(|a, b| (Reverse(a.1), &a.0).cmp(&(Reverse(b.1), &b.0)));
    let steps = waits.chunk_by(|a, b| a.step == b.step).count();
    let often =
        sites.into_iter().enumerate().filter(|(place, (_, (_, count)))| *place == 0 || count * 2 > steps);
    often.take(3).map(|(_, (site, _))| site).collect()
}

/// The site of the call that took `time`.
fn stack_of(capture: &Capture, time: Interval) -> StackId {
    let mut threads = capture.host.threads(capture.process);
    let found = threads.find_map(|(id, thread)| {
        let from =
            thread.calls.values_from(thread.calls.partition_point(|call| call.time.start < time.start));
        let call = from.take_while(|call| call.time.start == time.start).find(|call| call.time == time)?;
        Some(capture.host.site_or_stack(call.stack, id, time))
    });
    found.unwrap_or_default()
}

fn in_trainer(capture: &Capture, stack: StackId) -> Option<String> {
    let names = &capture.timeline.names;
    let innermost =
        capture.timeline.stacks.innermost_first(stack).find(|it| names.text(it.file).ends_with(".py"))?;
    let is_trainers = names.text(innermost.file).ends_with("transformers/trainer.py");
    is_trainers.then(|| unqualified(names.text(innermost.function)).into())
}

impl Site {
    fn remedy(&self, framework: Option<Framework>, is_piecemeal: bool) -> &'static str {
        let names = |part: &str| self.label.as_ref().is_some_and(|label| label.contains(part));
        match (self.in_trainer.as_deref(), framework) {
            // The loop itself reads no other value from the GPU.
            (Some("_inner_training_loop" | "_run_epoch"), _) if !self.is_upload => {
                "Set logging_nan_inf_filter=False in TrainingArguments: Trainer tests each loss for NaN on the host."
            }
            (Some("_maybe_log_save_evaluate"), _) => "Raise logging_steps in TrainingArguments.",
            (Some("_track_num_input_tokens"), _) => {
                "Turn include_num_input_tokens_seen off in TrainingArguments."
            }
            (_, Some(Framework::HuggingFace)) if self.is_upload && names("send_to_device") => {
                "Set accelerator_config={\"non_blocking\": True} in TrainingArguments: each batch's copy waits for the GPU."
            }
            (_, Some(Framework::Lightning)) if names("convert_tensors_to_scalars") => {
                "Lightning reads logged values for the progress bar and the logger: log with prog_bar=False, and raise \
                 log_every_n_steps."
            }
            _ if self.is_upload => {
                "A blocking copy to the GPU waits for it too: make small tensors once, and send the others with \
                 non_blocking=True."
            }
            _ if is_piecemeal => {
                "Each .item(), .cpu() or test of a tensor's value is a round trip: work on whole tensors on the GPU, and \
                 read the result once."
            }
            _ => {
                "Remove synchronize(), .item(), .cpu() and tests of a tensor's value from the loop: keep sums on the GPU \
                 and read them every 100 steps."
            }
        }
    }
}
