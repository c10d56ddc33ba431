//! Finds the chunks of a recording's file and loads them, without ever holding much of it.

use super::Refusal;
use super::framing::{self, CHUNK_HEADER_BYTES, LARGEST_CHUNK, MAGIC, MARKER, Place, UNCHECKED_BYTES};
use super::recording_generated::stepscope as schema;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use zstd::zstd_safe::DCtx;

const LEAST_READ: usize = 4 << 10;
const CHECKED_AT_ONCE: u64 = 256 << 10;
/// The most that zstd puts before its data.
const FRAME_HEADER_BYTES: usize = 18;

/// A file as it was when first seen. It is opened anew for each read, since a job may have thousands.
#[derive(Debug)]
pub struct Source {
    path: PathBuf,
    inode: u64,
    length: u64,
    /// What came through a pipe, which cannot be read again.
    copy: Option<File>,
}

impl Source {
    pub fn new(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let mut copy = None;
        if !file.metadata()?.is_file() {
            io::copy(&mut file, copy.insert(tempfile::tempfile()?))?;
        }
        let metadata = copy.as_ref().unwrap_or(&file).metadata()?;
        Ok(Self { path: std::path::absolute(path)?, inode: metadata.ino(), length: metadata.len(), copy })
    }

    pub fn cut_at(self, length: u64) -> Self {
        Self { length: self.length.min(length), ..self }
    }

    pub fn open(&self) -> io::Result<ChunkFile> {
        let file = self.copy.as_ref().map_or_else(|| File::open(&self.path), File::try_clone)?;
        let metadata = file.metadata()?;
        if metadata.ino() != self.inode || metadata.len() < self.length {
            return Err(changed());
        }
        let bytes = Bytes { file, length: self.length, buffer: Vec::new(), buffered: 0..0 };
        Ok(ChunkFile { bytes, decompressor: DCtx::try_create().ok_or(io::ErrorKind::OutOfMemory)? })
    }
}

fn changed() -> io::Error {
    io::Error::other("the file was replaced or changed while it was being read")
}

#[derive(Debug, Clone, Copy)]
pub enum Piece {
    Chunk {
        place: Place,
        /// Zero if it is not to be unpacked.
        unpacked: u32,
    },
    /// This many bytes that are no intact chunk.
    Damage(u64),
}

impl Piece {
    pub fn length(self) -> u64 {
        match self {
            Self::Chunk { place, .. } => place.length(),
            Self::Damage(bytes) => bytes,
        }
    }
}

pub struct ChunkFile {
    bytes: Bytes,
    decompressor: DCtx<'static>,
}

impl ChunkFile {
    pub fn length(&self) -> u64 {
        self.bytes.length
    }

    /// Cuts the file into its chunks.
    pub fn pieces(&mut self) -> Result<Vec<Piece>, Refusal> {
        let header_bytes = framing::file_header().len();
        let start = self.bytes.from(0, header_bytes)?;
        let start = start[..header_bytes.min(start.len())].to_vec();
        let (has_magic, version) = (start.starts_with(MAGIC), framing::word(&start, MAGIC.len()));
        let newer = version.filter(|&version| version > framing::VERSION);
        if version.is_none() && (has_magic || MAGIC.starts_with(&start)) {
            return Ok(Vec::new());
        }
        if let Some(found) = newer.filter(|_| has_magic) {
            return Err(Refusal::Version { found });
        }
        let pieces =
            self.pieces_from(if has_magic && version != Some(0) { header_bytes as u64 } else { 0 })?;
        if !has_magic {
            // Its header is damaged, if anything after it is intact.
            if !pieces.iter().any(|piece| matches!(piece, Piece::Chunk { .. })) {
                return Err(Refusal::NotARecording);
            }
            // A small number there is no noise.
            if let Some(found) = newer.filter(|&found| found <= u8::MAX.into()) {
                return Err(Refusal::Version { found });
            }
        }
        Ok(pieces)
    }

