//! A scanner for JSON as Kineto writes it, which strict parsers refuse: raw control bytes, broken UTF-8
//! and stray backslashes in strings, and `inf`, `nan` or nothing at all for a value.

use crate::Limit;
use std::borrow::Cow;
use std::ops::Range;
use wide::u8x16;

/// Why scanning stopped.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stop {
    /// The text ended; more may follow.
    Short,
    Broken,
    TooDeep,
}

pub(super) type Scan<T> = Result<T, Stop>;

#[derive(Clone)]
pub(super) struct Scanner<'a> {
    text: &'a [u8],
    at: usize,
    depth: u32,
}

impl<'a> Scanner<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self::at_depth(text, 0)
    }

    /// For text that lies inside `depth` objects or arrays.
    pub fn at_depth(text: &'a [u8], depth: u32) -> Self {
        Self { text, at: 0, depth }
    }

    pub fn position(&self) -> usize {
        self.at
    }

    #[inline(always)]
    pub fn rest(&self) -> &'a [u8] {
        &self.text[self.at..]
    }

    /// The next `N` bytes, if there are as many.
    #[inline(always)]
    pub fn ahead<const N: usize>(&self) -> Option<&'a [u8; N]> {
        self.text.get(self.at..)?.first_chunk()
    }

    #[inline(always)]
    pub fn pass(&mut self, bytes: usize) {
        self.at += bytes;
    }

    /// The next byte that is not white space.
    #[inline(always)]
    pub fn peek(&mut self) -> Scan<u8> {
        loop {
            let byte = *self.text.get(self.at).ok_or(Stop::Short)?;
            if byte > b' ' || !byte.is_ascii_whitespace() {
                return Ok(byte);
            }
            self.at += 1;
        }
    }

    /// Passes `byte` if it comes next.
    #[inline(always)]
    pub fn accept(&mut self, byte: u8) -> Scan<bool> {
        let found = self.peek()? == byte;
        self.at += usize::from(found);
        Ok(found)
    }

    #[inline(always)]
    pub fn expect(&mut self, byte: u8) -> Scan<()> {
        if self.accept(byte)? { Ok(()) } else { Err(Stop::Broken) }
    }

    /// Passes the next of two bytes, in a string or not. Returns the text before it, and the byte.
    pub fn skip_to(&mut self, one: u8, other: u8) -> Scan<(&'a [u8], u8)> {
        let rest = self.rest();
        let index = memchr::memchr2(one, other, rest).ok_or(Stop::Short)?;
        self.at += index + 1;
        Ok((&rest[..index], rest[index]))
    }

    /// The next 16 bytes, with zeros after the end of the text.
    #[inline(always)]
    fn block(&self) -> Scan<u8x16> {
        Ok(match self.ahead::<16>() {
            Some(&block) => block.into(),
            None => padded(self.text, self.at).ok_or(Stop::Short)?,
        })
    }

    /// Stops at the first byte that `marks` sets. Keys and numbers are too short for `memchr` to pay.
    #[inline(always)]
    fn find(&mut self, marks: impl Fn(u8x16) -> u8x16) -> Scan<u8> {
        loop {
            let marked = marks(self.block()?).to_bitmask();
            if marked != 0 {
                self.at += marked.trailing_zeros() as usize;
                return self.text.get(self.at).copied().ok_or(Stop::Short);
            }
            self.at += 16;
        }
    }

    /// Passes the rest of a string. Returns where its bytes are, between the quotes.
    #[inline(always)]
    fn string(&mut self) -> Scan<Range<usize>> {
        let start = self.at;
        while self.find(|block| any_of(block, b"\"\\"))? != b'"' {
            self.at += 2;
        }
        self.at += 1;
        Ok(start..self.at - 1)
    }

    /// A member's key and its colon.
    #[inline(always)]
    pub fn key(&mut self) -> Scan<&'a [u8]> {
        self.expect(b'"')?;
        let key = self.string()?;
        self.expect(b':')?;
        Ok(&self.text[key])
    }

    /// Passes the object that starts here without checking its members, if its end is plain to see: it is
    /// short, and has no escape and no other brace.
    #[inline(always)]
    pub fn pass_flat_object(&mut self) -> Scan<bool> {
        let (mut inside, mut quotes) = (Self { at: self.at + 1, ..*self }, 0);
        for _ in 0..64 {
            let block = inside.block()?;
            let (stops, in_block) = (any_of(block, b"{}\\").to_bitmask(), any_of(block, b"\"").to_bitmask());
            if stops != 0 {
                let end = inside.at + stops.trailing_zeros() as usize;
                quotes ^= in_block & (stops - 1) & !stops;
                let is_whole = self.text[end] == b'}' && quotes.count_ones().is_multiple_of(2);
                if is_whole {
                    self.at = end + 1;
                }
                return Ok(is_whole);
            }
            // Only the parity counts.
            quotes ^= in_block;
            inside.at += 16;
        }
        Ok(false)
    }

    /// Any value: a string without its quotes, and anything else as it is written.
    #[inline]
    pub fn value(&mut self) -> Scan<&'a [u8]> {
        Ok(&self.text[self.value_range()?])
    }

    /// Passes a value, and returns where `value` finds it.
    #[inline(always)]
    pub fn value_range(&mut self) -> Scan<Range<usize>> {
        let first = self.peek()?;
        let start = self.at;
        if first == b'"' {
            self.at += 1;
            return self.string();
        }
        if matches!(first, b'{' | b'[') {
            self.at = self.clone().end_of_container(first)?;
        } else {
            self.find(ends_of_scalars)?;
        }
        Ok(start..self.at)
    }

    /// It takes a copy, so that the caller's scanner can stay in registers.
    #[inline(never)]
    fn end_of_container(mut self, opener: u8) -> Scan<usize> {
        if opener == b'{' {
            self.object(|scanner, _| scanner.value_range().map(drop))?;
        } else {
            self.array(|scanner| scanner.value_range().map(drop))?;
        }
        Ok(self.at)
    }

    /// Calls `member` with each key, and it must scan the value.
    #[inline(always)]
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &'a [u8]) -> Scan<()>) -> Scan<()> {
        self.list(b'{', b'}', |scanner| {
            let key = scanner.key()?;
            member(scanner, key)
        })
    }

    #[inline(always)]
    pub fn array(&mut self, element: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        self.list(b'[', b']', element)
    }

    #[inline(always)]
    fn list(&mut self, opener: u8, closer: u8, mut item: impl FnMut(&mut Self) -> Scan<()>) -> Scan<()> {
        self.expect(opener)?;
        if self.depth == Limit::NESTING_LEVELS {
            return Err(Stop::TooDeep);
        }
        self.depth += 1;
        while !self.accept(closer)? {
            item(self)?;
            if !self.accept(b',')? {
                self.expect(closer)?;
                break;
            }
        }
        self.depth -= 1;
        Ok(())
    }
}

