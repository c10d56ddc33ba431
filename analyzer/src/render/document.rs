//! What text, Markdown and HTML are all made from: cells, and tables of them.

use crate::base::text::printable;
use crate::catalog::owners::Owner;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Style {
    Plain,
    Bold,
    Dim,
    Warning,
    Of(Owner),
}

pub(crate) struct Cell {
    pub text: String,
    pub style: Style,
    pub right: bool,
    /// The length, up to one, of the bar that it stands for.
    pub share: Option<f64>,
}

/// A table as every format gets it. A terminal leaves the columns' names out.
pub(crate) struct Section {
    pub title: String,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

impl Section {
    /// Without the columns in which no row has anything.
    pub fn without_empty_columns(mut self) -> Self {
        let used = self.used_columns();
        for row in &mut self.rows {
            let mut indices = 0..;
            row.retain(|_| indices.next().is_some_and(|index| used.iter().any(|column| column.0 == index)));
        }
        Self { columns: used.iter().map(|column| column.1).collect(), ..self }
    }

    /// The columns in which some row has something, each with its index and whether it holds figures.
    pub fn used_columns(&self) -> Vec<(usize, &'static str, bool)> {
        let used = |(index, &name)| {
            let mut cells = self.rows.iter().filter_map(|row| row.get(index));
            cells
                .find(|cell: &&Cell| !cell.text.is_empty() || cell.share.is_some())
                .map(|cell| (index, name, cell.right))
        };
        self.columns.iter().enumerate().filter_map(used).collect()
    }
}

/// All text gets onto a page through a cell, which disarms it.
pub(crate) fn cell(style: Style, text: impl AsRef<str>) -> Cell {
    Cell { text: printable(text.as_ref()), style, right: false, share: None }
}

pub(crate) fn plain(text: impl AsRef<str>) -> Cell {
    cell(Style::Plain, text)
}

pub(crate) fn figure(text: impl AsRef<str>) -> Cell {
    plain(text).right()
}

impl Cell {
    pub fn right(self) -> Self {
        Self { right: true, ..self }
    }

    pub fn with_share(self, share: f64) -> Self {
        Self { share: Some(share), ..self }
    }
}
