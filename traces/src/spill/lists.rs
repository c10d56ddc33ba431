//! Lists that take rows in any order and give them back sorted, in bounded memory.
//!
//! Rows gather in memory. Whenever all the lists together hold too many, each sorts its own and writes them out as a
//! run. Reading merges a list's runs, and opens each only when its first row is due, so a list that was nearly in
//! order has few open at a time. Rows with equal keys keep their order. Lists that stay small never touch the file.

use super::block::Block;
use super::{Cells, Spill};
use crate::Timestamp;
use crate::timeline::lists::Row;
use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter::Peekable;

/// One for each thread, or each device. A list that was never pushed to is empty.
pub(crate) struct Lists<T: Row> {
    spill: Spill,
    lists: Vec<List<T>>,
    /// How many more rows fit in memory.
    room: usize,
    has_spilled: bool,
}

struct List<T: Row> {
    /// Each with the key of its first row.
    runs: Vec<(T::Key, Vec<Block>)>,
    spilled: usize,
    recent: Vec<T>,
}

impl<T: Row + Cells> Default for Lists<T> {
    fn default() -> Self {
        Self::new(&Spill::default())
    }
}

impl<T: Row + Cells> Lists<T> {
    pub fn new(spill: &Spill) -> Self {
        Self { spill: spill.clone(), lists: Vec::new(), room: Self::capacity(spill), has_spilled: false }
    }

    fn capacity(spill: &Spill) -> usize {
        (spill.0.limits.list_bytes / size_of::<T>()).max(1)
    }

    #[inline]
    pub fn push(&mut self, list: usize, row: T) {
        if self.lists.len() <= list {
            self.lists.resize_with(list + 1, || List { runs: Vec::new(), spilled: 0, recent: Vec::new() });
        }
        self.lists[list].recent.push(row);
        self.room -= 1;
        if self.room == 0 {
            self.has_spilled = true;
            self.sort();
        }
    }

    pub fn len(&self, list: usize) -> usize {
        self.lists.get(list).map_or(0, |list| list.spilled + list.recent.len())
    }

    /// Call between pushing and reading. Lists that have spilled before give up all their memory.
    pub fn sort(&mut self) {
        for list in self.lists.iter_mut().filter(|list| !list.recent.is_empty()) {
            list.recent.sort_by_key(T::key);
            if self.has_spilled {
                let rows = std::mem::take(&mut list.recent);
                list.runs.push((rows[0].key(), Block::write_all(&rows, &self.spill).collect()));
                list.spilled += rows.len();
                self.room = Self::capacity(&self.spill);
            }
        }
    }

    pub fn iter(&self, list: usize) -> Merge<'_, T> {
        self.merge([list])
    }

    /// The rows of several lists, as one.
    pub fn merge(&self, lists: impl IntoIterator<Item = usize>) -> Merge<'_, T> {
        let (mut runs, mut waiting) = (Vec::new(), BinaryHeap::new());
        for list in lists.into_iter().filter_map(|list| self.lists.get(list)) {
            let on_disk = list.runs.iter().map(|(key, blocks)| (*key, &[][..], &blocks[..]));
            let in_memory = list.recent.first().map(|first| (first.key(), &list.recent[..], &[][..]));
            for (key, rows, blocks) in on_disk.chain(in_memory) {
                waiting.push(Reverse((key, runs.len())));
                runs.push(Run { rows: Cow::Borrowed(rows), next: 0, blocks });
            }
        }
        Merge { spill: &self.spill, current: (Run::default(), 0), runs, waiting }
    }

    /// Each list in memory, or else each one's blocks.
    pub(super) fn into_sorted(mut self) -> Result<Vec<Vec<T>>, Vec<Vec<Block>>> {
        self.sort();
        let lists = self.lists.into_iter();
        match self.has_spilled {
            false => Ok(lists.map(|list| list.recent).collect()),
            true => Err(lists.map(|list| list.runs.into_iter().flat_map(|(_, run)| run).collect()).collect()),
        }
    }
}

pub(crate) struct Merge<'a, T: Row> {
    spill: &'a Spill,
    /// Taken out of `runs`, with its place there.
    current: (Run<'a, T>, usize),
    runs: Vec<Run<'a, T>>,
    /// The next key of each other run, and its place.
    waiting: BinaryHeap<Reverse<(T::Key, usize)>>,
}

struct Run<'a, T: Row> {
    rows: Cow<'a, [T]>,
    next: usize,
    /// Those not yet read.
    blocks: &'a [Block],
}

impl<T: Row> Default for Run<'_, T> {
    fn default() -> Self {
        Self { rows: Cow::Borrowed(&[]), next: 0, blocks: &[] }
    }
}

impl<T: Row + Cells> Merge<'_, T> {
    /// Reads the current run's next block, or goes on to the run that is due. `None` when all are spent.
    #[cold]
    fn refill(&mut self) -> Option<()> {
        let (run, _) = &mut self.current;
        if let Some(block) = run.blocks.split_off_first() {
            run.next = 0;
            run.rows.to_mut().clear();
            block.read(self.spill, run.rows.to_mut());
        } else {
            let Reverse((_, due)) = self.waiting.pop()?;
            self.current = (std::mem::take(&mut self.runs[due]), due);
        }
        Some(())
    }

    /// Puts the current run back among those that wait.
    fn set_aside(&mut self, key: T::Key) {
        let (run, place) = std::mem::take(&mut self.current);
        self.runs[place] = run;
        self.waiting.push(Reverse((key, place)));
    }
}

impl<T: Row + Cells> Iterator for Merge<'_, T> {
    type Item = T;

    #[inline]
    fn next(&mut self) -> Option<T> {
        loop {
            let (run, place) = &mut self.current;
            match run.rows.get(run.next) {
                None => self.refill()?,
                Some(row) if self.waiting.peek().is_some_and(|due| due.0 < (row.key(), *place)) => {
                    let key = row.key();
                    self.set_aside(key);
                }
                Some(&row) => {
                    run.next += 1;
                    return Some(row);
                }
            }
        }
    }
}

/// Finds the last of some sorted rows that starts at or before each of a series of instants, which never go back.
pub(crate) struct Holding<I: Iterator> {
    later: Peekable<I>,
    last: Option<I::Item>,
}

impl<T: Row, I: Iterator<Item = T>> Holding<I> {
    pub fn new(rows: I) -> Self {
        Self { later: rows.peekable(), last: None }
    }

    #[inline]
    pub fn at(&mut self, at: Timestamp) -> Option<T> {
        while let Some(row) = self.later.next_if(|row| row.time().start <= at) {
            self.last = Some(row);
        }
        self.last
    }
}
