//! Some rows of a sorted list, packed in the temporary file column by column as a recording's events are.

use super::{Cells, Spill};
use crate::events::columns::{self, Unpacker};
use crate::timeline::lists::Row;
use crate::{Interval, Timestamp};

/// Before each column: the number of its bytes, doubled, and one more if it holds differences.
type ColumnHeader = [u8; 4];

#[derive(Debug, Clone, Copy)]
pub struct Block {
    offset: u64,
    bytes: u32,
    pub rows: u32,
    /// From the first row's start to the last one's.
    pub starts: Interval,
    pub last_end: Timestamp,
}

impl Block {
    pub fn write_all<'a, T: Row + Cells>(rows: &'a [T], spill: &'a Spill) -> impl Iterator<Item = Self> {
        rows.chunks(spill.0.limits.block_rows).map(|rows| Self::write(rows, spill))
    }

    fn write<T: Row + Cells>(rows: &[T], spill: &Spill) -> Self {
        let (mut width, count) = (0, rows.len());
        rows[0].write(&mut |_| width += 1);
        let mut values = vec![0; width * count];
        for (mut place, row) in rows.iter().enumerate() {
            row.write(&mut |value| {
                values[place] = value;
                place += count;
            });
        }
        let (mut bytes, mut packed) = (Vec::new(), Vec::new());
        for column in values.chunks(count) {
            let delta = columns::pack(column, &mut packed);
            bytes.extend((2 * packed.len() as u32 + u32::from(delta)).to_le_bytes());
            bytes.extend_from_slice(&packed);
        }
        Self {
            offset: spill.append(&bytes),
            bytes: bytes.len() as u32,
            rows: count as u32,
            starts: Interval::new(rows[0].time().start, rows[count - 1].time().start),
            last_end: rows.iter().map(|row| row.time().end).max().unwrap_or_default(),
        }
    }

    /// Adds its rows to `rows`, unless the file has failed.
    pub fn read<T: Cells>(&self, spill: &Spill, rows: &mut Vec<T>) {
        let Some(bytes) = spill.read(self.offset, self.bytes as usize) else { return };
        let (mut rest, mut values, count) = (&bytes[..], Vec::new(), self.rows as usize);
        while let Some((&header, later)) = rest.split_first_chunk::<{ size_of::<ColumnHeader>() }>() {
            let (header, filled) = (u32::from_le_bytes(header) as usize, values.len());
            let (column, later) = later.split_at(header / 2);
            values.resize(filled + count, 0);
            Unpacker::new(column, header % 2 == 1).fill(&mut values[filled..]);
            rest = later;
        }
        rows.extend((0..count).map(|mut place| {
            T::read(&mut || {
                place += count;
                values[place - count]
            })
        }));
    }
}
