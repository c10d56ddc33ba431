//! Writes a file of the output folder in one step.

use std::fs::Permissions;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use stepscope_process::Reserve;

/// The file appears whole or not at all, even if another task writes it at the same time. It is drafted in
/// `drafts`, as a new file under a random name.
pub fn replace(
    drafts: &Path,
    path: &Path,
    write: &dyn Fn(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o664)).tempfile_in(drafts)?;
    let mut out = BufWriter::with_capacity(
        1 << 16,
        ReserveKeeper(draft.as_file(), Reserve::on_disk_of(draft.as_file())),
    );
    write(&mut out).and_then(|()| out.flush())?;
    drop(out);
    draft.persist(path).map(drop).map_err(|refusal| refusal.error)
}

/// A file that leaves its disk's reserve to others.
struct ReserveKeeper<'a>(&'a std::fs::File, Reserve);

impl Write for ReserveKeeper<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.admit(self.0, bytes.len() as u64)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
