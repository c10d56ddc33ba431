//! Names and unwind tables from the job's binaries, each read once for all processes.

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{Input, Symbolizer};
use framehop::ExplicitModuleSectionInfo;
use object::{Object, ObjectSection, ObjectSegment, ReadCache};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

/// The symbolizer keeps each file open, so it starts afresh after this many.
const MOST_BINARIES: usize = 48;

pub(super) struct Binary {
    pub sections: ExplicitModuleSectionInfo<Rc<[u8]>>,
    /// Each segment's place in the file, and its address as linked.
    segments: Vec<(Range<u64>, u64)>,
}

#[derive(Clone)]
pub(super) struct Function {
    pub name: String,
    /// How far into it the address is.
    pub offset: u64,
}

pub(crate) struct Symbols {
    symbolizer: Symbolizer,
    binaries: FxHashMap<PathBuf, Option<Rc<Binary>>>,
}

impl Symbols {
    pub fn new() -> Self {
        Self {
            symbolizer: Symbolizer::builder().enable_code_info(false).build(),
            binaries: FxHashMap::default(),
        }
    }

    pub(super) fn binary(&mut self, path: &Path) -> Option<Rc<Binary>> {
        if self.binaries.len() >= MOST_BINARIES && !self.binaries.contains_key(path) {
            *self = Self::new();
        }
        self.binaries.entry(path.into()).or_insert_with(|| Binary::read(path).map(Rc::new)).clone()
    }

    /// `None` where no symbol covers the address, as in a stripped binary.
    pub(super) fn function(&self, path: &Path, linked_address: u64) -> Option<Function> {
        let source = Source::Elf(Elf { debug_syms: false, ..Elf::new(path) });
        let found =
            self.symbolizer.symbolize_single(&source, Input::VirtOffset(linked_address)).ok()?.into_sym()?;
        let covered = found.size.is_some_and(|size| found.offset < size);
        covered.then(|| Function { name: found.name.into_owned(), offset: found.offset as u64 })
    }
}

impl Binary {
    fn read(path: &Path) -> Option<Self> {
        // Opening a device, such as a GPU's, is not harmless.
        path.is_file().then_some(())?;
        let cache = ReadCache::new(std::fs::File::open(path).ok()?);
        let file = object::File::parse(&cache).ok()?;
        let place = |name| {
            file.section_by_name(name).map(|section| section.address()..section.address() + section.size())
        };
        let data = |name| file.section_by_name(name)?.data().ok().map(Rc::from);
        let sections = ExplicitModuleSectionInfo {
            text_svma: place(".text"),
            got_svma: place(".got"),
            eh_frame_svma: place(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: place(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..ExplicitModuleSectionInfo::default()
        };
        let segments = file.segments().map(|segment| {
            let (offset, size) = segment.file_range();
            (offset..offset + size, segment.address())
        });
        Some(Self { sections, segments: segments.collect() })
    }

    pub fn linked_address(&self, file_offset: u64) -> Option<u64> {
        let (place, address) = self.segments.iter().find(|(place, _)| place.contains(&file_offset))?;
        Some(address + (file_offset - place.start))
    }
}
