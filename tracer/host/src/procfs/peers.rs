//! Finds the other end of a socket.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stepscope_process::thread_cpu_time;
use stepscope_traces::Ns;

use crate::process_table::Task;
use crate::source_thread::now;

/// The kernel walks all of the machine's connections to list them, so a table is read again only after this
/// many times as long as that took.
const REST_RATIO: Ns = 50;
/// Rest taken beforehand counts up to this much, so that a few new connections in a row are all found.
const REST_SAVED: Ns = 2_000_000_000;

#[derive(Default)]
struct Table {
    /// By the socket's inode.
    peers: FxHashMap<u64, Option<Arc<str>>>,
    rests_until: Ns,
}

#[derive(Default)]
pub struct Peers(FxHashMap<&'static str, Table>);

impl Peers {
    pub fn of(&mut self, task: Task, table_name: &'static str, inode: u64) -> Option<Arc<str>> {
        let table = self.0.entry(table_name).or_default();
        if !table.peers.contains_key(&inode) && table.rests_until < now() {
            let start = thread_cpu_time();
            let text = fs::read_to_string(super::path(task, &format!("net/{table_name}"))).ok()?;
            table.peers = text.lines().filter_map(parse).collect();
            let cost = (thread_cpu_time() - start).as_nanos() as Ns;
            table.rests_until = table.rests_until.max(now() - REST_SAVED) + cost * REST_RATIO;
        }
        table.peers.get(&inode)?.clone()
    }
}

fn parse(line: &str) -> Option<(u64, Option<Arc<str>>)> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(2)?.split_once(':')?;
    let inode = fields.nth(6)?.parse().ok()?;
    // The address is printed as 32-bit numbers in the machine's byte order.
    let word = |start| Some(u32::from_str_radix(address.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    let bytes: Vec<u8> = (0..).step_by(8).map_while(word).flatten().collect();
    let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let address = v4.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    let port = u16::from_str_radix(port, 16).ok()?;
    Some((inode, (port != 0).then(|| SocketAddr::new(address.to_canonical(), port).to_string().into())))
}
