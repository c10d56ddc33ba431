//! Collects what the job's threads do on the host.

use stepscope_traces::SourceStatus;
use stepscope_traces::recording::Sink;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Auto,
    Ebpf,
    Perf,
    Off,
}

pub struct Collector {}

impl Collector {
    pub fn start(_method: Method, _root_pid: u32) -> (Collector, SourceStatus) {
        (Collector {}, SourceStatus { on: false, method: None, reason: Some("not built yet".into()) })
    }
    pub fn drain(&mut self, _sink: &mut dyn Sink) {}
    pub fn set_recording(&mut self, _on: bool) {}
    pub fn finish(self, _sink: &mut dyn Sink) {}
}

pub fn probe(_method: Method) -> Result<(), String> {
    Err("not built yet".into())
}
