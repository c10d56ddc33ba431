//! A finished timeline whose lists of events are in the temporary file.

use super::block::Block;
use super::{Cells, Lists, Spill};
use crate::timeline::lists::{Listed, Row, each_list};
use crate::timeline::window;
use crate::trace::{Body, SpanFilter};
use crate::{Call, DeviceOp, Interval, Span, Timeline, Timestamp, Trace};
use rustc_hash::FxHashMap;
use std::any::TypeId;
use std::io;

#[derive(Debug)]
pub(crate) struct Stored {
    spill: Spill,
    /// For each type of event, the blocks of each thread or device. They are in runs, each of which is sorted.
    blocks: FxHashMap<TypeId, Vec<Vec<Block>>>,
}

impl Stored {
    pub fn new(spill: &Spill) -> Self {
        Self { spill: spill.clone(), blocks: FxHashMap::default() }
    }

    /// Takes the lists if they have spilled, and otherwise gives them to the timeline.
    pub fn take<T: Listed + Cells>(&mut self, lists: Lists<T>, timeline: &mut Timeline) {
        match lists.into_sorted() {
            Ok(lists) => T::lists_mut(timeline).zip(lists).for_each(|(own, list)| *own = list),
            Err(blocks) => _ = self.blocks.insert(TypeId::of::<T>(), blocks),
        }
    }

    /// The trace is whole if nothing has spilled and there is room for it. Otherwise the rest follows to the file.
    pub fn finish(mut self, timeline: Timeline) -> Trace {
        let trace = Trace::from(timeline);
        if self.blocks.is_empty() && self.spill.lets_stay(trace.events()) {
            return trace;
        }
        let mut timeline = trace.timeline;
        self.move_out::<Call>(&mut timeline);
        each_list!(T => self.move_out::<T>(&mut timeline));
        Trace::with_body(timeline, self)
    }

    fn move_out<T: Listed + Cells>(&mut self, timeline: &mut Timeline) {
        let write = |list: &mut Vec<T>| Block::write_all(&std::mem::take(list), &self.spill).collect();
        self.blocks.entry(TypeId::of::<T>()).or_insert_with(|| T::lists_mut(timeline).map(write).collect());
    }

    fn blocks_of<T: Listed>(&self, owner: usize) -> &[Block] {
        self.blocks.get(&TypeId::of::<T>()).and_then(|lists| lists.get(owner)).map_or(&[], Vec::as_slice)
    }

    fn gather<T: Listed + Cells>(&self, timeline: &mut Timeline, time: Interval, keep: impl Fn(&T) -> bool) {
        for (owner, list) in T::lists_mut(timeline).enumerate() {
            let blocks = self.blocks_of::<T>(owner);
            // Changes are made in order, so the one that holds at the start is in the last block to begin before it.
            let holding =
                T::IS_CHANGE.then(|| blocks.iter().rposition(|it| it.starts.start < time.start)).flatten();
            let mut rows = Vec::new();
            for (_, block) in
                blocks.iter().enumerate().filter(|&(at, it)| meets(it, time) || Some(at) == holding)
            {
                block.read(&self.spill, &mut rows);
                list.extend(rows.drain(..).filter(|row| window::is_wanted(row, time) && keep(row)));
            }
            list.sort_by_key(Row::key);
        }
    }
}

fn meets(block: &Block, time: Interval) -> bool {
    time.meets(Interval::new(block.starts.start, block.last_end))
}

impl Body for Stored {
    fn blocks(&self) -> Vec<(Interval, u64)> {
        self.blocks.values().flatten().flatten().map(|block| (block.starts, block.rows.into())).collect()
    }

    fn has_ops(&self, device: usize) -> bool {
        !self.blocks_of::<DeviceOp>(device).is_empty()
    }

    fn add_spans(&self, timeline: &mut Timeline, keep: SpanFilter) {
        self.gather::<Span>(timeline, Interval::new(Timestamp::MIN, Timestamp::MAX), keep);
    }

    fn add_events(&self, timeline: &mut Timeline, time: Interval) {
        each_list!(T => self.gather::<T>(timeline, time, |_| true));
        window::set_calls(timeline, |index, thread, launches| {
            let blocks = self.blocks_of::<Call>(index);
            let mut next = 0;
            let indices = |block: &Block| {
                next += block.rows as usize;
                next - block.rows as usize..next
            };
            let indices: Vec<_> = blocks.iter().map(indices).collect();
            let is_needed = |&at: &usize| {
                let has_launches = launches
                    .as_ref()
                    .is_some_and(|it| it.start < indices[at].end && indices[at].start < it.end);
                has_launches || meets(&blocks[at], time)
            };
            let Some(first) = (0..blocks.len()).find(is_needed) else { return 0 };
            let before_the_end = blocks.partition_point(|block| block.starts.start < time.end);
            let end = (first..blocks.len()).rfind(is_needed).map_or(0, |last| last + 1).max(before_the_end);
            blocks[first..end].iter().for_each(|block| block.read(&self.spill, &mut thread.calls));
            indices[first].start
        });
    }

    fn failure(&self) -> Option<&io::Error> {
        self.spill.failure()
    }
}
