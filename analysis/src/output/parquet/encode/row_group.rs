//! Gathers rows column by column, and compresses them apart from any file.

use std::io;

use parquet::basic::Encoding;
use parquet::column::page::{CompressedPage, Page};
use parquet::file::statistics::Statistics;

use super::column::{Column, Field, Value};

/// Higher levels save a few percent of the bytes for much of the speed.
const ZSTD_LEVEL: i32 = 1;

/// A row group being filled. It learns its columns from the first rows added, even if none.
#[derive(Default)]
pub struct RowGroup {
    columns: Vec<Column>,
    rows: usize,
    page: Vec<u8>,
    compressor: Option<zstd::bulk::Compressor<'static>>,
}

/// A finished row group, with one page for each column.
pub struct Encoded {
    pub(super) rows: usize,
    pub(super) pages: Vec<(CompressedPage, Option<Statistics>)>,
}

impl Encoded {
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }
}

/// Rows on their way into a [`RowGroup`]. Name every column, always in the same order.
pub struct Rows<'g, 'r, R> {
    columns: &'g mut Vec<Column>,
    next: usize,
    rows: &'r [R],
}

impl RowGroup {
    /// How many rows to add at a time, so that they stay in the cache from column to column.
    pub const STRIDE: usize = 512;

    pub fn add<'r, R>(&mut self, rows: &'r [R]) -> Rows<'_, 'r, R> {
        self.rows += rows.len();
        Rows { columns: &mut self.columns, next: 0, rows }
    }

    /// Whether it is time to finish, for a table whose strings may be long.
    pub fn is_full(&self) -> bool {
        self.rows >= 1 << 18
            || self.columns.iter().map(Column::string_bytes).sum::<usize>() >= 16 << 20
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = Field> {
        self.columns.iter().map(|column| column.field)
    }

    /// Takes out the rows so far.
    pub fn finish(&mut self) -> io::Result<Encoded> {
        let rows = std::mem::take(&mut self.rows);
        let mut pages = Vec::with_capacity(self.columns.len());
        for column in self.columns.iter_mut().filter(|_| rows > 0) {
            let compressor = match &mut self.compressor {
                Some(compressor) => compressor,
                none => none.insert(zstd::bulk::Compressor::new(ZSTD_LEVEL)?),
            };
            self.page.clear();
            let facts = column.finish(rows, &mut self.page);
            let page = Page::DataPage {
                // Without this the page would keep room for the worst case until it is written.
                buf: compressor.compress(&self.page)?.into_boxed_slice().into(),
                num_values: facts.entries as u32,
                encoding: facts.encoding,
                def_level_encoding: Encoding::RLE,
                rep_level_encoding: Encoding::RLE,
                statistics: None,
            };
            pages.push((CompressedPage::new(page, self.page.len()), facts.statistics));
        }
        Ok(Encoded { rows, pages })
    }
}

impl<'r, R> Rows<'_, 'r, R> {
    /// Fills the next column. The type that `value` returns is the column's.
    #[inline(always)]
    pub fn column<V: Value>(
        &mut self,
        name: &'static str,
        value: impl FnMut(&'r R) -> V,
    ) -> &mut Self {
        if self.next == self.columns.len() {
            self.columns.push(Column::new(Field::of::<V>(name)));
        }
        V::append(self.rows.iter().map(value), &mut self.columns[self.next]);
        self.next += 1;
        self
    }
}
