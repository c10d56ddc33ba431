//! The thread that runs a source, so that neither the job nor the supervisor ever waits for it.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{io, mem};

use stepscope_traces::Ns;

use crate::process_table::{ProcessTable, Task, Update};

/// With this many updates undelivered the source is left unread, and the kernel drops and counts the rest.
const BACKLOG: usize = 100_000;
const BACKLOG_PAUSE: Duration = Duration::from_millis(2);

/// A way to watch the job. It starts with the window open.
pub trait Source: Send {
    /// Notes what has happened since the last call, and says how long to wait before the next.
    fn poll(&mut self, processes: &mut ProcessTable) -> Duration;

    /// Starts following states again.
    fn open(&mut self, processes: &mut ProcessTable);

    /// Stops following states, and notes all that it holds.
    fn close(&mut self, processes: &mut ProcessTable);

    /// Adds the warnings about the whole run. The window is closed.
    fn finish(&mut self, processes: &mut ProcessTable);
}

pub fn now() -> Ns {
    stepscope_wire::now() as Ns
}

enum Window {
    Open,
    Closed(Ns),
}

#[derive(Clone, Default)]
struct Outbox(Arc<Mutex<Vec<Update>>>);

impl Outbox {
    fn updates(&self) -> MutexGuard<'_, Vec<Update>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it ends the thread.
pub struct SourceThread {
    window: Sender<Window>,
    outbox: Outbox,
    thread: JoinHandle<()>,
}

impl SourceThread {
    pub fn spawn(source: Box<dyn Source>, root_pid: u32) -> io::Result<Self> {
        let (window, changes) = mpsc::channel();
        let outbox = Outbox::default();
        let mut run = Run { source, processes: ProcessTable::default(), outbox: outbox.clone() };
        run.processes.add(Task::leader(root_pid));
        let thread =
            std::thread::Builder::new().name("stepscope-host".into()).spawn(move || run.run(&changes))?;
        Ok(Self { window, outbox, thread })
    }

    pub fn set_recording(&self, on: bool) {
        // If the thread has died, `finish` says so.
        let _ = self.window.send(if on { Window::Open } else { Window::Closed(now()) });
    }

    pub fn take_updates(&self) -> Vec<Update> {
        mem::take(&mut self.outbox.updates())
    }

    /// The last updates, and whether the source ran to the end.
    pub fn finish(self) -> (Vec<Update>, bool) {
        drop(self.window);
        let survived = self.thread.join().is_ok();
        (mem::take(&mut self.outbox.updates()), survived)
    }
}

struct Run {
    source: Box<dyn Source>,
    processes: ProcessTable,
    outbox: Outbox,
}

impl Run {
    fn run(&mut self, changes: &Receiver<Window>) {
        let mut pause = Duration::ZERO;
        loop {
            match changes.recv_timeout(pause) {
                Ok(window) => self.change(window),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            let is_backed_up = self.outbox.updates().len() >= BACKLOG;
            pause = if is_backed_up { BACKLOG_PAUSE } else { self.source.poll(&mut self.processes) };
            self.outbox.updates().append(&mut self.processes.updates);
        }
        self.change(Window::Closed(now()));
        self.source.finish(&mut self.processes);
    }

    fn change(&mut self, window: Window) {
        match (window, self.processes.closed_at) {
            (Window::Open, Some(_)) => {
                self.processes.closed_at = None;
                self.source.open(&mut self.processes);
            }
            (Window::Closed(at), None) => {
                self.processes.closed_at = Some(at);
                self.source.close(&mut self.processes);
                self.processes.lose_sight(at);
            }
            _ => {}
        }
    }
}

/// Even after a panic, no thread is left in a state that nobody watches.
impl Drop for Run {
    fn drop(&mut self) {
        self.processes.lose_sight(0);
        self.outbox.updates().append(&mut self.processes.updates);
    }
}
