//! Spans that a trace implies but does not hold: the training thread's waits for other threads.

use crate::import::vocabulary;
use crate::{Frame, FrameKind, Interval, Name, Ns, ProcessId, Span, SpanKind, StackChange, StackId};
use crate::{Thread, Timeline};
use std::cmp::Reverse;
use std::collections::BTreeMap;

pub(super) fn add_spans(timeline: &mut Timeline) {
    let mut processes: BTreeMap<ProcessId, Vec<usize>> = BTreeMap::new();
    for (index, thread) in timeline.threads.iter().enumerate() {
        processes.entry(thread.process).or_default().push(index);
    }
    for threads in processes.into_values() {
        let (autograd, others): (Vec<usize>, Vec<usize>) =
            threads.iter().partition(|&&index| is_autograd(timeline, &timeline.threads[index]));
        let Some(&trainer) = others.iter().max_by_key(|&&index| activity(&timeline.threads[index])) else {
            continue;
        };
        let mut spans = backward_calls(timeline, trainer, &autograd);
        spans.extend(collective_waits(timeline, trainer, &others));
        let all = &mut timeline.threads[trainer].spans;
        all.extend(spans);
        all.sort_by_key(|span| (span.time.start, Reverse(span.time.end)));
    }
    size_collective_kernels(timeline);
}

/// The training thread is the one that steps the optimizer, or else does most.
fn activity(thread: &Thread) -> (bool, usize, bool, usize) {
    let has = |kind| thread.spans.iter().any(|span| span.kind == kind);
    let marks_own_work =
        thread.spans.len() > 2 * thread.spans.iter().filter(|span| span.kind == SpanKind::Collective).count();
    (has(SpanKind::Optimizer), thread.calls.len(), marks_own_work, thread.stacks.len())
}

/// Each stretch for which a thread's stack is not empty, with the stack that it starts with.
fn busy_stretches(thread: &Thread) -> impl Iterator<Item = (Interval, StackId)> {
    thread.stacks.split_inclusive(|change| change.stack == StackId::EMPTY).filter_map(|changes| {
        let (first, last) = (changes.first()?, changes.last()?);
        Some((Interval::new(first.at, last.at), first.stack))
    })
}

/// Whether most of what the thread does is the backward pass, and it is not the one that asked for it.
fn is_autograd(timeline: &Timeline, thread: &Thread) -> bool {
    let in_backward = |stack| {
        let outermost =
            timeline.stacks.innermost_first(stack).filter(|frame| frame.kind == FrameKind::Operator).last();
        outermost.is_some_and(|frame| vocabulary::is_backward_operator(timeline.names.text(frame.function)))
    };
    let (backward, all) = busy_stretches(thread)
        .fold((0, 0), |(backward, all), (_, stack)| (backward + u64::from(in_backward(stack)), all + 1));
    backward * 2 > all && thread.tid != timeline.process(thread.process).pid
}

/// The last change at or before `at`.
fn change_at(thread: &Thread, at: Ns) -> Option<&StackChange> {
    thread.stacks[..thread.stacks.partition_point(|change| change.at <= at)].last()
}

/// Without Python frames, `backward()` shows only as autograd's threads working while the trainer stands still.
fn backward_calls(timeline: &mut Timeline, trainer: usize, autograd: &[usize]) -> Vec<Span> {
    let caller = &timeline.threads[trainer];
    if autograd.is_empty() || caller.spans.iter().any(|span| span.kind == SpanKind::Backward) {
        return Vec::new();
    }
    let mut passes: BTreeMap<Option<Ns>, (Interval, StackId)> = BTreeMap::new();
    for (time, _) in autograd.iter().flat_map(|&index| busy_stretches(&timeline.threads[index])) {
        let standstill = change_at(caller, time.start);
        let stack = standstill.map_or(StackId::EMPTY, |change| change.stack);
        let pass = passes.entry(standstill.map(|change| change.at)).or_insert((time, stack));
        pass.0 = pass.0.hull(time);
    }
    let name = timeline.names.intern("backward");
    let frame = Frame { kind: FrameKind::Annotation, function: name, file: Name::NONE, line: 0 };
    let span = |(time, stack)| Span {
        time,
        kind: SpanKind::Backward,
        name,
        stack: timeline.stacks.push(stack, frame),
        ..Span::default()
    };
    passes.into_values().map(span).collect()
}

/// Gloo runs a collective on a thread of its own. The trainer waited for it from the last thing that it did
/// until the collective ended, unless it was computing or fetching then.
fn collective_waits(timeline: &Timeline, trainer: usize, threads: &[usize]) -> Vec<Span> {
    let waiter = &timeline.threads[trainer];
    let text = |name| timeline.names.text(name);
    let is_busy = |frame: Frame| {
        let name = text(frame.function);
        name.starts_with("aten::")
            || vocabulary::span_kind(name).is_some_and(|kind| kind != SpanKind::Collective)
    };
    let spans = threads.iter().flat_map(|&index| &timeline.threads[index].spans);
    let on_the_host =
        |span: &&Span| span.kind == SpanKind::Collective && vocabulary::is_host_collective(text(span.name));
    let mut collectives: Vec<&Span> = spans.filter(on_the_host).collect();
    collectives.sort_by_key(|span| span.time.end);
    let mut waits: Vec<Span> = Vec::new();
    for collective in collectives {
        let last = change_at(waiter, collective.time.end - 1)
            .copied()
            .unwrap_or(StackChange { at: Ns::MIN, ..StackChange::default() });
        let since =
            last.at.max(collective.time.start).max(waits.last().map_or(Ns::MIN, |wait| wait.time.end));
        if since < collective.time.end && !timeline.stacks.innermost_first(last.stack).any(is_busy) {
            let time = Interval::new(since, collective.time.end);
            waits.push(Span { time, kind: SpanKind::CollectiveWait, stack: last.stack, ..*collective });
        }
    }
    waits
}

/// A kernel launched inside a collective call moves that call's bytes.
fn size_collective_kernels(timeline: &mut Timeline) {
    let collectives: Vec<Vec<&Span>> = (timeline.threads.iter())
        .map(|thread| thread.spans.iter().filter(|span| span.kind == SpanKind::Collective).collect())
        .collect();
    for op in timeline.devices.iter_mut().flat_map(|device| &mut device.ops).filter(|op| op.bytes == 0) {
        let Some(launch) = op.launch else { continue };
        let at = timeline.threads[launch.thread.index()].calls[launch.index as usize].time.start;
        let spans = &collectives[launch.thread.index()];
        let latest = spans[..spans.partition_point(|span| span.time.start <= at)].last();
        op.bytes = latest.filter(|span| span.time.contains(at)).map_or(0, |span| span.amount);
    }
}
