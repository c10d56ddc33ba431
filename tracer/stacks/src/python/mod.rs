//! Python stacks. py-spy finds the interpreter, and reads it until our own walker has been seen to agree.

mod code;
mod fields;
mod lines;
mod snapshot;
#[cfg(test)]
mod tests;
mod walker;

use crate::process::Process;
use crate::stacks::{Frame, Stacks, sample_now};
use anyhow::Result;
use py_spy::config::LockingStrategy;
use py_spy::{Config, PythonSpy, StackTrace};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use stepscope_traces::FrameKind;
use stepscope_traces::recording::event::StackSample;
use stepscope_wire::HOOK_FOLDER;
use walker::Walker;

/// Where glibc keeps a thread's id in the structure that a `pthread_t` points to.
const PTHREAD_TID: u64 = if cfg!(target_arch = "x86_64") { 720 } else { 208 };

/// Finding an interpreter means parsing its binary, so forks share what was found.
pub(crate) type Interpreter = Rc<RefCell<PythonSpy>>;

pub(crate) struct PythonProcess {
    interpreter: Interpreter,
    walker: Option<Walker>,
    /// Whether the walker's fields are right for this build.
    is_walker_proven: bool,
    /// Our number for each thread, by the number it knows itself by. They differ in a pid namespace.
    tids: FxHashMap<u32, Option<u32>>,
}

/// One thread's stack.
struct Trace {
    pthread: u64,
    native_id: Option<u32>,
    holds_gil: bool,
    stack: u32,
}

fn is_the_jobs(frame: &Frame) -> bool {
    !frame.file.contains(HOOK_FOLDER)
}

pub(crate) fn runs_python(process: &Process) -> bool {
    let is_python = |path: &Path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with("python") || name.starts_with("libpython")
    };
    let maps = proc_maps::get_process_maps(process.pid as _).unwrap_or_default();
    maps.iter().filter(|map| map.is_exec()).filter_map(|map| map.filename()).any(is_python)
}

pub(crate) fn find_interpreter(process: &Process) -> Result<Interpreter> {
    let config = Config {
        blocking: LockingStrategy::NonBlocking,
        full_filenames: true,
        collect_thread_names: false,
        ..Config::default()
    };
    let mut spy = PythonSpy::new(process.pid as _, &config)?;
    spy.get_stack_traces()?;
    Ok(Rc::new(RefCell::new(spy)))
}

impl PythonProcess {
    pub fn new(interpreter: Interpreter) -> Self {
        let walker = Walker::new(&interpreter.borrow());
        Self { interpreter, walker, is_walker_proven: false, tids: FxHashMap::default() }
    }

    /// Gives nothing for a stack that changed too much while it was being read.
    pub fn sample(&mut self, process: &Process, stacks: &mut Stacks) -> Vec<StackSample> {
        let before = sample_now(process.pid, 0, 0);
        let traces = match &mut self.walker {
            Some(walker) if self.is_walker_proven => walker.traces(process, stacks),
            _ => self.traces_by_py_spy(process, stacks),
        };
        let at = before.at.midpoint(sample_now(process.pid, 0, 0).at);
        let sample = |trace: Trace| {
            let Trace { stack, holds_gil, .. } = trace;
            Some(StackSample { tid: self.tid(process, &trace)?, at, stack, holds_gil, ..before })
        };
        traces.into_iter().filter(|trace| trace.stack != 0).filter_map(sample).collect()
    }

    fn traces_by_py_spy(&mut self, process: &Process, stacks: &mut Stacks) -> Vec<Trace> {
        let theirs = {
            let mut spy = self.interpreter.borrow_mut();
            (spy.pid, spy.process.pid) = (process.pid as _, process.pid as _);
            spy.get_stack_traces().unwrap_or_default()
        };
        let theirs: Vec<Trace> = theirs.into_iter().map(|trace| convert(trace, stacks)).collect();
        // Outermost frames stand still for long enough to be compared.
        let ours = self.walker.as_mut().map(|walker| walker.traces(process, stacks)).unwrap_or_default();
        let start = |trace: &Trace| (trace.pthread, trace.native_id, stacks.outermost(trace.stack));
        let agrees = |own: &Trace| own.stack != 0 && theirs.iter().any(|other| start(other) == start(own));
        self.is_walker_proven = ours.iter().any(agrees);
        theirs
    }

    /// The interpreter has no thread ids before 3.11, and some versions keep the parent's after a fork.
    fn tid(&mut self, process: &Process, trace: &Trace) -> Option<u32> {
        let of_libc = || process.read(trace.pthread.wrapping_add(PTHREAD_TID)).ok().map(u32::from_ne_bytes);
        let known = trace.native_id.and_then(|tid| self.outer_tid(process, tid));
        known.or_else(|| self.outer_tid(process, of_libc()?))
    }

    fn outer_tid(&mut self, process: &Process, inner: u32) -> Option<u32> {
        if self.tids.len() > 4096 {
            self.tids.clear();
        }
        *self.tids.entry(inner).or_insert_with(|| {
            let is_it = |&tid: &u32| inner_tid(process, tid) == Some(inner);
            Some(inner).filter(is_it).or_else(|| process.threads().into_iter().find(is_it))
        })
    }
}

fn convert(trace: StackTrace, stacks: &mut Stacks) -> Trace {
    let frames = trace.frames.into_iter().rev().map(|frame| Frame {
        kind: FrameKind::Python,
        function: frame.name,
        file: frame.filename,
        line: frame.line.try_into().unwrap_or(0),
    });
    Trace {
        pthread: trace.thread_id,
        native_id: trace.os_thread_id.map(|id| id as u32),
        holds_gil: trace.owns_gil,
        stack: stacks.number(frames.filter(is_the_jobs)),
    }
}

fn inner_tid(process: &Process, tid: u32) -> Option<u32> {
    let status = process.thread_file(tid, "status")?;
    let Some(ids) = stepscope_process::field("NSpid:", &status) else { return Some(tid) };
    ids.split_whitespace().next_back()?.parse().ok()
}
