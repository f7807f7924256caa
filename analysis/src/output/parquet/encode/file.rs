//! Puts encoded row groups into a file, and recognises such files.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use parquet::basic::{Compression, Encoding};
use parquet::column::page::PageWriter;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, KeyValue, ParquetMetaDataReader};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::types::Type;

use super::row_group::{Encoded, RowGroup};

/// Begins the footer's `created_by`. Unlike labels, it does not survive a rewrite by other tools.
const CREATOR: &str = "ptprof version ";

/// Keys and values for a file's footer.
pub type Labels = [(&'static str, String)];

pub struct TableFile(SerializedFileWriter<File>);

impl TableFile {
    /// Creates a file with the columns of `like`.
    pub fn create(path: &Path, like: &RowGroup, labels: &Labels) -> io::Result<Self> {
        let labels =
            labels.iter().map(|(key, value)| KeyValue::new(key.to_string(), value.clone()));
        let properties = WriterProperties::builder()
            .set_created_by(format!("{CREATOR}{}", env!("CARGO_PKG_VERSION")))
            .set_key_value_metadata(Some(labels.collect()));
        let file = File::create_new(path)?;
        let start = || {
            let fields = like.fields().map(|field| field.schema().map(Arc::new));
            let schema =
                Type::group_type_builder("schema").with_fields(fields.collect::<Result<_>>()?);
            SerializedFileWriter::new(file, Arc::new(schema.build()?), Arc::new(properties.build()))
        };
        start().map(Self).map_err(cause)
    }

    /// Adds a row group, unless it is empty.
    pub fn append(&mut self, group: Encoded) -> io::Result<()> {
        if group.is_empty() { Ok(()) } else { self.append_pages(group).map_err(cause) }
    }

    fn append_pages(&mut self, Encoded { rows, pages }: Encoded) -> Result<()> {
        let columns = self.0.schema_descr().columns().to_vec();
        let mut writer = self.0.next_row_group()?;
        for ((page, statistics), column) in pages.into_iter().zip(columns) {
            let encodings = vec![Encoding::RLE, page.encoding()];
            let mut chunk = TrackedWrite::new(Vec::new());
            let written = SerializedPageWriter::new(&mut chunk).write_page(page)?;
            let mut metadata = ColumnChunkMetaData::builder(column)
                .set_compression(Compression::ZSTD(Default::default()))
                .set_encodings(encodings)
                .set_num_values(written.num_values.into())
                .set_total_compressed_size(written.compressed_size as i64)
                .set_total_uncompressed_size(written.uncompressed_size as i64)
                .set_data_page_offset(0);
            if let Some(statistics) = statistics {
                metadata = metadata.set_statistics(statistics);
            }
            let close = ColumnCloseResult {
                bytes_written: written.bytes_written,
                rows_written: rows as u64,
                metadata: metadata.build()?,
                bloom_filter: None,
                column_index: None,
                offset_index: None,
            };
            writer.append_column(&Bytes::from(chunk.into_inner()?), close)?;
        }
        writer.close().map(drop)
    }

    pub fn row_groups(&self) -> usize {
        self.0.flushed_row_groups().len()
    }

    /// Writes the footer.
    pub fn close(self) -> io::Result<()> {
        self.0.close().map(drop).map_err(cause)
    }
}

/// Unwraps the system's error, which is the one that the user can act on.
fn cause(error: ParquetError) -> io::Error {
    match error {
        ParquetError::External(inner) => {
            inner.downcast().map_or_else(io::Error::other, |error| *error)
        }
        other => io::Error::other(other),
    }
}

/// Whether `path` is a plain file that a [`TableFile`] wrote.
pub fn is_table_file(path: &Path) -> bool {
    let creator = || {
        let footer = ParquetMetaDataReader::new().parse_and_finish(&File::open(path).ok()?).ok()?;
        footer.file_metadata().created_by().map(str::to_owned)
    };
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_file())
        && creator().is_some_and(|creator| creator.starts_with(CREATOR))
}
