//! Native stacks of a program whose call chains are known.

use std::collections::HashSet;
use std::process::{Command, Stdio};
use stepscope_stacks::Sampler;
use stepscope_testkit::{succeed, wait_until};
use stepscope_traces::FrameKind;
use stepscope_traces::recording::{Event, Sink, TextId};

#[derive(Default)]
struct Collected {
    /// The stack with id `n` is at `n - 1`, folded.
    stacks: Vec<String>,
    sampled: HashSet<(u32, String)>,
}

impl Sink for Collected {
    fn event(&mut self, event: Event) {
        if let Event::StackSample(sample) = event {
            self.sampled.insert((sample.tid, self.folded(sample.stack)));
        }
    }

    fn text(&mut self, _: &str) -> TextId {
        0
    }

    fn frame(&mut self, caller: u32, _: FrameKind, function: &str, _: &str, _: u32) -> u32 {
        self.stacks.push(format!("{};{function}", self.folded(caller)));
        self.stacks.len() as u32
    }
}

impl Collected {
    fn folded(&self, stack: u32) -> String {
        stack.checked_sub(1).map(|index| self.stacks[index as usize].clone()).unwrap_or_default()
    }
}

#[test]
fn running_and_blocked_threads_are_unwound_after_an_exec() {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/native.c"), folder.path().join("job"));
    for flags in [["-O0", "-no-pie"], ["-O2", "-fomit-frame-pointer"], ["-O2", "-fno-omit-frame-pointer"]] {
        succeed(Command::new("cc").args(flags).args(["-pthread", source, "-o"]).arg(&program));
        let mut shell = Command::new("sh");
        let mut job =
            shell.args(["-c", "read go; exec \"$0\""]).arg(&program).stdin(Stdio::piped()).spawn().unwrap();
        let (pid, mut sampler, mut collected) = (job.id(), Sampler::start(), Collected::default());
        sampler.watch(pid);
        let mut await_stack = |on_main_thread: bool, chain: &str| {
            wait_until(&format!("{chain} is sampled with {flags:?}"), || {
                sampler.drain(&mut collected);
                collected
                    .sampled
                    .iter()
                    .any(|(tid, stack)| (*tid == pid) == on_main_thread && stack.contains(chain))
            });
        };
        await_stack(true, "read");
        std::io::Write::write_all(job.stdin.as_mut().unwrap(), b"go\n").unwrap();
        await_stack(true, ";main;load;await_batch;");
        await_stack(false, ";train;compute");
        assert!(job.wait().unwrap().success());
    }
}

#[test]
fn the_probe_passes_where_sampling_works() {
    assert_eq!(stepscope_stacks::probe(), Ok(()));
}
