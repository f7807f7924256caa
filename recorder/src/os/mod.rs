//! Safe interfaces to what the standard library lacks of Linux and of the processor.

pub mod cpu;
pub mod launch;
pub mod perf_event;
pub mod ptrace;
pub mod signals;

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, IntoRawFd};

pub const PAGE_SIZE: u64 = 4096;

/// Turns a system call's -1 into `errno`.
pub fn checked<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    if result == T::from(-1) { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// `CLOCK_MONOTONIC`, of which `Instant` gives only differences.
pub fn monotonic_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The kind and the room of the file system that holds a file.
pub fn file_system_of(file: &File) -> io::Result<libc::statfs> {
    // SAFETY: all zeros is a valid `statfs`, which the call fills in.
    unsafe {
        let mut found = std::mem::zeroed();
        checked(libc::fstatfs(file.as_raw_fd(), &mut found)).map(|_| found)
    }
}

/// Unlike dropping the file, reports write errors that were kept until now, as NFS keeps them.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is owned, and not used again.
    checked(unsafe { libc::close(file.into_raw_fd()) }).map(drop)
}

/// Raises a soft resource limit to the hard one while it lives. A program that has been forked
/// already keeps its own.
pub struct RaisedLimit(i32, libc::rlimit);

impl RaisedLimit {
    pub fn descriptors() -> Self {
        Self::new(libc::RLIMIT_NOFILE as _)
    }

    pub fn locked_memory() -> Self {
        Self::new(libc::RLIMIT_MEMLOCK as _)
    }

    fn new(resource: i32) -> Self {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: both calls take a valid `rlimit`.
        unsafe {
            libc::getrlimit(resource as _, &mut limit);
            libc::setrlimit(resource as _, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
        }
        RaisedLimit(resource, limit)
    }
}

impl Drop for RaisedLimit {
    fn drop(&mut self) {
        // SAFETY: the call takes a valid `rlimit`.
        unsafe { libc::setrlimit(self.0 as _, &self.1) };
    }
}
