//! What a process's control groups, of version 1 or 2, say about whose it is.

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub(crate) struct Cgroup {
    pub container: Option<String>,
    pub pod_uid: Option<String>,
    /// The job's id, or since Slurm 26.05 its SLUID.
    pub slurm_job: Option<String>,
    pub slurm_step: Option<String>,
    /// The job's group in the `devices` hierarchy of version 1.
    pub slurm_devices: Option<String>,
}

impl Cgroup {
    /// Parses `/proc/PID/cgroup`. The outermost name counts, since a tenant can make up those inside its own.
    pub fn parse(file: &str) -> Self {
        let mut found = Self::default();
        for (controllers, path) in file.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')) {
            let (mut in_slurm, parts) = (false, Vec::from_iter(path.split('/')));
            for (depth, part) in parts.iter().enumerate() {
                let part = part.trim_end_matches(".slice").trim_end_matches(".scope");
                // A user's own systemd can name groups as it likes, so it has containers, but no pods or jobs.
                let trusted = !path.contains("/user@");
                if let Some(id) = container(part) {
                    found.container.get_or_insert(id.into());
                    break;
                }
                found.pod_uid = found.pod_uid.or_else(|| pod_uid(part).filter(|_| trusted));
                if let Some(job) = slurm_job(part).filter(|_| in_slurm && trusted) {
                    found.slurm_job.get_or_insert(job.into());
                    let step = parts.get(depth + 1).and_then(|step| step.strip_prefix("step_"));
                    found.slurm_step = found.slurm_step.or(step.map(String::from));
                    if controllers == "devices" {
                        found.slurm_devices.get_or_insert(parts[..=depth].join("/"));
                    }
                }
                in_slurm |= part.contains("slurm");
            }
        }
        found
    }
}

/// `ID`, `docker-ID`, `cri-containerd-ID`, `crio-ID`, `libpod-ID`, or `SLICE:cri-containerd:ID`.
fn container(part: &str) -> Option<&str> {
    let id = part.rsplit(['-', ':']).next()?;
    (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) && !part.contains(".slice:"))
        .then_some(id)
}

/// `podUID` or `kubepods-burstable-podUID`, where systemd has `_` for `-`.
fn pod_uid(part: &str) -> Option<String> {
    let part = part.split(".slice:").next()?;
    let uid = part.strip_prefix("pod").or_else(|| Some(part.rsplit_once("-pod")?.1))?.replace('_', "-");
    (matches!(uid.len(), 32 | 36) && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-'))
        .then_some(uid)
}

/// `job_ID`, or a SLUID: `s` and 13 digits of base 32.
fn slurm_job(part: &str) -> Option<&str> {
    let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
    let is_sluid =
        part.strip_prefix('s').is_some_and(|digits| digits.len() == 13 && digits.bytes().all(is_digit));
    part.strip_prefix("job_").filter(|id| id.parse::<u64>().is_ok()).or(is_sluid.then_some(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "3f4e8a1b2c5d6e7f8091a2b3c4d5e6f708192a3b4c5d6e7f8091a2b3c4d5e6f7";
    const UID: &str = "0d1c2b3a-4f5e-6a7b-8c9d-0e1f2a3b4c5d";

    #[test]
    fn pods_under_either_version_and_driver() {
        let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
        for file in [
            format!("12:devices:/kubepods/burstable/pod{UID}/{ID}\n1:name=systemd:/\n0::/"),
            format!("0::/kubepods.slice/kubepods-burstable.slice/{slice}/cri-containerd-{ID}.scope"),
            format!("0::/../../kubepods-burstable.slice/{slice}/crio-{ID}.scope/container"),
        ] {
            let expected =
                Cgroup { container: Some(ID.into()), pod_uid: Some(UID.into()), ..Cgroup::default() };
            assert_eq!(Cgroup::parse(&file), expected, "{file}");
        }
        let joined = format!("0::/system.slice/containerd.service/{slice}:cri-containerd:{ID}");
        assert_eq!(Cgroup::parse(&joined).pod_uid.unwrap(), UID);
    }

    #[test]
    fn containers_and_jobs() {
        for file in [format!("4:memory:/docker/{ID}"), format!("0::/system.slice/docker-{ID}.scope")] {
            assert_eq!(Cgroup::parse(&file), Cgroup { container: Some(ID.into()), ..Cgroup::default() });
        }
        for file in [
            "7:devices:/slurm/uid_1000/job_42/step_0",
            "0::/system.slice/slurmstepd.scope/job_42/step_batch/user",
        ] {
            assert_eq!(Cgroup::parse(file).slurm_job.unwrap(), "42");
        }
    }

    #[test]
    fn a_tenant_cannot_pose_as_another() {
        for file in [
            format!("0::/docker/{ID}/kubepods/pod{UID}"),
            format!("0::/user.slice/user-1000.slice/user@1000.service/slurm/job_42/pod{UID}"),
            "0::/system.slice/job_42".into(),
        ] {
            let found = Cgroup::parse(&file);
            assert_eq!((found.pod_uid, found.slurm_job), (None, None), "{file}");
        }
    }
}
