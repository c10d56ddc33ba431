//! Real Python and PyTorch jobs, through the binary.

#[path = "pytorch/breaks.rs"]
mod breaks;
#[path = "pytorch/frameworks.rs"]
mod frameworks;
#[path = "pytorch/marks.rs"]
mod marks;
#[path = "pytorch/module.rs"]
mod module;
#[path = "pytorch/stacks.rs"]
mod stacks;
#[path = "pytorch/unchanged.rs"]
mod unchanged;

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Output;
use stepscope_testkit::{Sandbox, succeed, text, tool};
use stepscope_traces::{Span, SpanKind, Thread, Timeline, recording};

fn sandbox() -> Sandbox {
    Sandbox::new(env!("CARGO_BIN_EXE_stepscope"))
}

fn job(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/jobs/pytorch").join(name)
}

/// The oldest PyTorch that the hook supports, on the oldest Python.
fn old_pytorch() -> Option<PathBuf> {
    tool("torch-1.13/bin/python")
}

/// A job that has run under `stepscope run`.
struct Run {
    sandbox: Sandbox,
    output: Output,
    timeline: Timeline,
}

impl Run {
    fn of(python: &Path, name: &str, arguments: &[&str]) -> Self {
        Self::with_flags(&[], python, name, arguments)
    }

    fn with_flags(flags: &[&str], python: &Path, name: &str, arguments: &[&str]) -> Self {
        let sandbox = sandbox();
        let output = succeed(sandbox.run(flags).arg(python).arg(job(name)).args(arguments));
        let recording = sandbox.path("out").join(recording::FILE_NAME);
        let timeline = stepscope_traces::Trace::open(&recording, &|_| {}).unwrap().into_timeline();
        let failures: Vec<_> = timeline.warnings.iter().filter(|line| line.contains("Python hook")).collect();
        assert!(failures.is_empty(), "{failures:?}");
        Self { sandbox, output, timeline }
    }

    /// What the job says of itself, as JSON on its last line.
    fn truth(&self) -> Value {
        serde_json::from_str(text(&self.output.stdout).lines().last().unwrap()).unwrap()
    }

    fn report(&self) -> Value {
        self.sandbox.json("out/report.json")
    }

    fn steps_of_each_rank(&self) -> Vec<u64> {
        items(&self.report()["ranks"]).iter().map(|rank| items(&rank["steps"]).len() as u64).collect()
    }

    /// In order of their start.
    fn spans(&self, kind: SpanKind) -> Vec<(&Thread, Span)> {
        let all = self
            .timeline
            .threads
            .iter()
            .flat_map(|thread| thread.spans.iter().map(move |&span| (thread, span)));
        let mut spans: Vec<_> = all.filter(|(_, span)| span.kind == kind).collect();
        spans.sort_by_key(|(_, span)| span.time.start);
        spans
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap()
}
