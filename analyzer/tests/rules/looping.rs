//! Builds a training loop by playing it: the host runs ahead, and one stream works off its queue.

use crate::scene::*;
use std::ops::Range;
use stepscope_traces::*;

pub const MS: Ns = 1000;
pub const GB: u64 = 1 << 30;

/// Times are in microseconds, as in a [`Scene`].
pub struct Loop {
    pub scene: Scene,
    pub now: Ns,
    /// When the device will have finished all that is queued.
    pub free: Ns,
}

impl Loop {
    pub fn new() -> Self {
        let mut job = Self { scene: Scene::new(0), now: 0, free: 0 };
        job.scene.state(MAIN, 0, ThreadState::Running);
        let device = job.scene.device(ProcessId(0), 0);
        device.name = Some("NVIDIA H100 80GB HBM3".into());
        (device.uuid, device.multiprocessors, device.memory_bytes) =
            (Some("GPU-0".into()), Some(132), Some(80 * GB));
        job
    }

    pub fn of(steps: usize, step: impl FnMut(&mut Self)) -> Self {
        let mut job = Self::new();
        job.steps(steps, step);
        job
    }

    pub fn steps(&mut self, count: usize, mut step: impl FnMut(&mut Self)) {
        for _ in 0..count {
            let start = self.now;
            step(self);
            self.scene.range("step", start..self.now);
        }
    }

    pub fn host(&mut self, time: Ns) -> Range<Ns> {
        self.now += time;
        self.now - time..self.now
    }

    pub fn blocked(&mut self, state: ThreadState, time: Ns) {
        self.scene.states(MAIN, &[(self.now, state), (self.now + time, ThreadState::Running)]);
        self.host(time);
    }

    pub fn span(&mut self, kind: SpanKind, id: u64, time: Ns) -> &mut Span {
        let time = self.host(time);
        self.scene.span(MAIN, kind, id, time)
    }

    fn queue(&mut self, name: &str, call: CallRef, queued: Ns, time: Ns) -> &mut DeviceOp {
        self.free = self.free.max(queued) + time;
        self.scene.op(name, self.free - time..self.free, Some(call))
    }

    pub fn launch(&mut self, name: &str, time: Ns) -> &mut DeviceOp {
        let call = self.host(1);
        let call = self.scene.call(MAIN, CallKind::Launch, call, StackId::EMPTY);
        self.queue(name, call, self.now, time)
    }

    pub fn sync(&mut self) {
        let time = self.host((self.free - self.now).max(1));
        let site = self.scene.stack(&[("log_loss", "train.py", 7)]);
        self.scene.call(MAIN, CallKind::Sync, time, site);
    }

    /// Launches a kernel and waits for it.
    pub fn compute(&mut self, time: Ns) {
        self.launch("kernel", time);
        self.sync();
    }

    /// A blocking copy from pageable memory at 10 GB/s.
    pub fn upload(&mut self, time: Ns) {
        let (direction, start) = (CopyDirection::HostToDevice, self.now);
        let call = self.host(self.free.max(start) + time - start);
        let call = self.scene.call(MAIN, CallKind::Copy(direction), call, StackId::EMPTY);
        let op = self.queue("Memcpy HtoD", call, start, time);
        (op.kind, op.pageable, op.bytes) = (OpKind::Copy(direction), true, time as u64 * 10_000);
    }

    /// Ends the recording once the host and the device are done.
    pub fn end(mut self) -> Scene {
        self.scene.0.origin.recorded = interval(0..self.now.max(self.free));
        self.scene
    }
}

/// Adds a reading of the card every 10 ms.
pub fn monitored(mut scene: Scene, reading: impl Fn(Ns) -> DeviceSample) -> Scene {
    let uuid = scene.0.names.intern("GPU-0");
    let times = (0..=scene.0.origin.recorded.end.ns() / US).step_by(10_000);
    scene.0.telemetry.extend(times.map(|at| DeviceSample { at: instant(at), uuid, ..reading(at) }));
    scene
}
