//! Where a report goes. A file is replaced only once its successor is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::{NamedTempFile, TempPath};

/// Lets `write` fill the file at `path`, or standard output if that is `-`.
pub fn write_to(
    path: &Path,
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> anyhow::Result<()> {
    let fill = |out: &mut (dyn Write + Send)| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        write(&mut out).and_then(|()| out.flush())
    };
    if is_stdout(path) {
        return fill(&mut io::stdout()).context("cannot write to standard output");
    }
    let result = if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
        // A device or a pipe is written to, not replaced.
        File::create(path).and_then(|mut file| fill(&mut file))
    } else {
        replace(path, fill)
    };
    result.with_context(|| format!("cannot write {}", path.display()))
}

/// Refuses a path that is in no folder that can be written, or that is the recording itself.
pub fn check(path: &Path, recording: Option<&Path>) -> anyhow::Result<()> {
    if is_stdout(path) {
        return Ok(());
    }
    let context = || format!("cannot write {}", path.display());
    let resolved = resolve(path).with_context(context)?;
    anyhow::ensure!(
        recording.and_then(|recording| resolve(recording).ok()).as_ref() != Some(&resolved),
        "{} is the recording; give -o another name",
        path.display()
    );
    if !resolved.exists() {
        tempfile::tempfile_in(resolved.parent().unwrap_or(&resolved)).with_context(context)?;
    }
    Ok(())
}

/// A symbolic link stays, and leads to the new file.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| std::path::absolute(path))
}

pub fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn replace(
    path: &Path,
    fill: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> io::Result<()> {
    let path = resolve(path)?;
    let folder = path.parent().unwrap_or(Path::new("/"));
    // It has no name until it is whole, so a report that is interrupted leaves nothing behind.
    let mut file = tempfile::tempfile_in(folder)?;
    fill(&mut file)?;
    let named = give_name(&mut file, folder)?;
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
