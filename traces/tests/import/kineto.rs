//! What a Kineto trace's events become.

use crate::sample::*;
use serde_json::json;
use std::sync::atomic::{AtomicU64, Ordering};
use stepscope_traces::{CallKind, CopyDirection, OpKind, SourceKind, SpanKind};

#[test]
fn a_training_trace_fills_the_timeline() {
    let timeline = import(&training());
    assert_well_formed(&timeline);
    assert_eq!(timeline.warnings, [""; 0]);
    assert_eq!(
        (timeline.origin.producer, timeline.origin.incomplete),
        (stepscope_traces::import::KINETO, false)
    );
    assert_eq!(timeline.origin.recorded, micros(1000, 3000));
    assert_eq!((timeline.processes[0].rank, timeline.processes[0].world_size), (Some(3), Some(8)));
    assert_eq!(timeline.sources[&SourceKind::Gpu].method.as_deref(), Some("cupti"));

    let device = &timeline.devices[0];
    assert_eq!((device.name.as_deref(), device.multiprocessors), (Some("Card"), Some(80)));
    assert_eq!(device.memory_bytes, Some(16 << 30));
    let (copy, gemm) = (device.ops[0], device.ops[1]);
    assert_eq!(
        (copy.kind, copy.bytes, copy.pageable),
        (OpKind::Copy(CopyDirection::HostToDevice), 4096, true)
    );
    assert_eq!(timeline.call(copy.launch.unwrap()).kind, CallKind::Copy(CopyDirection::HostToDevice));
    assert_eq!((gemm.time, gemm.blocks, gemm.stream), (micros(1440, 1540), 24, 7));
    assert_eq!(launched(&timeline)[1], "aten::linear > aten::addmm | cudaLaunchKernel | gemm");
    assert_eq!(spans(&timeline, SpanKind::Fetch), [micros(1001, 1291), micros(2001, 2291)]);
    assert_eq!(spans(&timeline, SpanKind::Optimizer), [micros(1600, 1700), micros(2600, 2700)]);
    assert_eq!(spans(&timeline, SpanKind::Range).len(), 6);
}

#[test]
fn progress_adds_up_to_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [document(&training()).into_bytes(), gzip(document(&training()))] {
        std::fs::write(file.path(), &bytes).unwrap();
        let total = AtomicU64::new(0);
        let count = |further| _ = total.fetch_add(further, Ordering::Relaxed);
        stepscope_traces::import::read(file.path(), &Default::default(), &count).unwrap();
        assert_eq!(total.into_inner(), bytes.len() as u64);
    }
}

#[test]
fn backward_is_derived_from_autograds_thread() {
    let mut events = training();
    events.push(slice("user_annotation", "train", 1350, 600));
    let timeline = import(&events);
    assert_eq!(spans(&timeline, SpanKind::Backward), [micros(1500, 1560), micros(2500, 2560)]);
    let main = timeline.threads.iter().find(|thread| thread.tid == PID).unwrap();
    let first = main.spans.iter().find(|span| span.kind == SpanKind::Backward).unwrap();
    assert_eq!(frames(&timeline, first.stack), "train > backward");
}

#[test]
fn python_frames_give_stacks_and_the_call_of_backward() {
    let python = |name, start, length| slice("python_function", name, start, length);
    let mut events = training();
    events.extend([
        python("my (old) train.py(12): main", 1000, 2000),
        python("<built-in method linear of type object at 0x7f01>", 1395, 60),
        python("<built-in method linear of type object at 0x7f02>", 2395, 60),
        python("torch/_tensor.py(570): backward", 1480, 100),
        python("torch/autograd/__init__.py(242): backward", 1485, 90),
    ]);
    let timeline = import(&events);
    let ops = launched(&timeline);
    let expected = "main > <built-in method linear of type object> > aten::linear > aten::addmm | cudaLaunchKernel | gemm";
    assert_eq!([&ops[1], &ops[5]], [expected; 2]);
    let stack = timeline.call(timeline.devices[0].ops[1].launch.unwrap()).stack;
    let main = timeline.stacks.outermost_first(stack)[0];
    assert_eq!((timeline.names.text(main.file), main.line), ("my (old) train.py", 12));
    assert_eq!(spans(&timeline, SpanKind::Backward), [micros(1480, 1580)]);
}

