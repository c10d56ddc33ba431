//! Small files that are built to cost the most. Each is read by the real command, under caps on memory and time.

use crate::kineto::gzip;
use crate::recording::{HEADER_BYTES, MARKER, seal};
use stepscope_testkit::{Sandbox, text};
use stepscope_traces::FrameKind;
use stepscope_traces::recording::{Job, Sink, Writer, event};

const MIB: usize = 1 << 20;
const EVENTS: &str = "{\"traceEvents\": [";
const KERNEL: &str = r#"{"ph":"X","cat":"kernel","name":"k","pid":0,"tid":7,"ts":1,"dur":1},"#;

/// Gives the status of `command`, and all that it printed, with 1 GiB of address space and a minute of CPU.
fn capped(sandbox: &Sandbox, command: &str) -> (Option<i32>, String) {
    let script = format!("ulimit -v 1048576; ulimit -t 60; exec ./stepscope {command} 2>&1");
    let output = sandbox.command("sh").args(["-c", &script]).output().unwrap();
    (output.status.code(), text(&output.stdout))
}

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

#[track_caller]
fn assert_ends(bytes: impl AsRef<[u8]>, status: i32, expected: &str) {
    let sandbox = sandbox();
    sandbox.write("input", bytes);
    let (ended, printed) = capped(&sandbox, "report --json input");
    assert!(ended == Some(status) && printed.contains(expected), "{ended:?}: {printed:.2000}");
    assert!(status == 0 || printed.contains("input") && printed.lines().count() == 1, "{printed:.2000}");
}

/// Gzip streams may follow each other, so a bomb is one small stream many times.
fn bomb(start: &str, filling: &str, mebibytes: usize, end: &str) -> Vec<u8> {
    [gzip(start), gzip(filling.repeat(MIB / filling.len())).repeat(mebibytes), gzip(end)].concat()
}

#[test]
fn gzip_bombs_are_refused_by_their_limit() {
    let name = format!("{EVENTS}{{\"name\": \"");
    assert_ends(bomb(&name, "a", 4000, ""), 2, "limit of 64 MiB");
    assert_ends(
        bomb(&name, "a", 60, &KERNEL.replace('{', "\",").replace("\"name\"", "\"x\"")),
        2,
        "limit of 1 MiB",
    );
    assert_ends(bomb(EVENTS, "[", 4000, ""), 2, "limit of 128 levels");
    assert_ends(bomb(EVENTS, KERNEL, 4000, ""), 2, "one event for each byte");
    assert_ends(bomb(EVENTS, &format!("\"{}\",", "a".repeat(100_000)), 4000, ""), 2, "without an event");

    let (before, after) = KERNEL.split_once("k\"").unwrap();
    let long = gzip(format!("{before}{}", "k".repeat(MIB - 10)));
    let names = (0..1000).flat_map(|number| [long.clone(), gzip(format!("{number}\"{after}"))].concat());
    assert_ends([gzip(EVENTS), names.collect()].concat(), 2, "distinct names");

    let operator = KERNEL.replace("kernel", "cpu_op").replace("},", ",\"args\":{\"Call stack\":\"");
    let frames = gzip(format!("{operator}{}", "f;".repeat(500_000)));
    let stacks = (0..100).flat_map(|root| [frames.clone(), gzip(format!("{root}\"}}}},"))].concat());
    assert_ends([gzip(EVENTS), stacks.collect()].concat(), 2, "distinct stacks");

    let devices: String = (0..20_000).map(|number| KERNEL.replace(":0", &format!(":{number}"))).collect();
    assert_ends(format!("[{devices}]"), 2, "a process and a GPU");
}

#[test]
fn a_temporary_file_that_may_not_grow_is_named() {
    let sandbox = sandbox();
    let kernels: String = (0..300_000).map(|at| KERNEL.replace(":1,", &format!(":{at},"))).collect();
    sandbox.write("input", format!("{EVENTS}{kernels}]}}"));
    let script = "ulimit -f 10; TMPDIR=/var/tmp exec ./stepscope report input";
    let output = sandbox.command("sh").args(["-c", script]).output().unwrap();
    assert!(output.status.code() == Some(2) && text(&output.stderr).contains("/var/tmp"), "{output:?}");
}

#[test]
fn a_long_list_in_the_header_costs_no_memory() {
    let cards =
        bomb("{\"deviceProperties\": [", "{\"id\":1},", 60, &format!("], \"traceEvents\": [{KERNEL}]}}"));
    assert_ends(cards, 0, "\"kernels\":1,");
}

#[test]
fn a_trace_of_more_text_than_there_is_memory_is_streamed() {
    let padded = KERNEL.replace('}', &format!(",\"args\":{{\"note\":\"{}\"}}}}", "a".repeat(MIB - 200)));
    assert_ends(bomb(EVENTS, &padded, 1200, "]}"), 0, "\"kernels\":1200,");
}

