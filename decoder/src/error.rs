//! Why a recording cannot be opened. Damage past the headers is no error: it gives gaps.

use std::path::PathBuf;

/// A recording that cannot be opened. Its text is one line that names the file and the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{}: {defect}", path.display())]
pub struct Error {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub defect: Defect,
}

/// What is wrong with a recording.
#[derive(Debug, thiserror::Error)]
pub enum Defect {
    /// It does not exist.
    #[error("no such file; make a recording with `ptprof record PROGRAM`, or name one")]
    NotFound,
    /// It cannot be read.
    #[error("cannot be read: {0}")]
    Io(std::io::Error),
    /// It comes through a pipe, and the temporary copy cannot be made.
    #[error("cannot be copied to a temporary file: {0}; set TMPDIR, or name a file")]
    Spool(std::io::Error),
    /// It is some other kind of file.
    #[error(
        "not a recording; make one with `ptprof record`, or convert a raw trace with `ptprof import`"
    )]
    NotPerfData,
    /// A part without which nothing can be decoded is cut short or inconsistent.
    #[error("damaged {part} at byte {offset}; copy or record the file again")]
    Damaged {
        /// The name of the part.
        part: &'static str,
        /// Where it is in the file.
        offset: usize,
    },
    /// perf recorded other events only.
    #[error("holds no Intel PT trace; record with `ptprof record` or `perf record -e intel_pt//u`")]
    NoTrace,
    /// The trace leaves out what the flow is rebuilt from.
    #[error(
        "the trace has no branch packets; record without `branch=0`, `notnt` and `--aux-sample`"
    )]
    NoBranches,
    /// A later ptprof wrote it.
    #[error("has format version {0}, which is newer than this ptprof; upgrade ptprof")]
    NewerFormat(u32),
    /// It passes one of the limits in [`crate::limits`].
    #[error("has more than {limit} {what}, which is the limit; record less")]
    TooLarge {
        /// What there is too much of.
        what: &'static str,
        /// How much is allowed.
        limit: usize,
    },
}

impl From<std::io::Error> for Defect {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => Defect::NotFound,
            _ => Defect::Io(error),
        }
    }
}
