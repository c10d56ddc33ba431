//! What the node's own files say of its processes, users, containers and pods.

use crate::cgroup::Cgroup;
use nix::unistd::User;
use std::cell::Cell;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};
use stepscope_process::Stat;

/// The kernel gives the first pid namespace a fixed number.
const HOST_PID_NAMESPACE: &str = "pid:[4026531836]";
const LONGEST_VALUE: usize = 256;

pub(crate) struct Node {
    root: PathBuf,
    /// Whether the pids in its `/proc` are the host's, as NVML's are.
    pub has_host_pids: bool,
    /// Whether a process's environment was ever wanted and could not be read.
    pub hides_environments: Cell<bool>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pod {
    pub namespace: String,
    pub name: String,
}

impl Node {
    pub fn new(root: &Path) -> Self {
        let namespace =
            ["1", "self"].iter().find_map(|pid| fs::read_link(root.join(format!("proc/{pid}/ns/pid"))).ok());
        Self {
            root: root.into(),
            hides_environments: Cell::new(false),
            has_host_pids: namespace.is_none_or(|name| name == Path::new(HOST_PID_NAMESPACE)),
        }
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.join(relative)
    }

    pub fn text(&self, relative: &str) -> Option<String> {
        fs::read(self.path(relative)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    fn names_in(&self, folder: &str) -> impl Iterator<Item = String> + use<> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok())
    }

    /// Every process, with its groups.
    pub fn processes(&self) -> Vec<(u32, Cgroup)> {
        self.names_in("proc")
            .filter_map(|name| name.parse().ok())
            .map(|pid| (pid, self.cgroup(pid)))
            .collect()
    }

    pub fn stat(&self, pid: u32) -> Option<Stat> {
        Stat::parse(&self.text(&format!("proc/{pid}/stat"))?)
    }

    pub fn cgroup(&self, pid: u32) -> Cgroup {
        Cgroup::parse(&self.text(&format!("proc/{pid}/cgroup")).unwrap_or_default())
    }

    pub fn has_driver_loaded(&self, pid: u32) -> bool {
        self.text(&format!("proc/{pid}/maps"))
            .is_some_and(|maps| maps.contains("/libcuda.so") || maps.contains("/dev/nvidia"))
    }

    pub fn variable(&self, pid: u32, name: &str) -> Option<String> {
        let environment = fs::read(self.path(&format!("proc/{pid}/environ")));
        let has_ended = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH));
        if environment.as_ref().is_err_and(|error| !has_ended(error)) {
            self.hides_environments.set(true);
        }
        let environment = environment.ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value =
            variables.find_map(|variable| variable.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        (!value.is_empty()).then(|| String::from_utf8_lossy(value).into_owned())
    }

    pub fn label(&self, pid: u32, name: &str) -> Option<String> {
        self.variable(pid, name).map(|value| value.chars().take(LONGEST_VALUE).collect())
    }

    pub fn command_line(&self, pid: u32) -> Option<String> {
        self.text(&format!("proc/{pid}/cmdline"))
    }

    pub fn uid(&self, pid: u32) -> Option<u32> {
        let status = self.text(&format!("proc/{pid}/status"))?;
        stepscope_process::field("Uid:", &status)?.split_whitespace().next()?.parse().ok()
    }

    /// Whether it is root's and in no container, so that no tenant chose its name.
    pub fn is_roots(&self, pid: u32) -> bool {
        let Cgroup { container, pod_uid, .. } = self.cgroup(pid);
        self.uid(pid) == Some(0) && container.is_none() && pod_uid.is_none()
    }

    pub fn user(&self, uid: u32) -> String {
        let accounts = self.text("etc/passwd").unwrap_or_default();
        let listed = accounts
            .lines()
            .find(|line| line.split(':').nth(2) == Some(&uid.to_string()))
            .and_then(|line| line.split(':').next());
        let from_directory = || (self.root.as_os_str().as_bytes() == b"/").then(|| account_name(uid))?;
        listed.map(String::from).or_else(from_directory).unwrap_or_else(|| format!("uid {uid}"))
    }

    /// The kubelet keeps a folder `NAMESPACE_NAME_UID` for each pod.
    pub fn pods(&self) -> impl Iterator<Item = (String, Pod)> + use<> {
        self.names_in("var/log/pods").filter_map(|folder| {
            let [namespace, name, uid] = folder.split('_').collect::<Vec<_>>().try_into().ok()?;
            Some((uid.into(), Pod { namespace: namespace.into(), name: name.into() }))
        })
    }

    /// From the kubelet's link `POD_NAMESPACE_NAME-ID.log`, or from Docker's files, or else a short id.
    pub fn container(&self, id: &str) -> String {
        let suffix = format!("-{id}.log");
        let in_pod = |link: String| Some(link.strip_suffix(&suffix)?.rsplit('_').next()?.to_owned());
        let in_docker = || {
            let config = self.text(&format!("var/lib/docker/containers/{id}/config.v2.json"))?;
            let config: serde_json::Value = serde_json::from_str(&config).ok()?;
            Some(config["Name"].as_str()?.trim_start_matches('/').to_owned())
        };
        self.names_in("var/log/containers")
            .find_map(in_pod)
            .or_else(in_docker)
            .unwrap_or_else(|| id[..12].into())
    }
}

/// Asks the system's directory, such as LDAP.
fn account_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}
