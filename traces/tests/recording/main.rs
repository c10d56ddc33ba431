//! Recordings, written and read back: whole, cut and damaged.

mod windows;

use rand::{Rng, SeedableRng, rngs::StdRng};
use std::ops::Range;
use stepscope_traces::recording::{self, Job, Refusal, Sink, Writer, event};
use stepscope_traces::*;

const MS: Ns = 1_000_000;
const START: Ns = 5_000 * MS;
const STEP: Ns = 100 * MS;
const PID: u32 = 40;
const VERSION: Range<usize> = 12..16;

fn writer() -> Writer<Vec<u8>> {
    let job = Job {
        start: START,
        epoch_offset: 1_700_000_000_000 * MS,
        host: "node-1".into(),
        command: vec!["python".into(), "träin.py".into()],
        job_type: Some("vision".into()),
        step_on: None,
        cpus: 8,
        simulated: true,
    };
    Writer::new(Vec::new(), job)
}

fn call(writer: &mut impl Sink, tid: u32, start: Ns, kind: CallKind) {
    let name = writer.text("cuLaunchKernel");
    let main = writer.frame(0, FrameKind::Python, "main", "train.py", 3);
    let stack = writer.frame(main, FrameKind::Python, "forward", "model.py", 9);
    let device = Some(0);
    writer.event(
        event::Call { pid: PID, tid, start, duration: 4000, kind, name, stack, device, ..Default::default() }
            .into(),
    );
}

fn api_record(writer: &mut impl Sink, tid: u32, start: Ns, duration: u64, correlation: u32) {
    writer.event(event::Correlation { pid: PID, tid, start, duration, correlation }.into());
}

fn kernel(writer: &mut impl Sink, start: Ns, correlation: u32) {
    let name = writer.text("_Z4gemmPfi");
    let op = event::DeviceOp {
        pid: PID,
        start,
        duration: 30 * MS as u64,
        name,
        correlation,
        count: 1,
        ..Default::default()
    };
    writer.event(op.into());
}

/// Each step launches one kernel and is flushed on its own.
fn steps(count: u32) -> Writer<Vec<u8>> {
    let mut writer = writer();
    let (name, uuid) = (writer.text("python"), writer.text("GPU-1"));
    writer.event(
        event::Process { at: START, pid: PID, parent: 1, name, rank: Some(3), world_size: Some(4) }.into(),
    );
    writer.event(event::Process { at: START + 1, pid: PID + 1, parent: PID, ..Default::default() }.into());
    writer.event(event::Device { pid: PID, uuid, multiprocessors: Some(132), ..Default::default() }.into());
    writer.event(
        event::DeviceSample { at: START, uuid, utilisation_percent: Some(0), ..Default::default() }.into(),
    );
    writer.event(event::StackSample { pid: PID + 1, tid: PID + 1, at: START, ..Default::default() }.into());
    writer.status(SourceKind::Host, &SourceStatus::on(Some("ebpf")));
    writer.warning("a warning");
    for step in 0..count {
        let at = START + Ns::from(step) * STEP;
        let thread = event::State { pid: PID, tid: PID, ..Default::default() };
        writer.event(event::State { at, state: ThreadState::Pipe, ..thread }.into());
        writer.event(
            event::State { at: at + 9 * MS, state: ThreadState::Running, waker: PID + 1, ..thread }.into(),
        );
        call(&mut writer, PID, at + 10 * MS, CallKind::Launch);
        api_record(&mut writer, PID, at + 10 * MS + 100, 3000, step + 1);
        kernel(&mut writer, at + 11 * MS, step + 1);
        let span =
            event::Span { pid: PID, tid: PID, kind: SpanKind::Optimizer, id: u64::MAX, ..Default::default() };
        writer.event(event::Span { start: at + 50 * MS, duration: MS as u64, ..span }.into());
        writer.flush(at + STEP);
    }
    writer
}

fn finished(writer: Writer<Vec<u8>>, steps: Ns) -> Vec<u8> {
    writer.finish(event::End { at: START + steps * STEP, killed: false }).unwrap()
}

fn file_of(bytes: &[u8]) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut file, bytes).unwrap();
    file
}

