//! The made-up jobs. Each loads another part of the analyzer.

use crate::machine::{Machine, PID, Thread, Work};
use stepscope_traces::ThreadState::{Lock, Pipe, Runnable, Running, Storage};
use stepscope_traces::recording::{Sink, event};
use stepscope_traces::{CopyDirection, FrameKind, Ns, OpKind, SpanKind};

const MAIN: Thread = (PID, PID);
/// Autograd's thread, or on the CPU one of the pool.
const HELPER: Thread = (PID, PID + 1);
const WORKER: Thread = (PID + 2, PID + 2);
const LAYERS: usize = 24;
const KERNELS_A_PASS: usize = 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Job {
    /// A launch-bound C program with no marks and no call sites
    Inferred,
    /// PyTorch, launch-bound, with a loader and autograd's thread
    Optimizer,
    /// The same with a range for each step and layer, kernels that keep the GPU busy, and collectives
    Marked,
    /// As `optimizer`, with a range of a new name around each launch
    Requests,
    /// PyTorch without a GPU, so that nearly every event is a thread's change of state
    Cpu,
}

impl Job {
    pub fn step_source(self) -> &'static str {
        match self {
            Self::Inferred => "inferred",
            Self::Optimizer | Self::Requests | Self::Cpu => "optimizer",
            Self::Marked => "marker",
        }
    }
}

pub struct Trainer {
    pub machine: Machine,
    pub steps: u64,
    job: Job,
    /// The kernels of each layer's forward pass, and then those of each one's backward pass.
    passes: Vec<Vec<Work>>,
    site: u32,
}

impl Trainer {
    pub fn new(job: Job, mut machine: Machine) -> Self {
        let writer = &mut machine.writer;
        writer.event(event::Process { pid: WORKER.0, parent: PID, ..Default::default() }.into());
        let site = (0..20)
            .fold(0, |caller, line| writer.frame(caller, FrameKind::Python, "train", "train.py", line));
        let mut work = |pass: usize, index: usize| {
            let layer = writer.frame(site, FrameKind::Python, "forward", "model.py", pass as u32);
            let stack = writer.frame(layer, FrameKind::Python, "forward", "block.py", index as u32);
            let family = ["gemm", "elementwise", "softmax", "reduce"][index % 4];
            Work {
                name: writer.text(&format!("{family}_kernel_{}", pass / LAYERS * KERNELS_A_PASS + index)),
                stack: if job == Job::Inferred || pass >= LAYERS { 0 } else { stack },
                length: if job == Job::Marked { 40_000 } else { 2000 },
                blocks: 64 * (1 + index as u32),
                ..Work::default()
            }
        };
        let passes = (0..2 * LAYERS).map(|pass| (0..KERNELS_A_PASS).map(|index| work(pass, index)).collect());
        let passes = passes.collect();
        machine.enter(MAIN, Running, None, 0);
        Self { machine, steps: 0, job, passes, site }
    }

    pub fn step(&mut self) {
        let start = self.machine.now;
        self.steps += 1;
        if self.job == Job::Inferred {
            (0..2 * LAYERS).for_each(|pass| self.pass(MAIN, pass));
        } else {
            self.fetch();
            (0..LAYERS).for_each(|pass| self.pass(MAIN, pass));
            self.backward();
            let updating = self.machine.now;
            self.pass(MAIN, 0);
            self.machine.mark(MAIN, updating, SpanKind::Optimizer, 0, 1);
        }
        if self.job != Job::Cpu {
            self.machine.synchronise(MAIN, self.site);
        }
        if self.job == Job::Marked {
            self.range(MAIN, start, &format!("step {}", self.steps));
        }
    }

    fn range(&mut self, thread: Thread, start: Ns, name: &str) {
        let name = self.machine.writer.text(name);
        self.machine.mark(thread, start, SpanKind::Range, name, 0);
    }

    fn fetch(&mut self) {
        let (start, machine) = (self.machine.now, &mut self.machine);
        machine.enter(MAIN, Pipe, None, 0);
        for sample in 0..16 {
            let file = machine.writer.text(&format!("/data/{}.jpg", (self.steps * 16 + sample) % 20_000));
            machine.enter(WORKER, Storage, None, file);
            machine.now += machine.about(30_000);
            machine.enter(WORKER, Running, None, 0);
            machine.run(WORKER, self.site, 100_000);
        }
        machine.mark(WORKER, start, SpanKind::Produce, 0, self.steps);
        machine.enter(WORKER, Pipe, None, 0);
        machine.enter(MAIN, Running, Some(WORKER), 0);
        machine.run(MAIN, self.site, 50_000);
        machine.mark(MAIN, start, SpanKind::Fetch, 0, self.steps);
        if self.job != Job::Cpu {
            let kind = OpKind::Copy(CopyDirection::HostToDevice);
            machine.launch(
                MAIN,
                Work { kind, stack: self.site, length: 800_000, bytes: 16 << 20, ..Work::default() },
            );
        }
    }

    fn backward(&mut self) {
        let (start, passes) = (self.machine.now, LAYERS..2 * LAYERS);
        if self.job == Job::Cpu {
            passes.for_each(|pass| self.pass(MAIN, pass));
        } else {
            self.hand_over(MAIN, HELPER);
            passes.for_each(|pass| self.pass(HELPER, pass));
            self.hand_over(HELPER, MAIN);
        }
        self.machine.mark(MAIN, start, SpanKind::Backward, 0, 0);
    }

    fn hand_over(&mut self, from: Thread, to: Thread) {
        self.machine.enter(from, Lock, None, 0);
        self.machine.enter(to, Runnable, Some(from), 0);
        self.machine.now += self.machine.about(4000);
        self.machine.enter(to, Running, None, 0);
    }

    fn pass(&mut self, thread: Thread, pass: usize) {
        let start = self.machine.now;
        for index in 0..KERNELS_A_PASS {
            let work = self.passes[pass][index];
            self.machine.run(thread, self.site, 6000);
            if self.job == Job::Cpu {
                self.hand_over(thread, HELPER);
                self.machine.now += self.machine.about(100_000);
                self.hand_over(HELPER, thread);
            } else {
                let called = self.machine.now;
                self.machine.launch(thread, work);
                if self.job == Job::Requests {
                    self.range(thread, called, &format!("request {}", self.machine.kernels));
                }
            }
            if self.machine.one_in(50) {
                self.machine.enter(thread, Runnable, None, 0);
                self.machine.now += self.machine.about(20_000);
                self.machine.enter(thread, Running, None, 0);
            }
        }
        if self.job == Job::Marked && pass >= LAYERS {
            let name = self.machine.writer.text("ncclDevKernel_AllReduce_Sum_f32_RING_LL");
            self.machine.launch(
                thread,
                Work { name, stream: 1, length: 500_000, bytes: 25 << 20, ..Work::default() },
            );
        }
        if self.job == Job::Marked {
            self.range(thread, start, &format!("layer {}", pass % LAYERS));
        }
    }
}
