//! What the kernel function that a thread sleeps in says about the reason for the block.

use stepscope_traces::ThreadState::{self, Lock, Network, Pipe, Sleep, Storage};

/// How the functions' names begin.
const CHANNELS: [(ThreadState, &str); 8] = [
    (Pipe, "pipe_ anon_pipe_ fifo_ wait_for_partner wait_for_space unix_"),
    (Network, "sk_wait_data sk_stream_wait inet_csk_accept"),
    (Lock, "futex_ __futex_"),
    (Sleep, "hrtimer_nanosleep do_nanosleep"),
    // The page cache, and closing a file.
    (
        Storage,
        "folio_wait __folio_lock wait_on_page __lock_page filemap_ balance_dirty_pages filp_flush filp_close",
    ),
    // Disks and their file systems.
    (
        Storage,
        "io_schedule blk_ submit_bio __iomap_dio __wait_on_buffer __lock_buffer rq_qos_wait jbd2_ ext4_ xfs_ xlog_ btrfs_",
    ),
    // FUSE, NFS, Ceph, SMB and 9P.
    (
        Storage,
        "request_wait_answer fuse_ __fuse_ nfs_ nfs4_ rpc_wait ceph_ netfs_ cifs_ wait_for_response p9_client",
    ),
    // Lustre and GPFS.
    (Storage, "ll_ vvp_ cl_sync_io osc_ ldlm_ ptlrpc_ cxiWait gpfs_"),
];

pub fn state_in(function: &str) -> Option<ThreadState> {
    let matches = |prefixes: &str| prefixes.split(' ').any(|prefix| function.starts_with(prefix));
    CHANNELS.iter().find(|(_, prefixes)| matches(prefixes)).map(|(state, _)| *state)
}

/// Whether a copy that is in this function waits for its output, and not for its input.
pub fn is_output(function: &str) -> bool {
    ["writ", "sendmsg", "sendpage", "sk_stream_wait", "wait_for_space", "balance_dirty"]
        .iter()
        .any(|word| function.contains(word))
}
