//! How long a large recording takes to analyse: `cargo bench -p stepscope-analyzer`.
//!
//! The job is launch-bound, the costliest kind: the GPU idles before every kernel, and each gap needs a cause.

use std::io::sink;
use std::time::Instant;
use stepscope_analyzer::{FlameOptions, Options, analyze};
use stepscope_traces::*;

const LAUNCHES_A_STEP: usize = 500;
/// A call and a kernel for each launch, three spans, two changes of state and a sample.
const EVENTS_A_STEP: usize = 2 * LAUNCHES_A_STEP + 6;

fn job(steps: usize) -> Timeline {
    let mut timeline = Timeline::default();
    let process = timeline.add_process(Process::default());
    let sites: Vec<(Name, StackId)> = (0..LAUNCHES_A_STEP as u32)
        .map(|line| {
            let function = timeline.names.intern(&format!("layer_{}", line % 50));
            let frame = Frame { function, file: timeline.names.intern("model.py"), line, ..Frame::default() };
            (function, (0..20).fold(StackId::EMPTY, |caller, _| timeline.stacks.push(caller, frame)))
        })
        .collect();
    let mut thread = Thread { process, stacks_sampled: true, ..Thread::default() };
    let mut device = Device { process, ..Device::default() };
    let mut now = 0;
    let mut take = |length: Ns| {
        now += length;
        Interval::new(now - length, now)
    };
    for _ in 0..steps {
        let fetch = take(1_000_000);
        thread.spans.push(Span { time: fetch, kind: SpanKind::Fetch, ..Span::default() });
        for (at, state) in [(fetch.start, ThreadState::Storage), (fetch.end, ThreadState::Running)] {
            thread.states.push(StateChange { at, state, ..StateChange::default() });
        }
        thread.stacks.push(StackChange { at: fetch.end, stack: sites[0].1, holds_gil: true });
        for &(name, stack) in &sites {
            let launch = Some(CallRef { thread: ThreadId(0), index: thread.calls.len() as u32 });
            thread.calls.push(Call { time: take(8000), kind: CallKind::Launch, stack, ..Call::default() });
            take(2000);
            device.ops.push(DeviceOp { time: take(5000), name, launch, count: 1, ..DeviceOp::default() });
        }
        for kind in [SpanKind::Backward, SpanKind::Optimizer] {
            thread.spans.push(Span { time: take(10_000), kind, id: 1, ..Span::default() });
        }
    }
    timeline.origin.recorded = Interval::new(0, now);
    timeline.add_thread(thread);
    timeline.devices.push(device);
    timeline
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for events in [1_000_000, 10_000_000] {
        let job = [job(events / EVENTS_A_STEP)];
        let start = Instant::now();
        let analysis = analyze(&job, &Options::default());
        analysis.report().write_json(&mut sink())?;
        analysis.report().write_text(&mut sink(), false)?;
        let reported = start.elapsed();
        analysis.flame_graph(&FlameOptions::default())?.write_svg(&mut sink())?;
        println!("{events:>8} events: report {reported:.2?}, flame graph {:.2?}", start.elapsed() - reported);
    }
    Ok(())
}
