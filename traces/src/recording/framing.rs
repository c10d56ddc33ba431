//! The file around the chunks: a versioned header, and a marker, size and checksum before each chunk.

use super::ReadError;
use std::io;

const MAGIC: &[u8; 12] = b"STEPSCOPE\r\n\0";
pub const VERSION: u32 = 1;

/// Lets a reader find the next chunk after a damaged one.
const MARKER: &[u8; 4] = b"\xf5CH\x9e";
const CHUNK_HEADER_BYTES: usize = 16;

/// Writers stay below a tenth of this.
const LARGEST_CHUNK: usize = 128 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Content {
    /// Strings and stacks. They have chunks of their own so that a reader can take them first.
    Definitions = 0,
    Events = 1,
}

pub fn file_header() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// Whether a file that starts with these bytes is a recording.
pub fn is_recording(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

pub fn frame(content: Content, payload: &[u8]) -> io::Result<Vec<u8>> {
    let compressed = zstd::bulk::compress(payload, 1)?;
    let (size, content) = ((compressed.len() as u32).to_le_bytes(), (content as u32).to_le_bytes());
    let mut chunk = [MARKER, &[0; 4], &size, &content, &compressed[..]].concat();
    let checksum = crc32fast::hash(&chunk[8..]);
    chunk[4..8].copy_from_slice(&checksum.to_le_bytes());
    Ok(chunk)
}

#[derive(Debug, Clone, Copy)]
pub enum Piece<'a> {
    Chunk(Content, &'a [u8]),
    /// This many bytes that are no intact chunk.
    Damage(usize),
}

/// Cuts a file into its chunks, still compressed.
pub fn split(file: &[u8]) -> Result<Vec<Piece<'_>>, ReadError> {
    let Some((version, mut rest)) = file.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk) else {
        let cut_inside_the_header = file_header().starts_with(file);
        return if cut_inside_the_header { Ok(Vec::new()) } else { Err(ReadError::NotARecording) };
    };
    match u32::from_le_bytes(*version) {
        VERSION => {}
        found => return Err(ReadError::Version { found }),
    }
    let mut pieces = Vec::new();
    while !rest.is_empty() {
        let (piece, length) = intact_chunk(rest).unwrap_or_else(|| {
            let length = memchr::memmem::find(&rest[1..], MARKER).map_or(rest.len(), |at| at + 1);
            (Piece::Damage(length), length)
        });
        pieces.push(piece);
        rest = &rest[length..];
    }
    Ok(pieces)
}

fn intact_chunk(bytes: &[u8]) -> Option<(Piece<'_>, usize)> {
    let word = |at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let content = [Content::Definitions, Content::Events].get(word(12)? as usize).copied()?;
    let chunk = bytes.get(..CHUNK_HEADER_BYTES + word(8)? as usize)?;
    let intact = chunk.starts_with(MARKER) && crc32fast::hash(&chunk[8..]) == word(4)?;
    intact.then(|| (Piece::Chunk(content, &chunk[CHUNK_HEADER_BYTES..]), chunk.len()))
}

pub fn decompress(compressed: &[u8]) -> Option<Vec<u8>> {
    let size = usize::try_from(zstd::zstd_safe::get_frame_content_size(compressed).ok()??).ok()?;
    (size <= LARGEST_CHUNK).then(|| zstd::bulk::decompress(compressed, size).ok())?
}
