//! Makes the file of a new recording.

use super::framing::file_header;
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

/// Like [`File::create_new`], but the file has its header from the moment that it has its name, so it opens
/// whenever its maker is killed. A [`super::Writer`] writes the same header over it.
pub fn create_new(path: &Path) -> io::Result<File> {
    let with_header = || {
        let mut builder = tempfile::Builder::new();
        let file = builder.permissions(Permissions::from_mode(0o664)).tempfile_in(path.parent()?).ok()?;
        file.as_file().write_all_at(&file_header(), 0).ok()?;
        file.persist_noclobber(path).ok()
    };
    // A full disk, or one that cannot rename like that, must not keep the job from running.
    with_header().map_or_else(|| File::create_new(path), Ok)
}
