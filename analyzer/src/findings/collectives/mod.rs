//! Collectives that compute does not hide.

mod bandwidth;
mod change;
mod remedy;
mod transfers;
mod usage;

use super::Finding;
use super::job::Job;
use super::member::{Member, WORTHWHILE};
use crate::base::text::{bytes, counted, duration};
use crate::catalog::owners::Owner;
use bandwidth::Bandwidth;
use change::Change;
use remedy::Remedy;
use stepscope_traces::Ns;
use transfers::Transfer;

const ID: &str = "collectives";

/// Time spent waiting for a later rank is that rank's doing.
fn exposed(member: &Member) -> Ns {
    let owned = member.report.owned(Owner::Communication);
    let Some(split) = &member.report.collectives else { return owned };
    split.transfer_ns.min(owned - split.stalled_ns).max(0)
}

pub(super) fn find(job: &Job) -> Option<Finding> {
    let (member, exposed) = job.worst(WORTHWHILE, exposed)?;
    // Collectives on the host are not replayed.
    let is_replayed = member.windows().any(|window| !window.collectives.is_empty());
    // No remedy gains more than if nothing waited for them.
    let best_case = job.notable(if is_replayed {
        job.predicted(ID, exposed, &*Change::Overlap.as_fix(job))
    } else {
        job.unpredicted(ID, exposed)
    })?;
    let transfers = transfers::of(&member, &transfers::attendance(job));
    let bandwidth = Bandwidth::of(&member, &transfers);
    let shortfall = bandwidth.as_ref().and_then(|bandwidth| bandwidth.shortfall(job, &member));
    let remedy = match shortfall {
        Some((_, true)) => Remedy::for_a_slow_link(),
        _ => Remedy::choose(&member, &transfers, exposed),
    };
    let finding = match remedy.change {
        Some(Change::Overlap) => best_case,
        Some(change) if is_replayed => job.predicted(ID, exposed, &*change.as_fix(job)),
        _ => job.unpredicted(ID, exposed),
    };
    let pace = bandwidth.map(|bandwidth| bandwidth.in_words()).into_iter().chain(shortfall.map(|it| it.0));
    Some(Finding {
        title: format!(
            "Collectives that no compute hides hold up {} for {}.",
            member.device(),
            member.amount(exposed)
        ),
        evidence: evidence(&member, &transfers, pace),
        action: remedy.action,
        ..finding
    })
}

fn evidence(member: &Member, transfers: &[Transfer], pace: impl Iterator<Item = String>) -> String {
    let mut sentences = Vec::new();
    if !transfers.is_empty() {
        let size =
            remedy::median_bytes(transfers).map(|size| format!(", with a median of {}", bytes(size as u64)));
        let count = counted(member.per_step(transfers::count(transfers)), "collective");
        sentences.push(format!("It runs {count}{}{}.", member.each(), size.unwrap_or_default()));
    }
    sentences.extend(pace);
    sentences.push(match member.report.per_step(member.report.summary.overlap_ns) {
        0 => "None of it overlaps compute.".into(),
        hidden => format!("Another {} is hidden.", duration(hidden)),
    });
    if member.report.collectives.is_none() {
        sentences.push("Without the other ranks' traces, this includes any wait for a slower rank.".into());
    }
    sentences.join(" ")
}
