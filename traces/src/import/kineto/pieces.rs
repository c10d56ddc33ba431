//! A file's text in pieces of one size, whose events can be scanned before the parser gets to them.
//!
//! A piece starts anywhere, perhaps inside a string, so scanning ahead has to guess where its first event is:
//! at a brace that follows `},`. From there it scans event after event, and notes where each one starts.
//! The parser uses such a note only when it arrives at that very byte and expects an event there, and then
//! its own scan would have found the same. A wrong guess therefore costs time and changes nothing.

use super::fields::Fields;
use super::json::{Scan, Scanner};
use super::shapes::Shapes;
use std::io::{self, ErrorKind, Read};
use std::sync::mpsc::Receiver;

/// Room before a piece's text for the unfinished event of the piece before, which saves copying the rest.
/// It is not a whole number of pages, which would put the text 16 bytes past the start of one. On AMD
/// processors the kernel takes five times as long to copy a file there.
pub(super) const HEADROOM: usize = 18 << 10;
/// A read that meets damage in a gzip stream loses what it had inflated, so none is longer than this.
const READ_BYTES: usize = 64 << 10;
/// After this many wrong guesses or damaged events, the rest of a piece is left to the parser.
const MAX_GUESSES: usize = 8;
/// This bounds the notes' memory. A piece of real events has under 4,000.
const MAX_EVENTS: usize = 4096;

#[derive(Default)]
pub(super) struct Piece {
    /// The headroom, then the text.
    pub bytes: Vec<u8>,
    /// In the order of the text.
    pub events: Vec<Scanned>,
}

#[derive(Default)]
pub(super) struct Scanned {
    /// An index into `Piece::bytes`.
    pub start: usize,
    pub length: usize,
    pub fields: Fields,
}

impl Piece {
    pub fn scan_ahead(&mut self, shapes: &mut Shapes) {
        let mut scanner = Scanner::new(&self.bytes);
        scanner.pass(HEADROOM);
        for _ in 0..MAX_GUESSES {
            if guess_event(&mut scanner).is_ok() {
                let _ = scan_events(&mut scanner, shapes, &mut self.events);
            }
        }
    }
}

fn guess_event(scanner: &mut Scanner) -> Scan<()> {
    loop {
        scanner.skip_to(b'}', b'}')?;
        if scanner.accept(b',')? && scanner.peek()? == b'{' {
            return Ok(());
        }
    }
}

/// Goes on until something other than an event comes.
fn scan_events(scanner: &mut Scanner, shapes: &mut Shapes, events: &mut Vec<Scanned>) -> Scan<()> {
    while events.len() < MAX_EVENTS && scanner.peek()? == b'{' {
        let event = events.push_mut(Scanned { start: scanner.position(), ..Scanned::default() });
        match shapes.scan(scanner.rest(), &mut event.fields) {
            Ok(length) => event.length = length,
            Err(stop) => {
                events.pop();
                return Err(stop);
            }
        }
        scanner.pass(event.length);
        scanner.expect(b',')?;
    }
    Ok(())
}

/// Gives the text, and then what ended it early, if anything did.
pub(super) struct Pieces<R> {
    /// `None` once it has ended.
    text: Option<R>,
    piece_bytes: usize,
    /// Pieces that the parser has done with, to be filled again.
    spent: Receiver<Piece>,
    failure: Option<io::Error>,
}

impl<R: Read> Pieces<R> {
    pub fn new(text: R, piece_bytes: usize, spent: Receiver<Piece>) -> Self {
        Self { text: Some(text), piece_bytes, spent, failure: None }
    }

    fn read(&mut self) -> Option<Piece> {
        let text = self.text.as_mut()?;
        let (mut piece, size) = (self.spent.try_recv().unwrap_or_default(), HEADROOM + self.piece_bytes);
        piece.events.clear();
        if piece.bytes.len() != size {
            piece.bytes = vec![0; size];
        }
        let mut filled = HEADROOM;
        while filled < size {
            match text.read(&mut piece.bytes[filled..size.min(filled + READ_BYTES)]) {
                Ok(bytes @ 1..) => filled += bytes,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                end => {
                    (self.text, self.failure) = (None, end.err());
                    break;
                }
            }
        }
        piece.bytes.truncate(filled);
        (filled > HEADROOM).then_some(piece)
    }
}

impl<R: Read> Iterator for Pieces<R> {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().map(Ok).or_else(|| self.failure.take().map(Err))
    }
}
