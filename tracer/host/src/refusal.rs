//! Turns the kernel's bare "not permitted" into the cause and the fix.

use std::path::Path;
use std::{fs, io};

use crate::capabilities::{self, Capabilities};

/// What decides whether this process may trace.
#[derive(Debug, Default)]
pub struct Permissions {
    capabilities: u64,
    seccomp: bool,
    container: bool,
    user_namespace: bool,
    lockdown: bool,
    paranoid: Option<i32>,
}

impl Permissions {
    pub fn of_this_thread() -> Self {
        let text = |path| fs::read_to_string(path).unwrap_or_default();
        let status = text("/proc/thread-self/status");
        let uid_map = text("/proc/self/uid_map");
        Self {
            capabilities: Capabilities::current().unwrap_or_default().effective,
            seccomp: stepscope_process::field("Seccomp:", &status) == Some("2"),
            container: ["/.dockerenv", "/run/.containerenv"].iter().any(|path| Path::new(path).exists())
                || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
            user_namespace: !uid_map.is_empty() && !uid_map.split_whitespace().eq(["0", "0", "4294967295"]),
            lockdown: text("/sys/kernel/security/lockdown").contains("[confidentiality]"),
            paranoid: text("/proc/sys/kernel/perf_event_paranoid").trim().parse().ok(),
        }
    }

    fn may_trace(&self) -> bool {
        capabilities::for_tracing(self.capabilities).is_some()
    }

    /// Why eBPF cannot work here, where that shows without trying.
    pub fn obstacle_to_ebpf(&self) -> Option<String> {
        let reason = if self.user_namespace {
            "eBPF is not allowed in a user namespace, such as a rootless container's (run as the host's root)"
        } else if !self.may_trace() {
            if self.container {
                "eBPF needs CAP_BPF and CAP_PERFMON (start the container with --cap-add BPF --cap-add PERFMON; \
                 for a user other than root, also run `stepscope install-collector` in its image)"
            } else {
                "eBPF needs CAP_BPF and CAP_PERFMON (use `stepscope run --sudo`, or have root run \
                 `stepscope install-collector` once)"
            }
        } else if self.lockdown {
            "kernel lockdown forbids eBPF to read the kernel (boot with lockdown=integrity)"
        } else {
            return None;
        };
        Some(reason.into())
    }

    pub fn explain_ebpf(&self, error: &anyhow::Error) -> String {
        let cause = error.chain().find_map(|cause| cause.downcast_ref::<io::Error>());
        match cause.and_then(io::Error::raw_os_error) {
            Some(libc::EPERM | libc::ENOSYS) if self.seccomp => self.blame_seccomp("bpf", "BPF"),
            Some(libc::ENOSYS) => "this kernel has no eBPF (use one built with CONFIG_BPF_SYSCALL)".into(),
            Some(libc::EPERM) => {
                "a security module refuses eBPF (allow it in the SELinux or AppArmor policy)".into()
            }
            _ => format!("eBPF failed to {error}: {} (it needs Linux 5.15 or later)", error.root_cause()),
        }
    }

    pub fn explain_perf(&self, error: &io::Error) -> String {
        match (error.raw_os_error(), self.paranoid) {
            (Some(libc::EPERM | libc::ENOSYS), _) if self.seccomp => {
                self.blame_seccomp("perf_event_open", "PERFMON")
            }
            (Some(libc::EACCES | libc::EPERM), Some(level @ 3..)) if !self.may_trace() => format!(
                "perf events are refused at perf_event_paranoid {level} (`sudo sysctl kernel.perf_event_paranoid=2`)"
            ),
            (Some(libc::EACCES), _) if self.seccomp => self.blame_seccomp("perf_event_open", "PERFMON"),
            (Some(libc::EACCES | libc::EPERM), _) => {
                "a security module refuses perf events (allow them in the SELinux or AppArmor policy)".into()
            }
            (Some(libc::ENOSYS | libc::ENOENT | libc::ENODEV), _) => {
                "this kernel or sandbox has no perf events (use one built with CONFIG_PERF_EVENTS)".into()
            }
            (Some(libc::EMFILE), _) => {
                "perf events need a descriptor for each CPU (raise `ulimit -n`)".into()
            }
            _ => format!("perf events failed: {error}"),
        }
    }

    fn blame_seccomp(&self, syscall: &str, capability: &str) -> String {
        let fix = match self.container {
            true => format!("start the container with --cap-add {capability}"),
            false => format!("allow it in the sandbox's profile; in Docker, --cap-add {capability}"),
        };
        format!("a seccomp filter refuses {syscall} ({fix})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_obstacle_to_ebpf_is_named() {
        let root = || Permissions { capabilities: 1 << 21, ..Permissions::default() };
        assert_eq!(root().obstacle_to_ebpf(), None);
        assert_eq!(Permissions { capabilities: capabilities::TRACING, ..root() }.obstacle_to_ebpf(), None);
        for (permissions, words) in [
            (Permissions { capabilities: capabilities::BPF, ..root() }, "install-collector"),
            (Permissions { capabilities: 0, container: true, ..root() }, "--cap-add BPF"),
            (Permissions { user_namespace: true, ..root() }, "user namespace"),
            (Permissions { lockdown: true, ..root() }, "lockdown"),
        ] {
            assert!(permissions.obstacle_to_ebpf().unwrap().contains(words), "{permissions:?}");
        }
    }

    #[test]
    fn paranoia_and_seccomp_are_told_apart() {
        let both = Permissions { seccomp: true, paranoid: Some(4), ..Permissions::default() };
        let explain = |code| both.explain_perf(&io::Error::from_raw_os_error(code));
        assert!(explain(libc::EPERM).contains("seccomp"));
        assert!(explain(libc::EACCES).contains("perf_event_paranoid 4"));
    }
}
