//! Every way to write one trace gives the same timeline.

use crate::sample::*;
use serde_json::{Value, json};
use stepscope_traces::{SpanKind, Timeline};

#[track_caller]
fn assert_is_the_sample(timeline: &Timeline) {
    let sample = import(&training());
    assert_eq!((&timeline.warnings, timeline.origin.incomplete), (&Vec::new(), false));
    assert_eq!((launched(timeline), op_times(timeline)), (launched(&sample), op_times(&sample)));
    for kind in [SpanKind::Range, SpanKind::Fetch, SpanKind::Optimizer, SpanKind::Backward] {
        assert_eq!(spans(timeline, kind), spans(&sample, kind), "{kind:?}");
    }
}

fn changed(change: impl Fn(&Value) -> Value) -> Timeline {
    import(&training().into_iter().map(|event| with(event.clone(), change(&event))).collect::<Vec<_>>())
}

#[test]
fn gzipped_or_plain_whatever_the_name() {
    let text = document(&training());
    let (front, back) = text.split_at(text.len() / 2);
    for name in ["trace.json", "trace.json.gz", "trace.sqlite", "trace.nsys-rep", "trace"] {
        for bytes in [text.clone().into_bytes(), gzip(&text), [gzip(front), gzip(back)].concat()] {
            assert_is_the_sample(&read_named(name, bytes).unwrap());
        }
    }
}

#[test]
fn any_layout_of_the_text() {
    let text = document(&training());
    let parsed: Value = serde_json::from_str(&text).unwrap();
    for variant in [
        format!("\u{feff}{text}"),
        format!("\n\n  {text}\n\n"),
        text.replace('\n', "\r\n"),
        text.replace("\n]", ",\n]"),
        parsed.to_string(),
        format!("{parsed:#}").replace("  ", "\t"),
        parsed["traceEvents"].to_string(),
    ] {
        assert_is_the_sample(&read(&variant));
        assert_is_the_sample(&read(gzip(&variant)));
    }
}

#[test]
fn keys_and_events_in_any_order() {
    for turn in 0..8 {
        let rotated = |event: &Value| {
            let mut members: Vec<String> =
                event.as_object().unwrap().iter().map(|(key, value)| format!("{key:?}:{value}")).collect();
            let by = turn % members.len();
            members.rotate_left(by);
            format!("{{{}}}", members.join(","))
        };
        let events: Vec<String> = training().iter().rev().map(rotated).collect();
        assert_is_the_sample(&read(format!("[{}]", events.join(","))));
    }
}

/// The reader takes its text in pieces, which may end anywhere.
#[test]
fn wherever_a_piece_of_text_ends() {
    let text = document(&training());
    for inside in (0..700).chain(text.len() - 200..text.len()) {
        let timeline = read(" ".repeat((256 << 10) - inside) + &text);
        assert_is_the_sample(&timeline);
        assert_eq!(timeline.processes[0].rank, Some(3));
    }
}

#[test]
fn pids_and_tids_as_text() {
    for prefix in ["", "worker "] {
        let text = |id: &Value| format!("{prefix}{id}");
        assert_is_the_sample(&changed(
            |event| json!({"pid": text(&event["pid"]), "tid": text(&event["tid"])}),
        ));
    }
}

#[test]
fn the_categories_of_2021() {
    assert_is_the_sample(&changed(|event| match event["cat"].as_str().unwrap() {
        "kernel" => json!({"cat": "Kernel", "tid": "stream 7"}),
        "gpu_memcpy" => json!({"cat": "Memcpy", "tid": "stream 7"}),
        "cuda_runtime" => json!({"cat": "Runtime"}),
        _ => json!({"cat": "Operator", "tid": event["tid"].to_string()}),
    }));
    let filed_as_operator = |event: &Value| event["cat"] == "user_annotation";
    assert_is_the_sample(&changed(|event| {
        if filed_as_operator(event) { json!({"cat": "cpu_op"}) } else { json!({}) }
    }));
}

