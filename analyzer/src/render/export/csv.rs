//! A table as CSV. What is not known is an empty cell.

use super::tables::{Table, Value};
use crate::Analysis;
use crate::render::escape;
use std::io::{self, Write};

pub(super) fn write(analysis: &Analysis, table: Table, out: &mut dyn Write) -> io::Result<()> {
    let names: Vec<String> = table.columns().into_iter().map(|(name, _)| name).collect();
    writeln!(out, "{}", names.join(","))?;
    table.rows(analysis, &mut |row| {
        for (column, value) in row.iter().enumerate() {
            let comma = if column == 0 { "" } else { "," };
            match value {
                Value::Integer(number) => write!(out, "{comma}{number}"),
                Value::Text(text) => write!(out, "{comma}{}", escape::csv(text)),
                Value::Flag(flag) => write!(out, "{comma}{flag}"),
                Value::Null => write!(out, "{comma}"),
            }?;
        }
        writeln!(out)
    })
}
