//! The folder of tables. New tables are written aside, and take the place of the old ones only
//! once all are whole. Files that ptprof did not write are never touched.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::Table;
use super::encode::is_table_file;

/// Inside the folder, so that it is on the same file system. The name is fixed, so that the next
/// report clears away what a killed one left.
const STAGING: &str = ".ptprof-unfinished";

/// A folder that is about to receive tables. Dropping it leaves the folder as it was.
pub struct Folder {
    path: PathBuf,
    tables: Vec<Table>,
    is_new: bool,
    /// Keeps other reports out.
    _lock: File,
}

impl Folder {
    /// Creates the folder if need be. Fails at once if a file of the user's is in a table's way.
    pub fn open(path: &Path, tables: &[Table]) -> io::Result<Self> {
        let is_new = !path.exists();
        if is_new {
            fs::create_dir(path)?;
        } else if !path.is_dir() {
            return Err(io::Error::other("it is not a folder; give -o a folder"));
        }
        let lock = File::open(path)?;
        // Some network file systems cannot lock a folder, which is no reason to write no report.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other(
                "another ptprof is writing there; wait, or give -o another folder",
            ));
        }
        let tables = Table::ALL.into_iter().filter(|table| tables.contains(table)).collect();
        let folder = Self { path: path.into(), tables, is_new, _lock: lock };
        folder.previous_tables()?;
        let staging = folder.path.join(STAGING);
        fs::remove_dir_all(&staging).or_else(ignore_absence)?;
        fs::create_dir(staging)?;
        Ok(folder)
    }

    /// The tables to write, each once.
    pub(super) fn tables(&self) -> &[Table] {
        &self.tables
    }

    /// Where a table is written first.
    pub(super) fn staged(&self, table: Table) -> PathBuf {
        self.path.join(STAGING).join(table.file_name())
    }

    fn published(&self, table: Table) -> PathBuf {
        self.path.join(table.file_name())
    }

    /// Puts the staged tables in place. All earlier tables go, and go first, since ids belong to
    /// one recording: even a kill at this point leaves no mixture.
    pub(super) fn publish(self) -> io::Result<()> {
        let discarded = |table| self.staged(table).with_extension("old");
        let previous = self.previous_tables()?;
        let out = previous.iter().map(|&table| (self.published(table), discarded(table)));
        let into = self.tables.iter().map(|&table| (self.staged(table), self.published(table)));
        let moves: Vec<_> = out.chain(into).collect();
        for (done, (from, to)) in moves.iter().enumerate() {
            if let Err(error) = fs::rename(from, to) {
                // The first failure is the one to report.
                moves[..done].iter().rev().for_each(|(from, to)| _ = fs::rename(to, from));
                return Err(error);
            }
        }
        Ok(())
    }

    /// The tables that an earlier report left.
    fn previous_tables(&self) -> io::Result<Vec<Table>> {
        let mut previous = Vec::new();
        for table in Table::ALL {
            let path = self.published(table);
            let Ok(metadata) = fs::symlink_metadata(&path) else { continue };
            let is_wanted = self.tables.contains(&table);
            let (is_ours, stranger) = if table.has_parts() && metadata.is_dir() {
                let entries = fs::read_dir(&path)?.map(|entry| Ok(entry?.path()));
                let entries = entries.collect::<io::Result<Vec<_>>>()?;
                let (ours, others): (Vec<_>, Vec<_>) =
                    entries.into_iter().partition(|path| is_part(path));
                (!ours.is_empty(), others.into_iter().min())
            } else if !table.has_parts() && is_table_file(&path) {
                (true, None)
            } else {
                (false, Some(path))
            };
            match stranger {
                Some(stranger) if is_ours || is_wanted => {
                    let advice = "move it, or give -o another folder";
                    let message =
                        format!("{} is not one of ptprof's tables; {advice}", stranger.display());
                    return Err(io::Error::other(message));
                }
                None if is_ours => previous.push(table),
                _ => {}
            }
        }
        Ok(previous)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Nothing depends on these, and the second fails unless the folder is empty.
        _ = fs::remove_dir_all(self.path.join(STAGING));
        if self.is_new {
            _ = fs::remove_dir(&self.path);
        }
    }
}

/// Sorts in the order of `index`.
pub(super) fn part_name(index: usize) -> String {
    format!("part-{index:06}.parquet")
}

/// A copy of a part under another name is the user's.
fn is_part(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let index = name.trim_matches(|character: char| !character.is_ascii_digit()).parse();
    index.is_ok_and(|index| part_name(index) == name) && is_table_file(path)
}

fn ignore_absence(error: io::Error) -> io::Result<()> {
    if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) }
}
