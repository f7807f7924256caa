//! Where a report goes. A file is replaced only once its successor is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::{NamedTempFile, TempPath};

/// Lets `write` fill the file at `path`, or standard output if that is `-`.
pub fn write_to(
    path: &Path,
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> anyhow::Result<()> {
    Draft::write(path, write)?.publish()
}

/// A report that is whole, and has not yet replaced the previous one.
#[must_use]
pub struct Draft<'p> {
    path: &'p Path,
    /// It has no name, so a report that is interrupted leaves nothing behind. `None` for a
    /// stream, a device or a pipe, which is written to and not replaced.
    file: Option<File>,
}

impl<'p> Draft<'p> {
    pub fn write(
        path: &'p Path,
        write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
    ) -> anyhow::Result<Self> {
        let fill = |out: &mut (dyn Write + Send)| {
            let mut out = BufWriter::with_capacity(1 << 16, out);
            write(&mut out).and_then(|()| out.flush())
        };
        let file = if is_stdout(path) {
            fill(&mut io::stdout()).map(|()| None)
        } else if is_special(path) {
            File::create(path).and_then(|mut file| fill(&mut file)).map(|()| None)
        } else {
            nameless_beside(path).and_then(|mut file| fill(&mut file).map(|()| Some(file)))
        };
        Ok(Draft { path, file: file.with_context(|| cannot_write(path))? })
    }

    pub fn publish(self) -> anyhow::Result<()> {
        let replaced = self.file.map_or(Ok(()), |file| replace(self.path, file));
        replaced.with_context(|| cannot_write(self.path))
    }
}

/// The start of the message when writing fails.
pub fn cannot_write(path: &Path) -> String {
    match is_stdout(path) {
        true => "cannot write to standard output".into(),
        false => format!("cannot write {}", path.display()),
    }
}

/// Refuses a path that is in no folder that can be written, or that is the recording itself.
pub fn check(path: &Path, recording: Option<&Path>) -> anyhow::Result<()> {
    if is_stdout(path) {
        return Ok(());
    }
    let resolved = resolve(path).with_context(|| cannot_write(path))?;
    ensure!(
        recording.and_then(|recording| resolve(recording).ok()) != Some(resolved),
        "{} is the recording; give -o another name",
        path.display()
    );
    if !is_special(path) {
        nameless_beside(path).with_context(|| cannot_write(path))?;
    }
    Ok(())
}

/// As [`check`], for a report that is one file.
pub fn check_file(path: &Path, recording: Option<&Path>) -> anyhow::Result<()> {
    let is_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(is_stdout(path) || !is_folder, "{} is a folder; give -o a file", path.display());
    check(path, recording)
}

/// Whether something other than a regular file is there.
fn is_special(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|existing| !existing.is_file())
}

fn nameless_beside(path: &Path) -> io::Result<File> {
    tempfile::tempfile_in(folder_of(&resolve(path)?))
}

fn folder_of(resolved: &Path) -> &Path {
    resolved.parent().unwrap_or(resolved)
}

/// A symbolic link stays, and leads to the new file.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| std::path::absolute(path))
}

pub fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn replace(path: &Path, mut file: File) -> io::Result<()> {
    let path = resolve(path)?;
    let named = give_name(&mut file, folder_of(&path))?;
    if let Ok(old) = fs::metadata(&path) {
        fs::set_permissions(&named, old.permissions())?;
    }
    Ok(named.persist(path)?)
}

fn give_name(file: &mut File, folder: &Path) -> io::Result<TempPath> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".ptprof-").permissions(Permissions::from_mode(0o666));
    let open = format!("/proc/self/fd/{}", file.as_raw_fd());
    let link = |name: &Path| Ok(linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    builder.make_in(folder, link).map(NamedTempFile::into_temp_path).or_else(|_| {
        // Some file systems, NFS for one, cannot link a file that has no name.
        let mut copy = builder.tempfile_in(folder)?;
        file.rewind()?;
        io::copy(file, copy.as_file_mut())?;
        Ok(copy.into_temp_path())
    })
}
