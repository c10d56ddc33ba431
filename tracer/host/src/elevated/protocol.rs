//! What goes over the collector's socket. The caller can say nothing but these requests: no path and no text.
//!
//! The collector greets with its [`VERSION`](stepscope_ebpf_abi::VERSION), and answers each request once. The
//! greeting is the same in every release.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use crate::ebpf::Batch;

const LONGEST_ANSWER: usize = 2 * Batch::FULL_BYTES;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Request {
    /// The first, and only then.
    Follow {
        pid: u32,
    },
    WatchScheduler(bool),
    Read,
}

fn write_pair(mut socket: &UnixStream, pair: [u32; 2]) -> io::Result<()> {
    socket.write_all(pair.map(u32::to_ne_bytes).as_flattened())
}

fn read_pair(mut socket: &UnixStream) -> io::Result<[u32; 2]> {
    let mut pair = [[0; 4]; 2];
    socket.read_exact(pair.as_flattened_mut())?;
    Ok(pair.map(u32::from_ne_bytes))
}

impl Request {
    pub fn send(self, socket: &UnixStream) -> io::Result<()> {
        let pair = match self {
            Self::Follow { pid } => [1, pid],
            Self::WatchScheduler(on) => [2, on.into()],
            Self::Read => [3, 0],
        };
        write_pair(socket, pair)
    }

    pub fn receive(socket: &UnixStream) -> io::Result<Self> {
        match read_pair(socket)? {
            [1, pid] => Ok(Self::Follow { pid }),
            [2, on] => Ok(Self::WatchScheduler(on != 0)),
            [3, _] => Ok(Self::Read),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

/// Bytes, or why there are none.
pub fn send_answer(mut socket: &UnixStream, answer: Result<&[u8], String>) -> io::Result<()> {
    let bytes = answer.as_ref().copied().unwrap_or_else(|reason| reason.as_bytes());
    let header = [answer.is_err().into(), bytes.len() as u32].map(u32::to_ne_bytes);
    // In one piece, so that the caller is woken once.
    socket.write_all(&[header.as_flattened(), bytes].concat())
}

pub fn receive_answer(mut socket: &UnixStream, bytes: &mut Vec<u8>) -> io::Result<Result<(), String>> {
    let [failed, length] = read_pair(socket)?;
    if length as usize > LONGEST_ANSWER {
        return Err(io::ErrorKind::InvalidData.into());
    }
    bytes.resize(length as usize, 0);
    socket.read_exact(bytes)?;
    Ok(if failed == 0 { Ok(()) } else { Err(String::from_utf8_lossy(bytes).into_owned()) })
}
