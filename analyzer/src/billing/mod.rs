//! Who holds a shared GPU, who uses it, and who pays.
//!
//! NVML's samples (`sampled`) and timelines (`recorded`) both become ledger records, which a
//! [`Tally`] sums into a [`Showback`].

mod recorded;
mod sampled;
pub(crate) mod showback;
pub(crate) mod tally;

pub use recorded::each_record;
pub use sampled::{Allocations, Holder, Sample, User, apportion};
pub use showback::Showback;
pub use tally::{Billing, Tally};

use stepscope_traces::Ns;

/// `amount` times `part / whole`, rounded down.
fn scaled(amount: Ns, part: Ns, whole: impl Into<i128>) -> Ns {
    let (part, whole) = (i128::from(part), whole.into());
    if part == whole { amount } else { (i128::from(amount) * part / whole.max(1)) as Ns }
}

/// Scales `times` down, never up, so that they sum to at most `limit`.
fn fit_within<'a>(limit: Ns, times: impl Iterator<Item = &'a mut Ns>) {
    let times: Vec<&mut Ns> = times.collect();
    let sum = times.iter().map(|time| i128::from(**time)).sum::<i128>();
    if sum > limit.into() {
        times.into_iter().for_each(|time| *time = scaled(*time, limit, sum));
    }
}

const MPS_NOTE: &str = "MPS runs tenants at the same time, so only holding and memory are reported";
