//! Builds Kineto traces and looks into what comes of them. Times are in microseconds.

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use std::io::Write;
use stepscope_traces::import::{self, ImportError};
use stepscope_traces::{Interval, SpanKind, StackId, Timeline, Timestamp};

pub const PID: i64 = 100;
pub const AUTOGRAD: i64 = 101;

pub fn slice(category: &str, name: &str, start: i64, length: i64) -> Value {
    json!({"ph": "X", "cat": category, "name": name, "pid": PID, "tid": PID, "ts": start, "dur": length})
}

pub fn call(name: &str, start: i64, length: i64, correlation: u64) -> Value {
    with(slice("cuda_runtime", name, start, length), json!({"args": {"correlation": correlation}}))
}

pub fn device_op(category: &str, name: &str, start: i64, length: i64, correlation: u64) -> Value {
    let args = json!({"device": 0, "stream": 7, "correlation": correlation});
    with(slice(category, name, start, length), json!({"pid": 0, "tid": 7, "args": args}))
}

pub fn kernel(name: &str, start: i64, length: i64, correlation: u64) -> Value {
    device_op("kernel", name, start, length, correlation)
}

/// `value` with `changes` merged in.
pub fn with(mut value: Value, changes: Value) -> Value {
    let Value::Object(changes) = changes else { return changes };
    for (key, change) in changes {
        value[&key] = with(value[&key].take(), change);
    }
    value
}

/// Two steps, each with a fetch, a copy, a forward kernel, a backward kernel and an optimizer's kernel.
pub fn training() -> Vec<Value> {
    let on_autograd = |event| with(event, json!({"tid": AUTOGRAD}));
    let step = |number: i64| {
        let (at, id) = (1000 * number, 10 * number as u64);
        let copy = device_op("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", at + 310, 20, id);
        [
            slice("user_annotation", &format!("ProfilerStep#{number}"), at, 1000),
            slice(
                "user_annotation",
                "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",
                at + 1,
                290,
            ),
            call("cudaMemcpyAsync", at + 300, 35, id),
            with(copy, json!({"args": {"bytes": 4096}})),
            slice("cpu_op", "aten::linear", at + 400, 50),
            slice("cpu_op", "aten::addmm", at + 410, 30),
            call("cudaLaunchKernel", at + 420, 10, id + 1),
            with(kernel("gemm", at + 440, 100, id + 1), json!({"args": {"grid": [4, 3, 2]}})),
            on_autograd(slice("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", at + 500, 60)),
            on_autograd(call("cudaLaunchKernel", at + 510, 10, id + 2)),
            kernel("gemm_backward", at + 545, 200, id + 2),
            slice("user_annotation", "Optimizer.step#SGD.step", at + 600, 100),
            call("cudaLaunchKernel", at + 610, 10, id + 3),
            kernel("sgd", at + 750, 50, id + 3),
        ]
    };
    (1..=2).flat_map(step).collect()
}

/// A trace with one event a line, and a member after the events.
pub fn document(events: &[Value]) -> String {
    let lines: Vec<String> = events.iter().map(Value::to_string).collect();
    format!(
        "{{\"schemaVersion\": 1,\n\"deviceProperties\": [{{\"id\": 0, \"name\": \"Card\", \"numSms\": 80, \
         \"totalGlobalMem\": 17179869184}}],\n\"traceEvents\": [\n{}\n],\n\"distributedInfo\": {{\"rank\": 3, \
         \"world_size\": 8}}}}\n",
        lines.join(",\n")
    )
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn read_named(name: &str, bytes: impl AsRef<[u8]>) -> Result<Timeline, ImportError> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    import::read(&path, &Default::default(), &|_| {}).map(|trace| trace.into_timeline())
}

pub fn read(bytes: impl AsRef<[u8]>) -> Timeline {
    read_named("trace.json", bytes).unwrap()
}

pub fn import(events: &[Value]) -> Timeline {
    read(document(events))
}

pub fn nanos(start: i64, end: i64) -> Interval {
    Interval::new(Timestamp::from_ns(start), Timestamp::from_ns(end))
}

pub fn micros(start: i64, end: i64) -> Interval {
    nanos(start * 1000, end * 1000)
}

pub fn frames(timeline: &Timeline, stack: StackId) -> String {
    let frames = timeline.stacks.outermost_first(stack);
    frames.iter().map(|frame| timeline.names.text(frame.function)).collect::<Vec<_>>().join(" > ")
}

/// Each device operation: its name, under the stack and the call that launched it.
pub fn launched(timeline: &Timeline) -> Vec<String> {
    let ops = timeline.devices.iter().flat_map(|device| &device.ops);
    ops.map(|op| {
        let call = op.launch.map(|launch| timeline.call(launch));
        let site =
            call.map(|call| format!("{} | {}", frames(timeline, call.stack), timeline.names.text(call.name)));
        format!("{} | {}", site.unwrap_or_default(), timeline.names.text(op.name))
    })
    .collect()
}

pub fn spans(timeline: &Timeline, kind: SpanKind) -> Vec<Interval> {
    let all = timeline.threads.iter().flat_map(|thread| &thread.spans);
    all.filter(|span| span.kind == kind).map(|span| span.time).collect()
}

pub fn op_times(timeline: &Timeline) -> Vec<Interval> {
    timeline.devices.iter().flat_map(|device| &device.ops).map(|op| op.time).collect()
}

#[track_caller]
pub fn assert_warns(timeline: &Timeline, text: &str) {
    assert!(
        timeline.warnings.iter().any(|warning| warning.contains(text)),
        "{text}: {:?}",
        timeline.warnings
    );
}

/// What every timeline promises, however damaged its file.
pub fn assert_well_formed(timeline: &Timeline) {
    let is_valid = |time: Interval| time.start <= time.end && timeline.origin.recorded.encloses(time);
    for thread in &timeline.threads {
        assert!(thread.calls.is_sorted_by_key(|call| call.time.start));
        assert!(thread.spans.is_sorted_by_key(|span| span.time.start));
        assert!(thread.stacks.is_sorted_by(|one, next| one.at < next.at));
        assert!(thread.states.is_sorted_by(|one, next| one.at < next.at));
        assert!(thread.calls.iter().map(|call| call.time).all(is_valid));
        assert!(thread.spans.iter().map(|span| span.time).all(is_valid));
    }
    for device in &timeline.devices {
        assert!(device.ops.is_sorted_by_key(|op| op.time.start));
        assert!(device.gaps.is_sorted_by(|one, next| one.end < next.start));
        assert!(device.ops.iter().map(|op| op.time).all(is_valid));
        let mut launches = device.ops.iter().filter_map(|op| op.launch);
        assert!(launches.all(|launch| timeline.thread(launch.thread).process == device.process));
    }
}
