//! Makes the folders whose names stepscope chooses.
//!
//! In a shared place such as `/tmp`, another user could make one of those names first, as a link to a file of
//! ours or as a folder that they can change. So nothing that is already there is used unless it is this user's.

use super::helper::{Helper, PATIENCE};
use crate::privileges::ownership::user;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

#[derive(PartialEq)]
pub enum Claim {
    Created,
    /// This user's already, as when another task of the job came first.
    Ours,
    /// A link, a file, or another user's.
    Foreign,
}

/// Creates the folder if its name is free. Its parent must exist.
pub fn claim(folder: &Path) -> io::Result<Claim> {
    match DirBuilder::new().mode(0o775).create(folder) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        created => return created.map(|()| Claim::Created),
    }
    let found = fs::symlink_metadata(folder)?;
    // Some mounts give what we create another owner: NFS does for root.
    let owner_of_new_files = || Some(tempfile::tempfile_in(parent_of(folder)).ok()?.metadata().ok()?.uid());
    let is_ours = found.is_dir() && (found.uid() == user() || Some(found.uid()) == owner_of_new_files());
    Ok(if is_ours { Claim::Ours } else { Claim::Foreign })
}

/// The first of `NAME`, `NAME-2`, … whose claim is acceptable.
pub fn claim_first(name: &str, is_acceptable: impl Fn(Claim) -> bool) -> io::Result<PathBuf> {
    let mut folder = PathBuf::from(name);
    for number in 2.. {
        if is_acceptable(claim(&folder)?) {
            break;
        }
        folder = format!("{name}-{number}").into();
    }
    Ok(folder)
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether creating a file there would come back, with whatever result. Call before any thread is started.
pub fn answers(folder: &Path) -> bool {
    let create = |_: &_| {
        let nearest = folder.ancestors().find(|folder| folder.is_dir());
        drop(tempfile::tempfile_in(nearest.unwrap_or(Path::new("."))));
    };
    // SAFETY: there is no other thread, and the helper uses no descriptor of ours.
    let Ok(mut helper) = (unsafe { Helper::fork(None, create) }) else { return true };
    let _ = helper.socket.set_read_timeout(Some(PATIENCE));
    let has_ended = helper.socket.read_to_end(&mut Vec::new()).is_ok();
    if has_ended {
        helper.reap();
    }
    has_ended
}