fn try_to_read(bytes: &[u8]) -> Result<Timeline, Refusal> {
    // Making a file takes far longer than reading one of these.
    thread_local!(static FILE: tempfile::NamedTempFile = file_of(&[]));
    FILE.with(|file| {
        std::os::unix::fs::FileExt::write_all_at(file.as_file(), bytes, 0)?;
        file.as_file().set_len(bytes.len() as u64)?;
        Trace::open(file.path(), &|_| {}).map(Trace::into_timeline)
    })
}

fn read(bytes: &[u8]) -> Timeline {
    try_to_read(bytes).unwrap()
}

fn nanos(start: i64, end: i64) -> Interval {
    Interval::new(Timestamp::from_ns(start), Timestamp::from_ns(end))
}

fn assert_is_ten_steps(timeline: &Timeline) {
    let origin = &timeline.origin;
    assert_eq!(origin.recorded, nanos(START, START + 10 * STEP));
    assert!(origin.simulated && !origin.incomplete && !origin.starts_late && !origin.ends_early);
    assert_eq!((origin.host.as_deref(), origin.job_type.as_deref()), (Some("node-1"), Some("vision")));
    assert_eq!(origin.command, ["python", "träin.py"]);
    assert_eq!(timeline.warnings, ["a warning"]);
    assert_eq!(timeline.sources[&SourceKind::Host], SourceStatus::on(Some("ebpf")));
    assert_eq!(
        (timeline.telemetry[0].utilisation_percent, timeline.telemetry[0].power_milliwatts),
        (Some(0), None)
    );

    let [device] = &timeline.devices[..] else { panic!("one device") };
    assert_eq!((device.ops.len(), device.uuid.as_deref(), &device.gaps[..]), (10, Some("GPU-1"), &[][..]));
    assert_eq!(timeline.process(device.process).rank, Some(3));
    assert_eq!(timeline.processes[1].parent, Some(device.process));
    let op = device.ops[7];
    assert_eq!(op.time, nanos(START + 711 * MS, START + 741 * MS));
    assert_eq!(timeline.names.text(op.name), "gemm(float*, int)");

    let launch = op.launch.unwrap();
    assert_eq!(timeline.call(launch).time.start.ns(), START + 710 * MS);
    let frames = timeline.stacks.outermost_first(timeline.call(launch).stack);
    let frames: Vec<_> =
        frames.iter().map(|frame| (timeline.names.text(frame.function), frame.line)).collect();
    assert_eq!(frames, [("main", 3), ("forward", 9)]);
    let thread = timeline.thread(launch.thread);
    assert_eq!((thread.spans.len(), thread.spans[0].id), (10, u64::MAX));
    assert_eq!(thread.states[2].state, ThreadState::Pipe);
    assert_eq!(timeline.thread(thread.states[2].waker.unwrap()).tid, i64::from(PID + 1));
}

#[test]
fn what_is_written_is_read() {
    assert_is_ten_steps(&read(&finished(steps(10), 10)));
}

#[test]
fn the_sample_of_format_1_opens_whole() {
    assert_is_ten_steps(&read(include_bytes!("../samples/format-1.stepscope")));
}

#[test]
fn a_newer_format_is_refused_by_version() {
    for version in [3, 9, 1000, u32::MAX] {
        let mut bytes = finished(steps(1), 1);
        bytes[VERSION].copy_from_slice(&version.to_le_bytes());
        for length in VERSION.end..=bytes.len() {
            let refusal = try_to_read(&bytes[..length]).map(drop);
            assert!(matches!(refusal, Err(Refusal::Version { found }) if found == version));
        }
    }
    let mut newer_and_damaged = finished(steps(1), 1);
    (newer_and_damaged[0], newer_and_damaged[VERSION.start]) = (0, 3);
    assert!(matches!(try_to_read(&newer_and_damaged), Err(Refusal::Version { found: 3 })));
    assert!(matches!(try_to_read(b"{\"traceEvents\": []}"), Err(Refusal::NotARecording)));
}

/// Each chunk's bytes, and whether it holds events, found as `docs/recording.md` says.
fn chunks(bytes: &[u8]) -> Vec<(Range<usize>, bool)> {
    let (mut chunks, mut at) = (Vec::new(), VERSION.end);
    while at < bytes.len() {
        let end = at + 16 + u32::from_le_bytes(bytes[at + 8..at + 12].try_into().unwrap()) as usize;
        chunks.push((at..end, bytes[at + 12] == 1));
        at = end;
    }
    chunks
}

