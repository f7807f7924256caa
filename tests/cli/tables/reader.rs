//! Reads tables with the `parquet` crate's own decoders.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use crate::support::Scratch;

#[derive(Clone, Debug, PartialEq)]
pub struct Row(parquet::record::Row);

impl Row {
    pub fn field(&self, column: &str) -> &Field {
        let found = self.0.get_column_iter().find(|(name, _)| *name == column);
        found.unwrap_or_else(|| panic!("no column {column} in {}", self.0)).1
    }

    pub fn optional(&self, column: &str) -> Option<i64> {
        match *self.field(column) {
            Field::Int(value) => Some(value.into()),
            Field::Long(value) => Some(value),
            Field::Null => None,
            _ => panic!("{column} is no integer in {}", self.0),
        }
    }

    pub fn int(&self, column: &str) -> i64 {
        self.optional(column).unwrap_or_else(|| panic!("{column} is null in {}", self.0))
    }

    pub fn text(&self, column: &str) -> &str {
        let Field::Str(text) = self.field(column) else {
            panic!("{column} is no string in {}", self.0)
        };
        text
    }

    pub fn is(&self, column: &str) -> bool {
        *self.field(column) == Field::Bool(true)
    }

    /// The integers in these columns.
    pub fn key(&self, columns: &[&str]) -> Vec<i64> {
        columns.iter().map(|column| self.int(column)).collect()
    }
}

/// A folder of tables.
pub struct Tables(pub PathBuf);

impl Tables {
    /// Reports on the scratch folder's recording, into `folder`.
    pub fn write(scratch: &Scratch, folder: &str, options: &[&str]) -> Self {
        scratch.ptprof(&[&["report", "--parquet", "-o", folder], options].concat()).success();
        Self(scratch.path(folder))
    }

    pub fn files(&self, table: &str) -> Vec<SerializedFileReader<File>> {
        let path = self.0.join(table);
        let paths =
            if path.is_dir() { entries(&path) } else { vec![path.with_extension("parquet")] };
        paths
            .iter()
            .map(|path| SerializedFileReader::new(File::open(path).unwrap()).unwrap())
            .collect()
    }

    pub fn rows(&self, table: &str) -> Vec<Row> {
        self.files(table).into_iter().flatten().map(|row| Row(row.unwrap())).collect()
    }

    /// The rows by these columns, which must be unique.
    pub fn by(&self, table: &str, columns: &[&str]) -> HashMap<Vec<i64>, Row> {
        let mut rows = HashMap::new();
        for row in self.rows(table) {
            assert_eq!(rows.insert(row.key(columns), row), None, "{table} repeats {columns:?}");
        }
        rows
    }

    pub fn function(&self, name: &str) -> Row {
        let found = self.rows("functions").into_iter().find(|row| row.text("name") == name);
        found.unwrap_or_else(|| panic!("no function {name}"))
    }

    /// A value from a table's footer.
    pub fn label(&self, table: &str, key: &str) -> Option<String> {
        let files = self.files(table);
        let labels = files[0].metadata().file_metadata().key_value_metadata()?;
        labels.iter().find(|label| label.key == key)?.value.clone()
    }

    /// The bytes of every file, by its path in the folder.
    pub fn contents(&self) -> BTreeMap<String, Vec<u8>> {
        let files = entries(&self.0)
            .into_iter()
            .flat_map(|path| if path.is_dir() { entries(&path) } else { vec![path] });
        let name = |path: &Path| path.strip_prefix(&self.0).unwrap().display().to_string();
        files.map(|path| (name(&path), fs::read(path).unwrap())).collect()
    }

    pub fn names(&self) -> Vec<String> {
        entries(&self.0)
            .iter()
            .map(|path| path.file_name().unwrap().display().to_string())
            .collect()
    }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

/// Adds up `value` for each key. Keys whose sum is zero are left out.
pub fn sums(rows: &[Row], key: &[&str], value: impl Fn(&Row) -> i64) -> BTreeMap<Vec<i64>, i64> {
    let mut sums = BTreeMap::new();
    rows.iter().for_each(|row| *sums.entry(row.key(key)).or_default() += value(row));
    sums.retain(|_, sum| *sum != 0);
    sums
}
