//! Python stacks, by py-spy.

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

/// Where glibc keeps a thread's id in the structure that a `pthread_t` points to.
const PTHREAD_TID: u64 = if cfg!(target_arch = "x86_64") { 720 } else { 208 };

/// Finding an interpreter means parsing its binary, so forks share what was found.
pub(crate) type Interpreter = Rc<RefCell<PythonSpy>>;

pub(crate) struct PythonProcess {
    interpreter: Interpreter,
    /// Our number for each thread, by the number it knows itself by. They differ in a pid namespace.
    tids: FxHashMap<u32, Option<u32>>,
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
        Self { interpreter, tids: FxHashMap::default() }
    }

    /// Gives nothing if a stack changed too much while it was being read.
    pub fn sample(&mut self, process: &Process, stacks: &mut Stacks) -> Vec<StackSample> {
        let before = sample_now(process.pid, 0, 0);
        let traces = {
            let mut spy = self.interpreter.borrow_mut();
            (spy.pid, spy.process.pid) = (process.pid as _, process.pid as _);
            spy.get_stack_traces().unwrap_or_default()
        };
        let at = before.at.midpoint(sample_now(process.pid, 0, 0).at);
        let sample = |trace: StackTrace| {
            let (tid, holds_gil) = (self.tid(process, &trace)?, trace.owns_gil);
            let frames = trace.frames.into_iter().rev().filter(|frame| !frame.filename.contains(HOOK_FOLDER));
            let stack = stacks.number(frames.map(|frame| Frame {
                kind: FrameKind::Python,
                function: frame.name,
                file: frame.filename,
                line: frame.line.try_into().unwrap_or(0),
            }));
            (stack != 0).then_some(StackSample { tid, at, stack, holds_gil, ..before })
        };
        traces.into_iter().filter_map(sample).collect()
    }

    /// The interpreter has no thread ids before 3.11, and some versions keep the parent's after a fork.
    fn tid(&mut self, process: &Process, trace: &StackTrace) -> Option<u32> {
        let of_libc = || process.read(trace.thread_id.wrapping_add(PTHREAD_TID)).ok().map(u32::from_ne_bytes);
        let known = trace.os_thread_id.and_then(|tid| self.outer_tid(process, tid as u32));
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

fn inner_tid(process: &Process, tid: u32) -> Option<u32> {
    let status = process.thread_file(tid, "status")?;
    let Some(line) = status.lines().find(|line| line.starts_with("NSpid:")) else { return Some(tid) };
    line.split_whitespace().next_back()?.parse().ok()
}
