//! Which calls hold the host up when a job is played again.

use crate::findings::assert_leads;
use crate::looping::*;
use crate::scene::MAIN;
use serde_json::Value;
use stepscope_traces::{CallKind, CopyDirection, OpKind, SpanKind, StackId};

/// Each step collects garbage until the GPU is idle, so its small upload is done before the call returns.
fn uploads_by(function: &str) -> Value {
    let job = Loop::of(100, |job| {
        job.span(SpanKind::Gc, 0, 30 * MS);
        let (time, up) = (job.host(20), CopyDirection::HostToDevice);
        let call = job.scene.call(MAIN, CallKind::Copy(up), time.clone(), StackId::EMPTY);
        let name = job.scene.0.names.intern(function);
        job.scene.edit(MAIN).calls[call.index as usize].name = name;
        let op = job.scene.op("Memcpy HtoD", time.start + 4..time.start + 6, Some(call));
        (op.kind, op.bytes) = (OpKind::Copy(up), 8192);
        job.host(2 * MS);
        job.launch("kernel", 20 * MS);
    });
    job.end().report()
}

#[test]
fn only_a_synchronous_copy_keeps_the_host_from_running_ahead() {
    assert_leads(&uploads_by("cudaMemcpyAsync"), "gc", Some(20.0), &[]);
    assert_leads(&uploads_by("cudaMemcpy"), "gc", Some(22.0), &[]);
}

#[test]
fn a_barrier_on_the_device_ends_sooner_when_the_work_before_it_does() {
    let mut job = Loop::new();
    for _ in 0..5 {
        job.steps(10, |job| _ = job.launch("kernel", 20 * MS));
        let start = job.now;
        job.launch("kernel", 100 * MS);
        job.scene.span(MAIN, SpanKind::Eval, 0, start..job.now);
        job.steps(10, |job| _ = job.launch("kernel", 20 * MS));
        let start = job.now;
        job.sync();
        job.scene.span(MAIN, SpanKind::CollectiveWait, 0, start..job.now);
    }
    assert_leads(&job.end().report(), "eval", Some(20.0), &[]);
}
