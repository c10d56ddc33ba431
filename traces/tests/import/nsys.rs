//! Nsight Systems exports.

use crate::sample::*;
use rand::{Rng, SeedableRng, rngs::StdRng};
use stepscope_traces::{CallKind, CopyDirection, OpKind, SourceKind, SpanKind, ThreadState, Timeline};

/// Processes 10 and 20 use the same correlation ids. `P10` stands for a global pid, and `T10` for its main thread.
const SAMPLE: &str = "
    CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value TEXT);
    INSERT INTO StringIds VALUES (1, 'cudaLaunchKernel_v7000'), (2, 'void gemm<float>()'), (3, 'gemm'),
        (4, 'cudaMemcpyAsync_v3020'), (5, 'step'), (6, 'nanosleep'), (7, 'main'), (8, 'cudaLaunchKernel');
    CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId, callchainId);
    INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES
        (100, 120, T10, 1, 4, NULL), (300, 320, T10, 2, 1, NULL), (305, 325, T20, 2, 1, NULL);
    CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL
        (start, end, deviceId, streamId, correlationId, globalPid, demangledName, shortName, gridX, gridY, gridZ);
    INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES
        (330, 500, 0, 7, 2, P10, 2, 3, 8, 2, 1), (340, 600, 1, 7, 2, P20, 2, 3, 1, 1, 1);
    CREATE TABLE CUPTI_ACTIVITY_KIND_MEMCPY
        (start, end, deviceId, streamId, correlationId, globalPid, bytes, copyKind, srcKind, dstKind);
    INSERT INTO CUPTI_ACTIVITY_KIND_MEMCPY VALUES (130, 200, 0, 7, 1, P10, 4096, 1, 0, 2);
    CREATE TABLE NVTX_EVENTS (start, end, eventType, text, globalTid, textId);
    INSERT INTO NVTX_EVENTS VALUES (50, 700, 59, NULL, T10, 5), (60, NULL, 34, 'a mark', T10, NULL),
        (290, 329, 59, 'aten::mm, seq = 4, op_id = 9', T10, NULL), (0, NULL, 39, 'MPI Rank 5', T20, NULL),
        (610, 650, 59, 'Optimizer.step#Adam.step, op_id = 10', T10, NULL);
    CREATE TABLE TARGET_INFO_GPU (id, name, uuid, smCount, totalMemory);
    INSERT INTO TARGET_INFO_GPU VALUES (1, 'Card', 'ab-cd', 108, 1024);
    CREATE TABLE TARGET_INFO_SESSION_START_TIME (utcEpochNs);
    INSERT INTO TARGET_INFO_SESSION_START_TIME VALUES (1700000000000000001);
";

