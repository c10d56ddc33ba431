//! A table as Parquet, one row group at a time.

use super::tables::{Table, Type, Value};
use crate::Analysis;
use parquet::basic::Compression;
use parquet::column::writer::ColumnWriter;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::Result;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rustc_hash::FxHashMap;
use std::io::{self, Write};
use std::sync::Arc;

const ROWS_IN_A_GROUP: usize = 1 << 17;

/// Only the list of the column's own type is used.
#[derive(Default)]
struct Column {
    integers: Vec<i64>,
    texts: Vec<ByteArray>,
    flags: Vec<bool>,
    /// For each row: one if it has a value, zero if it is null.
    levels: Vec<i16>,
    /// Long kernel names repeat, and share one copy.
    known_texts: FxHashMap<String, ByteArray>,
}

impl Column {
    fn push(&mut self, value: Value) {
        self.levels.push(i16::from(!matches!(value, Value::Null)));
        match value {
            Value::Integer(number) => self.integers.push(number),
            Value::Flag(flag) => self.flags.push(flag),
            Value::Text(text) => {
                let known = self.known_texts.get(text).cloned();
                self.texts.push(
                    known.unwrap_or_else(|| {
                        self.known_texts.entry(text.into()).or_insert(text.into()).clone()
                    }),
                );
            }
            Value::Null => {}
        }
    }
}

pub(super) fn write(analysis: &Analysis, table: Table, out: &mut dyn Write) -> io::Result<()> {
    let field = |(name, kind): &(String, Type)| match kind {
        Type::Integer => format!("optional int64 {name};"),
        Type::Text => format!("optional binary {name} (STRING);"),
        Type::Flag => format!("optional boolean {name};"),
    };
    let fields = table.columns();
    let schema = parse_message_type(&format!(
        "message stepscope {{ {} }}",
        fields.iter().map(field).collect::<String>()
    ))?;
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    // The writer wants a sink that it can send to another thread, which `out` need not be.
    let mut file = SerializedFileWriter::new(Vec::new(), Arc::new(schema), Arc::new(properties))?;
    let mut columns: Vec<Column> = fields.iter().map(|_| Column::default()).collect();
    table.rows(analysis, &mut |row| {
        columns.iter_mut().zip(row).for_each(|(column, &value)| column.push(value));
        if columns[0].levels.len() == ROWS_IN_A_GROUP {
            write_group(&mut file, &mut columns)?;
            out.write_all(&std::mem::take(file.inner_mut()))?;
        }
        Ok(())
    })?;
    if !columns[0].levels.is_empty() {
        write_group(&mut file, &mut columns)?;
    }
    out.write_all(&file.into_inner()?)
}

fn write_group(file: &mut SerializedFileWriter<Vec<u8>>, columns: &mut [Column]) -> Result<()> {
    let mut group = file.next_row_group()?;
    for column in columns.iter_mut().map(std::mem::take) {
        let Some(mut writer) = group.next_column()? else { break };
        let levels = Some(&column.levels[..]);
        match writer.untyped() {
            ColumnWriter::Int64ColumnWriter(writer) => writer.write_batch(&column.integers, levels, None)?,
            ColumnWriter::BoolColumnWriter(writer) => writer.write_batch(&column.flags, levels, None)?,
            _ => writer.typed::<ByteArrayType>().write_batch(&column.texts, levels, None)?,
        };
        writer.close()?;
    }
    group.close().map(drop)
}
