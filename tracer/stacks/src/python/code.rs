//! Names the place that a frame is at, from its code object.

use super::fields::{BYTES_DATA, Fields, TEXT_FLAGS, TYPE_NAME};
use super::snapshot::Snapshot;
use crate::stacks::Frame;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use stepscope_cpython::{OBJECT_SIZE, OBJECT_TYPE};
use stepscope_traces::FrameKind;

const LONGEST_NAME: usize = 4096;
const LONGEST_TABLE: usize = 1 << 20;
const MOST_KEPT: usize = 4096;
/// The files of the code that the interpreter puts between the job's frames.
const INTERNAL: [&str; 3] = ["", "<shim>", "__init__"];

struct Code {
    function: String,
    file: String,
    first_line: i32,
    line_table: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Codes {
    code_type: Option<usize>,
    none_type: Option<usize>,
    /// By its address and those of its parts, since another may take the place of one that is freed.
    known: FxHashMap<[usize; 4], Rc<Code>>,
}

impl Codes {
    /// `None` if it is no code, and `Some(None)` for a frame of the interpreter's own.
    pub fn frame(
        &mut self,
        memory: &mut Snapshot,
        fields: &Fields,
        code: usize,
        offset: i64,
    ) -> Option<Option<Frame>> {
        let kind = memory.word(code, OBJECT_TYPE)?;
        if !is_type(memory, &mut self.code_type, kind, b"code\0") {
            return is_type(memory, &mut self.none_type, kind, b"NoneType\0").then_some(None);
        }
        let code = self.code(memory, fields, code)?;
        Some((!INTERNAL.contains(&&*code.file)).then(|| Frame {
            kind: FrameKind::Python,
            function: code.function.clone(),
            file: code.file.clone(),
            line: fields.line_format.line_at(&code.line_table, code.first_line, offset).unwrap_or(0),
        }))
    }

    fn code(&mut self, memory: &mut Snapshot, fields: &Fields, address: usize) -> Option<Rc<Code>> {
        let [function, file, table] =
            [fields.function, fields.file, fields.line_table].map(|at| memory.word(address, at));
        let key @ [_, function, file, table] = [address, function?, file?, table?];
        if let Some(code) = self.known.get(&key) {
            return Some(code.clone());
        }
        let length = memory.word(table, OBJECT_SIZE).filter(|&length| length <= LONGEST_TABLE)?;
        let code = Rc::new(Code {
            function: text(memory, fields, function)?,
            file: text(memory, fields, file)?,
            first_line: memory.int(address, fields.first_line)?,
            line_table: memory.bytes(table, BYTES_DATA, length)?,
        });
        if self.known.len() >= MOST_KEPT {
            self.known.clear();
        }
        if !is_fleeting(&code.function, &code.file) {
            self.known.insert(key, code.clone());
        }
        Some(code)
    }
}

/// A module's body and generated code may be freed, and other code made with every part in the same place.
pub(super) fn is_fleeting(function: &str, file: &str) -> bool {
    function == "<module>" || !(file.starts_with('/') || file.starts_with("<frozen "))
}

fn is_type(memory: &mut Snapshot, known: &mut Option<usize>, kind: usize, name: &[u8]) -> bool {
    let mut has_the_name =
        || Some(memory.word(kind, TYPE_NAME).and_then(|at| memory.bytes(at, 0, name.len()))? == name);
    if known.is_none() && has_the_name() == Some(true) {
        *known = Some(kind);
    }
    *known == Some(kind)
}

fn text(memory: &mut Snapshot, fields: &Fields, address: usize) -> Option<String> {
    let length = memory.word(address, OBJECT_SIZE).filter(|&length| length <= LONGEST_NAME)?;
    let flags = memory.int(address, TEXT_FLAGS)?;
    let (width, is_compact, is_ascii) = (flags as usize >> 2 & 7, flags & 32 != 0, flags & 64 != 0);
    if !is_compact || !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let bytes = memory.bytes(address, fields.characters[usize::from(!is_ascii)], length * width)?;
    let number = |unit: &[u8]| unit.iter().rev().fold(0, |number, &byte| number << 8 | u32::from(byte));
    Some(
        bytes
            .chunks(width)
            .map(|unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER))
            .collect(),
    )
}
