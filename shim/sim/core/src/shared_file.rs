//! The files that the simulator's processes map.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// Gives the file its length and its blocks. In a sparse one, a page that a full disk has no room for would
/// kill the process that touches it with SIGBUS.
pub(crate) fn allocate(file: &File, bytes: usize) -> io::Result<()> {
    loop {
        // SAFETY: a plain call on an open descriptor.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, bytes as libc::off_t) } {
            0 => return Ok(()),
            libc::EINTR => {}
            errno => return Err(io::Error::from_raw_os_error(errno)),
        }
    }
}
