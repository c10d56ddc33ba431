//! Whether another user could change a file that we are about to load or run.

use anyhow::{Result, ensure};
use nix::sys::statvfs::{FsFlags, statvfs};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

const OTHERS_WRITE: u32 = 0o022;

pub fn user() -> u32 {
    nix::unistd::geteuid().as_raw()
}

/// In a user namespace, the host's root is among the owners that show as the overflow id.
fn is_trusted(owner: u32) -> bool {
    let is_unmapped = |map: String| {
        let numbers: Vec<u32> = map.split_whitespace().filter_map(|number| number.parse().ok()).collect();
        numbers.as_chunks().0.iter().all(|&[first, _, count]| owner.wrapping_sub(first) >= count)
    };
    let is_owner_of_everything = || fs::metadata("/").is_ok_and(|top| top.uid() == owner);
    [0, user()].contains(&owner)
        || is_owner_of_everything()
        || fs::read_to_string("/proc/self/uid_map").is_ok_and(is_unmapped)
}

/// Gives the path without links, if only this user and root can change what it leads to.
///
/// Whoever can write to a folder above could put another in its place, unless the folder is sticky.
pub fn protected(path: &Path) -> Result<PathBuf> {
    let path = path.canonicalize()?;
    for part in path.ancestors() {
        let metadata = fs::symlink_metadata(part)?;
        let is_sticky = part != path && metadata.mode() & libc::S_ISVTX != 0;
        ensure!(
            is_trusted(metadata.uid()) && (metadata.mode() & OTHERS_WRITE == 0 || is_sticky),
            "other users can write to {}",
            part.display()
        );
    }
    Ok(path)
}

pub fn mount_flags(folder: &Path) -> io::Result<FsFlags> {
    Ok(statvfs(folder)?.flags())
}
