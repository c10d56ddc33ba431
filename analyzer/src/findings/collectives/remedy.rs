//! The first remedy for exposed collectives that the job has not applied.

use super::change::Change;
use super::transfers::{Kind, Transfer};
use super::usage::Usage;
use crate::base::intervals::median;
use crate::findings::member::Member;
use stepscope_traces::Ns;

/// Below this size, latency decides a collective's time.
const SMALL_BYTES: Ns = 1 << 20;
/// Fewer small ones than this in a step are not worth merging.
const MANY: u64 = 16;
/// This many in a step are worth merging even if their sizes are not known.
const TOO_MANY: u64 = 200;

pub(super) struct Remedy {
    pub action: String,
    /// `None` where the gain depends on a choice that is the user's.
    pub change: Option<Change>,
}

impl Remedy {
    fn new(action: impl Into<String>, change: Change) -> Self {
        Self { action: action.into(), change: Some(change) }
    }

    fn unpredicted(action: impl Into<String>) -> Self {
        Self { action: action.into(), change: None }
    }

    pub fn for_a_slow_link() -> Self {
        Self::unpredicted(
            "Find out why NCCL does not use that link: NCCL_DEBUG=INFO shows the transport, and nvidia-smi topo -m the \
             links. Look for NCCL_P2P_DISABLE, PCIe's ACS, and a container's small /dev/shm.",
        )
    }

    /// `exposed` is the time that they hold the rank up.
    pub fn choose(member: &Member, transfers: &[Transfer], exposed: Ns) -> Self {
        let usage = Usage::of(transfers);
        let share = |part: &[Transfer]| time(part) / time(transfers).max(1.0);
        let count = member.per_step(super::transfers::count(transfers));
        let are_small =
            median_bytes(transfers).map_or(count >= TOO_MANY, |size| size < SMALL_BYTES && count >= MANY);
        let overlaps = member.report.summary.overlap_ns >= exposed / 5;
        let fills_the_step = member.share(exposed) > 2.0 / 3.0;
        let is_exchange = |transfer: &&Transfer| matches!(transfer.kind, Kind::SendReceive | Kind::AllToAll);
        let exchanges: Vec<Transfer> = transfers.iter().filter(is_exchange).copied().collect();
        let are_exchanges = share(&exchanges) >= 0.5;
        // FSDP spends twice as long on gathering parameters as on reducing their gradients.
        let are_gradients = !are_exchanges && share(&usage.buckets) >= 0.25;

        if share(&usage.activations) >= 0.25 {
            Self::unpredicted(
                "The forward pass needs their results at once, as in tensor parallelism. Split the model over fewer \
                 GPUs, within one node, or turn on the framework's own overlap for it.",
            )
        } else if share(&usage.repeated) >= 0.2 {
            reduce_once(&usage.repeated)
        } else if are_small && share(&usage.buckets) >= 0.5 {
            Self::unpredicted(
                "Merge them into fewer and larger ones: raise DDP's bucket_cap_mb, shard larger modules, or do without \
                 SyncBatchNorm, whichever makes them.",
            )
        } else if are_small {
            Self::new(
                "Merge them into fewer and larger ones that run beside compute, as DDP does for gradients.",
                Change::Overlap,
            )
        } else if are_gradients || overlaps || fills_the_step {
            send_less(&usage, are_gradients)
        } else if are_exchanges {
            Self::new(
                "Start each exchange early with async_op=True, and wait for it only where its result is used.",
                Change::Overlap,
            )
        } else {
            Self::new(
                "Run them beside compute: let DDP or FSDP reduce gradients during the backward pass, or use \
                 async_op=True with a late wait.",
                Change::Overlap,
            )
        }
    }
}

pub(super) fn median_bytes(transfers: &[Transfer]) -> Option<Ns> {
    median(
        transfers
            .iter()
            .filter(|transfer| transfer.bytes > 0)
            .map(|transfer| transfer.bytes.min(1 << 60) as Ns),
    )
}

fn time(transfers: &[Transfer]) -> f64 {
    transfers.iter().map(|transfer| transfer.transfer_ns() as f64 * transfer.window.weight).sum()
}

fn is_sharded(gradients: &[Transfer]) -> bool {
    gradients.iter().any(|transfer| transfer.kind == Kind::ReduceScatter)
}

fn reduce_once(repeated: &[Transfer]) -> Remedy {
    let how = if is_sharded(repeated) {
        "If whole gradients fit in memory, reduce only after the last, with FSDP's set_requires_gradient_sync() or \
         no_sync()."
    } else {
        "Run all but the last under no_sync()."
    };
    Remedy::new(
        format!("Gradients are reduced after every backward pass of a step. {how}"),
        Change::ReduceOnce,
    )
}

/// For collectives that run beside compute already, or that no compute could hide.
fn send_less(usage: &Usage, are_gradients: bool) -> Remedy {
    if !are_gradients {
        return Remedy::unpredicted(
            "Send less, or less often: use narrower types, and do more work for each exchange.",
        );
    }
    let more_work = if usage.accumulates { "" } else { ", with a larger batch or by accumulating gradients" };
    let regathering = if usage.regathers && is_sharded(&usage.buckets) {
        " If the parameters fit in memory, keep them for the backward pass with reshard_after_forward=False."
    } else {
        ""
    };
    let otherwise = format!("give each rank more samples for each update{more_work}.{regathering}");
    let wide: Vec<Transfer> = usage.buckets.iter().copied().filter(|transfer| transfer.is_fp32).collect();
    if time(&wide) <= time(&usage.buckets) / 2.0 {
        return Remedy::unpredicted(format!("Send less often: {otherwise}"));
    }
    let setting = if is_sharded(&wide) { "FSDP's reduce_dtype" } else { "DDP's bf16_compress_hook" };
    Remedy::new(
        format!("Reduce gradients in bf16, with {setting}. Beyond that, {otherwise}"),
        Change::HalveGradients,
    )
}
