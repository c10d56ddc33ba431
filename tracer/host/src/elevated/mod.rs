//! The eBPF collector as a process of its own, so that nothing else needs a privilege.

mod protocol;
mod server;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::ebpf::{Batch, Feed};
use protocol::{Request, receive_answer};
pub use server::serve_on_stdin;
use stepscope_ebpf_abi::{Caller, VERSION};

/// A collector that has been stopped must not keep the run from ending.
const PATIENCE: Duration = Duration::from_secs(60);

/// A collector that waits to be told of the job, or the reason why there is none. It ends when this is dropped.
pub struct Elevated(Result<Connection, String>);

pub(crate) struct Connection(UnixStream);

impl Elevated {
    /// Runs a program that gains the privileges and calls [`serve_on_stdin`].
    pub fn spawn(mut command: Command) -> Self {
        let program = command.get_program().display().to_string();
        let started = UnixStream::pair().and_then(|(ours, theirs)| {
            let mut starter = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
            // The greeting tells more, and there is no status if SIGCHLD is ignored.
            let _ = starter.wait();
            Ok(ours)
        });
        // It holds the other end, which must close if no collector has it.
        drop(command);
        Self::greeted(started, &program)
    }

    /// Leaves the privileges of this process with a child, which works for the user that this is about to
    /// become. Call before any thread is started.
    pub fn fork(uid: u32, gid: u32) -> Self {
        let caller = Caller { pid: std::process::id(), uid, gid };
        let started =
            UnixStream::pair().and_then(|(ours, theirs)| server::detach(theirs, caller).map(|()| ours));
        Self::greeted(started, "stepscope")
    }

    /// `reason` is the cause and the fix.
    pub fn unavailable(reason: String) -> Self {
        Self(Err(reason))
    }

    fn greeted(started: io::Result<UnixStream>, program: &str) -> Self {
        let mut version = Vec::new();
        let greeting = started.and_then(|socket| {
            socket.set_read_timeout(Some(PATIENCE))?;
            Ok(receive_answer(&socket, &mut version)?.map(|()| Connection(socket)))
        });
        Self(match greeting {
            Ok(Ok(_)) if version != VERSION.to_ne_bytes() => {
                Err("the eBPF collector is of another release (run `stepscope install-collector` as root)"
                    .into())
            }
            Ok(greeting) => greeting,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(format!("{program} did not start the eBPF collector"))
            }
            Err(error) => Err(format!("{program} did not start the eBPF collector: {error}")),
        })
    }

    pub(crate) fn follow(self, pid: u32) -> Result<Connection, String> {
        let connection = self.0?;
        connection.ask(Request::Follow { pid }, &mut Vec::new())?;
        Ok(connection)
    }
}

impl Connection {
    fn ask(&self, request: Request, answer: &mut Vec<u8>) -> Result<(), String> {
        let answered = request.send(&self.0).and_then(|()| receive_answer(&self.0, answer));
        answered.map_err(|error| format!("the eBPF collector no longer answers ({})", error.kind()))?
    }
}

impl Feed for Connection {
    fn read(&mut self, batch: &mut Batch) -> Result<(), String> {
        self.ask(Request::Read, &mut batch.0)
    }

    fn watch_scheduler(&mut self, on: bool) -> Result<(), String> {
        self.ask(Request::WatchScheduler(on), &mut Vec::new())
    }
}
