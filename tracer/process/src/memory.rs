//! How much more memory this process can take before the kernel kills something.

use crate::fields::field;
use std::fs::read_to_string;
use std::path::Path;

/// In bytes: the least of what the machine has free and what each control group around us has left.
pub fn spare_memory() -> Option<u64> {
    let machine = kilobytes_in("/proc/meminfo", "MemAvailable:");
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    machine.into_iter().chain(spare_in_groups(&groups, Path::new("/sys/fs/cgroup"))).min()
}

/// The bytes of a line of `/proc/meminfo` or `/proc/PID/status`.
pub fn kilobytes_in(file: &str, name: &str) -> Option<u64> {
    number_after(name, &read_to_string(file).ok()?)?.checked_mul(1024)
}

fn number_after(name: &str, lines: &str) -> Option<u64> {
    field(name, lines)?.split_whitespace().next()?.parse().ok()
}

fn spare_in_groups(membership: &str, mount: &Path) -> Option<u64> {
    let spare_in_hierarchy = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, limit, held) = match controllers {
            "" => (mount.to_owned(), "memory.max", ["anon ", "shmem "]),
            "memory" => (mount.join("memory"), "memory.limit_in_bytes", ["total_rss ", "total_shmem "]),
            _ => return None,
        };
        let spare_in = |group: &Path| {
            let read = |file: &str| read_to_string(root.join(group).join(file)).unwrap_or_default();
            // The page cache gives way, so it counts as spare.
            let statistics = read("memory.stat");
            let held = held.iter().filter_map(|name| number_after(name, &statistics)).sum();
            Some(number_after("", &read(limit))?.saturating_sub(held))
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(spare_in).min()
    };
    membership.lines().filter_map(spare_in_hierarchy).min()
}

/// Left to itself, glibc keeps freed blocks of up to 32 MB, and each stage of an analysis leaves a few.
pub fn return_large_blocks_when_freed() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 1 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)] {
        // SAFETY: it takes no pointer, and only changes where later blocks come from.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_group_above_us_counts_in_either_version() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("job/memory.max", "1000\n"),
            ("job/memory.stat", "anon_thp 9\nanon 300\nfile 600\nshmem 100\n"),
            ("job/step/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "500\n"),
            ("memory/memory.stat", "rss 1\ntotal_rss_huge 9\ntotal_rss 200\n"),
        ] {
            std::fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
            std::fs::write(mount.path().join(file), text).unwrap();
        }
        assert_eq!(spare_in_groups("0::/job/step\n", mount.path()), Some(600));
        // A container sees its own group at the mount's root, whatever its name.
        assert_eq!(spare_in_groups("5:cpu:/job\n4:memory:/docker/abc\n0::/\n", mount.path()), Some(300));
        assert_eq!(spare_in_groups("0::/other\n", mount.path()), None);
    }
}
