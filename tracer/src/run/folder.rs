//! Makes the folders and drafts whose names stepscope chooses.
//!
//! In a shared place such as `/tmp`, another user could make one of those names first, as a link to a file of
//! ours or as a folder that they can change. So nothing that is already there is used unless it is this user's.

use crate::helper::{Helper, PATIENCE};
use crate::ownership::user;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use stepscope_process::Reserve;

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

/// The file appears whole or not at all, even if another task writes it at the same time. It is drafted in
/// `drafts`, as a new file under a random name.
pub fn replace(
    drafts: &Path,
    path: &Path,
    write: &dyn Fn(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o664)).tempfile_in(drafts)?;
    let mut out =
        BufWriter::with_capacity(1 << 16, Sparing(draft.as_file(), Reserve::on_disk_of(draft.as_file())));
    write(&mut out).and_then(|()| out.flush())?;
    drop(out);
    draft.persist(path).map(drop).map_err(|refusal| refusal.error)
}

/// A file that leaves its disk's reserve to others.
struct Sparing<'a>(&'a std::fs::File, Reserve);

impl Write for Sparing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.admit(self.0, bytes.len() as u64)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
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
