//! What `/proc` tells about another process.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::os::PAGE_SIZE;

/// perf's name for a mapping of no file.
pub(crate) const ANONYMOUS: &str = "//anon";

/// A range of a process's memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mapping {
    pub start: u64,
    pub length: u64,
    /// In the file.
    pub offset: u64,
    /// `PROT_*` bits.
    pub prot: u32,
    /// `MAP_SHARED` or `MAP_PRIVATE`, and perhaps other `MAP_*` bits.
    pub flags: u32,
    /// As the kernel names it; [`ANONYMOUS`] if it does not.
    pub path: PathBuf,
    pub dev: u64,
    /// 0 if there is no file.
    pub inode: u64,
}

impl Mapping {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.length)
    }

    pub fn is_executable(&self) -> bool {
        self.prot & libc::PROT_EXEC as u32 != 0
    }

    /// Whether its bytes can change without a system call.
    pub fn is_volatile(&self) -> bool {
        self.prot & libc::PROT_WRITE as u32 != 0 || self.flags & libc::MAP_SHARED as u32 != 0
    }

    /// Parses a line of `/proc/PID/maps`.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut text = || std::str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = text()?.split_once('-')?;
        let &[read, write, execute, sharing] = text()?.as_bytes() else { return None };
        let offset = hex(text()?)?;
        let (major, minor) = text()?.split_once(':')?;
        let inode = text()?.parse().ok()?;
        let path = OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start());
        let bit = |letter, bit| if letter == b'-' { 0 } else { bit as u32 };
        Some(Mapping {
            start: hex(start)?,
            length: hex(end)?.checked_sub(hex(start)?)?,
            offset,
            prot: bit(read, libc::PROT_READ)
                | bit(write, libc::PROT_WRITE)
                | bit(execute, libc::PROT_EXEC),
            flags: if sharing == b's' { libc::MAP_SHARED } else { libc::MAP_PRIVATE } as u32,
            path: if path.is_empty() { ANONYMOUS.into() } else { path.into() },
            dev: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
            inode,
        })
    }
}

/// All mappings of the process that has this thread, by address.
pub(crate) fn mappings(tid: u32) -> io::Result<Vec<Mapping>> {
    Ok(parse_mappings(&fs::read(format!("/proc/{tid}/maps"))?))
}

/// The mappings in the text of `/proc/PID/maps`.
pub(crate) fn parse_mappings(text: &[u8]) -> Vec<Mapping> {
    text.split(|&byte| byte == b'\n').filter_map(Mapping::parse).collect()
}

/// Copies memory of the process that has this thread, whatever its protection.
pub(crate) fn read_memory(tid: u32, range: Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    File::open(format!("/proc/{tid}/mem"))?.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}

/// The value of a line of `/proc/PID/status`.
pub(crate) fn status_field(tid: u32, name: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

/// The threads of a process.
pub(crate) fn threads(pid: u32) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

/// The name of a thread, unless it has ended.
pub(crate) fn thread_name(tid: u32) -> Option<Vec<u8>> {
    let mut line = fs::read(format!("/proc/{tid}/task/{tid}/comm")).ok()?;
    line.pop();
    Some(line)
}

/// A process's `pagemap`.
pub(crate) struct PageMap(File);

impl PageMap {
    pub fn open(tid: u32) -> io::Result<Self> {
        File::open(format!("/proc/{tid}/pagemap")).map(PageMap)
    }

    /// Whether any of these pages is the process's own, as one of a privately mapped file is once
    /// it has been written to.
    pub fn has_private_pages(&self, range: Range<u64>) -> io::Result<bool> {
        const IS_PRESENT_OR_SWAPPED: u8 = 0xc0;
        const IS_FILE_PAGE: u8 = 0x20;
        let mut entries = vec![[0; 8]; ((range.end - range.start) / PAGE_SIZE) as usize];
        self.0.read_exact_at(entries.as_flattened_mut(), range.start / PAGE_SIZE * 8)?;
        let is_private = |flags| flags & IS_PRESENT_OR_SWAPPED != 0 && flags & IS_FILE_PAGE == 0;
        Ok(entries.iter().any(|&[.., flags]| is_private(flags)))
    }
}

/// Some fields of a thread's `stat`.
pub(crate) struct Stat {
    /// On a CPU, or waiting for one.
    pub is_running: bool,
    pub is_exiting: bool,
    /// Since boot.
    start_time: Duration,
}

impl Stat {
    pub fn of(tid: u32) -> Option<Self> {
        const PF_EXITING: u32 = 4;
        const MILLISECONDS_PER_TICK: u64 = 10;
        let line = fs::read(format!("/proc/{tid}/task/{tid}/stat")).ok()?;
        // The name before them may hold any byte.
        let fields = std::str::from_utf8(&line[memchr::memrchr(b')', &line)? + 1..]).ok()?;
        let field = |number: usize| fields.split_whitespace().nth(number - 3);
        Some(Stat {
            is_running: field(3)? == "R",
            is_exiting: field(9)?.parse::<u32>().ok()? & PF_EXITING != 0,
            start_time: Duration::from_millis(
                field(22)?.parse::<u64>().ok()? * MILLISECONDS_PER_TICK,
            ),
        })
    }

    pub fn started(&self) -> Option<SystemTime> {
        let uptime = fs::read_to_string("/proc/uptime").ok()?;
        let uptime = Duration::try_from_secs_f64(uptime.split(' ').next()?.parse().ok()?).ok()?;
        SystemTime::now().checked_sub(uptime.saturating_sub(self.start_time))
    }
}

/// Where this process finds an absolute path of another mount namespace.
pub(crate) fn seen_from(tid: u32, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/{tid}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

/// Opens a path for reading unless it is a device, a FIFO or the like.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let not_regular = || io::Error::other("not a regular file");
    if !fs::metadata(path)?.is_file() {
        return Err(not_regular());
    }
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(not_regular()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let mapping = Mapping::parse(b"1000-3000 r-xp 00002000 fe:01 77     /a b/\xff").unwrap();
        let path = OsStr::from_bytes(b"/a b/\xff").into();
        let (start, length, offset, dev) = (0x1000, 0x2000, 0x2000, libc::makedev(0xfe, 1));
        let expected = Mapping { start, length, offset, prot: 5, flags: 2, path, dev, inode: 77 };
        assert_eq!(mapping, expected);
    }

    #[test]
    fn a_mapping_without_a_name_is_anonymous() {
        let mapping = Mapping::parse(b"1000-2000 rwxp 00000000 00:00 0 ").unwrap();
        assert_eq!(mapping.path.as_os_str(), ANONYMOUS);
        assert!(mapping.is_volatile() && mapping.is_executable());
    }
}
