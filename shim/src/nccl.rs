//! NCCL's collectives, as spans with their bytes and their number of ranks.

use crate::cuda::capture;
use crate::cuda::types::{Handle, Pointer, Stream};
use crate::interpose::{Code, Family, Intercepted, hooks};
use crate::process::shared_memory;
use crate::python::call_site;
use crate::thread::{guarded, with_writer};
use std::cell::Cell;
use std::sync::atomic::Ordering::Acquire;
use stepscope_wire::now;
use stepscope_wire::record::{Span, SpanKind};

/// What a communicator that does not block returns in place of success.
const IN_PROGRESS: Code = 7;
/// By `ncclDataType_t`.
const ELEMENT_BYTES: [u64; 12] = [1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1];

static NCCL: Family = Family {
    file_prefix: "libnccl",
    signature_symbol: c"ncclCommCount",
    missing: system_error,
    left_unhooked: |_, _| (),
};

extern "C" fn system_error() -> Code {
    2
}

/// What a count of elements refers to.
#[derive(Clone, Copy)]
enum Count {
    Whole(usize),
    PerRank(usize),
}
use Count::{PerRank, Whole};

#[derive(Clone, Copy)]
struct Size {
    bytes: u64,
    ranks: u64,
}

thread_local! {
    /// NCCL calls some of its own functions through our symbols.
    static CALLING: Cell<bool> = const { Cell::new(false) };
    static GROUP_DEPTH: Cell<u32> = const { Cell::new(0) };
    /// The calls in the open group, together.
    static GROUP: Cell<Option<Size>> = const { Cell::new(None) };
}

hooks! {
    NCCL;
    fn ncclAllReduce | ncclBroadcast(
        from: Pointer, to: Pointer, count: usize, kind: u32, op_or_root: i32, comm: Handle, stream: Stream,
    ) => |call| collective(call, Whole(count), kind, comm, stream);
    fn ncclAllReduceConfig | ncclBroadcastConfig(
        from: Pointer, to: Pointer, count: usize, kind: u32, op_or_root: i32, comm: Handle, stream: Stream,
        config: Pointer,
    ) => |call| collective(call, Whole(count), kind, comm, stream);
    fn ncclReduce(
        from: Pointer, to: Pointer, count: usize, kind: u32, op: i32, root: i32, comm: Handle, stream: Stream,
    ) => |call| collective(call, Whole(count), kind, comm, stream);
    fn ncclReduceConfig(
        from: Pointer, to: Pointer, count: usize, kind: u32, op: i32, root: i32, comm: Handle, stream: Stream,
        config: Pointer,
    ) => |call| collective(call, Whole(count), kind, comm, stream);
    fn ncclReduceScatter | ncclGather | ncclScatter(
        from: Pointer, to: Pointer, count: usize, kind: u32, op_or_root: i32, comm: Handle, stream: Stream,
    ) => |call| collective(call, PerRank(count), kind, comm, stream);
    fn ncclReduceScatterConfig | ncclGatherConfig | ncclScatterConfig(
        from: Pointer, to: Pointer, count: usize, kind: u32, op_or_root: i32, comm: Handle, stream: Stream,
        config: Pointer,
    ) => |call| collective(call, PerRank(count), kind, comm, stream);
    fn ncclAllGather | ncclAlltoAll(
        from: Pointer, to: Pointer, count: usize, kind: u32, comm: Handle, stream: Stream,
    ) => |call| collective(call, PerRank(count), kind, comm, stream);
    fn ncclAllGatherConfig | ncclAlltoAllConfig(
        from: Pointer, to: Pointer, count: usize, kind: u32, comm: Handle, stream: Stream, config: Pointer,
    ) => |call| collective(call, PerRank(count), kind, comm, stream);
    fn ncclBcast | ncclSend | ncclRecv(
        buffer: Pointer, count: usize, kind: u32, peer: i32, comm: Handle, stream: Stream,
    ) => |call| collective(call, Whole(count), kind, comm, stream);

    fn ncclGroupStart() => |call| {
        GROUP_DEPTH.set(GROUP_DEPTH.get().saturating_add(1));
        call.forward()
    };
    // The kernels of a group's calls are launched here.
    fn ncclGroupEnd() => |call| record(call, leave_group()).0;
    fn ncclGroupSimulateEnd(estimate: Pointer) => |call| {
        leave_group();
        call.forward()
    };
}

/// Whether this thread is inside a collective.
pub(crate) fn is_calling() -> bool {
    CALLING.get()
}

fn collective(call: Intercepted, count: Count, kind: u32, comm: Handle, stream: Stream) -> Code {
    let is_wanted = || {
        !CALLING.get() && shared_memory().is_some_and(|shm| shm.recording()) && !capture::is_capturing(stream)
    };
    let size = guarded(|| is_wanted().then(|| size(call, count, kind, comm))).flatten();
    let (result, recorded) = record(call, size);
    if let Some(size) = recorded.filter(|_| GROUP_DEPTH.get() > 0) {
        let add = |sum: Size| Size {
            bytes: sum.bytes.saturating_add(size.bytes),
            ranks: sum.ranks.max(size.ranks),
        };
        GROUP.set(Some(GROUP.get().map_or(size, add)));
    }
    result
}

/// The bytes are those of the call's larger buffer.
fn size(call: Intercepted, count: Count, kind: u32, comm: Handle) -> Size {
    type CommCount = Option<extern "C" fn(Handle, &mut i32) -> Code>;
    // SAFETY: the signature symbol is null, or the `ncclCommCount` of the NCCL that is being called.
    let comm_count =
        unsafe { std::mem::transmute::<usize, CommCount>(call.target.signature_symbol.load(Acquire)) };
    let mut ranks = 0;
    // Asked before the call, after which a communicator that does not block would refuse.
    let known = comm != 0 && comm_count.is_some_and(|comm_count| comm_count(comm, &mut ranks) == 0);
    let ranks = if known { ranks.max(0) as u64 } else { 0 };
    let elements = match count {
        Whole(count) => count as u64,
        PerRank(count) => ranks.saturating_mul(count as u64),
    };
    Size { bytes: elements.saturating_mul(ELEMENT_BYTES.get(kind as usize).copied().unwrap_or(0)), ranks }
}

/// Gives the calls of the group, if this ends the outermost one.
fn leave_group() -> Option<Size> {
    GROUP_DEPTH.set(GROUP_DEPTH.get().saturating_sub(1));
    (GROUP_DEPTH.get() == 0).then(|| GROUP.take())?
}

/// Makes the call, and writes a span if it has a size and succeeds. Gives its result, and the size written.
fn record(call: Intercepted, size: Option<Size>) -> (Code, Option<Size>) {
    let Some(size) = size else { return (call.forward(), None) };
    let was_calling = CALLING.replace(true);
    let start = now();
    let result = call.forward();
    let end = now();
    CALLING.set(was_calling);
    if ![0, IN_PROGRESS].contains(&result) {
        return (result, None);
    }
    with_writer(|writer| {
        let name = call.hook.text.id(writer);
        let stack = call_site(writer);
        let span = Span {
            start,
            end,
            id: size.ranks,
            amount: size.bytes,
            kind: SpanKind::COLLECTIVE,
            name,
            stack,
            tid: 0,
        };
        writer.write(span, start..end);
    });
    (result, Some(size))
}
