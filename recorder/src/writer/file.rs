//! The recording on disk: replacing the previous one, and staying usable whatever happens.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use ptprof_decoder::perf::layout::DATA_SIZE_OFFSET;
use tempfile::TempPath;

use crate::os;

/// A perf.data file that only grows by whole records.
pub(super) struct RecordingFile {
    file: File,
    path: PathBuf,
    /// Its name until it takes the place of the previous recording.
    temporary: Option<TempPath>,
    data_offset: u64,
    size: u64,
}

impl RecordingFile {
    /// Starts a file with mode 0600 beside `path`. `head` is all that precedes the records.
    pub fn create(path: &Path, head: &[u8]) -> io::Result<Self> {
        os::signals::survive_file_size_limit();
        // Follow a link, and never rename a device such as /dev/null.
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let is_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if is_folder || fs::metadata(&path).is_ok_and(|metadata| !metadata.is_file()) {
            return Err(io::Error::other("it is not a regular file"));
        }
        if previous(&path).is_dir() {
            return Err(io::Error::other("a folder has its name with .old appended"));
        }
        let folder = path.parent().unwrap_or(Path::new("/"));
        // The error of `tempfile_in` would name the temporary file.
        let open =
            |name: &Path| File::options().write(true).create_new(true).mode(0o600).open(name);
        let (file, temporary) =
            tempfile::Builder::new().prefix(".ptprof-").make_in(folder, open)?.into_parts();
        file.write_all_at(head, 0)?;
        let size = head.len() as u64;
        Ok(RecordingFile { file, path, temporary: Some(temporary), data_offset: size, size })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Moves the previous recording to `FILE.old` and takes its name, once.
    pub fn install(&mut self) -> io::Result<()> {
        let Some(temporary) = self.temporary.take() else { return Ok(()) };
        match fs::rename(&self.path, previous(&self.path)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(temporary.persist(&self.path)?),
        }
    }

    /// Appends all of `pieces` or nothing. The header counts them only once they are written, so
    /// a killed recorder leaves a valid file.
    pub fn append(&mut self, pieces: &[&[u8]]) -> io::Result<()> {
        let mut end = self.size;
        let mut write = || {
            for piece in pieces {
                self.file.write_all_at(piece, end)?;
                end += piece.len() as u64;
            }
            self.file.write_all_at(&(end - self.data_offset).to_le_bytes(), DATA_SIZE_OFFSET as u64)
        };
        match write() {
            Ok(()) => self.size = end,
            Err(error) => {
                // Readers stop at the header's size anyway; this frees room for the last record.
                let _ = self.file.set_len(self.size);
                return Err(error);
            }
        }
        Ok(())
    }

    /// How many more bytes may be written, leaving the disk a margin for the program and others.
    pub fn room_on_disk(&self) -> u64 {
        const MARGIN: u64 = 256 << 20;
        let Some(disk) = os::file_system_of(&self.file).ok().filter(|disk| disk.f_blocks > 0)
        else {
            return u64::MAX;
        };
        let available = disk.f_bavail.saturating_mul(disk.f_frsize as u64);
        available.saturating_sub(MARGIN.min(available.saturating_add(self.size) / 10))
    }

    pub fn close(self) -> io::Result<()> {
        os::close(self.file)
    }
}

/// Where the previous recording is kept.
fn previous(path: &Path) -> PathBuf {
    let mut old = path.as_os_str().to_owned();
    old.push(".old");
    old.into()
}
