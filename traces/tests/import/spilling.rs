//! A trace that does not fit in memory is the same trace.

use crate::sample::*;
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde_json::json;
use std::path::Path;
use stepscope_testkit::{need, real_traces};
use stepscope_traces::*;

fn spill(list_bytes: usize, block_rows: usize, whole_events: u64) -> Spill {
    Spill::new(std::env::temp_dir(), SpillLimits { list_bytes, block_rows, whole_events })
}

fn open(file: &Path, spill: &Spill) -> Trace {
    import::read(file, spill, &|_| {}).unwrap()
}

fn file_of(text: String) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[track_caller]
fn assert_same(spilled: &Trace, whole: &Trace) {
    let label = &whole.timeline.origin.label;
    assert!(whole.is_whole() && !spilled.is_whole() && spilled.events() == whole.events(), "{label}");
    let [one, other] = [spilled, whole].map(|trace| &trace.timeline);
    assert_eq!(
        (&one.origin, &one.warnings, &one.processes),
        (&other.origin, &other.warnings, &other.processes)
    );
    assert!(one.sources == other.sources && one.names.iter().eq(other.names.iter()), "{label}");

    let (recorded, mut random) = (other.origin.recorded, StdRng::seed_from_u64(1));
    let windows = (0..12).map(|halvings| {
        let start = Timestamp::from_ns(random.random_range(recorded.start.ns()..=recorded.end.ns()));
        Interval::new(start, start + (recorded.len() >> halvings))
    });
    for time in windows.chain([Interval::ALL]) {
        let [one, other] = [spilled, whole].map(|trace| trace.read(time));
        assert!(one.threads == other.threads && one.devices == other.devices, "{label} in {time:?}");
    }
    let [one, other] = [spilled, whole].map(|trace| trace.spans(&|span| span.kind != SpanKind::Range));
    assert!(one.threads == other.threads && spilled.failure().is_none(), "{label}");
}

#[test]
fn real_traces_are_the_same_in_tiny_blocks() {
    let entries =
        |folder: &Path| Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    for folder in entries(&need!(real_traces())).into_iter().filter(|path| path.is_dir()) {
        let file = entries(&folder).into_iter().min().unwrap();
        assert_same(&open(&file, &spill(20_000, 100, 0)), &open(&file, &Spill::default()));
    }
}

#[test]
fn a_damaged_trace_in_any_order_is_the_same_row_by_row() {
    let mut events = training();
    events.retain(|event| event["ts"] != 1750);
    events.push(with(slice("user_annotation", "gloo:all_reduce", 1800, 100), json!({"tid": 102})));
    events.push(with(slice("kernel", "without an id", 1900, 5), json!({"pid": 0, "tid": 7})));
    events.push(with(kernel("untimed", 1000, 1, 0), json!({"dur": -5})));
    events.reverse();
    let file = file_of(document(&events));
    let (mut spilled, mut whole) = (open(file.path(), &spill(1, 1, 0)), open(file.path(), &Spill::default()));
    assert!(!whole.timeline.devices[0].gaps.is_empty());
    assert_same(&spilled, &whole);

    let marker = whole.timeline.names.find("ProfilerStep#1").unwrap();
    let added = Span { time: whole.timeline.origin.recorded, kind: SpanKind::Eval, ..Span::default() };
    for trace in [&mut spilled, &mut whole] {
        trace.replace_spans([marker], vec![(ThreadId(0), added)]);
        for timeline in [trace.read(micros(1500, 1501)), trace.spans(&|_| true)] {
            assert_eq!(timeline.threads[0].spans[0], added);
            assert!(timeline.threads.iter().flat_map(|thread| &thread.spans).all(|span| span.name != marker));
        }
    }
}

#[test]
fn small_traces_are_set_aside_once_they_are_many() {
    let file = file_of(document(&training()));
    let whole = open(file.path(), &Spill::default());
    let shared = spill(1 << 20, 7, 2 * whole.events());
    let traces = [(); 4].map(|()| open(file.path(), &shared));
    assert_eq!(traces.each_ref().map(Trace::is_whole), [true, true, false, false]);
    traces[2..].iter().for_each(|trace| assert_same(trace, &whole));
}

#[test]
fn a_temporary_folder_that_cannot_be_written_is_named_when_it_is_needed() {
    let file = file_of(document(&training()));
    let folder = file.path().join("folder");
    assert!(open(file.path(), &Spill::new(folder.clone(), SpillLimits::default())).is_whole());
    for limits in [
        SpillLimits { list_bytes: 200, ..Default::default() },
        SpillLimits { whole_events: 0, ..Default::default() },
    ] {
        let error = import::read(file.path(), &Spill::new(folder.clone(), limits), &|_| {}).unwrap_err();
        assert!(
            !error.is_not_a_trace() && error.to_string().contains(&format!("{}: ", folder.display())),
            "{error}"
        );
    }
}

#[test]
fn many_range_names_become_a_pattern_and_kernels_keep_theirs() {
    let range =
        |at| format!(r#"{{"ph":"X","cat":"user_annotation","name":"request {at}","ts":{at},"dur":1}},"#);
    let ranges: String = (1..70_000).map(range).collect();
    let timeline = read(format!("[{ranges}{}]", kernel("request 70000", 5, 1, 1)));
    let names = [
        timeline.threads[0].spans[0].name,
        timeline.threads[0].spans[69_998].name,
        timeline.devices[0].ops[0].name,
    ];
    assert_eq!(names.map(|name| timeline.names.text(name)), ["request 1", "request *", "request 70000"]);
    assert!(timeline.names.iter().len() < 64_010);
    assert_warns(&timeline, "`request *`");
}
