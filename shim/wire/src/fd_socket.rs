//! Hands out the shared memory's descriptor over a Unix socket.
//!
//! A process of the job first opens the tracer's descriptor through `/proc`. That fails if it has another user, fewer
//! capabilities or a pid namespace of its own, and it then asks here. The socket is abstract, so it leaves no file,
//! and anyone can send to it: a request counts only with the key from the job's environment.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

/// The tracer answers within a drain, unless it has been stopped.
const PATIENCE: Duration = Duration::from_secs(2);
const MOST_REQUESTS_A_DRAIN: usize = 64;

pub(crate) struct FdSocket {
    socket: UnixDatagram,
    pub key: String,
}

impl FdSocket {
    pub fn open(name: &str) -> io::Result<Self> {
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.set_nonblocking(true)?;
        Ok(Self { socket, key: format!("{:032x}", u128::from_ne_bytes(random)) })
    }

    /// Hands `memfd` to those who ask, and passes on why any process could not map it. It never waits.
    pub fn answer(&self, memfd: &File, mut on_error: impl FnMut(io::Error)) {
        let mut message = [0; 64];
        for _ in 0..MOST_REQUESTS_A_DRAIN {
            let Ok((length, sender)) = self.socket.recv_from(&mut message) else { return };
            match message[..length].strip_prefix(self.key.as_bytes()) {
                Some([]) => drop(send_file(&sender, memfd)),
                Some(&[errno]) => on_error(io::Error::from_raw_os_error(errno.into())),
                _ => {}
            }
        }
    }
}

/// Asks for the shared memory. Anyone could answer, so the caller must check what it gets.
pub(crate) fn request_fd(name: &str, key: &str) -> io::Result<File> {
    let own_name = format!("{name}-{}-{}", std::process::id(), crate::now());
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(own_name)?)?;
    send(&socket, name, key.as_bytes())?;
    socket.set_read_timeout(Some(PATIENCE))?;
    receive_file(&socket)
}

/// Tells the tracer why this process has no shared memory.
pub(crate) fn report_error(name: &str, key: &str, error: &io::Error) {
    let message = [key.as_bytes(), &[error.raw_os_error().unwrap_or(libc::EINVAL) as u8]].concat();
    let _ = UnixDatagram::unbound().and_then(|socket| send(&socket, name, &message));
}

fn send(socket: &UnixDatagram, name: &str, message: &[u8]) -> io::Result<()> {
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.send_to_addr(message, &SocketAddr::from_abstract_name(name)?).map(drop)
}

/// A control message of one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

const RIGHTS_LENGTH: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

/// An empty datagram that carries `rights`.
fn envelope(rights: &mut Rights) -> libc::msghdr {
    // SAFETY: all zeroes are a valid `msghdr`.
    let empty = unsafe { std::mem::zeroed() };
    libc::msghdr { msg_control: (&raw mut *rights).cast(), msg_controllen: RIGHTS_LENGTH, ..empty }
}

fn rights_to(descriptor: RawFd) -> Rights {
    let header =
        libc::cmsghdr { cmsg_len: RIGHTS_LENGTH, cmsg_level: libc::SOL_SOCKET, cmsg_type: libc::SCM_RIGHTS };
    Rights { header, descriptor }
}

fn send_file(receiver: &SocketAddr, file: &File) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.connect_addr(receiver)?;
    let mut rights = rights_to(file.as_raw_fd());
    // SAFETY: the message points only at `rights`.
    let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &envelope(&mut rights), libc::MSG_DONTWAIT) };
    if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn receive_file(socket: &UnixDatagram) -> io::Result<File> {
    let mut rights = rights_to(-1);
    let deadline = crate::now() + PATIENCE.as_nanos() as u64;
    // SAFETY: the message points only at `rights`.
    while unsafe { libc::recvmsg(socket.as_raw_fd(), &mut envelope(&mut rights), libc::MSG_CMSG_CLOEXEC) } < 0
    {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted || crate::now() > deadline {
            return Err(error);
        }
    }
    if rights.header.cmsg_type != libc::SCM_RIGHTS || rights.descriptor < 0 {
        return Err(io::ErrorKind::InvalidData.into());
    }
    // SAFETY: the kernel has just made the descriptor for us.
    Ok(unsafe { File::from_raw_fd(rights.descriptor) })
}
