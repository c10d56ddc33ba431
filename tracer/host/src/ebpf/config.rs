//! Tells the kernel programs where this kernel keeps what they read.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};

use super::btf::Btf;
use crate::calls;
use stepscope_ebpf_abi::{ABSENT, Caller, Config, Offsets, call};

const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// The error is the cause and the fix.
pub fn for_this_kernel(root_pid: u32, caller: Option<Caller>) -> Result<Config, String> {
    // The programs tell a syscall from an interrupt by x86-64's registers and stacks.
    if !cfg!(target_arch = "x86_64") {
        return Err("stepscope's eBPF programs are for x86-64 only (use --host perf)".into());
    }
    let bytes = fs::read(KERNEL_BTF).map_err(|error| {
        format!("eBPF needs {KERNEL_BTF}: {error} (use a kernel built with CONFIG_DEBUG_INFO_BTF)")
    })?;
    let unusable = |error| format!("eBPF cannot use {KERNEL_BTF}: {error} (try a newer stepscope)");
    let btf = Btf::parse(&bytes).map_err(unusable)?;
    let namespace = fs::metadata("/proc/self/ns/pid")
        .map_err(|error| format!("eBPF needs /proc/self/ns/pid: {error} (mount /proc)"))?;
    Ok(Config {
        offsets: offsets(&btf).map_err(unusable)?,
        pid_namespace: namespace.ino() as u32,
        root_pid,
        caller: caller.unwrap_or_default(),
        // This struct came with the helper.
        finds_mappings: btf.size("mmap_unlock_irq_work").is_some().into(),
        calls: std::array::from_fn(|number| match number as libc::c_long {
            // Its path is an address in what may by then be a set-uid program's memory.
            libc::SYS_execve if caller.is_some() => call::STORAGE,
            number => calls::kind_of(number),
        }),
    })
}

fn offsets(btf: &Btf) -> Result<Offsets> {
    let bits = |field: &str| btf.bit_offset(field).with_context(|| format!("it has no {field}"));
    let at = |field: &str| bits(field).map(|bits| bits / 8);
    Ok(Offsets {
        task_state: at("task_struct.__state")?,
        task_stack: at("task_struct.stack")?,
        task_comm: at("task_struct.comm")?,
        task_cpu_time: at("task_struct.se.sum_exec_runtime")?,
        task_files: at("task_struct.files")?,
        task_leader: at("task_struct.group_leader")?,
        task_parent: at("task_struct.real_parent")?,
        task_credentials: at("task_struct.real_cred")?,
        task_pid: at("task_struct.thread_pid")?,
        task_lookup: at("task_struct.nameidata")?,
        task_iowait: bits("task_struct.in_iowait")?,
        task_io_calls: at("task_struct.ioac.syscr").unwrap_or(ABSENT),
        credentials_uid: at("cred.uid")?,
        credentials_gid: at("cred.gid")?,
        exec_is_secure: bits("linux_binprm.secureexec")?,
        exec_flags: at("linux_binprm.interp_flags")?,
        regs_syscall: at("pt_regs.orig_ax")?,
        regs_code_segment: at("pt_regs.cs")?,
        regs_arguments: [
            at("pt_regs.di")?,
            at("pt_regs.si")?,
            at("pt_regs.dx")?,
            at("pt_regs.r10")?,
            at("pt_regs.r8")?,
        ],
        pid_level: at("pid.level")?,
        pid_numbers: at("pid.numbers")?,
        upid_size: btf.size("upid").context("it has no upid")?,
        upid_number: at("upid.nr")?,
        upid_namespace: at("upid.ns")?,
        namespace_inode: at("pid_namespace.ns.inum")?,
        files_table: at("files_struct.fdt")?,
        table_length: at("fdtable.max_fds")?,
        table_files: at("fdtable.fd")?,
        file_path: at("file.f_path")?,
        file_private: at("file.private_data")?,
        lookup_path: at("nameidata.path")?,
        mapping_file: at("vm_area_struct.vm_file")?,
        path_mount: at("path.mnt")?,
        path_dentry: at("path.dentry")?,
        dentry_parent: at("dentry.d_parent")?,
        dentry_name: at("dentry.d_name.name")?,
        dentry_inode: at("dentry.d_inode")?,
        inode_mode: at("inode.i_mode")?,
        inode_superblock: at("inode.i_sb")?,
        superblock_magic: at("super_block.s_magic")?,
        mount_public: at("mount.mnt")?,
        mount_root: at("mount.mnt.mnt_root")?,
        mount_parent: at("mount.mnt_parent")?,
        mount_point: at("mount.mnt_mountpoint")?,
        socket_sock: at("socket.sk")?,
        sock_family: at("sock.__sk_common.skc_family")?,
        sock_port: at("sock.__sk_common.skc_dport")?,
        sock_address: at("sock.__sk_common.skc_daddr")?,
        sock_address6: at("sock.__sk_common.skc_v6_daddr").unwrap_or(ABSENT),
        epoll_root: at("eventpoll.rbr.rb_root.rb_node")?,
        item_left: at("epitem.rbn.rb_left")?,
        item_right: at("epitem.rbn.rb_right")?,
        item_node: at("epitem.rbn")?,
        item_file: at("epitem.ffd.file")?,
    })
}
