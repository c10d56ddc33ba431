//! The collector's own process: all of stepscope that holds a privilege for an ordinary user.
//!
//! It loads the probes, gives its privileges up, and copies records to its socket until its caller is gone.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::fcntl::{OFlag, open};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, SigmaskHow, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid, Pid, Uid};
use rustix::process::{PidfdFlags, pidfd_open};

use super::protocol::{Request, send_answer};
use crate::capabilities::{self, Capabilities};
use crate::ebpf::{Batch, Feed, Programs};
use stepscope_ebpf_abi::{Caller, VERSION};

/// Each locks kernel memory and adds to every context switch of the machine. This is one for each GPU of a large node.
const MOST_FOR_A_USER: u32 = 16;

/// Starts a collector for whoever started this program, with a socket for stdin. Call before any thread is
/// started.
pub fn serve_on_stdin() -> Result<(), String> {
    let peer = peer_of_stdin().map_err(|_| "the collector is started by `stepscope run`, not by hand")?;
    // SAFETY: stdin is a socket, and nothing else in this program uses it.
    let socket = unsafe { UnixStream::from_raw_fd(libc::STDIN_FILENO) };
    // A user can get hold of a socket to any daemon, so the peer alone proves nothing.
    if Some(peer.uid) != starting_user() || peer.pid == 0 {
        let refusal = "the collector serves only the user who starts it, in that user's pid namespace";
        return send_answer(&socket, Err(refusal.into())).map_err(|_| refusal.into());
    }
    detach(socket, peer).map_err(|error| format!("cannot start the collector: {error}"))
}

fn peer_of_stdin() -> io::Result<Caller> {
    let peer = getsockopt(&io::stdin(), sockopt::PeerCredentials)?;
    Ok(Caller { pid: peer.pid() as u32, uid: peer.uid(), gid: peer.gid() })
}

/// The variable counts only for root, whose environment sudo has written.
fn starting_user() -> Option<u32> {
    match (unistd::getuid().as_raw(), std::env::var("SUDO_UID")) {
        (0, Ok(user)) => user.parse().ok(),
        (user, _) => Some(user),
    }
}

/// Serves in a child with a session of its own, so that sudo can end and leave the terminal to the job.
/// Signals for the job do not end it.
pub fn detach(socket: UnixStream, caller: Caller) -> io::Result<()> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // SAFETY: there is no other thread, so the child may run any code, and it leaves without running the parent's
    // destructors.
    let forked = unsafe {
        let forked = unistd::fork();
        if forked.is_ok_and(|side| side.is_child()) {
            let _ = catch_unwind(AssertUnwindSafe(|| serve(&isolate(socket)?, caller)));
            libc::_exit(0);
        }
        forked
    };
    before.thread_set_mask()?;
    Ok(forked.map(drop)?)
}

/// Leaves the caller's session, environment, folder and descriptors. The socket becomes stdin.
fn isolate(socket: UnixStream) -> io::Result<UnixStream> {
    unistd::setsid()?;
    let _ = prctl::set_name(c"stepscope-ebpf");
    unistd::chdir("/")?;
    unistd::dup2_stdin(&socket)?;
    let null = open("/dev/null", OFlag::O_WRONLY, Mode::empty())?;
    unistd::dup2_stdout(&null).and_then(|()| unistd::dup2_stderr(&null))?;
    // Either may be a standard stream already. If not, it is closed below.
    let _ = (socket.into_raw_fd(), null.into_raw_fd());
    // SAFETY: there is no other thread, and no owner of a descriptor that is closed here runs again.
    unsafe {
        libc::clearenv();
        // A kernel without this call cannot load the probes either, and the collector then ends at once.
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        Ok(UnixStream::from_raw_fd(libc::STDIN_FILENO))
    }
}

/// Takes the caller's user, and keeps only the capabilities that loading needs.
fn become_caller(caller: Caller) -> Result<u64, String> {
    let failed = |error| format!("the collector cannot give up its privileges: {error}");
    let permitted = Capabilities::current().map_err(failed)?.permitted;
    let needed = capabilities::for_tracing(permitted).ok_or(
        "the collector got no CAP_BPF and CAP_PERFMON (they are withheld on a nosuid mount, under \
         no_new_privs, and in a container without --cap-add BPF --cap-add PERFMON)",
    )?;
    let steps = || {
        if unistd::geteuid().is_root() {
            let (uid, gid) = (Uid::from(caller.uid), Gid::from(caller.gid));
            prctl::set_keepcaps(true)?;
            unistd::setgroups(&[])?;
            unistd::setresgid(gid, gid, gid)?;
            unistd::setresuid(uid, uid, uid)?;
        }
        // Its own user must not get at the descriptors of the programs.
        prctl::set_dumpable(false)?;
        prctl::set_no_new_privs()?;
        Capabilities::only(needed).apply()
    };
    steps().map(|()| needed).map_err(failed)
}

