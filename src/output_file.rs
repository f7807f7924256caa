//! Where a report goes. A file is replaced only once its successor is whole.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Lets `write` fill the file at `path`, or standard output if that is `-`.
pub fn write_to(
    path: &Path,
    write: impl FnOnce(&mut (dyn Write + Send)) -> io::Result<()>,
) -> anyhow::Result<()> {
    let fill = |out: &mut (dyn Write + Send)| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        write(&mut out).and_then(|()| out.flush())
    };
    let result = if is_stdout(path) {
        fill(&mut io::stdout())
    } else if fs::metadata(path).is_ok_and(|existing| !existing.is_file()) {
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
    let permissions =
        fs::metadata(&path).map_or(Permissions::from_mode(0o666), |old| old.permissions());
    let folder = path.parent().unwrap_or(Path::new("/"));
    let mut file =
        tempfile::Builder::new().prefix(".ptprof-").permissions(permissions).tempfile_in(folder)?;
    fill(file.as_file_mut())?;
    file.persist(path).map(drop).map_err(|error| error.error)
}
