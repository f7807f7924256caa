//! Why a recording failed.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

/// Why a recording failed. Each prints as one line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The program does not exist.
    #[error(
        "cannot find the program {0:?}: check its name, and write ./NAME for one in this folder"
    )]
    ProgramNotFound(OsString),
    /// The program exists, and the interpreter or dynamic linker that it names does not.
    #[error("cannot run {0:?}: its interpreter or dynamic linker is missing; `file` names it")]
    InterpreterNotFound(OsString),
    /// The program exists and cannot be executed.
    #[error("cannot run {program:?}: {cause}; check that it is an executable file")]
    ProgramNotExecutable {
        /// As the user named it.
        program: OsString,
        /// What `exec` said.
        cause: io::Error,
    },
    /// The recording could not be created or written.
    #[error("cannot write {path:?}: {cause}; choose another place for the recording")]
    Output {
        /// The recording.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The request cannot be met. The text names the cause and what to do.
    #[error("{0}")]
    Refused(String),
    /// A system call failed unexpectedly.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was tried, worded to follow "cannot".
        action: &'static str,
        /// What the system said.
        cause: io::Error,
    },
}

impl Error {
    /// The status to exit with, as `env` chooses it.
    pub fn exit_status(&self) -> u8 {
        match self {
            Error::ProgramNotFound(_) | Error::InterpreterNotFound(_) => 127,
            Error::ProgramNotExecutable { .. } => 126,
            _ => 125,
        }
    }
}

/// Says what was being done when a system call failed.
pub(crate) trait During<T> {
    /// `action` is worded to follow "cannot".
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T> During<T> for io::Result<T> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action, cause })
    }
}
