//! What the shim does for Python jobs.

mod marks;

use stepscope_wire::Writer;

/// The Python stack of the calling thread; zero if it has none.
pub(crate) fn call_site(_writer: &mut Writer) -> u32 {
    0
}