#[cold]
fn padded(text: &[u8], at: usize) -> Option<u8x16> {
    let (mut block, end) = ([0; 16], text.get(at..).filter(|end| !end.is_empty())?);
    block[..end.len()].copy_from_slice(end);
    Some(block.into())
}

#[inline(always)]
fn any_of<const N: usize>(block: u8x16, wanted: &[u8; N]) -> u8x16 {
    wanted.iter().fold(u8x16::splat(0), |marks, &byte| marks | block.simd_eq(u8x16::splat(byte)))
}

#[inline(always)]
fn ends_of_scalars(block: u8x16) -> u8x16 {
    let space = u8x16::splat(b' ');
    // A bracket differs from its brace in the bit of the space.
    block.min(space).simd_eq(block) | any_of(block, b",:\"") | any_of(block | space, b"{}")
}

/// The elements of an array that has been scanned; none of anything else, or of one that is too long for
/// a list of GPUs, of dimensions or of arguments.
pub(super) fn elements(array: &[u8]) -> Vec<&[u8]> {
    let mut found = Vec::new();
    let scanned = Scanner::new(array).array(|scanner| {
        found.push(scanner.value()?);
        if found.len() > Limit::DEVICES { Err(Stop::Broken) } else { Ok(()) }
    });
    scanned.map_or_else(|_| Vec::new(), |()| found)
}

/// A member of an object that has been scanned.
pub(super) fn member<'a>(object: &'a [u8], wanted: &str) -> Option<&'a [u8]> {
    let mut found = None;
    let scanned = Scanner::new(object).object(|scanner, key| {
        let value = scanner.value()?;
        found = found.or((key == wanted.as_bytes()).then_some(value));
        Ok(())
    });
    scanned.ok().and(found)
}

/// A string's text. What is not UTF-8 becomes U+FFFD, and a backslash that escapes nothing stays.
pub(super) fn decode(raw: &[u8]) -> Cow<'_, str> {
    let text = String::from_utf8_lossy(raw);
    if !text.contains('\\') {
        return text;
    }
    let mut decoded = String::with_capacity(text.len());
    let mut rest = &*text;
    while let Some((plain, escape)) = rest.split_once('\\') {
        decoded.push_str(plain);
        let (character, length) = unescape(escape).unwrap_or(('\\', 0));
        decoded.push(character);
        rest = &escape[length..];
    }
    (decoded + rest).into()
}

/// The character that `escape` starts with, after a backslash, and how many bytes spell it.
fn unescape(escape: &str) -> Option<(char, usize)> {
    let unit = |at: usize| u16::from_str_radix(escape.get(at..at + 4)?, 16).ok();
    let simple = match escape.bytes().next()? {
        b'u' => {
            let low = escape.get(5..7).filter(|&next| next == "\\u").and_then(|_| unit(7));
            let character = char::decode_utf16([unit(1)?].into_iter().chain(low)).next()?;
            let character = character.unwrap_or(char::REPLACEMENT_CHARACTER);
            return Some((character, 6 * character.len_utf16() - 1));
        }
        b'n' => '\n',
        b't' => '\t',
        b'r' => '\r',
        b'b' => '\u{8}',
        b'f' => '\u{c}',
        same @ (b'"' | b'\\' | b'/') => same.into(),
        _ => return None,
    };
    Some((simple, 1))
}
