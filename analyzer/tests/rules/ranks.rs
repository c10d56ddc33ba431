use crate::scene::*;
use serde_json::{Value, json};
use stepscope_analyzer::Options;
use stepscope_traces::{CallKind, ProcessId, SpanKind, StackId, ThreadState::*, Timeline};

fn identities(report: &Value) -> Value {
    list(&report["ranks"]).iter().map(|rank| json!([rank["rank"], rank["device"], rank["pid"]])).collect()
}

#[test]
fn launchers_and_loader_workers_are_not_ranks() {
    for on_gpu in [true, false] {
        let mut scene = Scene::new(1000);
        scene.state(MAIN, 0, Running);
        for rank in [1, 0] {
            let trainer = scene.process(Some(MAIN));
            let worker = scene.process(Some(trainer));
            scene.0.processes.iter_mut().rev().take(2).for_each(|process| process.rank = Some(rank));
            scene.span(trainer, SpanKind::Optimizer, 1, 100..200);
            scene.span(worker, SpanKind::Produce, 1, 0..900);
            if on_gpu {
                scene.kernel(trainer, 150, 150..160);
            }
        }
        let device = if on_gpu { "cuda:0" } else { "cpu" };
        assert_eq!(identities(&scene.report()), json!([[0, device, 400], [1, device, 200]]));
    }
}

#[test]
fn a_tool_with_ranges_like_steps_is_no_rank_beside_an_optimizer() {
    let mut scene = Scene::new(1000);
    (0..4).for_each(|step| scene.step(step * 10..step * 10 + 10));
    let trainer = scene.process(None);
    scene.span(trainer, SpanKind::Optimizer, 1, 100..200);
    assert_eq!(identities(&scene.report()), json!([[0, "cpu", 200]]));
}

#[test]
fn devices_without_rank_numbers_get_distinct_ones_and_their_own_launches() {
    let mut scene = Scene::new(1000);
    for (at, ordinal) in [(10, 3), (20, 1), (30, 3)] {
        scene.kernel(MAIN, at, at..at + 5);
        let op = scene.device(ProcessId(0), 0).ops.remove(0);
        scene.device(ProcessId(0), ordinal).ops.push(op);
    }
    let report = scene.report();
    assert_eq!(identities(&report), json!([[0, "cuda:1", 100], [1, "cuda:3", 100]]));
    assert_eq!([0, 1].map(|rank| ns(&report["ranks"][rank]["counts"]["launches"])), [1, 2]);
}

#[test]
fn captures_of_one_rank_that_follow_each_other_are_one_rank() {
    let capture = |start: i64| -> Timeline {
        let mut scene = Scene::new(1000);
        scene.0.processes[0].rank = Some(3);
        scene.step(start..start + 100);
        scene.kernel(MAIN, start + 10, start + 10..start + 20);
        scene.timeline()
    };
    let joined = report(&[capture(500), capture(0)], &Options::default());
    assert_eq!(identities(&joined), json!([[3, "cuda:0", 100]]));
    assert_eq!(steps(&joined["ranks"][0]), [0..100, 500..600]);
    assert_eq!(joined["ranks"][0]["steps"][1]["index"], 1);
    assert_eq!(list(&report(&[capture(0), capture(50)], &Options::default())["ranks"]).len(), 2);
}

#[test]
fn a_gpu_that_was_not_timed_is_unknown() {
    let mut scene = Scene::new(1000);
    scene.step(0..1000);
    scene.state(MAIN, 0, Running);
    scene.call(MAIN, CallKind::Launch, 10..20, StackId::EMPTY);
    let rank = scene.rank();
    assert_eq!((&rank["device"], &rank["steps"][0]["unknown_ns"]), (&json!("cuda:0"), &json!(1000 * US)));
    assert!(scene.warns("not timed"));
}

#[test]
fn a_command_that_hands_its_work_over_gets_no_verdict() {
    for (command, ranks) in
        [("/usr/bin/docker run image", 0), ("sudo -E srun python t.py", 0), ("python ray", 1)]
    {
        let mut scene = Scene::new(1000);
        scene.0.origin.command = command.split(' ').map(Into::into).collect();
        scene.block(MAIN, 100..900, Network, None);
        assert_eq!(list(&scene.report()["ranks"]).len(), ranks, "{command}");
        assert_eq!(scene.warns("no verdict"), ranks == 0, "{command}");
    }
}

#[test]
fn an_unmarked_cpu_job_is_the_process_that_ran() {
    let mut scene = Scene::new(1000);
    scene.states(MAIN, &[(0, Running), (5, Blocked)]);
    let program = scene.process(Some(MAIN));
    scene.states(program, &[(5, Running), (900, Unknown)]);
    assert_eq!(identities(&scene.report()), json!([[0, "cpu", 200]]));
    assert_eq!(microseconds(&scene.rank()["activity"]), json!({"window": 895, "compute": 895}));
}

fn kind_of(name: &str, communication: &[&str]) -> Value {
    let mut scene = Scene::new(100);
    scene.op(name, 0..10, None);
    let options = Options {
        communication: communication.iter().map(|&pattern| pattern.into()).collect(),
        ..Options::default()
    };
    report(&[scene.timeline()], &options)["ranks"][0]["top_kernels"][0]["kind"].clone()
}

#[test]
fn collectives_are_known_by_name() {
    for name in [
        "ncclAllReduceRingLLKernel_sum_f32(ncclColl)",
        "ncclKernel_AllReduce_RING_LL_Sum_float(ncclDevComm*, unsigned long, ncclWork*)",
        "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)",
        "_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorageILm4096EE",
        "void rccl_main_kernel<1, false>(ncclDevComm*)",
        "mscclKernel_Sum_half_LL_false",
        "void nvshmemi_proxy_rma_entrypoint(void*)",
        "void deep_ep::internode_ll::dispatch<true, 3>(void*)",
        "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)",
        "void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 4>(AllReduceParams)",
        "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)",
    ] {
        assert_eq!(kind_of(name, &[]), "collective", "{name}");
    }
}

#[test]
fn other_kernels_are_sorted_into_kinds() {
    for (name, kind) in [
        ("ampere_sgemm_128x64_nn", "matrix_multiply"),
        ("sm80_xmma_fprop_implicit_gemm_f16", "convolution"),
        ("void pytorch_flash::flash_fwd_kernel<Traits<cutlass::half_t>>(Params)", "attention"),
        ("void at::native::vectorized_elementwise_kernel<4, AllReduceScale>(int)", "elementwise"),
        ("triton_poi_fused_all_reduce_div_0", "elementwise"),
        ("void at::native::reduce_kernel<512, 1>(ReduceOp)", "reduction"),
        ("syncclusters", "other"),
    ] {
        assert_eq!(kind_of(name, &[]), kind, "{name}");
    }
}

#[test]
fn users_add_patterns_for_communication() {
    for (pattern, kind) in [
        ("RingSwap", "collective"),
        ("my_*swap", "collective"),
        ("my.*swap", "collective"),
        ("swap*my", "other"),
        ("", "other"),
    ] {
        assert_eq!(kind_of("my_ringswap<4>", &[pattern]), kind, "{pattern}");
    }
}
