//! The kernel's records, as our events lay them out.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ptprof_decoder::perf::layout::{RECORD_HEADER_SIZE, aux_flag, misc, record};

use crate::procfs::Mapping;
use crate::writer::EVENT_ID;

/// Process and thread, time, CPU and event id.
const TRAILER_SIZE: usize = 32;

/// One whole record from a ring. The kernel wrote it, so its fields are all there.
#[derive(Clone, Copy)]
pub(super) struct KernelRecord<'a>(pub &'a [u8]);

/// What a record says, as far as the recorder cares.
pub(super) enum Fact {
    Exec {
        pid: u32,
    },
    Fork {
        pid: u32,
        tid: u32,
        parent_pid: u32,
    },
    Exit {
        pid: u32,
        tid: u32,
    },
    Map {
        pid: u32,
        tid: u32,
        mapping: Mapping,
    },
    /// Packets were added without loss, which the trace itself shows.
    Packets,
    /// The trace ring filled at this position.
    Truncated {
        position: u64,
    },
    /// The processor left packets out.
    Partial,
    /// A ring of records filled.
    Lost,
    Other,
}

/// Splits what a ring held.
pub(super) fn records(mut bytes: &[u8]) -> impl Iterator<Item = KernelRecord<'_>> {
    std::iter::from_fn(move || {
        let size = u16::from_le_bytes(*bytes.get(6..)?.first_chunk()?);
        let (record, rest) = bytes.split_at_checked(usize::from(size).max(RECORD_HEADER_SIZE))?;
        bytes = rest;
        Some(KernelRecord(record))
    })
}

impl KernelRecord<'_> {
    fn u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(self.0[offset..][..4].try_into().expect("4 bytes were taken"))
    }

    fn u64(self, offset: usize) -> u64 {
        u64::from(self.u32(offset)) | u64::from(self.u32(offset + 4)) << 32
    }

    /// As it goes into the recording, where one event stands for all.
    pub fn encode(self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.0[..self.0.len() - 8]);
        out.extend(EVENT_ID.to_le_bytes());
    }

    pub fn time_ns(self) -> u64 {
        self.u64(self.0.len() - TRAILER_SIZE + 8)
    }

    pub fn fact(self) -> Fact {
        let pid = self.u32(8);
        match self.u32(0) {
            record::COMM if self.u32(4) as u16 & misc::COMM_EXEC != 0 => Fact::Exec { pid },
            record::FORK => Fact::Fork { pid, parent_pid: self.u32(12), tid: self.u32(16) },
            record::EXIT => Fact::Exit { pid, tid: self.u32(16) },
            record::MMAP2 => {
                let path = self.0[72..].split(|&byte| byte == 0).next().unwrap_or_default();
                let mapping = Mapping {
                    start: self.u64(16),
                    length: self.u64(24),
                    offset: self.u64(32),
                    dev: libc::makedev(self.u32(40), self.u32(44)),
                    inode: self.u64(48),
                    prot: self.u32(64),
                    flags: self.u32(68),
                    path: OsStr::from_bytes(path).into(),
                };
                Fact::Map { pid, tid: self.u32(12), mapping }
            }
            record::AUX if self.u64(24) & aux_flag::TRUNCATED != 0 => {
                Fact::Truncated { position: self.u64(8) + self.u64(16) }
            }
            record::AUX if self.u64(24) & aux_flag::PARTIAL != 0 => Fact::Partial,
            record::AUX => Fact::Packets,
            record::LOST => Fact::Lost,
            _ => Fact::Other,
        }
    }
}