/// Before Linux 5.19, a machine that bars eBPF to ordinary users also bars them what is already loaded.
fn drop_capabilities(held: u64, programs: &Programs) -> io::Result<()> {
    Capabilities { effective: 0, ..Capabilities::only(held) }.apply()?;
    let kept = if programs.are_in_reach() { 0 } else { held & !capabilities::PERFMON };
    Capabilities::only(kept).apply()
}

fn follow(pid: u32, caller: Caller, held: u64) -> Result<Programs, String> {
    // This is for the message. What protects other users is the check that the kernel programs make.
    if !i32::try_from(pid).is_ok_and(|pid| pid > 0 && kill(Pid::from_raw(pid), None).is_ok()) {
        return Err(format!("the collector follows only its user's processes, and {pid} is not one"));
    }
    let programs = Programs::start(pid, Some(caller))?;
    drop_capabilities(held, &programs)
        .map_err(|error| format!("the collector cannot give up its privileges: {error}"))?;
    Ok(programs)
}

/// A slot is the name of an abstract socket. The kernel frees it when the collector ends, and the user has no way
/// to free it sooner.
fn take_slot(uid: u32) -> Result<UnixDatagram, String> {
    let bind = |slot| {
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(format!(
            "stepscope-ebpf-{uid}-{slot}"
        ))?)?;
        socket.shutdown(Shutdown::Both).map(|()| socket)
    };
    let is_taken =
        |bound: &io::Result<_>| bound.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::AddrInUse);
    let bound = (0..MOST_FOR_A_USER).map(bind).find(|bound| !is_taken(bound)).ok_or_else(|| {
        format!(
            "this user already runs {MOST_FOR_A_USER} eBPF collectors here, which is the most for one user"
        )
    })?;
    bound.map_err(|error| format!("the collector cannot count its user's other collectors: {error}"))
}

fn serve(socket: &UnixStream, caller: Caller) -> io::Result<()> {
    let held = match become_caller(caller) {
        Ok(held) => held,
        Err(reason) => return send_answer(socket, Err(reason)),
    };
    let _slot = match take_slot(caller.uid) {
        Ok(slot) => slot,
        Err(reason) => return send_answer(socket, Err(reason)),
    };
    let requests = Requests::open(socket, caller);
    send_answer(socket, Ok(&VERSION.to_ne_bytes()))?;
    let Request::Follow { pid } = requests.next()? else { return Ok(()) };
    let mut programs = match follow(pid, caller, held) {
        Ok(programs) => programs,
        Err(reason) => return send_answer(socket, Err(reason)),
    };
    send_answer(socket, Ok(&[]))?;
    let mut batch = Batch::default();
    loop {
        let answer = match requests.next()? {
            Request::Follow { .. } => return Ok(()),
            Request::WatchScheduler(on) => programs.watch_scheduler(on).map(|()| &[][..]),
            Request::Read => programs.read(&mut batch).map(|()| &batch.0[..]),
        };
        send_answer(socket, answer)?;
    }
}

/// They end with the caller, even if it has passed its socket on.
struct Requests<'a> {
    socket: &'a UnixStream,
    /// `None` where a sandbox refuses it: the closing of the socket must then do.
    caller: Option<OwnedFd>,
}

impl<'a> Requests<'a> {
    fn open(socket: &'a UnixStream, caller: Caller) -> Self {
        let pid = rustix::process::Pid::from_raw(caller.pid as i32);
        Self { socket, caller: pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) }
    }

    fn next(&self) -> io::Result<Request> {
        let descriptors = [self.socket.as_fd()].into_iter().chain(self.caller.as_ref().map(AsFd::as_fd));
        let mut watched: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // With every signal blocked it is not interrupted.
        poll(&mut watched, PollTimeout::NONE)?;
        if watched.get(1).is_some_and(|caller| caller.any() != Some(false)) {
            return Err(io::ErrorKind::NotConnected.into());
        }
        Request::receive(self.socket)
    }
}
