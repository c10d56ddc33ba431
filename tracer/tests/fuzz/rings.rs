//! A real `stepscope run` whose job writes absurd records, and scribbles over the shared memory.
//!
//! An input is a list of entries: a record's tag and payload, or else a place and what to write there.

use crate::dice::Dice;
use crate::job::{Item, Job, What};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;
use stepscope_testkit::{Sandbox, text};
use stepscope_traces::{CallKind, OpKind};
use stepscope_wire::record::{self, Payload};
use stepscope_wire::{SHARED_MEMORY_VARIABLE, SharedMemory, Writer};

type Entry = [u64; 8];

/// Words from here on stand for times from the moment of the check.
const NOW: u64 = 1 << 45;
/// Above every tag. It stands for the start of the shared memory.
const FIRST_PLACE: u64 = 64;
const NAMES: [&str; 4] = ["step", "gemm", "ncclDevKernel_AllReduce", "\u{1b}[2J"];

fn entry<P: Payload>(record: P) -> Entry {
    let mut entry = [P::TAG, 0, 0, 0, 0, 0, 0, 0];
    bytemuck::cast_slice_mut(&mut entry[1..])[..size_of::<P>()].copy_from_slice(bytemuck::bytes_of(&record));
    entry
}

pub fn generate(dice: &mut Dice) -> Vec<u8> {
    let mut entries = Vec::new();
    let odds = dice.pick(&[2, 20, 200]);
    for item in Job::at(NOW as i64, dice.pick(&[100, 1000]), dice).items {
        entries.extend(entry_of(&item, dice.below(NAMES.len() + 2) as u32));
        if dice.one_in(odds) {
            let mut word =
                || if dice.one_in(3) { item.start as u64 } else { dice.wild() ^ dice.wild() << 32 };
            let mut any: Entry = std::array::from_fn(|_| word());
            any[0] = 1 + dice.below(12) as u64;
            entries.push(any);
        }
    }
    for _ in 0..dice.pick(&[0, 1, 5, 50]) {
        let mut scribble: Entry = std::array::from_fn(|_| dice.wild());
        // The tracer's lock, the counters and the first ring's header; any header; the first ring's slots.
        let reach = dice.pick(&[128, 128, 1 << 16, 1 << 17]);
        scribble[0] = FIRST_PLACE + 8 * dice.below(reach) as u64;
        entries.push(scribble);
    }
    bytemuck::cast_slice(&entries).to_vec()
}

fn entry_of(item: &Item, name: u32) -> Option<Entry> {
    let Item { id, amount, device, .. } = *item;
    let (start, end, correlation) = (item.start as u64, item.end() as u64, id as u32);
    Some(match item.what {
        What::Span(kind) => {
            let kind = record::SpanKind(kind as u32);
            entry(record::Span { start, end, id, amount, kind, name, ..Default::default() })
        }
        What::Call(kind) => {
            let kind = if kind == CallKind::Sync { record::CallKind::SYNC } else { record::CallKind::LAUNCH };
            entry(record::Call { start, end, kind, name, device, correlation, ..Default::default() })
        }
        What::Op(kind) => {
            let kind = if kind == OpKind::Kernel { record::OpKind::KERNEL } else { record::OpKind::COPY };
            let op = record::DeviceOp { start, end, kind, name, correlation, count: 1, ..Default::default() };
            entry(record::DeviceOp { bytes: amount, device: device as u16, ..op })
        }
        What::State(_) | What::Function => return None,
    })
}

fn write_records(shm: SharedMemory, entries: &[Entry]) {
    let (mut writer, now) = (Writer::new(shm), stepscope_wire::now());
    NAMES.iter().for_each(|name| assert!(writer.text(name.as_bytes()).is_some()));
    for entry in entries {
        let words = entry.map(|word| if word >> 40 == NOW >> 40 { word - NOW + now } else { word });
        let payload: &[u8] = bytemuck::cast_slice(&words[1..]);
        macro_rules! write_as {
            ($($kind:ident)*) => {$(
                if entry[0] == record::$kind::TAG {
                    let bytes = &payload[..size_of::<record::$kind>()];
                    writer.try_write(bytemuck::pod_read_unaligned::<record::$kind>(bytes));
                }
            )*};
        }
        write_as!(TextPart Frame Process Call Correlation DeviceOp DeviceGap Span Device Status Warning ContextSwitch);
    }
}

pub fn check(file: &Path) -> bool {
    let entries: Vec<Entry> =
        std::fs::read(file).unwrap().chunks_exact(64).map(bytemuck::pod_read_unaligned).collect();
    let sandbox = Sandbox::new(env!("CARGO_BIN_EXE_stepscope"));
    let window: &[&str] = [&[][..], &["--max-steps", "2"], &["--skip-steps", "3"]][entries.len() % 3];
    let mut run = sandbox.run(&[&["--host", "off", "--no-stacks"], window].concat());
    run.args(["sh", "-c", &format!("echo \"${SHARED_MEMORY_VARIABLE}\"; cat; exit 3")]);
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let address = BufReader::new(run.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    // SAFETY: `kill` touches no memory.
    let signal = |signal| unsafe { libc::kill(run.id() as i32, signal) };
    // So that the tracer meets all of it at once, the same every time.
    signal(libc::SIGSTOP);
    let (shm, records) = (SharedMemory::attach(&address).unwrap(), entries.clone());
    // The writer's lock is in the shared memory too, so its thread ends before the scribbling.
    std::thread::spawn(move || write_records(shm, &records)).join().unwrap();
    let memory = std::fs::File::options().write(true).open(address.split(' ').next().unwrap()).unwrap();
    for [place, words @ ..] in entries.iter().filter(|entry| entry[0] >= FIRST_PLACE) {
        memory
            .write_all_at(bytemuck::cast_slice(&words[..1 + words[6] as usize % 7]), place - FIRST_PLACE)
            .unwrap();
    }
    signal(libc::SIGCONT);

    let ended = run.wait_with_output().unwrap();
    let notices = text(&ended.stderr);
    assert!(ended.status.code() == Some(3) && !notices.contains("panicked"), "{}: {notices}", ended.status);
    assert_eq!(sandbox.json("out/report.json")["complete"], true);
    crate::recording::check(&sandbox.path("out/recording.stepscope"))
}
