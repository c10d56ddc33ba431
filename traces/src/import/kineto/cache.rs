//! What a string of the file stands for, remembered so that it is decoded once.

use super::json;
use crate::Limit;
use rustc_hash::FxHashMap;

/// Names that hold an object's address never repeat, so a cache starts afresh at this size.
const MAX_BYTES: usize = 16 << 20;
const SHORT_SLOTS: usize = 64;

pub(super) struct Cache<T> {
    known: FxHashMap<Box<[u8]>, T>,
    bytes: usize,
    /// Recent strings that fit in a word, as pids and tids do. A slot holds the latest that hashed to it.
    short: [Option<(u64, T)>; SHORT_SLOTS],
}

impl<T> Default for Cache<T> {
    fn default() -> Self {
        Self { known: FxHashMap::default(), bytes: 0, short: [const { None }; SHORT_SLOTS] }
    }
}

impl<T: Copy> Cache<T> {
    #[inline(always)]
    pub fn get(&mut self, raw: &[u8], make: impl FnOnce(&str) -> Result<T, Limit>) -> Result<T, Limit> {
        if raw.len() >= size_of::<u64>() {
            return self.look_up(raw, make);
        }
        // The leading one tells lengths apart.
        let word = raw.iter().fold(1, |word, &byte| word << 8 | u64::from(byte));
        let slot = (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SHORT_SLOTS.ilog2())) as usize;
        match self.short[slot] {
            Some((held, known)) if held == word => Ok(known),
            _ => self.look_up(raw, make).inspect(|&found| self.short[slot] = Some((word, found))),
        }
    }

    #[inline(never)]
    fn look_up(&mut self, raw: &[u8], make: impl FnOnce(&str) -> Result<T, Limit>) -> Result<T, Limit> {
        if let Some(&known) = self.known.get(raw) {
            return Ok(known);
        }
        let made = make(&json::decode(raw))?;
        if self.bytes > MAX_BYTES {
            *self = Self::default();
        }
        self.bytes += raw.len();
        self.known.insert(raw.into(), made);
        Ok(made)
    }
}