#[test]
fn values_that_kineto_writes_and_json_forbids() {
    let odd = r#""args":{"bandwidth":inf,"ratio":-nan,"Process Group Description": ,"path":"C:\Users\x","#;
    assert_is_the_sample(&read(document(&training()).replace(r#""args":{"#, odd)));
}

#[test]
fn times_are_exact() {
    for (start, length, expected) in [
        ("1712195498123456.789", "0.001", nanos(1_712_195_498_123_456_789, 1_712_195_498_123_456_790)),
        ("1712195498123456.1", "2.25", nanos(1_712_195_498_123_456_100, 1_712_195_498_123_458_350)),
        ("1.712195498123456789e15", "1E3", nanos(1_712_195_498_123_456_789, 1_712_195_498_124_456_789)),
        ("\"12.5\"", "\"3\"", nanos(12_500, 15_500)),
        ("-1.5", "2.0000000001", nanos(-1500, 500)),
        ("7.0004", "0.0006", nanos(7000, 7001)),
    ] {
        let timeline =
            read(format!(r#"[{{"ph":"X","cat":"kernel","name":"k","ts":{start},"dur":{length}}}]"#));
        assert_eq!(op_times(&timeline), [expected], "{start} {length}");
    }
}

#[test]
fn the_clock_is_tied_to_the_epoch_where_the_trace_allows() {
    let offset = |header: &str, start: i64| {
        read(format!("{{{header}\"traceEvents\":[{}]}}", kernel("k", start, 1, 1))).origin.epoch_offset
    };
    let base = "\"baseTimeNanoseconds\":1711964646000000001,";
    assert_eq!(offset(base, 5), Some(1_711_964_646_000_000_001));
    assert_eq!(offset(base, 1_712_195_498_123_456), Some(0));
    assert_eq!(offset("", 5), None);
}

#[test]
fn any_bytes_in_a_name() {
    let text = document(&training());
    let (before, after) = text.split_once("gemm_backward").unwrap();
    for (raw, expected) in [
        (&b"a\x01\x00b\nc\x1b[0m"[..], "a\u{1}\0b\nc\u{1b}[0m"),
        (b"a\xff\xc3b", "a\u{fffd}\u{fffd}b"),
        (br#"q\"\\\u00e9\ud83d\ude00\ud800!\n"#, "q\"\\é😀\u{fffd}!\n"),
        (br"C:\work\u12", r"C:\work\u12"),
        (b"}, {]", "}, {]"),
    ] {
        let timeline = read([before.as_bytes(), raw, after.as_bytes()].concat());
        assert_eq!(timeline.names.text(timeline.devices[0].ops[2].name), expected);
        assert_eq!(
            (op_times(&timeline), timeline.origin.incomplete),
            (op_times(&import(&training())), false)
        );
    }
}

#[test]
fn a_null_name_in_the_header_is_no_name() {
    assert_eq!(read(document(&training()).replace("\"Card\"", "null")).devices[0].name, None);
}

#[test]
fn operators_arguments_in_kinetos_own_layout() {
    let operator = |name: &str, start: i64, args: &str| {
        format!(
            "{{\n    \"ph\": \"X\", \"cat\": \"cpu_op\", \"name\": \"{name}\", \"pid\": {PID}, \"tid\": {PID},\n    \
             \"ts\": {start}, \"dur\": 50,\n    \"args\": {{{args}}}\n  }}"
        )
    };
    for padding in 0..20 {
        let padding = " ".repeat(padding);
        for odd in [r#""a": "}""#, r#""a": "\"}""#, r#""a": {"b": {}}"#, r#""a": ["{"]"#, r#""a": [[1]]"#] {
            let args = format!(r#"{padding}{odd}, "Call stack": "train.py(3): main""#);
            let (launch, work) = (call("cudaLaunchKernel", 10, 2, 1), kernel("gemm", 20, 5, 1));
            let timeline = read(format!("[{},{launch},{work}]", operator("aten::mm", 0, &args)));
            assert_eq!(launched(&timeline), ["main > aten::mm | cudaLaunchKernel | gemm"], "{args}");
            assert!(!timeline.origin.incomplete, "{args}");
        }
    }
}
