//! Decodes a recording's chunks, and reads on past those that are damaged.

use super::assemble::Assembler;
use super::blocks::Block;
use super::definitions::Definitions;
use super::expansion;
use super::framing::{self, Content, Piece, ReadError};
use super::recording_generated::stepscope as schema;
use crate::Timeline;
use crate::{Interval, Limit, Origin};
use std::sync::mpsc::sync_channel;

/// A smaller file is read before a second thread would pay.
const BYTES_FOR_A_THREAD: usize = 256 << 10;
const BLOCKS_AHEAD: usize = 16;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("{0}, which is beyond any real recording")]
    Limit(Limit),
}

/// Reads all that is intact of a recording that keeps to every [`Limit`]. `progress` is given further bytes consumed.
pub fn read(file: &[u8], progress: &dyn Fn(u64)) -> Result<Timeline, Refusal> {
    let pieces = framing::split(file)?;
    expansion::check(&pieces, file.len() as u64).map_err(Refusal::Limit)?;
    let assembler = take_in(pieces, file.len(), progress);
    Limit::check_devices(&assembler.timeline).map_err(Refusal::Limit)?;
    Ok(assembler.finish())
}

fn take_in(mut pieces: Vec<Piece>, bytes: usize, progress: &dyn Fn(u64)) -> Assembler {
    let mut timeline = Timeline::default();
    let mut definitions = Definitions::default();
    for piece in &mut pieces {
        let Piece::Chunk(Content::Definitions, compressed) = *piece else { continue };
        let intact = with_chunk(compressed, |chunk| {
            read_origin(chunk, &mut timeline.origin);
            for text in chunk.texts().unwrap_or_default() {
                definitions.add_text(text.id(), timeline.names.intern(text.text().unwrap_or_default()));
            }
            Block::unpack(chunk, |block| block.for_each_event(|event| definitions.add_frame(event)));
        });
        if !intact {
            *piece = Piece::Damage(compressed.len());
        }
    }
    definitions.resolve_stacks(&mut timeline);

    let mut origin = std::mem::take(&mut timeline.origin);
    let mut assembler = Assembler::new(timeline, definitions);
    let mut take = |unpacked| match unpacked {
        Unpacked::Events(block) => assembler.take_block(&block),
        Unpacked::Damage(bytes) => assembler.damage(bytes),
        Unpacked::Progress(bytes) => progress(bytes as u64),
    };
    if bytes < BYTES_FOR_A_THREAD || unpack_on_a_thread(&pieces, &mut origin, &mut take).is_err() {
        unpack(&pieces, &mut origin, take);
    }
    assembler.timeline.origin = origin;
    assembler
}

enum Unpacked {
    Events(Block),
    Damage(usize),
    Progress(usize),
}

fn unpack(pieces: &[Piece], origin: &mut Origin, mut take: impl FnMut(Unpacked)) {
    for piece in pieces {
        match *piece {
            Piece::Chunk(Content::Definitions, compressed) => take(Unpacked::Progress(compressed.len())),
            Piece::Chunk(Content::Events, compressed) => {
                let intact = with_chunk(compressed, |chunk| {
                    read_origin(chunk, origin);
                    Block::unpack(chunk, |block| take(Unpacked::Events(block)));
                });
                if !intact {
                    take(Unpacked::Damage(compressed.len()));
                }
                take(Unpacked::Progress(compressed.len()));
            }
            Piece::Damage(bytes) => take(Unpacked::Damage(bytes)),
        }
    }
}

/// `take` runs on this thread. It fails, having done nothing, if no other can be started.
fn unpack_on_a_thread(
    pieces: &[Piece],
    origin: &mut Origin,
    take: impl FnMut(Unpacked),
) -> std::io::Result<()> {
    let (sender, receiver) = sync_channel(BLOCKS_AHEAD);
    std::thread::scope(|scope| {
        let work = move || unpack(pieces, origin, |unpacked| drop(sender.send(unpacked)));
        std::thread::Builder::new().name("unpack".into()).spawn_scoped(scope, work)?;
        receiver.into_iter().for_each(take);
        Ok(())
    })
}

/// Says whether the chunk could be read.
fn with_chunk(compressed: &[u8], take: impl FnOnce(schema::Chunk)) -> bool {
    framing::decompress(compressed).is_some_and(|payload| framing::verify(&payload).map(take).is_some())
}

fn read_origin(chunk: schema::Chunk, origin: &mut Origin) {
    origin.simulated |= chunk.simulated();
    let Some(job) = chunk.job() else { return };
    let start = job.start().clamp(0, Interval::LIMIT);
    origin.recorded = Interval::new(start, start);
    origin.epoch_offset = Some(job.epoch_offset().clamp(-Interval::LIMIT, Interval::LIMIT));
    origin.host = job.host().map(Into::into);
    origin.command = job.command().unwrap_or_default().iter().map(Into::into).collect();
    origin.job_type = job.job_type().map(Into::into);
    origin.step_on = job.step_on().map(Into::into);
    origin.cpus = Some(job.cpus()).filter(|&cpus| cpus > 0);
}
