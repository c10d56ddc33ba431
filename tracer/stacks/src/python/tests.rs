//! The walker against each interpreter's own account of its stacks.

use super::*;
use crate::stacks::Message;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use stepscope_testkit::{need, tool, wait_until};

#[test]
fn the_walker_is_proven_and_reads_what_the_interpreter_says() {
    for folder in ["python-3.9", "python-3.10", "python", "python-3.12", "python-3.13", "python-3.14"] {
        let mut job = Command::new(need!(tool(folder)).join("bin/python"));
        job.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/parked.py"));
        let mut job = job.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (outbox, messages) = std::sync::mpsc::channel();
        let (mut stacks, mut reader) = (Stacks::new(outbox), None);
        let mut frames = vec![Vec::new()];
        for line in BufReader::new(job.stdout.take().unwrap()).lines() {
            let truth: Value = line.unwrap().parse().unwrap();
            let process = Process::open(job.id()).unwrap();
            let reader =
                reader.get_or_insert_with(|| PythonProcess::new(find_interpreter(&process).unwrap()));
            wait_until(&format!("{folder} is seen at {truth}"), || {
                let was_proven = reader.is_walker_proven;
                let samples = reader.sample(&process, &mut stacks);
                for message in messages.try_iter() {
                    let Message::Stack { caller, frame } = message else { continue };
                    let own = json!([frame.function, frame.file, frame.line]);
                    frames.push([&frames[caller as usize][..], &[own]].concat());
                }
                let seen = |it: &StackSample| json!([it.tid, it.holds_gil, frames[it.stack as usize]]);
                let seen: Vec<Value> = samples.iter().map(seen).collect();
                was_proven && truth.as_array().unwrap().iter().all(|thread| seen.contains(thread))
            });
            writeln!(job.stdin.as_ref().unwrap()).unwrap();
        }
        assert!(job.wait().unwrap().success() && reader.is_some());
    }
}
