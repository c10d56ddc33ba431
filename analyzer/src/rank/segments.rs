//! A rank's time as a row of segments. A launch-bound job has three for each kernel, so most are kept in one word.

use crate::catalog::owners::{Breakdown, Cause, Label, Owner, Segment, Usage, Wait};
use rustc_hash::FxHashMap;
use stepscope_traces::ordered::SearchHint;
use stepscope_traces::{Interval, Ns, Timestamp};

/// A word holds a segment's length, and in these low bits the number of its usage.
const USAGE_BITS: u32 = 13;
/// No segment is empty, so this word is free to say that the next three are a usage's number and a length.
const WIDE: u32 = 0;
/// Reading can start at the first of so many segments.
const BLOCK: usize = 32;

/// Takes segments in order of time, each starting where the last ends, and joins neighbours that are alike.
pub(crate) trait Sink {
    fn push(&mut self, time: Interval, usage: Usage);

    #[inline]
    fn own(&mut self, time: Interval, owner: Owner) {
        self.push(time, Usage::Owned(owner));
    }

    #[inline]
    fn wait(&mut self, time: Interval, wait: Wait) {
        self.push(time, Usage::Waiting(wait));
    }
}

impl Sink for Vec<Segment> {
    #[inline]
    fn push(&mut self, time: Interval, usage: Usage) {
        match self.last_mut() {
            _ if time.is_empty() => {}
            Some(last) if last.usage == usage => last.time.end = time.end,
            _ => Vec::push(self, Segment { time, usage }),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Segments {
    /// By number: the owners, the causes with nobody to blame, and then the rest as they came.
    usages: Vec<Usage>,
    numbers: FxHashMap<Wait, u32>,
    words: Vec<u32>,
    /// When each block starts, and where in `words`.
    blocks: Vec<(Timestamp, usize)>,
    hint: SearchHint,
    written: usize,
    /// It may still grow, so it is not in `words`. Empty before the first.
    last: (Interval, u32),
}

impl Default for Segments {
    fn default() -> Self {
        let blameless = Cause::ALL.iter().map(|&cause| Usage::Waiting(Wait::new(cause, None)));
        Self {
            usages: Owner::ALL.iter().copied().map(Usage::Owned).chain(blameless).collect(),
            numbers: FxHashMap::default(),
            words: Vec::new(),
            blocks: Vec::new(),
            hint: SearchHint::default(),
            written: 0,
            last: Default::default(),
        }
    }
}

impl Sink for Segments {
    #[inline(always)]
    fn push(&mut self, time: Interval, usage: Usage) {
        if time.is_empty() {
            return;
        }
        let number = match usage {
            Usage::Owned(owner) => owner.index() as u32,
            Usage::Waiting(wait) if wait == Wait::new(wait.cause, None) => {
                (Owner::ALL.len() + wait.cause.index()) as u32
            }
            Usage::Waiting(wait) => self.numbers.get(&wait).copied().unwrap_or_else(|| self.add_usage(wait)),
        };
        self.append(time, number);
    }
}

impl Segments {
    #[cold]
    fn add_usage(&mut self, wait: Wait) -> u32 {
        let number = self.usages.len() as u32;
        self.usages.push(Usage::Waiting(wait));
        self.numbers.insert(wait, number);
        number
    }

    #[inline]
    fn append(&mut self, time: Interval, number: u32) {
        let (last, its_number) = self.last;
        if !last.is_empty() {
            debug_assert_eq!(last.end, time.start);
            if its_number == number {
                self.last.0.end = time.end;
                return;
            }
            self.write(last, its_number);
        }
        self.last = (time, number);
    }

    #[inline]
    fn write(&mut self, time: Interval, number: u32) {
        if self.written.is_multiple_of(BLOCK) {
            self.blocks.push((time.start, self.words.len()));
        }
        self.written += 1;
        let length = time.len();
        if length < 1 << (u32::BITS - USAGE_BITS) && number < 1 << USAGE_BITS {
            self.words.push((length as u32) << USAGE_BITS | number);
        } else {
            self.words.extend([WIDE, number, length as u32, (length >> 32) as u32]);
        }
    }

    /// The segments that meet `time`, clipped to it, each with the number of its usage.
    #[inline]
    fn numbered(&self, time: Interval) -> impl Iterator<Item = (Interval, usize)> {
        let block = self.hint.search(&self.blocks, |&(start, _)| start <= time.start).saturating_sub(1);
        let (mut now, first) = self.blocks.get(block).copied().unwrap_or((self.last.0.start, 0));
        let mut words = &self.words[first..];
        let all = std::iter::from_fn(move || {
            let (length, number);
            (length, number, words) = match *words {
                [WIDE, number, low, high, ref rest @ ..] => {
                    (Ns::from(high) << 32 | Ns::from(low), number, rest)
                }
                [word, ref rest @ ..] => (Ns::from(word >> USAGE_BITS), word % (1 << USAGE_BITS), rest),
                [] if now < self.last.0.end => (self.last.0.len(), self.last.1, words),
                [] => return None,
            };
            now += length;
            Some((Interval { start: now - length, end: now }, number as usize))
        });
        all.skip_while(move |(segment, _)| segment.end <= time.start)
            .map_while(move |(segment, number)| Some((segment.intersection(time)?, number)))
    }

    /// The segments that meet `time`, clipped to it.
    #[inline]
    pub fn within(&self, time: Interval) -> impl Iterator<Item = Segment> {
        self.numbered(time).map(|(time, number)| Segment { time, usage: self.usages[number] })
    }

    /// When the device waits for a reason that `wanted` accepts. No two of the times touch.
    pub fn waits(&self, wanted: impl Fn(&Wait) -> bool) -> impl Iterator<Item = Interval> {
        let is_wanted = |usage: &Usage| matches!(usage, Usage::Waiting(wait) if wanted(wait));
        let is_wanted: Vec<bool> = self.usages.iter().map(is_wanted).collect();
        let searched = if is_wanted.contains(&true) {
            Interval::new(Timestamp::MIN, Timestamp::MAX)
        } else {
            Interval::default()
        };
        let mut all = self.numbered(searched);
        std::iter::from_fn(move || {
            let (first, _) = all.find(|&(_, number)| is_wanted[number])?;
            let following = all.by_ref().take_while(|&(_, number)| is_wanted[number]);
            Some(following.fold(first, |joined, (time, _)| joined.hull(time)))
        })
    }

    pub fn breakdown(&self, time: Interval) -> Breakdown {
        let mut sum = Breakdown::default();
        for (time, number) in self.numbered(time) {
            match &self.usages[number] {
                &Usage::Owned(owner) => sum.owners.add(owner, time.len()),
                Usage::Waiting(wait) => {
                    sum.waiting.add(wait.cause, time.len());
                    if let Some(loader) = wait.loader {
                        sum.dataloader.add(loader, time.len());
                    }
                }
            }
        }
        sum.owners.add(Owner::Waiting, sum.waiting.total());
        sum
    }
}