/// The bytes of the chunk of each of ten steps.
fn chunks_of_steps(bytes: &[u8]) -> Vec<Range<usize>> {
    chunks(bytes).into_iter().filter_map(|(place, has_events)| has_events.then_some(place)).take(10).collect()
}

/// The steps whose optimizer span was read. It needs no definition.
fn steps_in(timeline: &Timeline) -> Vec<usize> {
    let spans = timeline.threads.iter().flat_map(|thread| &thread.spans);
    spans.map(|span| ((span.time.start.ns() - START) / STEP) as usize).collect()
}

#[test]
fn every_prefix_opens_with_all_that_it_holds() {
    let bytes = finished(steps(10), 10);
    for length in 0..bytes.len() {
        let timeline = read(&bytes[..length]);
        let whole = chunks_of_steps(&bytes).iter().filter(|chunk| chunk.end <= length).count();
        assert_eq!(steps_in(&timeline), Vec::from_iter(0..whole), "cut at {length}");
        assert_eq!(timeline.devices.first().map_or(0, |device| device.ops.len()), whole);
        assert!(
            timeline.origin.incomplete && timeline.warnings.iter().any(|line| line.contains("breaks off"))
        );
        assert_eq!(timeline.origin.recorded.len(), whole as Ns * STEP);
    }
}

#[test]
fn damage_anywhere_costs_only_the_chunks_that_it_hit_and_their_kernels_are_unknown() {
    let bytes = finished(steps(10), 10);
    let (whole, of_steps) = (read(&bytes).devices.remove(0).ops, chunks_of_steps(&bytes));
    type Replacement = fn(&[u8]) -> Vec<u8>;
    let kinds: [(usize, Replacement); 6] = [
        (1, |old| vec![old[0] ^ 0x55]),
        (1, |old| vec![old[0] ^ 0x80]),
        (1, |_| Vec::new()),
        (1, |old| vec![!old[0], !old[0]]),
        (40, |old| old.iter().map(|byte| !byte).collect()),
        (512, |old| vec![0; old.len()]),
    ];
    for (position, (length, replacement)) in (0..bytes.len()).flat_map(|at| kinds.map(|kind| (at, kind))) {
        let hit = position..bytes.len().min(position + length);
        let damaged = [&bytes[..hit.start], &replacement(&bytes[hit.clone()]), &bytes[hit.end..]].concat();
        let timeline = match try_to_read(&damaged) {
            // Nothing tells that from a newer format.
            Err(Refusal::Version { .. }) if VERSION.contains(&position) => continue,
            timeline => timeline.unwrap_or_else(|error| panic!("damage at {hit:?}: {error}")),
        };
        let survives = |&step: &usize| {
            let (place, chunk) = (&of_steps[step], &bytes[of_steps[step].clone()]);
            let moved_to = place.start + damaged.len() - bytes.len();
            [place.start, moved_to].iter().any(|&at| damaged[at..].starts_with(chunk))
        };
        assert_eq!(steps_in(&timeline), Vec::from_iter((0..10).filter(survives)), "damage at {hit:?}");
        let says_so = |line: &String| line.contains("damaged") || line.contains("breaks off");
        assert!(timeline.origin.incomplete && timeline.warnings.iter().any(says_so), "damage at {hit:?}");
        assert!(timeline.origin.simulated);

        let device = &timeline.devices[0];
        for op in whole.iter().filter(|op| timeline.origin.recorded.encloses(op.time)) {
            let accounted_for = device.ops.iter().any(|read| read.time == op.time)
                || device.gaps.iter().any(|gap| gap.encloses(op.time));
            assert!(accounted_for, "damage at {hit:?} passes {:?} off as idle", op.time);
        }
        assert!(device.ops.iter().all(|op| timeline.names.text(op.name) == "gemm(float*, int)"));
    }
}

#[test]
fn a_damaged_header_costs_nothing_and_the_file_is_still_known() {
    let mut bytes = finished(steps(10), 10);
    bytes[..VERSION.end].fill(0xee);
    assert!(recording::is_recording(&bytes[..64]));
    let timeline = read(&bytes);
    assert_eq!((timeline.devices[0].ops.len(), timeline.origin.host.as_deref()), (10, Some("node-1")));
}

