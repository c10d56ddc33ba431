//! Work that repeats but is not the job's loop: a compiler trying out kernels, or each layer getting its weights.

use crate::base::intervals::IntervalMap;
use crate::rank::index::Host;
use crate::rank::index::frames::{StackFilter, is_compiler};
use stepscope_traces::{DeviceOp, Interval, ProcessId, SpanKind};

/// Parts of the names of kernels that only fill, randomise or convert a tensor, in lower case.
const FILLING_WORDS: [&str; 6] =
    ["distribution", "fillfunctor", "curand", "threefry", "copy_kernel", "erfinv"];

pub(super) fn only_fills(kernel: &str) -> bool {
    let kernel = kernel.to_ascii_lowercase();
    FILLING_WORDS.iter().any(|word| kernel.contains(word))
}

/// Tells whether an operation was launched by an evaluation, a compiler or an initialiser.
pub(super) fn finder(
    host: &Host,
    process: ProcessId,
    evaluations: &IntervalMap,
) -> impl FnMut(&DeviceOp) -> bool {
    let of_kind = |kind| host.spans(process).filter(move |span| span.kind == kind).map(|span| span.time);
    let last_end = of_kind(SpanKind::Compile).map(|time| time.end).max();
    let unfinished = of_kind(SpanKind::CompileStart).filter(|time| last_end < Some(time.start));
    let compiling =
        of_kind(SpanKind::Compile).chain(unfinished.map(|it| Interval::new(it.start, Interval::ALL.end)));
    let outside = IntervalMap::union(compiling.chain(evaluations.times()));
    let mut in_setup = StackFilter::new(host.timeline, sets_up);
    move |op| {
        let call = op.launch.map(|call| host.timeline.call(call));
        outside.at(call.map_or(op.time.start, |call| call.time.start)).is_some()
            || call.is_some_and(|call| in_setup.passes(call.stack))
    }
}

fn sets_up(function: &str, file: &str) -> bool {
    const INITIALISERS: [&str; 5] =
        ["reset_parameters", "init_weights", "Module._apply", "load_state_dict", "from_pretrained"];
    file.ends_with("torch/nn/init.py")
        || INITIALISERS.iter().any(|name| function.ends_with(name))
        || is_compiler(function, file)
}