fn export(sql: &str) -> Vec<u8> {
    let global = |pid: i64| (1 << 48) + (pid << 24);
    let ids = |sql: String, pid| {
        sql.replace(&format!("P{pid}"), &global(pid).to_string())
            .replace(&format!("T{pid}"), &(global(pid) + pid).to_string())
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    let connection = rusqlite::Connection::open(file.path()).unwrap();
    connection
        .execute_batch(&format!("BEGIN; {} ; COMMIT", [10, 20].into_iter().fold(sql.to_owned(), ids)))
        .unwrap();
    std::fs::read(file.path()).unwrap()
}

fn sample_and(changes: &str) -> Timeline {
    let timeline = read(export(&format!("{SAMPLE} {changes}")));
    assert_well_formed(&timeline);
    timeline
}

#[test]
fn an_export_fills_the_timeline() {
    let timeline = sample_and("");
    assert_eq!((timeline.origin.producer, &timeline.warnings), (stepscope_traces::import::NSYS, &Vec::new()));
    assert_eq!(timeline.origin.epoch_offset, Some(1_700_000_000_000_000_001));
    let expected = [
        "step | cudaMemcpyAsync | Memcpy HtoD (Pageable -> Device)",
        "step > aten::mm | cudaLaunchKernel | void gemm<float>()",
        " | cudaLaunchKernel | void gemm<float>()",
    ];
    assert_eq!(launched(&timeline), expected);
    let [first, second] = &timeline.devices[..] else { panic!("two devices") };
    let copy = first.ops[0];
    assert_eq!(
        (copy.kind, copy.bytes, copy.pageable),
        (OpKind::Copy(CopyDirection::HostToDevice), 4096, true)
    );
    assert_eq!((first.ops[1].time, first.ops[1].blocks), (nanos(330, 500), 16));
    assert_eq!(
        (second.ordinal, second.name.as_deref(), second.uuid.as_deref()),
        (1, Some("Card"), Some("GPU-ab-cd"))
    );
    assert_eq!((timeline.process(second.process).pid, timeline.process(second.process).rank), (20, Some(5)));
    assert_eq!(spans(&timeline, SpanKind::Range), [nanos(50, 700), nanos(610, 650)]);
    assert_eq!(spans(&timeline, SpanKind::Optimizer), [nanos(610, 650)]);
}

#[test]
fn a_processs_cuda_ordinal_leads_to_its_own_gpu() {
    let gpus = |changes: &str| -> Vec<(u32, String)> {
        let timeline = sample_and(&format!(
            "INSERT INTO TARGET_INFO_GPU VALUES (0, 'Card', 'zero', 108, 1024), (2, 'Card', 'two', 108, 1024);
             CREATE TABLE TARGET_INFO_CUDA_DEVICE (gpuId, cudaId, pid); {changes}"
        ));
        timeline.devices.iter().map(|device| (device.ordinal, device.uuid.clone().unwrap())).collect()
    };
    let each_sees_its_own = "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET deviceId = 0;
        INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (2, 0, 10), (1, 0, 20);";
    assert_eq!(gpus(each_sees_its_own), [(2, "GPU-two".into()), (1, "GPU-ab-cd".into())]);
    let in_another_order =
        "INSERT INTO TARGET_INFO_CUDA_DEVICE VALUES (2, 0, 10), (0, 1, 10), (2, 0, 20), (0, 1, 20);";
    assert_eq!(gpus(in_another_order), [(0, "GPU-two".into()), (1, "GPU-zero".into())]);
}

#[test]
fn the_file_and_its_folder_stay_untouched() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("50% of a run?#1.sqlite");
    let mut bytes = export(SAMPLE);
    // The header now asks for a write-ahead log, which an ordinary reader would create beside the file.
    bytes[18..20].fill(2);
    std::fs::write(&path, &bytes).unwrap();
    assert_eq!(
        op_times(&stepscope_traces::import::read(&path, &Default::default(), &|_| {}).unwrap().timeline)
            .len(),
        3
    );
    assert_eq!(
        (std::fs::read_dir(folder.path()).unwrap().count(), std::fs::read(&path).unwrap()),
        (1, bytes)
    );
}

#[test]
fn old_exports_lack_columns_and_repeat_calls_for_their_stacks() {
    let timeline = sample_and(
        "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN demangledName;
         INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (304, 326, T20, 2, 8, 1);
         CREATE TABLE CUDA_CALLCHAINS (id, symbol, module, unresolved, stackDepth);
         INSERT INTO CUDA_CALLCHAINS VALUES (1, 6, 7, 1, 0), (1, 5, 7, NULL, 1), (1, 7, 7, NULL, 2);",
    );
    assert_eq!(launched(&timeline)[2], "main > step | cudaLaunchKernel | gemm");
    assert_eq!(
        timeline
            .threads
            .iter()
            .flat_map(|thread| &thread.calls)
            .filter(|call| call.kind == CallKind::Launch)
            .count(),
        2
    );
}

#[test]
fn stacks_that_are_numbered_one_late_find_their_calls() {
    let timeline = sample_and(
        "INSERT INTO StringIds VALUES (9, 'cudaMemcpyAsync');
         UPDATE CUPTI_ACTIVITY_KIND_RUNTIME SET callchainId = correlationId - 1;
         CREATE TABLE CUDA_CALLCHAINS (id, symbol, module, unresolved, stackDepth);
         INSERT INTO CUDA_CALLCHAINS VALUES (1, 9, 7, NULL, 0), (2, 8, 7, NULL, 0), (2, 7, 7, NULL, 1);",
    );
    assert_eq!(launched(&timeline)[2], "main > cudaLaunchKernel | cudaLaunchKernel | void gemm<float>()");
}

#[test]
fn a_row_with_both_stamps_at_zero_is_lost() {
    let timeline = sample_and("UPDATE CUPTI_ACTIVITY_KIND_MEMCPY SET start = 0, end = 0");
    assert_eq!((op_times(&timeline).len(), timeline.origin.incomplete), (2, true));
}

