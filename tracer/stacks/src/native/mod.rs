//! Native stacks: of running threads from perf events, and of blocked ones from where `/proc` says they are.

mod registers;
mod symbols;
mod unwind;

pub(crate) use symbols::Symbols;

use crate::pace::SHORTEST_PERIOD;
use crate::process::Process;
use crate::stacks::{Message, Stacks, sample_now};
use perf_event_open::config::{Clock, Cpu, Opts, Proc, RegsMask, SampleOn, Size};
use perf_event_open::count::Counter;
use perf_event_open::event::sw::Software;
use perf_event_open::sample::record::Record;
use registers::Registers;
use rustc_hash::FxHashMap;
use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use stepscope_traces::Ns;
use stepscope_traces::recording::event::StackSample;
use unwind::AddressSpace;

/// Of a running thread, which pays for the copy.
const RUNNING_STACK_BYTES: u32 = 16 << 10;
const BLOCKED_STACK_BYTES: usize = 32 << 10;
const RING_PAGES_LOG2: u8 = 4;

/// Each takes a descriptor and locked memory, so only so many threads are sampled while they run.
const MOST_TIMERS: usize = 32;
static TIMERS: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
pub(crate) struct NativeProcess {
    space: AddressSpace,
    /// For each thread that has been seen running; `None` where perf refused.
    timers: FxHashMap<u32, Option<Timer>>,
}

impl NativeProcess {
    /// Sends the samples that perf has taken, and gives the stacks of the threads that are blocked now.
    pub fn sample(
        &mut self,
        process: &Process,
        symbols: &mut Symbols,
        stacks: &mut Stacks,
    ) -> Vec<StackSample> {
        for (&tid, timer) in &self.timers {
            for (at, registers, memory) in timer.iter().flat_map(Timer::samples) {
                let stack =
                    stacks.number(self.space.unwind(process, symbols, registers, &memory).into_iter().rev());
                stacks.send(Message::Sample(StackSample { at, ..sample_now(process.pid, tid, stack) }));
            }
        }
        let threads = process.threads();
        self.timers.retain(|tid, _| threads.contains(tid));
        threads.into_iter().filter_map(|tid| self.blocked_stack(process, tid, symbols, stacks)).collect()
    }

    fn blocked_stack(
        &mut self,
        process: &Process,
        tid: u32,
        symbols: &mut Symbols,
        stacks: &mut Stacks,
    ) -> Option<StackSample> {
        let place = process.thread_file(tid, "syscall")?;
        let Some(registers) = Registers::of_blocked_thread(&place) else {
            self.start_timer(tid, stacks);
            return None;
        };
        let sample = sample_now(process.pid, tid, 0);
        let mut memory = vec![0; BLOCKED_STACK_BYTES];
        let length = process.read_into(registers.stack, &mut memory).ok()?;
        // If it woke meanwhile, the copy is of some other stack.
        if process.thread_file(tid, "syscall")? != place {
            return None;
        }
        let frames = self.space.unwind(process, symbols, registers, &memory[..length]);
        Some(StackSample { stack: stacks.number(frames.into_iter().rev()), ..sample })
    }

    fn start_timer(&mut self, tid: u32, stacks: &Stacks) {
        if self.timers.contains_key(&tid) || TIMERS.load(Relaxed) >= MOST_TIMERS {
            return;
        }
        // Only a privileged user may sample a thread while it is in the kernel.
        let timer = Timer::start(tid, true).or_else(|_| Timer::start(tid, false));
        if let Err(error) = &timer
            && error.raw_os_error() != Some(libc::ESRCH)
        {
            let problem = format!("native threads are sampled only while blocked: perf_event_open: {error}");
            stacks.send(Message::Problem(problem));
        }
        self.timers.insert(tid, timer.ok());
    }
}

/// Samples one thread by its own CPU time.
struct Timer {
    ring: perf_event_open::sample::Sampler,
    _counter: Counter,
}

impl Timer {
    fn start(tid: u32, in_kernel: bool) -> io::Result<Self> {
        let mut options = Opts { enable: true, timer: Some(Clock::Monotonic), ..Opts::default() };
        // A little off the round number, so as not to keep time with a periodic job.
        options.sample_on = SampleOn::Count(SHORTEST_PERIOD.as_nanos() as u64 * 101 / 97);
        (options.exclude.kernel, options.exclude.hv) = (!in_kernel, true);
        options.record_id_format.time = true;
        options.sample_format.user_regs = Some(RegsMask(registers::PERF_MASK));
        options.sample_format.user_stack = Some(Size(RUNNING_STACK_BYTES));
        let counter = Counter::new(Software::CpuClock, (Proc(tid), Cpu::ALL), options)?;
        let ring = counter.sampler(RING_PAGES_LOG2)?;
        TIMERS.fetch_add(1, Relaxed);
        Ok(Self { ring, _counter: counter })
    }

    fn samples(&self) -> impl Iterator<Item = (Ns, Registers, Vec<u8>)> {
        self.ring.iter().into_iter().flatten().filter_map(|(_, record)| {
            let Record::Sample(sample) = record else { return None };
            let registers = Registers::of_perf_sample(&sample.user_regs?.0)?;
            Some((sample.record_id.time? as Ns, registers, sample.user_stack?))
        })
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        TIMERS.fetch_sub(1, Relaxed);
    }
}