    /// Until some damage is met, a dense chunk is not checked if the next chunk starts where it says that it ends.
    fn pieces_from(&mut self, mut at: u64) -> io::Result<Vec<Piece>> {
        let Self { bytes, .. } = self;
        // A file of false markers would have most of it checksummed again for each.
        let mut patience = 16 * (bytes.length + LARGEST_CHUNK as u64);
        let (mut pieces, mut has_met_damage, length) = (Vec::new(), false, bytes.length);
        while at < length {
            let start = bytes.from(at, CHUNK_HEADER_BYTES + FRAME_HEADER_BYTES)?;
            let claimed = Place::parse(start, at).filter(|it| it.end() <= length && it.length() <= patience);
            if let Some(place) = claimed {
                let unpacked = framing::unpacked_size(&start[CHUNK_HEADER_BYTES..]).unwrap_or(0) as u32;
                let is_trusted = place.content.is_dense()
                    && !has_met_damage
                    && bytes.from(place.end(), MARKER.len())?.starts_with(MARKER);
                if is_trusted || bytes.checksum(place)? == place.checksum {
                    pieces.push(Piece::Chunk { place, unpacked });
                    at = place.end();
                    continue;
                }
                patience -= place.length();
            }
            let next = bytes.next_marker(at + 1)?;
            match pieces.last_mut() {
                Some(Piece::Damage(damaged)) => *damaged += next - at,
                _ => pieces.push(Piece::Damage(next - at)),
            }
            (at, has_met_damage) = (next, true);
        }
        Ok(pieces)
    }

    /// The chunk, unpacked into `payload`. `None` if it is damaged.
    pub fn load<'a>(
        &mut self,
        place: Place,
        payload: &'a mut Vec<u8>,
    ) -> io::Result<Option<schema::Chunk<'a>>> {
        if place.bytes as usize > 2 * LARGEST_CHUNK {
            return Ok(None);
        }
        let length = place.length() as usize;
        let chunk = &self.bytes.from(place.offset, length)?[..length];
        if Place::parse(chunk, place.offset) != Some(place) {
            return Err(changed());
        }
        let compressed = &chunk[CHUNK_HEADER_BYTES..];
        let is_intact = crc32fast::hash(&chunk[UNCHECKED_BYTES..]) == place.checksum;
        let Some(size) = framing::unpacked_size(compressed).filter(|_| is_intact) else { return Ok(None) };
        payload.clear();
        payload.reserve_exact(size);
        let is_unpacked = self.decompressor.decompress(payload, compressed).is_ok_and(|it| it == size);
        Ok(is_unpacked.then(|| framing::verify(payload, place.content)).flatten())
    }
}

/// A file, and the part of it that was read last.
struct Bytes {
    file: File,
    length: u64,
    buffer: Vec<u8>,
    buffered: std::ops::Range<u64>,
}

impl Bytes {
    /// At least `least` bytes, unless the file ends sooner.
    fn from(&mut self, at: u64, least: usize) -> io::Result<&[u8]> {
        if at < self.buffered.start || self.length.min(at + least as u64) > self.buffered.end {
            let count = (self.length - at).min(least.max(LEAST_READ) as u64) as usize;
            self.buffer.resize(count.max(self.buffer.len()), 0);
            self.buffered = 0..0;
            self.file.read_exact_at(&mut self.buffer[..count], at)?;
            self.buffered = at..at + count as u64;
        }
        let std::ops::Range { start, end } = self.buffered;
        Ok(&self.buffer[(at - start) as usize..(end - start) as usize])
    }

    fn checksum(&mut self, place: Place) -> io::Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        for at in (place.offset + UNCHECKED_BYTES as u64..place.end()).step_by(CHECKED_AT_ONCE as usize) {
            let count = CHECKED_AT_ONCE.min(place.end() - at) as usize;
            hasher.update(&self.from(at, count)?[..count]);
        }
        Ok(hasher.finalize())
    }

    /// The file's length if there is none.
    fn next_marker(&mut self, mut at: u64) -> io::Result<u64> {
        while at + MARKER.len() as u64 <= self.length {
            let bytes = self.from(at, MARKER.len())?;
            match memchr::memmem::find(bytes, MARKER) {
                Some(found) => return Ok(at + found as u64),
                None => at += (bytes.len() + 1 - MARKER.len()) as u64,
            }
        }
        Ok(self.length)
    }
}
