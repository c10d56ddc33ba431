//! CUPTI's records against the real headers, and the search for the library.

use crate::rig::{Recorded, Rig, all, cuda_headers, simulator, source, utf8};
use crate::simulated::job;
use std::path::Path;
use stepscope_testkit::{as_ordinary_user, need, site_package, succeed, tool};
use stepscope_wire::GpuTiming;
use stepscope_wire::record::{Correlation, DeviceOp, Direction, OpKind};

/// Initialisers for a table of the names that the real CUPTI gives to calls. It needs the real driver for that.
fn call_names(rig: &Rig, flags: &[&str]) -> Option<Vec<u8>> {
    let code = r#"#include <cupti.h>
        #include <stdio.h>
        int main() {
            const char *name;
            for (int domain = 1; domain <= 2; domain++)
                for (int id = 0; id < 2000; id++)
                    if (!cuptiGetCallbackName(domain, id, &name)) printf("[%d][%d] = \"%s\",\n", domain, id, name);
        }"#;
    let mut command = rig.sandbox.command(rig.compile(&rig.sandbox.write("names.c", code), "names", flags));
    Some(succeed(as_ordinary_user(command.env("LD_LIBRARY_PATH", tool("driver-13/cuda-compat")?))).stdout)
}

fn record_with(real: &Path, headers: &[&Path], defines: &[&str]) -> Option<Recorded> {
    let (rig, compiler) = (Rig::new(), tool("cuda-12/nvidia/cuda_nvcc/include")?);
    let mut flags = [defines, &["-I.", "-I", utf8(&compiler)]].concat();
    flags.extend(headers.iter().flat_map(|folder| ["-I", utf8(folder)]));
    let folder = format!("-Wl,-rpath,{}", real.parent()?.display());
    rig.sandbox.write("names.inc", call_names(&rig, &[&flags[..], &[utf8(real), &folder]].concat())?);
    let cupti = rig.library(&source("cupti.c"), "libcupti.so", &flags);
    Some(rig.record(job(&rig, "streams")?.env("STEPSCOPE_CUPTI", cupti), GpuTiming::Cupti))
}

fn assert_every_field_is_read(recorded: &Recorded) {
    let printed = |start| recorded.stdout.lines().filter_map(move |line| line.strip_prefix(start));
    let now: u64 = printed("clock ").next().unwrap().parse().unwrap();
    assert_eq!(Vec::from_iter(printed("pool of ")), ["20", "250"], "capped, and left as it was found");
    let op = |n: u32, kind| DeviceOp {
        start: now + 100 * u64::from(n),
        end: now + 100 * u64::from(n) + 1,
        device: n as u16,
        stream: 10 + n,
        correlation: 20 + n,
        kind,
        count: 1,
        ..DeviceOp::default()
    };
    let ops = all!(recorded, DeviceOp);
    assert_eq!(recorded.text(ops[0].name), "gemm");
    let expected = [
        DeviceOp { blocks: 30, name: ops[0].name, ..op(1, OpKind::KERNEL) },
        DeviceOp {
            bytes: 1 << 40,
            count: 3,
            direction: Direction::DEVICE_TO_HOST,
            pageable: 1,
            ..op(2, OpKind::COPY)
        },
        DeviceOp { bytes: 7, direction: Direction::PEER_TO_PEER, ..op(3, OpKind::COPY) },
        DeviceOp { bytes: 9, ..op(4, OpKind::MEMSET) },
    ];
    assert_eq!(ops, expected);
    let calls = [
        Correlation { start: now + 1, end: now + 2, tid: 3, correlation: 4 },
        Correlation { start: now + 5, end: now + 6, tid: 7, correlation: 8 },
    ];
    assert_eq!(all!(recorded, Correlation), calls);

    let enabled: Vec<_> = recorded.stdout.lines().collect();
    assert_eq!(enabled.iter().filter(|&&line| line == "device kind").count(), 4);
    for wanted in [
        "system thread ids",
        "cuLaunchKernel",
        "cuMemcpyHtoDAsync_v2",
        "cudaLaunchKernel_v7000",
        "cudaGraphLaunch_v10000",
    ] {
        assert!(enabled.contains(&wanted), "{wanted}");
    }
    assert!(
        !enabled
            .iter()
            .any(|line| ["other kind", "Alloc", "Event", "Node"].iter().any(|part| line.contains(part)))
    );
}

#[test]
fn records_of_cuda_12() {
    let wheels = need!(tool("cuda-12/nvidia"));
    let headers = [&*wheels.join("cuda_cupti/include"), &*wheels.join("cuda_runtime/include")];
    assert_every_field_is_read(&need!(record_with(
        &wheels.join("cuda_cupti/lib/libcupti.so.12"),
        &headers,
        &[]
    )));
}

#[test]
fn records_of_cuda_13() {
    let real = need!(site_package("nvidia/cu13/lib/libcupti.so.13"));
    assert_every_field_is_read(&need!(record_with(&real, &[&need!(cuda_headers())], &[])));
}

#[test]
fn a_cupti_that_tells_of_no_kernel_leaves_the_run_unknown() {
    let real = need!(site_package("nvidia/cu13/lib/libcupti.so.13"));
    let recorded = need!(record_with(&real, &[&need!(cuda_headers())], &["-DSILENT"]));
    assert!(
        matches!(recorded.statuses()[..], [("cupti", ""), ("", reason)] if reason.contains("none of the job's kernels"))
    );
    assert_eq!(all!(recorded, DeviceGap)[0].end, u64::MAX);
}

#[test]
fn the_cupti_that_goes_with_the_jobs_runtime_is_found() {
    let layouts = [
        ("nvidia/cuda_runtime/lib/libcudart.so.12", "nvidia/cuda_cupti/lib/libcupti.so.12"),
        ("nvidia/cu13/lib/libcudart.so.13", "nvidia/cu13/lib/libcupti.so.13"),
        ("cuda/lib64/libcudart.so.11.0", "cuda/extras/CUPTI/lib64/libcupti.so.11.8"),
        ("site-packages/jaxlib/statically_linked.so", "site-packages/nvidia/cuda_cupti/lib/libcupti.so.12"),
    ];
    for (runtime, cupti) in layouts {
        let rig = Rig::new();
        let runtime = rig.library(&rig.sandbox.write("empty.c", ""), runtime, &[]);
        rig.sandbox.write(cupti, std::fs::read(simulator("libcupti.so.13")).unwrap());
        // The driver alone, without the CUPTI that lies beside it.
        let driver =
            rig.sandbox.write("driver/libcuda.so.1", std::fs::read(simulator("libcuda.so.1")).unwrap());
        let mut job = need!(job(&rig, "streams"));
        job.env_remove("STEPSCOPE_CUPTI")
            .env("LD_LIBRARY_PATH", driver.parent().unwrap())
            .env("LD_PRELOAD", runtime);
        assert_eq!(rig.record(&mut job, GpuTiming::Auto).statuses(), [("cupti", "")], "{cupti}");
    }
}

#[test]
fn nvidias_cupti_is_not_called_on_a_driver_that_it_would_crash_on() {
    let (rig, real) = (Rig::new(), need!(site_package("nvidia/cu13/lib/libcupti.so.13")));
    let mut job = need!(job(&rig, "streams"));
    let recorded = rig.record(job.env_remove("STEPSCOPE_CUPTI").env("LD_PRELOAD", real), GpuTiming::Auto);
    assert!(
        matches!(recorded.statuses()[..], [("events", reason)] if reason.contains("NVIDIA's own driver"))
    );
}