#[test]
fn an_annotation_outlives_the_frame_that_opened_it() {
    let timeline = import(&[
        slice("python_function", "a.py(1): main", 0, 100),
        slice("python_function", "profiler.py(5): __enter__", 10, 10),
        slice("user_annotation", "forward", 15, 70),
        slice("python_function", "profiler.py(9): __exit__", 80, 10),
        call("cudaLaunchKernel", 50, 2, 1),
        kernel("inside", 55, 1, 1),
        call("cudaLaunchKernel", 87, 2, 2),
        kernel("after", 95, 1, 2),
    ]);
    let expected =
        ["main > forward | cudaLaunchKernel | inside", "main > __exit__ | cudaLaunchKernel | after"];
    assert_eq!(launched(&timeline), expected);
}

#[test]
fn operators_of_2021_carry_their_python_stack() {
    let stack = json!({"args": {"Call stack": "model.py(8): forward;train.py(3): <module>;"}});
    let timeline = import(&[
        with(slice("Operator", "aten::linear", 0, 50), stack.clone()),
        with(slice("Operator", "aten::addmm", 5, 30), stack),
        call("cudaLaunchKernel", 10, 2, 1),
        kernel("gemm", 20, 5, 1),
    ]);
    assert_eq!(
        launched(&timeline),
        ["<module> > forward > aten::linear > aten::addmm | cudaLaunchKernel | gemm"]
    );
}

#[test]
fn calls_are_classified_in_cuda_and_hip() {
    let copy = CallKind::Copy;
    let expected = [
        ("cudaLaunchKernelExC", CallKind::Launch),
        ("cuLaunchCooperativeKernel", CallKind::Launch),
        ("hipExtModuleLaunchKernel", CallKind::Launch),
        ("hipGraphLaunch", CallKind::GraphLaunch),
        ("cudaLaunchHostFunc", CallKind::HostFunction),
        ("cuMemcpyDtoHAsync_v2", copy(CopyDirection::DeviceToHost)),
        ("hipMemcpyWithStream", copy(CopyDirection::Unknown)),
        ("cuMemsetD32Async", CallKind::Memset),
        ("cudaEventSynchronize", CallKind::Sync),
        ("cudaMallocAsync", CallKind::Alloc),
        ("cudaFree", CallKind::Alloc),
        ("cudaStreamWaitEvent", CallKind::Other),
        ("cudaGraphAddMemcpyNode", CallKind::Other),
    ];
    let events: Vec<_> = (1..).zip(expected).map(|(index, (name, _))| call(name, 10 * index, 5, 0)).collect();
    let timeline = import(&events);
    let found: Vec<_> =
        timeline.threads[0].calls.iter().map(|call| (timeline.names.text(call.name), call.kind)).collect();
    assert_eq!(found, expected);
}

#[test]
fn compilation_collection_and_checkpoints_are_marked() {
    let timeline = import(&[
        slice("user_annotation", "_compile.compile_inner (dynamo_timed)", 0, 100),
        slice("user_annotation", "Scheduler.codegen (dynamo_timed)", 10, 20),
        slice("python_function", "Python GC", 200, 30),
        slice("python_function", "torch/serialization.py(900): save", 300, 40),
        slice("python_function", "torch/utils/checkpoint.py(340): checkpoint", 400, 40),
    ]);
    assert_eq!(spans(&timeline, SpanKind::Compile), [micros(0, 100)]);
    assert_eq!(spans(&timeline, SpanKind::Gc), [micros(200, 230)]);
    assert_eq!(spans(&timeline, SpanKind::Checkpoint), [micros(300, 340)]);
}

