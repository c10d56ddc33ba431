//! What to fix, worst first. Each module knows one kind of fault: how it shows, and what removes it.

mod card;
mod checkpoint_eval;
mod collectives;
mod copies;
mod dataloader;
mod fp32;
mod host;
mod idle;
mod job;
mod launches;
mod member;
mod stalls;
mod startup;
mod stragglers;
mod supply;
mod sync_sites;
mod synchronisation;
mod throttling;
mod verdict;

pub(crate) use card::Slice;
pub(crate) use verdict::{LEAST_EFFICIENT, with_mfu};

use crate::base::parallel;
use crate::catalog::owners::{Cause, Label};
use crate::job::replay::Sampled;
use crate::rank::trace::Rank;
use crate::report::Report;
use crate::report::finding::{Finding, Health, Verdict};
use job::Job;
use std::cmp::Reverse;

const KINDS: [fn(&Job) -> Option<Finding>; 15] = [
    stragglers::find,
    dataloader::find,
    copies::find,
    synchronisation::find,
    launches::launch_bound,
    launches::small_batch,
    collectives::find,
    checkpoint_eval::checkpoints,
    checkpoint_eval::evaluation,
    startup::find,
    fp32::find,
    throttling::find,
    idle::find,
    card::shared,
    card::oversized,
];

pub(crate) fn find<'j, 'a>(
    report: &'j Report,
    ranks: &'j [Rank],
    sample: &'j [Sampled<'j, 'a>],
) -> (Verdict, Vec<Finding>) {
    let Some(job) = Job::new(report, ranks, sample) else { return (verdict::of_nothing(), Vec::new()) };
    let searches = (0..KINDS.len() + Cause::ALL.len()).collect();
    let found = parallel::map(
        sample.iter().flat_map(|it| it.ranks).map(|rank| rank.events()).sum(),
        searches,
        |index| match KINDS.get(index) {
            Some(find) => find(&job),
            None => host::recurring(&job, Cause::ALL[index - KINDS.len()]),
        },
    );
    let mut findings: Vec<Finding> = found.into_iter().flatten().collect();
    for &cause in Cause::ALL {
        findings.extend(host::dominant(&job, cause, &findings));
    }
    stragglers::merge_with_cause(&job, &mut findings);
    findings.sort_by_key(|finding| Reverse(finding.weight()));
    (verdict::of(&job, &findings), findings)
}
