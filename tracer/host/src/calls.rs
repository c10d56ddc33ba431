//! What a blocked syscall says about the reason for the block.

use libc::c_long;
use stepscope_traces::ThreadState;

use stepscope_ebpf_abi::{call, target};

/// The [`call`] of a syscall number.
pub fn kind_of(number: c_long) -> u8 {
    use libc::*;
    #[expect(non_upper_case_globals, reason = "libc's names")]
    match number {
        SYS_read | SYS_write | SYS_pread64 | SYS_pwrite64 | SYS_sendto => call::TRANSFER,
        SYS_recvfrom => call::RECEIVE,
        SYS_readv | SYS_writev | SYS_preadv | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 | SYS_recvmsg
        | SYS_sendmsg | SYS_recvmmsg | SYS_sendmmsg | SYS_connect | SYS_accept | SYS_accept4 | SYS_fsync
        | SYS_fdatasync | SYS_syncfs | SYS_sync_file_range | SYS_fallocate | SYS_ftruncate | SYS_fstat
        | SYS_lseek | SYS_getdents64 | SYS_readahead | SYS_fadvise64 | SYS_fstatfs | SYS_fchmod
        | SYS_fchown | SYS_fgetxattr | SYS_fsetxattr | SYS_flistxattr => call::DESCRIPTOR,
        SYS_execve | SYS_statfs | SYS_chdir | SYS_truncate | SYS_getxattr | SYS_lgetxattr | SYS_setxattr
        | SYS_lsetxattr | SYS_listxattr | SYS_llistxattr => call::PATH,
        SYS_openat | SYS_openat2 | SYS_newfstatat | SYS_statx | SYS_faccessat | SYS_faccessat2
        | SYS_readlinkat | SYS_mkdirat | SYS_unlinkat | SYS_renameat2 | SYS_linkat | SYS_fchmodat
        | SYS_fchownat | SYS_mknodat => call::PATH_AT,
        SYS_close | SYS_close_range | SYS_dup3 => call::CLOSE,
        SYS_mmap => call::MAP,
        SYS_sendfile => call::SEND_FILE,
        SYS_copy_file_range | SYS_splice => call::COPY,
        SYS_ppoll => call::POLL,
        SYS_pselect6 => call::SELECT,
        SYS_epoll_pwait | SYS_epoll_pwait2 => call::EPOLL,
        SYS_futex | SYS_futex_waitv | SYS_flock | SYS_semop | SYS_semtimedop => call::LOCK,
        SYS_nanosleep | SYS_clock_nanosleep => call::SLEEP,
        SYS_io_submit | SYS_io_getevents | SYS_io_uring_enter | SYS_sync | SYS_msync | SYS_utimensat
        | SYS_symlinkat => call::STORAGE,
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_stat | SYS_lstat | SYS_access | SYS_readlink | SYS_mkdir | SYS_unlink | SYS_rename
        | SYS_rmdir | SYS_link | SYS_chmod | SYS_chown | SYS_creat => call::PATH,
        #[cfg(target_arch = "x86_64")]
        SYS_renameat => call::PATH_AT,
        #[cfg(target_arch = "x86_64")]
        SYS_dup2 => call::CLOSE,
        #[cfg(target_arch = "x86_64")]
        SYS_poll => call::POLL,
        #[cfg(target_arch = "x86_64")]
        SYS_select => call::SELECT,
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => call::EPOLL,
        _ => call::OTHER,
    }
}

/// `in_iowait` is the kernel's own word that the thread waits for a device.
pub fn state_of(call: u8, target: u8, in_iowait: bool) -> ThreadState {
    match (call, target) {
        _ if in_iowait => ThreadState::Storage,
        (call::LOCK, _) => ThreadState::Lock,
        (call::SLEEP, _) | (call::POLL | call::SELECT | call::EPOLL, target::NONE) => ThreadState::Sleep,
        (_, target::NETWORK) => ThreadState::Network,
        (_, target::PIPE) => ThreadState::Pipe,
        (call::STORAGE, _) | (_, target::FILE) | (call::PATH | call::PATH_AT, target::NONE) => {
            ThreadState::Storage
        }
        _ => ThreadState::Blocked,
    }
}