fn recording(fill: impl FnOnce(&mut Writer<Vec<u8>>)) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), Job::default());
    fill(&mut writer);
    writer.finish(event::End { at: 1000, killed: false }).unwrap()
}

fn kernel(pid: u32) -> event::DeviceOp {
    event::DeviceOp { pid, duration: 10, count: 1, ..Default::default() }
}

#[test]
fn zstd_bombs_are_refused_by_their_limit() {
    let plain = recording(|_| {});
    let zeroes = |mebibytes: usize, copies| {
        [plain.clone(), seal(1, &vec![0; mebibytes * MIB]).repeat(copies)].concat()
    };
    assert_ends(zeroes(128, 1000), 2, "200 times its size");
    assert_ends(zeroes(129, 1000), 0, "\"complete\":false");

    let spans = recording(|writer| (0..1 << 16).for_each(|_| writer.event(event::Span::default().into())));
    assert_ends(
        [&spans[..HEADER_BYTES], &spans[HEADER_BYTES..].repeat(1000)].concat(),
        2,
        "8 events for each byte",
    );
    let devices = recording(|writer| (0..20_000).for_each(|pid| writer.event(kernel(pid).into())));
    assert_ends(devices, 2, "a process and a GPU");
}

#[test]
fn a_recording_cannot_multiply_its_names_its_depth_or_the_search_for_a_chunk() {
    let repeated = recording(|writer| {
        let reason = writer.text(&"a".repeat(MIB));
        for pid in 1..50_000 {
            writer.event(event::Warning { message: reason }.into());
            writer.event(event::Status { pid, reason, ..Default::default() }.into());
        }
    });
    assert_ends(repeated, 0, "\"complete\":true");
    assert_ends(recording(|writer| writer.warning(&"a".repeat(MIB + 1))), 0, "damaged");

    let deep = recording(|writer| {
        let stack =
            (0..300_000).fold(0, |caller, line| writer.frame(caller, FrameKind::Python, "f", "f.py", line));
        let kind = stepscope_traces::CallKind::Launch;
        writer
            .event(event::Call { pid: 1, tid: 1, kind, stack, correlation: 1, ..Default::default() }.into());
        writer.event(event::DeviceOp { correlation: 1, ..kernel(1) }.into());
    });
    let sandbox = sandbox();
    sandbox.write("deep", deep);
    let (status, printed) = capped(&sandbox, "report --html page.html deep");
    assert!(status == Some(0) && printed.contains("depth of 2048"), "{status:?}: {printed:.2000}");

    let false_start = [MARKER, &[0; 4], &(16_u32 << 20).to_le_bytes(), &[0; 4]].concat();
    assert_ends([recording(|_| {}), false_start.repeat(2 * MIB)].concat(), 0, "\"complete\":false");
}

fn export(sql: &str) -> Vec<u8> {
    crate::nsys::database(&format!("CREATE TABLE NVTX_EVENTS (start, end, text); {sql}"))
}

#[test]
fn an_export_with_a_long_name_or_an_endless_table_is_refused() {
    assert_ends(export("INSERT INTO NVTX_EVENTS VALUES (1, 2, zeroblob(2000000));"), 2, "limit of 1 MiB");

    let rows = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 20000)";
    let mut file = export(&format!("{rows} INSERT INTO NVTX_EVENTS SELECT i, i, 'range' FROM n;"));
    // By SQLite's file format: each inner page of the table, root first, gets the next as all its children.
    const PAGE: usize = 512;
    let inner: Vec<usize> = (1..file.len() / PAGE).filter(|page| file[page * PAGE] == 5).collect();
    for pair in inner[..8].windows(2) {
        let page = &mut file[pair[0] * PAGE..][..PAGE];
        let number = |at: usize| usize::from(u16::from_be_bytes([page[at], page[at + 1]]));
        for child in Vec::from_iter((0..number(3)).map(|cell| number(12 + 2 * cell)).chain([8])) {
            page[child..child + 4].copy_from_slice(&(pair[1] as u32 + 1).to_be_bytes());
        }
    }
    assert_ends(file, 2, "one event for each byte");
}

#[test]
fn files_larger_than_memory_are_streamed_or_refused_by_name() {
    let sandbox = sandbox();
    for (file, start, command, status) in [
        ("a.ledger", &b"stepscope-ledger 1\n"[..], "showback", 0),
        ("a.journal", b"stepscope-ledger 1\n", "showback", 2),
        ("a.json", EVENTS.as_bytes(), "report", 2),
        ("recording.stepscope", &recording(|_| {}), "report", 0),
    ] {
        let sparse = std::fs::File::options().write(true).open(sandbox.write(file, start)).unwrap();
        sparse.set_len(1100 << 20).unwrap();
        let (ended, printed) = capped(&sandbox, &format!("{command} {file}"));
        assert!(
            ended == Some(status) && (status == 0 || printed.contains(file)),
            "{file}: {ended:?}: {printed}"
        );
    }
}
