//! The encoding of perf's own records.

use std::os::unix::ffi::OsStrExt;

use ptprof_decoder::perf::layout::{KERNEL_PID, RECORD_HEADER_SIZE, misc, record};

use crate::procfs::Mapping;

/// Builds one record, field by field.
pub(super) struct Record(Vec<u8>);

impl Record {
    pub fn new(kind: u32, misc: u16) -> Self {
        Record(Vec::with_capacity(64)).u32(kind).u32(misc.into())
    }

    pub fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_le_bytes())
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// With at least one NUL after it, up to a multiple of 8.
    pub fn string(self, text: &[u8]) -> Self {
        let mut record = self.bytes(&text[..text.len().min(libc::PATH_MAX as usize)]).bytes(&[0]);
        record.0.resize(record.0.len().next_multiple_of(8), 0);
        record
    }

    pub fn finish(mut self) -> Vec<u8> {
        let size = u16::try_from(self.0.len()).expect("strings are cut to fit a record");
        self.0[6..RECORD_HEADER_SIZE].copy_from_slice(&size.to_le_bytes());
        self.0
    }
}

pub(super) fn comm(pid: u32, tid: u32, name: &[u8], is_exec: bool) -> Record {
    let misc = if is_exec { misc::COMM_EXEC } else { 0 };
    Record::new(record::COMM, misc).u32(pid).u32(tid).string(&name[..name.len().min(15)])
}

/// FORK or EXIT. Each pair is a process and a thread.
pub(super) fn task(kind: u32, task: (u32, u32), parent: (u32, u32), time_ns: u64) -> Record {
    Record::new(kind, 0).u32(task.0).u32(parent.0).u32(task.1).u32(parent.1).u64(time_ns)
}

pub(super) fn mmap2(pid: u32, tid: u32, mapping: &Mapping) -> Record {
    let mode = if pid == KERNEL_PID { misc::KERNEL } else { misc::USER };
    Record::new(record::MMAP2, mode)
        .u32(pid)
        .u32(tid)
        .u64(mapping.start)
        .u64(mapping.length)
        .u64(mapping.offset)
        .u32(libc::major(mapping.dev))
        .u32(libc::minor(mapping.dev))
        .u64(mapping.inode)
        .u64(0)
        .u32(mapping.prot)
        .u32(mapping.flags)
        .string(mapping.path.as_os_str().as_bytes())
}
