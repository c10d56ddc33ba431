//! NVTX, through NVIDIA's own headers and Python package.

use crate::rig::{Rig, all, cuda_headers, source, utf8};
use stepscope_testkit::{need, python};
use stepscope_wire::GpuTiming;
use stepscope_wire::record::SpanKind;

#[test]
fn each_kind_of_range_is_recorded_once() {
    let (rig, headers) = (Rig::new(), need!(cuda_headers()));
    let library = rig.library(&source("ranges.c"), "library.so", &["-I", utf8(&headers), "-DLIBRARY"]);
    let program = rig.compile(&source("ranges.c"), "program", &["-I", utf8(&headers), utf8(&library)]);
    let recorded = rig.record(&mut rig.sandbox.command(program), GpuTiming::Auto);
    assert_eq!(recorded.stdout, "0 0 1 0 1 0 -1");

    let mut spans = all!(recorded, Span);
    assert!(spans.iter().all(|span| span.kind == SpanKind::RANGE));
    spans.retain(|span| recorded.text(span.name) != "deep");
    spans.sort_by_key(|span| span.end);
    let names: Vec<_> = spans.iter().map(|span| recorded.text(span.name)).collect();
    assert_eq!(names, ["library", "registered", "inner", "wide π", "across threads", "outer"]);
    assert!(spans.iter().all(|span| span.start >= spans[5].start));
    assert_eq!(spans[4].tid, recorded.records[0].0.pid, "it belongs to the thread that started it");
}

#[test]
fn pythons_nvtx_package_is_recorded() {
    let rig = Rig::new();
    let code = "import nvtx
with nvtx.annotate('step', domain='train'):
    nvtx.end_range(nvtx.start_range('load'))";
    let recorded = rig.record(rig.sandbox.command(need!(python())).args(["-c", code]), GpuTiming::Auto);
    let names: Vec<_> = all!(recorded, Span).iter().map(|span| recorded.text(span.name)).collect();
    assert_eq!(names, ["load", "step"]);
}
