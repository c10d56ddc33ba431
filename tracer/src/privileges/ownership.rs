//! Whether another user could change a file that we are about to load or run.

use anyhow::{Result, ensure};
use std::ffi::CString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const OTHERS_WRITE: u32 = 0o022;

pub fn user() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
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

pub fn mount_flags(folder: &Path) -> Result<libc::c_ulong> {
    let path = CString::new(folder.as_os_str().as_bytes())?;
    // SAFETY: all zeroes are a valid `statvfs`, and the path is a C string.
    let (result, mount) = unsafe {
        let mut mount: libc::statvfs = std::mem::zeroed();
        (libc::statvfs(path.as_ptr(), &mut mount), mount)
    };
    ensure!(result == 0, std::io::Error::last_os_error());
    Ok(mount.f_flag)
}
