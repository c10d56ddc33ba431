//! When each operation runs. It is settled as the operation is queued, so no thread has to keep time.
//! What waits for another rank is deferred.

use std::collections::hash_map::Entry;
use std::sync::MutexGuard;

use stepscope_sim_core::machine;
use stepscope_sim_core::tool::Placed;

use crate::clock::{self, now};
use crate::deferred::Task;
use crate::effects;
use crate::entry::{self, Call};
use crate::error::{Error, Result};
use crate::gpu::{Gpu, gpu};
use crate::group::Group;
use crate::handle::Handle;
use crate::moment::Moment;
use crate::objects::Membership;
use crate::settling;
use crate::work::Op;

/// From a call to the start of its work on an idle stream.
const LATENCY_NS: u64 = 4_000;
/// How many unfinished launches a stream holds before the next one blocks.
const QUEUE_DEPTH: usize = 1024;

impl Gpu {
    /// When all that the next operation in `stream` must wait for is done.
    pub fn stream_done(&mut self, handle: Handle) -> Result<Moment> {
        let stream = self.streams.get(handle)?;
        let context = self.contexts.get(stream.context)?;
        let implicit =
            if handle == context.legacy_stream { &context.blocking_done } else { &context.legacy_done };
        Ok(if stream.is_blocking() {
            self.deferred.later_of(&stream.done, implicit)
        } else {
            stream.done.clone()
        })
    }

    /// The earliest place of something queued in `stream` now, and what it must wait for.
    pub fn next_place(&mut self, call: Call, handle: Handle) -> Result<(Placed, Moment)> {
        let (queued, after) = (now(), self.stream_done(handle)?);
        let start = queued + LATENCY_NS;
        let stream = self.streams.get(handle)?;
        let context = self.contexts.get(stream.context)?;
        let (device, context, stream, correlation) =
            (context.device, context.id, stream.id, call.correlation);
        Ok((Placed { queued, start, device, context, stream, correlation, ..Placed::default() }, after))
    }

    /// Runs `op` at `placed` or once `after` has come, and says when it ends. Streams never slow each other.
    pub fn run(&mut self, op: &Op, mut placed: Placed, after: &Moment) -> Moment {
        let group = op.behaviour().and_then(|behaviour| behaviour.group);
        if let (Some(after), None) = (after.known(), group) {
            return Moment::At(self.carry_out(op, placed.after(after), 0));
        }
        if let (Some((work, _)), Some(tool)) = (op.work(), entry::tool()) {
            self.deferred.last_id += 1;
            placed.deferred_id = self.deferred.last_id;
            (tool.queued)(&work, &placed);
        }
        let Some(member) = group.and_then(|(id, _)| self.groups.get_mut(&id)) else {
            return self.deferred.add(after.clone(), Task::Run(op.clone(), placed));
        };
        let after = self.deferred.later_of(after, &member.done);
        member.done = self.deferred.add(after.clone(), Task::Meet(op.clone(), placed, member.group, None));
        let end = member.done.clone();
        if after.known().is_some() {
            self.settle();
        }
        end
    }

    /// Has `op` start as `placed`, and says when it ends. Its own duration begins no earlier than `held_until`.
    pub fn carry_out(&mut self, op: &Op, mut placed: Placed, held_until: u64) -> u64 {
        let device = &self.devices[placed.device as usize];
        let (begins, work) = (placed.start.max(held_until), op.work());
        placed.end = begins + work.map_or(0, |(_, duration_ns)| duration_ns);
        match work.zip(entry::tool()) {
            Some(((work, _), tool)) if placed.deferred_id == 0 => (tool.queued)(&work, &placed),
            Some((_, tool)) => (tool.settled)(&placed),
            None => {}
        }
        if let (Op::Kernel(_), Some(usage)) = (op, &device.usage) {
            clock::plan_kernel(device.index, placed.start..placed.end);
            usage.mark(placed.start..placed.end);
        }
        self.log.write(op, &placed, device.index);
        effects::queue(op, begins);
        placed.end
    }

    /// Makes later work in `stream` wait until `done`.
    pub fn occupy(&mut self, handle: Handle, done: &Moment) -> Result {
        let stream = self.streams.get(handle)?;
        let context = self.contexts.get(stream.context)?;
        let mut extend = |moment: &mut Moment| *moment = self.deferred.later_of(moment, done);
        extend(&mut stream.done);
        extend(&mut context.all_done);
        if handle == context.legacy_stream {
            extend(&mut context.legacy_done);
        } else if stream.is_blocking() {
            extend(&mut context.blocking_done);
        }
        Ok(())
    }

    /// Makes this process one of the `ranks` of a collective's group, unless it is already.
    pub fn join_group(&mut self, id: u64, ranks: u32) -> Result {
        if let Entry::Vacant(place) = self.groups.entry(id) {
            let settle = || gpu().iter_mut().for_each(|gpu| gpu.settle());
            let Some(group) = Group::join(id, ranks, settle) else {
                machine::report_error("a collective needs STEPSCOPE_SIM_DIR, where its ranks meet");
                return Err(Error::NOT_SUPPORTED);
            };
            place.insert(Membership { group, done: Moment::default() });
        }
        Ok(())
    }
}

/// Queues `op`, or adds it to the graph that `stream` is capturing, and blocks where the real driver does.
pub fn submit(mut gpu: MutexGuard<Gpu>, call: Call, stream: Handle, mut op: Op) -> Result {
    let stream = gpu.stream_for_work(call, stream)?;
    if gpu.capture(stream, &op)? {
        return Ok(());
    }
    if let Op::Copy(transfer) = &mut op {
        transfer.stage();
    }
    let (placed, after) = gpu.next_place(call, stream)?;
    let end = gpu.run(&op, placed, &after);
    if op.blocks() {
        gpu.occupy(stream, &end)?;
        wait(gpu, &end);
        return Ok(());
    }
    take_queue_slot(gpu, stream, placed.queued, end)
}

/// Adds a launch to `stream`, and blocks while the stream's queue is over-full.
pub fn take_queue_slot(mut gpu: MutexGuard<Gpu>, stream: Handle, queued: u64, end: Moment) -> Result {
    gpu.occupy(stream, &end)?;
    let unfinished = &mut gpu.streams.get(stream)?.unfinished;
    while unfinished.pop_front_if(|end| end.known().is_some_and(|end| end <= queued)).is_some() {}
    unfinished.push_back(end);
    if let Some(oldest) = (unfinished.len() > QUEUE_DEPTH).then(|| unfinished.pop_front()).flatten() {
        let (gpu, oldest) = settling::await_known(gpu, &oldest);
        drop(gpu);
        effects::sleep_until(oldest);
    }
    Ok(())
}

/// Blocks until `moment`, and until all that was due by then has had its effect.
pub fn wait(mut gpu: MutexGuard<Gpu>, moment: &Moment) {
    if moment.known().is_none() {
        gpu.log.flush();
    }
    let (mut gpu, time) = settling::await_known(gpu, moment);
    gpu.log.flush();
    drop(gpu);
    effects::finish(time);
    effects::sleep_until(time);
}

pub fn has_passed(moment: &Moment) -> bool {
    moment.known().is_some_and(|time| now() >= time && effects::are_finished(time))
}
