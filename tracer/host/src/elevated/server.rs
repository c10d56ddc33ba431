//! The collector's own process: all of stepscope that holds a privilege for an ordinary user.
//!
//! It loads the probes, gives its privileges up, and copies records to its socket until its caller is gone.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};

use libc::c_int;

use super::protocol::{Request, send_answer};
use crate::capabilities::{self, Capabilities};
use crate::ebpf::{Batch, Feed, Programs};
use stepscope_ebpf_abi::{Caller, VERSION};

/// Each locks kernel memory and adds to every context switch of the machine. This is one for each GPU of a large node.
const MOST_FOR_A_USER: u32 = 16;

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

fn set_option(option: c_int, value: u64) -> io::Result<()> {
    // SAFETY: the options used here take numbers.
    checked(unsafe { libc::prctl(option, value, 0u64, 0u64, 0u64) }).map(drop)
}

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
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (place, mut length) = ((&raw mut peer).cast(), size_of_val(&peer) as libc::socklen_t);
    // SAFETY: the place and its length are those of a `ucred`.
    checked(unsafe {
        libc::getsockopt(libc::STDIN_FILENO, libc::SOL_SOCKET, libc::SO_PEERCRED, place, &mut length)
    })?;
    Ok(Caller { pid: peer.pid as u32, uid: peer.uid, gid: peer.gid })
}

/// The variable counts only for root, whose environment sudo has written.
fn starting_user() -> Option<u32> {
    // SAFETY: `getuid` has no preconditions.
    match (unsafe { libc::getuid() }, std::env::var("SUDO_UID")) {
        (0, Ok(user)) => user.parse().ok(),
        (user, _) => Some(user),
    }
}

/// Serves in a child with a session of its own, so that sudo can end and leave the terminal to the job.
/// Signals for the job do not end it.
pub fn detach(socket: UnixStream, caller: Caller) -> io::Result<()> {
    // SAFETY: both sets are valid places. There is no other thread, so the child may run any code, and it
    // leaves without running the parent's destructors.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::sigprocmask(libc::SIG_BLOCK, &all, &mut before);
        let forked = checked(libc::fork());
        if matches!(forked, Ok(0)) {
            let _ = catch_unwind(AssertUnwindSafe(|| serve(&isolate(socket)?, caller)));
            libc::_exit(0);
        }
        libc::sigprocmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        forked.map(drop)
    }
}

/// Leaves the caller's session, environment, folder and descriptors. The socket becomes stdin.
fn isolate(socket: UnixStream) -> io::Result<UnixStream> {
    let (socket, null) = (std::mem::ManuallyDrop::new(socket), c"/dev/null");
    // SAFETY: the strings are C strings, there is no other thread, and no owner of a descriptor that is
    // closed here runs again.
    unsafe {
        checked(libc::setsid())?;
        libc::clearenv();
        libc::prctl(libc::PR_SET_NAME, c"stepscope-ebpf".as_ptr());
        checked(libc::chdir(c"/".as_ptr()))?;
        checked(libc::dup2(socket.as_raw_fd(), libc::STDIN_FILENO))?;
        let null = checked(libc::open(null.as_ptr(), libc::O_WRONLY))?;
        checked(libc::dup2(null, libc::STDOUT_FILENO))?;
        checked(libc::dup2(null, libc::STDERR_FILENO))?;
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
        // SAFETY: plain calls; the list of groups is empty.
        unsafe {
            if libc::geteuid() == 0 {
                set_option(libc::PR_SET_KEEPCAPS, 1)?;
                checked(libc::setgroups(0, std::ptr::null()))?;
                checked(libc::setresgid(caller.gid, caller.gid, caller.gid))?;
                checked(libc::setresuid(caller.uid, caller.uid, caller.uid))?;
            }
        }
        // Its own user must not get at the descriptors of the programs.
        set_option(libc::PR_SET_DUMPABLE, 0)?;
        set_option(libc::PR_SET_NO_NEW_PRIVS, 1)?;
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
    // SAFETY: signal zero is not sent.
    if !c_int::try_from(pid).is_ok_and(|pid| pid > 0 && unsafe { libc::kill(pid, 0) } == 0) {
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
        // SAFETY: the call takes numbers, and a descriptor that it gives is new.
        let caller = unsafe {
            checked(libc::syscall(libc::SYS_pidfd_open, caller.pid, 0) as c_int)
                .map(|fd| OwnedFd::from_raw_fd(fd))
        };
        Self { socket, caller: caller.ok() }
    }

    fn next(&self) -> io::Result<Request> {
        let descriptors = [self.socket.as_raw_fd(), self.caller.as_ref().map_or(-1, AsRawFd::as_raw_fd)];
        let mut watched = descriptors.map(|fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 });
        // SAFETY: the pointer and the count are the array's. With every signal blocked it is not interrupted.
        checked(unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, -1) })?;
        if watched[1].revents != 0 {
            return Err(io::ErrorKind::NotConnected.into());
        }
        Request::receive(self.socket)
    }
}
