//! A trace of many pieces, whose scanning the two threads share as their speed decides.

use crate::sample::*;

#[test]
fn every_event_of_a_long_trace_is_read_once() {
    let names = ["gemm", "},\n{", r#"},{"ph":"X","cat":"kernel","name":"false","ts":1,"dur":1},{"#];
    let name = |index: i64| names[index as usize % names.len()];
    let events: Vec<_> = (0..40_000).map(|index| kernel(name(index), 10 * index + 1, 5, 0)).collect();
    let text = document(&events).replace("\\n", "\n");
    for bytes in [gzip(&text), text.into_bytes()] {
        let timeline = read(bytes);
        let found = timeline.devices[0].ops.iter().map(|op| (timeline.names.text(op.name), op.time));
        assert!(found.eq((0..40_000).map(|index| (name(index), micros(10 * index + 1, 10 * index + 6)))));
        assert!(!timeline.origin.incomplete);
    }
}
