//! No result may depend on how the text is cut into pieces, on who scans them, or on the shapes seen so far.
//! Threads decide that by their speed, so these tests decide it themselves.

use super::fields::{Field, Fields};
use super::pieces::{HEADROOM, Piece, Pieces};
use super::shapes::Shapes;
use super::text::Text;
use super::{into_trace, parse};
use rand::{Rng, SeedableRng, rngs::StdRng};
use std::sync::atomic::AtomicU64;
use std::sync::mpsc::channel;

/// Each looks like the end of an event, and some like a whole one.
const NAMES: [&str; 6] = [
    "plain",
    "},\n{",
    "}, {}, {}, {",
    r#"},{\"ph\": \"X\", \"cat\": \"kernel\", \"name\": \"false\", \"ts\": 1, \"dur\": 1},{"#,
    r"a\\",
    "]}",
];

/// In Kineto's own layout. The last has a whole kernel in its `args`, where a guess takes it for an event.
fn events(name: &str, id: usize) -> [String; 5] {
    let at = 100 * id;
    let complete = |category: &str, start: usize, args: &str| {
        format!(
            "{{\n    \"ph\": \"X\", \"cat\": \"{category}\", \"name\": \"{name}\", \"pid\": 9, \"tid\": 9,\n    \
             \"ts\": {start}.125, \"dur\": 20,\n    \"args\": {{\n      {args}\n    }}\n  }}"
        )
    };
    let inner = r#"{"ph": "X", "cat": "kernel", "name": "false", "ts": 1, "dur": 1}"#;
    [
        complete("cpu_op", at, r#""Input Dims": [[2, 3], []], "Call stack": "train.py(3): main""#),
        complete("cuda_runtime", at, &format!(r#""correlation": {id}"#)),
        format!(r#"{{"ph": "s", "id": {id}, "pid": 9, "tid": 9, "ts": {at}, "cat": "ac2g", "args": null}}"#),
        complete(
            "kernel",
            at + 30,
            &format!(r#""a key that is longer than a joint": , "correlation": {id}"#),
        ),
        complete("cpu_op", at + 50, &format!(r#""inner": [{inner}, {inner}, {inner}]"#)),
    ]
}

fn trace(names: &[&str]) -> String {
    let events: Vec<String> = names.iter().zip(1..).flat_map(|(name, id)| events(name, id)).collect();
    format!("{{\"traceEvents\": [\n  {}\n], \"distributedInfo\": {{\"rank\": 3}}}}\n", events.join(",\n  "))
}

/// The timeline or the refusal, in full. `scans` says of each piece whether it is scanned ahead.
fn outcome(text: &[u8], piece_bytes: usize, mut scans: impl FnMut() -> bool) -> String {
    let ((spent, to_refill), mut shapes) = (channel(), Shapes::default());
    let mut pieces = Pieces::new(text, piece_bytes, to_refill).map(|mut piece| {
        if scans() {
            piece.as_mut().unwrap().scan_ahead(&mut shapes);
        }
        piece
    });
    format!(
        "{:?}",
        parse(Text::new(&mut pieces, spent, &AtomicU64::new(0)), Default::default()).and_then(into_trace)
    )
}

fn in_one_piece(text: &[u8]) -> String {
    outcome(text, text.len(), || false)
}

fn mutated(text: &str, random: &mut StdRng) -> Vec<u8> {
    const INSERTS: [&str; 10] = ["\"", "\"\"", "\\", "{", "}", "[", "]", ",", " ", "},{"];
    let mut bytes = text.as_bytes().to_vec();
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(1..bytes.len());
        if random.random() {
            bytes.remove(at);
        } else {
            bytes.splice(at..at, INSERTS[random.random_range(0..INSERTS.len())].bytes());
        }
    }
    bytes
}

#[test]
fn pieces_of_any_size_give_the_same_timeline() {
    let text = trace(&NAMES);
    for text in [text.replace("\n ", ""), text.replace("\n ", "\r\n\t"), text] {
        let whole = in_one_piece(text.as_bytes());
        assert!(whole.contains("incomplete: false") && !whole.contains("\"false\""), "{whole}");
        for piece_bytes in (1..700).chain([text.len()]) {
            assert_eq!(outcome(text.as_bytes(), piece_bytes, || true), whole, "pieces of {piece_bytes}");
        }
    }
}

#[test]
fn damage_costs_the_same_in_pieces_of_any_size() {
    let text = trace(&NAMES);
    for seed in 0..2000 {
        let random = &mut StdRng::seed_from_u64(seed);
        let mut bytes = mutated(&text, random);
        if seed % 4 == 0 {
            bytes.truncate(random.random_range(1..bytes.len()));
        }
        let piece_bytes = random.random_range(1..if seed % 2 == 0 { 40 } else { 2000 });
        assert_eq!(outcome(&bytes, piece_bytes, || random.random()), in_one_piece(&bytes), "seed {seed}");
    }
}

#[test]
fn an_event_may_be_longer_than_the_headroom() {
    let text = trace(&["before", &"},{".repeat(HEADROOM), "after"]);
    let whole = in_one_piece(text.as_bytes());
    assert!(whole.contains("incomplete: false"));
    for piece_bytes in [1000, HEADROOM, HEADROOM + 1, 5 * HEADROOM] {
        assert!(outcome(text.as_bytes(), piece_bytes, || true) == whole, "pieces of {piece_bytes}");
    }
}

#[test]
fn the_parser_finds_the_events_that_were_scanned_ahead() {
    let events = events("plain", 1);
    let text = format!("a string's end\"}}, {}]", events.join(", "));
    let mut piece = Piece { bytes: [&[0; HEADROOM], text.as_bytes()].concat(), events: Vec::new() };
    piece.scan_ahead(&mut Shapes::default());
    let (mut pieces, file_bytes) = (std::iter::once(Ok(piece)), AtomicU64::new(0));
    let mut window = Text::new(&mut pieces, channel().0, &file_bytes);
    window.extend().unwrap();
    window.consume(text.find(',').unwrap());
    for event in events {
        assert_eq!(window.scanned(", ".len()).map(|scanned| scanned.length), Some(event.len()));
        window.consume(", ".len() + event.len());
    }
}

#[test]
fn known_shapes_give_what_a_full_scan_gives() {
    let (mut shapes, random) = (Shapes::default(), &mut StdRng::seed_from_u64(0));
    let mut events = NAMES.map(|name| events(name, 1)).concat();
    // Around the limit on nesting, which a value in `args` meets a level sooner.
    for depth in [1, 126, 127, 128] {
        let value = "[".repeat(depth) + &"]".repeat(depth);
        events.extend([format!(r#"{{"name": {value}}}"#), format!(r#"{{"args": {{"name": {value}}}}}"#)]);
    }
    for event in events.iter().cycle().take(30_000) {
        let text = format!("{event},{:40}", "");
        for text in [mutated(&text, random), text.into_bytes()] {
            let (mut quick, mut full) = (Fields::default(), Fields::default());
            let quick = shapes.scan(&text, &mut quick).map(|length| (length, quick));
            let full = full.scan(&text, |_, _| {}).map(|length| (length, full));
            assert_eq!(quick, full, "{}", text.escape_ascii());
        }
    }
}

#[test]
fn a_shape_is_known_after_one_event() {
    let mut shapes = Shapes::default();
    for event in events("first", 1) {
        shapes.scan(event.as_bytes(), &mut Fields::default()).unwrap();
    }
    for event in events("another name", 1000) {
        let (text, mut fields) = (format!("{event},{:40}", ""), Fields::default());
        assert_eq!(shapes.follow(text.as_bytes(), &mut fields), Some(event.len()), "{event}");
        assert_eq!(fields.get(Field::Pid, text.as_bytes()), b"9");
    }
}
