//! Starts the program, holding it before `exec` while a recorder attaches.

use std::ffi::{CString, OsStr, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::checked;
use super::signals::{self, Inherited, Shield};
use crate::error::{During, Error};

/// A child that waits to execute the program. Dropped unreleased, it ends without a trace.
pub(crate) struct Launch {
    pid: u32,
    program: OsString,
    /// A byte on it lets the child go on. `None` once that is sent.
    gate: Option<PipeWriter>,
    /// Closed by a successful `exec`; else it carries errno.
    failure: PipeReader,
    /// Passes ptprof's signals on to the program.
    pub shield: Shield,
}

impl Launch {
    /// Forks a child that has the signal state and descriptors that ptprof was started with.
    pub fn hold(command: &[OsString]) -> Result<Self, Error> {
        let program = command.first().cloned().unwrap_or_default();
        let arguments: Result<Vec<_>, _> =
            command.iter().map(|argument| CString::new(argument.as_bytes())).collect();
        let Some(arguments) = arguments.ok().filter(|arguments| !arguments.is_empty()) else {
            return Err(Error::ProgramNotFound(program));
        };
        let pointers = arguments.iter().map(|argument| argument.as_ptr());
        let argv: Vec<_> = pointers.chain([std::ptr::null()]).collect();
        let (mut gate_reader, gate) = io::pipe().during("create a pipe")?;
        let (failure, mut failure_writer) = io::pipe().during("create a pipe")?;
        let inherited = Inherited::get();
        signals::keep_child_statuses();

        // SAFETY: the child makes only async-signal-safe calls, and never returns.
        let pid = checked(unsafe { libc::fork() }).during("start a process")?;
        if pid == 0 {
            inherited.restore();
            // SAFETY: `argv` is a null-terminated array of strings that are still alive. The
            // child's copy of `gate` is closed, so that ptprof's death ends the wait.
            unsafe {
                libc::close(gate.as_raw_fd());
                if gate_reader.read_exact(&mut [0]).is_ok() {
                    libc::execvp(argv[0], argv.as_ptr());
                    let _ = failure_writer.write(&(*libc::__errno_location()).to_ne_bytes());
                }
                libc::_exit(127);
            }
        }
        let pid = pid as u32;
        Ok(Launch { pid, program, gate: Some(gate), failure, shield: Shield::raise(Some(pid)) })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Lets the child go on to `exec`, without waiting for it. The caller reaps it from now on.
    pub fn release(&mut self) {
        if let Some(mut gate) = self.gate.take() {
            // This fails only if a signal has ended the child, which its status will show.
            let _ = gate.write_all(&[0]);
        }
    }

    /// Waits until the released child has executed the program or ended. A tracer must have
    /// seen either first, since a child in a ptrace stop does neither.
    pub fn exec_result(&mut self) -> Result<(), Error> {
        let mut errno = [0; 4];
        if self.failure.read_exact(&mut errno).is_err() {
            return Ok(());
        }
        let program = self.program.clone();
        Err(match i32::from_ne_bytes(errno) {
            libc::ENOENT if find_program(&program).is_ok() => Error::InterpreterNotFound(program),
            libc::ENOENT => Error::ProgramNotFound(program),
            errno => {
                Error::ProgramNotExecutable { program, cause: io::Error::from_raw_os_error(errno) }
            }
        })
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        if self.gate.is_none() {
            return;
        }
        let pid = self.pid as libc::pid_t;
        let mut status = 0;
        // SAFETY: the child has not been reaped, so `pid` is still its own.
        unsafe {
            libc::kill(pid, libc::SIGKILL);
            // A traced child stops once more on its way out.
            while libc::waitpid(pid, &mut status, 0) == pid && libc::WIFSTOPPED(status) {
                libc::ptrace(libc::PTRACE_CONT, pid, 0usize, 0usize);
            }
        }
    }
}

/// The status that a shell reports for an ended process, from that of `waitpid`.
pub(crate) fn shell_status(wait_status: i32) -> i32 {
    if libc::WIFSIGNALED(wait_status) {
        128 + libc::WTERMSIG(wait_status)
    } else {
        libc::WEXITSTATUS(wait_status)
    }
}

/// The file that `execvp` will choose.
pub(crate) fn find_program(program: &OsStr) -> Result<PathBuf, Error> {
    let folders = match program.as_bytes().contains(&b'/') {
        true => Default::default(),
        false => std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into()),
    };
    let is_executable = |path: &Path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    let mut candidates = std::env::split_paths(&folders).map(|folder| folder.join(program));
    candidates
        .find(|path| is_executable(path))
        .ok_or_else(|| Error::ProgramNotFound(program.into()))
}
