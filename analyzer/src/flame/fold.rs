//! Gives each instant of a capture its stack.

use crate::attribution::stalls;
use crate::host::Path;
use crate::owners::{Cause, Label, LoaderCause, Owner, Segment, Usage, Wait, update};
use crate::partition::shares;
use crate::rank::Capture;
use rustc_hash::FxHashMap;
use stepscope_traces::{Interval, Name, Ns, StackId, ThreadId};

/// A stack in handles, its parts in the order in which they are drawn.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    owner: Owner,
    cause: Option<Cause>,
    /// The call of `backward()` that `own` works for.
    backward: Option<Path>,
    own: Option<Path>,
    loader: Option<LoaderCause>,
    awaited: Option<Path>,
    kernel: Option<Name>,
}

impl Key {
    fn of(owner: Owner) -> Self {
        Self { owner, cause: None, backward: None, own: None, loader: None, awaited: None, kernel: None }
    }
}

/// The stacks inside `windows`: an owner, the frames above it, and a width that is not zero.
pub(crate) fn stacks(
    capture: &Capture,
    windows: &[Interval],
) -> impl Iterator<Item = (Owner, Vec<String>, Ns)> {
    let mut folder = Folder { capture, widths: FxHashMap::default() };
    folder.device_work(windows);
    for Segment { time, usage } in
        windows.iter().flat_map(|&window| capture.attribution.segments.within(window))
    {
        match (usage, capture.trainer) {
            (Usage::Waiting(wait), _) => folder.wait(wait, time),
            (Usage::Owned(Owner::Unknown), _) => folder.add(Key::of(Owner::Unknown), time.len()),
            (Usage::Owned(owner), Some(trainer)) if capture.ordinal.is_none() => {
                folder.cpu_work(owner, trainer, time)
            }
            (Usage::Owned(Owner::Communication), Some(trainer)) => {
                for (time, ()) in capture.attribution.host_collectives.within(time) {
                    folder.cpu_work(Owner::Communication, trainer, time);
                }
            }
            (Usage::Owned(_), _) => {}
        }
    }
    folder.widths.into_iter().map(move |(key, width)| (key.owner, frames(capture, key), width))
}

fn frames(capture: &Capture, key: Key) -> Vec<String> {
    let labels = |path: Option<Path>| path.into_iter().flat_map(|path| capture.host.labels(path));
    let mut frames: Vec<String> = key.cause.iter().map(|cause| cause.key().into()).collect();
    frames.extend(labels(key.backward));
    if key.backward.is_some() && !frames.last().is_some_and(|last| last.contains("backward")) {
        frames.push("backward".into());
    }
    frames.extend(labels(key.own));
    let holder = key.awaited.map(|_| "held by");
    frames.extend(key.loader.map(LoaderCause::key).or(holder).map(|link| format!("[{link}]")));
    frames.extend(labels(key.awaited));
    frames.extend(key.kernel.map(|name| capture.timeline.names.text(name).into()));
    frames
}

struct Folder<'c, 'a> {
    capture: &'c Capture<'a>,
    widths: FxHashMap<Key, Ns>,
}

impl Folder<'_, '_> {
    fn add(&mut self, key: Key, width: Ns) {
        if width > 0 {
            update(&mut self.widths, key, |sum| *sum += width);
        }
    }

    fn device_work(&mut self, windows: &[Interval]) {
        let Capture { host, timeline, .. } = self.capture;
        let (ops, turns) = (self.capture.ops(), self.capture.attribution.own_turns(windows));
        for (op, width) in
            ops.iter().copied().zip(shares(ops, &host.kinds, &turns)).filter(|&(_, width)| width > 0)
        {
            let mut key = Key { kernel: Some(op.name), ..Key::of(host.kinds.of(&op).owner()) };
            if let Some(launch) = op.launch {
                let call = timeline.call(launch);
                key = self.placed(key, launch.thread, call.time.start, call.stack);
            }
            self.add(key, width);
        }
    }

    fn cpu_work(&mut self, owner: Owner, trainer: ThreadId, time: Interval) {
        let host = &self.capture.host;
        for time in host.view(trainer).ranges().pieces(time) {
            host.stacks(trainer, time, |time, stack| {
                self.add(self.placed(Key::of(owner), trainer, time.start, stack), time.len());
            });
        }
    }

    fn wait(&mut self, wait: Wait, time: Interval) {
        let host = &self.capture.host;
        let base = Key { cause: Some(wait.cause), loader: wait.loader, ..Key::of(Owner::Waiting) };
        let Some(thread) = wait.thread else { return self.add(base, time.len()) };
        for time in host.view(thread).ranges().pieces(time) {
            stalls(host, wait, time, |stall| {
                let at = stall.time.start;
                let awaited = stall.awaited.map(|(thread, stack)| host.path(thread, at, stack));
                let key = Key { awaited, ..base };
                self.add(
                    stall.stalled.map_or(key, |(thread, stack)| self.placed(key, thread, at, stack)),
                    stall.time.len(),
                );
            });
        }
    }

    /// `key` at a place in the code. Autograd's thread has no stack to speak of, so it goes under the
    /// training thread's call of `backward()`.
    fn placed(&self, key: Key, thread: ThreadId, at: Ns, stack: StackId) -> Key {
        let host = &self.capture.host;
        let helps = |&trainer: &ThreadId| trainer != thread && !host.view(thread).handles_batches();
        let backward = self.capture.trainer.filter(helps).and_then(|trainer| {
            let pass = host.view(trainer).backward.at(at)?;
            let site = host.site_or_stack(pass.stack, trainer, pass.time);
            Some(host.path(trainer, pass.time.start, site))
        });
        Key { backward, own: Some(host.path(thread, at, stack)), ..key }
    }
}
