//! Turns rows into Parquet files.
//!
//! The `parquet` crate writes schemas, page headers and footers. The pages are filled here,
//! because its encoders pack values into as few bits as they can, and that hides from zstd what
//! is most true of a trace: the same rows come again and again. See `delta`.

mod column;
mod delta;
mod file;
mod row_group;
#[cfg(test)]
mod tests;

pub use file::{Labels, TableFile, is_table_file};
pub use row_group::{Encoded, RowGroup};
