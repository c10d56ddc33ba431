//! What a reader outside the process needs beside the [`Layout`] of frames: more offsets, in bytes.

use super::lines::LineFormat;
use stepscope_cpython::Layout;

pub(super) const NEXT_THREAD: usize = 8;
pub(super) const TYPE_NAME: usize = 24;
pub(super) const BYTES_DATA: usize = 32;
pub(super) const TEXT_FLAGS: usize = 32;
/// In the GIL.
pub(super) const LAST_HOLDER: usize = 8;
pub(super) const IS_LOCKED: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Fields {
    pub layout: Layout,
    /// In the interpreter.
    pub first_thread: usize,
    /// In a thread's state.
    pub native_id: Option<usize>,
    /// Whether py-spy finds the GIL itself, and not a pointer to its holder.
    pub finds_gil: bool,
    /// In a code object.
    pub file: usize,
    pub function: usize,
    pub first_line: usize,
    pub line_table: usize,
    pub instructions: usize,
    pub line_format: LineFormat,
    /// Where the characters start in a text that is ASCII, and in any other.
    pub characters: [usize; 2],
}

impl Fields {
    pub fn of(major: u64, minor: u64) -> Option<Self> {
        let layout = Layout::of(&format!("{major}.{minor}"))?;
        let v9 = Self {
            layout,
            first_thread: 8,
            native_id: None,
            finds_gil: false,
            file: 104,
            function: 112,
            first_line: 40,
            line_table: 120,
            instructions: 0,
            line_format: LineFormat::Starts,
            characters: [48, 72],
        };
        let v11 = Self {
            first_thread: 16,
            native_id: Some(layout.thread_id + 8),
            file: 112,
            function: 128,
            first_line: 72,
            line_table: 136,
            instructions: 184,
            line_format: LineFormat::Locations,
            ..v9
        };
        let v12 = Self {
            first_thread: 72,
            finds_gil: true,
            first_line: 68,
            instructions: 192,
            characters: [40, 56],
            ..v11
        };
        Some(match minor {
            9 => v9,
            10 => Self { line_format: LineFormat::Runs, ..v9 },
            11 => v11,
            12 => v12,
            13 => Self { first_thread: 7344, instructions: 200, ..v12 },
            14 => Self { first_thread: 7344, instructions: 208, ..v12 },
            _ => return None,
        })
    }
}
