//! Samples the job's stacks from outside, without stopping or signalling it.

use stepscope_traces::recording::Sink;
use stepscope_traces::{SourceKind, SourceStatus};

pub struct Sampler(());

impl Sampler {
    pub fn start() -> Self {
        Self(())
    }

    pub fn watch(&mut self, _pid: u32) {}

    pub fn set_recording(&mut self, _on: bool) {}

    pub fn drain(&mut self, _sink: &mut dyn Sink) {}

    pub fn finish(self, sink: &mut dyn Sink) {
        sink.status(SourceKind::Stacks, &SourceStatus::off("this build has no sampler"));
    }
}

pub fn probe() -> Result<(), String> {
    Err("this build has no sampler".into())
}