#[test]
fn a_new_file_opens_before_and_after_its_writer_starts() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(recording::FILE_NAME);
    let file = recording::create_new(&path).unwrap();
    assert!(recording::is_recording(&std::fs::read(&path).unwrap()));
    Writer::new(file, Job::default()).finish(event::End::default()).unwrap();
    assert_eq!(recording::create_new(&path).unwrap_err().kind(), std::io::ErrorKind::AlreadyExists);
    assert!(!read(&std::fs::read(&path).unwrap()).origin.incomplete);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}

#[test]
fn launches_are_found_by_driver_and_runtime_records_on_their_own_thread() {
    let mut writer = writer();
    for (tid, offset, kind) in [
        (1, 0, CallKind::Alloc),
        (1, 4000, CallKind::Launch),
        (1, 8000, CallKind::Launch),
        (2, 4100, CallKind::Launch),
    ] {
        call(&mut writer, tid, START + offset, kind);
    }
    api_record(&mut writer, 1, START - 50, 8050, 1);
    api_record(&mut writer, 1, START + 8000, 3000, 2);
    api_record(&mut writer, 2, START + 4200, 100, 3);
    // The same id again, as after `exec`.
    call(&mut writer, 1, START + 50 * MS, CallKind::GraphLaunch);
    api_record(&mut writer, 1, START + 50 * MS + 5, 5, 1);
    for (offset, correlation) in [(1, 1), (2, 2), (3, 3), (4, 9), (51, 1), (52, 1)] {
        kernel(&mut writer, START + offset * MS, correlation);
    }
    let timeline = read(&finished(writer, 1));
    let launched = |op: &DeviceOp| op.launch.map(|call| timeline.call(call).time.start.ns() - START);
    let launched: Vec<_> = timeline.devices[0].ops.iter().map(launched).collect();
    assert_eq!(launched, [Some(4000), Some(8000), Some(4100), None, Some(50 * MS), Some(50 * MS)]);
}

#[test]
fn launches_whose_timings_never_came_make_the_rest_unknown() {
    let mut writer = steps(2);
    call(&mut writer, PID, START + 210 * MS, CallKind::Launch);
    let timeline = read(&finished(writer, 3));
    assert_eq!(timeline.devices[0].gaps, [nanos(START + 210 * MS, START + 300 * MS)]);
}

#[test]
fn any_values_survive_the_columns() {
    let mut random = StdRng::seed_from_u64(1);
    let mut writer = writer();
    let mut number = || random.random::<u64>() >> random.random_range(0..64);
    let written: Vec<(u64, u64)> = (0..200_000).map(|_| (number(), number())).collect();
    for (start, &(id, amount)) in (0..).zip(&written) {
        writer.event(event::Span { start, id, amount, ..Default::default() }.into());
    }
    let timeline = read(&finished(writer, 1));
    assert!(timeline.threads[0].spans.iter().map(|span| (span.id, span.amount)).eq(written));
}

#[test]
fn after_a_failed_write_the_file_is_a_prefix() {
    let mut disk = [0; 1500];
    let mut writer = Writer::new(&mut disk[..], Job::default());
    for step in 0..50 {
        kernel(&mut writer, step * STEP, 0);
        writer.flush((step + 1) * STEP);
    }
    assert!(writer.failure().is_some());
    let timeline = read(&disk);
    assert!(timeline.origin.incomplete && (1..50).contains(&timeline.devices[0].ops.len()));
}

#[test]
fn a_killed_jobs_thread_whose_timings_never_came_is_unknown_although_later_ones_did() {
    let gaps = |killed| {
        let mut writer = writer();
        // Autograd's thread launches the second kernel, which has no record.
        for (correlation, tid) in [(1, PID), (2, PID + 1), (3, PID)] {
            let start = START + Ns::from(correlation) * STEP;
            call(&mut writer, tid, start, CallKind::Launch);
            if tid == PID {
                api_record(&mut writer, tid, start + 1000, 2000, correlation);
                kernel(&mut writer, start + MS, correlation);
            }
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, writer.finish(event::End { at: START + 4 * STEP, killed }).unwrap()).unwrap();
        let timeline = Trace::open(file.path(), &|_| {}).unwrap().into_timeline();
        Vec::from_iter(
            timeline.devices[0].gaps.iter().map(|gap| [gap.start, gap.end].map(|at| at.ns() - START)),
        )
    };
    assert_eq!((gaps(true), gaps(false)), (vec![[2 * STEP, 4 * STEP]], vec![]));
}