#[test]
fn a_missing_table_is_named() {
    for (table, ops) in [
        ("StringIds", 3),
        ("NVTX_EVENTS", 3),
        ("CUPTI_ACTIVITY_KIND_RUNTIME", 3),
        ("CUPTI_ACTIVITY_KIND_MEMCPY", 2),
        ("CUPTI_ACTIVITY_KIND_KERNEL", 1),
    ] {
        let timeline = sample_and(&format!("DROP TABLE {table}"));
        assert_warns(&timeline, &format!("no {table} table"));
        assert_eq!(op_times(&timeline).len(), ops, "{table}");
    }
    assert_eq!(sample_and("DROP TABLE CUPTI_ACTIVITY_KIND_MEMCPY").devices[0].gaps, [nanos(100, 330)]);
}

#[test]
fn a_graph_timed_as_a_whole_is_device_work() {
    let timeline = sample_and(
        "INSERT INTO StringIds VALUES (9, 'cudaGraphLaunch_v10000');
         INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (800, 810, T20, 3, 9, NULL);
         CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, deviceId, streamId, correlationId, globalPid, graphId);
         INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE VALUES (820, 990, 1, 7, 3, P20, 4);",
    );
    assert_eq!(launched(&timeline)[3], " | cudaGraphLaunch | CUDA graph 4");
    assert_warns(&timeline, "--cuda-graph-trace node");
}

#[test]
fn switches_and_blocking_calls_give_states() {
    let timeline = sample_and(
        "CREATE TABLE SCHED_EVENTS (start, isSchedIn, globalTid);
         INSERT INTO SCHED_EVENTS VALUES (10, 1, T10), (210, 0, T10), (270, 1, T10), (400, 0, T10), (450, 1, T10);
         CREATE TABLE OSRT_API (start, end, globalTid, nameId);
         INSERT INTO OSRT_API VALUES (205, 275, T10, 6);",
    );
    use ThreadState::{Blocked, Running, Sleep};
    let states: Vec<_> =
        timeline.threads[0].states.iter().map(|change| (change.at.ns(), change.state)).collect();
    assert_eq!(states, [(10, Running), (210, Sleep), (270, Running), (400, Blocked), (450, Running)]);
    assert!(timeline.sources[&SourceKind::Host].on);
}

#[test]
fn the_environment_names_the_rank_of_a_lone_process() {
    let environment = "CREATE TABLE TARGET_INFO_SYSTEM_ENV (name, value);
        INSERT INTO TARGET_INFO_SYSTEM_ENV VALUES ('Hostname', 'node3'), ('DeviceEnvironment', 'SLURM_PROCID=6');";
    assert_eq!(sample_and(environment).processes[0].rank, None);
    let lone =
        sample_and(&format!("{environment} DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE deviceId = 1"));
    assert_eq!((lone.processes[0].rank, lone.origin.host.as_deref()), (Some(6), Some("node3")));
}

#[test]
fn an_export_cut_short_gives_the_rows_before_the_cut() {
    let bytes = export(&format!(
        "{SAMPLE} WITH RECURSIVE row(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM row WHERE n < 5000)
         INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL SELECT 1000 * n, 1000 * n + 10, 0, 7, 0, P10, 2, 3, 1, 1, 1 FROM row"
    ));
    let timeline = read(&bytes[..bytes.len() * 3 / 4]);
    assert!((2500..4500).contains(&op_times(&timeline).len()) && timeline.origin.incomplete);
    assert_warns(&timeline, "rows of CUPTI_ACTIVITY_KIND_KERNEL are missing");
}

#[test]
fn other_databases_are_not_traces() {
    let endless = "CREATE VIEW NVTX_EVENTS AS WITH RECURSIVE r(start) AS (SELECT 1 UNION ALL SELECT 1 FROM r) SELECT * FROM r";
    for sql in ["CREATE TABLE runs (loss)", endless] {
        let error = read_named("runs.db", export(sql)).map(drop).unwrap_err();
        assert!(
            error.is_not_a_trace() && error.to_string().contains("without Nsight Systems' tables"),
            "{error}"
        );
    }
}

#[test]
fn no_mutation_panics_or_breaks_the_timelines_promises() {
    let sample = export(SAMPLE);
    let filled: Vec<usize> = (0..sample.len()).filter(|&at| sample[at] != 0).collect();
    let mut opened = 0;
    for seed in 0..1000 {
        let (random, mut bytes) = (&mut StdRng::seed_from_u64(seed), sample.clone());
        for _ in 0..random.random_range(1..6) {
            bytes[filled[random.random_range(0..filled.len())]] = random.random();
        }
        if let Ok(timeline) = read_named("mutant", bytes) {
            assert_well_formed(&timeline);
            opened += 1;
        }
    }
    assert!(opened > 300, "only {opened} mutants opened");
}