#[test]
fn collectives_have_their_bytes_and_ranks() {
    let stated = json!({"args": {"In msg nelems": 1000, "dtype": "BFloat16", "Group size": 4}});
    let shaped = json!({"args": {"Input Dims": [[10, 30]], "Input type": ["float"]}});
    let timeline = import(&[
        with(slice("cpu_op", "record_param_comms", 0, 50), stated),
        slice("user_annotation", "nccl:all_reduce", 5, 40),
        call("cudaLaunchKernelExC", 10, 5, 1),
        kernel("ncclDevKernel_AllReduce_Sum_bf16_RING_LL", 20, 100, 1),
        with(slice("user_annotation", "nccl:broadcast", 200, 40), shaped),
    ]);
    let collectives = timeline.threads[0].spans.iter().filter(|span| span.kind == SpanKind::Collective);
    assert_eq!(collectives.map(|span| (span.amount, span.id)).collect::<Vec<_>>(), [(2000, 4), (1200, 0)]);
    assert_eq!(timeline.devices[0].ops[0].bytes, 2000);
}

#[test]
fn the_trainer_waits_for_gloo_only_while_it_does_nothing_else() {
    let gloo =
        |start, length| with(slice("user_annotation", "gloo:all_reduce", start, length), json!({"tid": 102}));
    let timeline = import(&[
        slice("user_annotation", "ProfilerStep#1", 0, 1000),
        gloo(100, 300),
        slice("cpu_op", "aten::mm", 110, 140),
        gloo(500, 100),
        slice("cpu_op", "aten::mm", 490, 200),
    ]);
    assert_eq!(spans(&timeline, SpanKind::CollectiveWait), [micros(250, 400)]);
}

#[test]
fn only_kernels_copies_and_memsets_are_device_work() {
    let mut events = training();
    events.extend([
        with(call("hipMemcpyWithStream", 1900, 5, 99), json!({"args": {"stream": "0x0"}})),
        with(slice("cpu_op", "triton_fused_add", 1910, 5), json!({"args": {"stream": 7, "device": 0}})),
        device_op("gpu_user_annotation", "ProfilerStep#1", 1310, 490, 0),
        device_op("cuda_sync", "Context Sync", 1800, 100, 98),
        device_op("overhead", "Activity Buffer Request", 1800, 100, 0),
    ]);
    let (timeline, plain) = (import(&events), import(&training()));
    assert_eq!(op_times(&timeline), op_times(&plain));
    assert_eq!(spans(&timeline, SpanKind::Range), spans(&plain, SpanKind::Range));
    assert_eq!(timeline.processes.len(), 1);
}

#[test]
fn a_missing_side_is_named() {
    let only = |keep: &dyn Fn(&str) -> bool| {
        import(
            &training().into_iter().filter(|event| keep(event["cat"].as_str().unwrap())).collect::<Vec<_>>(),
        )
    };
    let on_device = |category: &str| matches!(category, "kernel" | "gpu_memcpy");

    let no_host = only(&on_device);
    assert_warns(&no_host, "no host events");
    assert_eq!((op_times(&no_host).len(), no_host.processes[0].rank), (8, Some(3)));

    let no_gpu = only(&|category| !on_device(category) && category != "cuda_runtime");
    assert_warns(&no_gpu, "no GPU events");
    assert!(no_gpu.devices.is_empty() && !no_gpu.sources[&SourceKind::Gpu].on);

    let untimed = only(&|category| !on_device(category));
    assert_warns(&untimed, "launches but no GPU events");
    assert_eq!(untimed.devices[0].gaps, [micros(1000, 3000)]);
}

#[test]
fn stacks_are_cut_at_a_depth() {
    let events: Vec<_> =
        (0..3000).map(|depth| slice("cpu_op", "aten::deep", depth, 10_000 - 2 * depth)).collect();
    let timeline = import(&events);
    let depths =
        timeline.threads[0].stacks.iter().map(|change| timeline.stacks.innermost_first(change.stack).count());
    assert_eq!(depths.max(), Some(2048));
    assert_warns(&timeline, "952 frames");
}
