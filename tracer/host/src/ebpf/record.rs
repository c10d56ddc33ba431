//! Decodes what the kernel programs send.

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use bytemuck::Pod;
use stepscope_traces::ThreadState;

use crate::calls;
use crate::process_table::Activity;
use stepscope_ebpf_abi::{Block, COMM_BYTES, target};

/// The struct that `bytes` start with, and the text after it.
pub fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, text) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), text))
}

fn up_to_zero(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)).into_owned()
}

pub fn thread_name(text: &[u8]) -> String {
    up_to_zero(&text[..text.len().min(COMM_BYTES - 1)])
}

pub fn activity(block: &Block, text: &[u8]) -> Activity {
    let state = calls::state_of(block.call, block.target, block.in_iowait != 0);
    let (resource, mount) = match (state, block.target) {
        (ThreadState::Network, _) => (peer(block), None),
        (ThreadState::Storage, target::FILE | target::NONE) => (file(block, text), mount(block, text)),
        (ThreadState::Pipe, _) => (None, None),
        _ => return state.into(),
    };
    Activity { state, resource: resource.map(Arc::from), mount: mount.map(Arc::from), bytes: block.bytes }
}

fn peer(block: &Block) -> Option<String> {
    let address = Ipv6Addr::from(block.address).to_canonical();
    (block.port != 0).then(|| SocketAddr::new(address, u16::from_be(block.port)).to_string())
}

/// The path that the job gave, or else the one that the kernel holds.
fn file(block: &Block, text: &[u8]) -> Option<String> {
    let (given, names) = text.split_at_checked(block.file_start.into())?;
    match (up_to_zero(given), block.whole_path != 0) {
        (given, _) if !given.is_empty() => Some(given),
        (_, true) => Some(path(names)),
        (_, false) => (!names.is_empty()).then(|| format!("…{}", path(names))),
    }
}

fn mount(block: &Block, text: &[u8]) -> Option<String> {
    text.get(block.mount_start.into()..).filter(|_| block.whole_path != 0).map(path)
}

/// `names` go from the leaf to the root.
fn path(names: &[u8]) -> String {
    let names = names.rsplit(|&byte| byte == 0).filter(|name| !name.is_empty());
    format!("/{}", names.map(String::from_utf8_lossy).collect::<Vec<_>>().join("/"))
}
