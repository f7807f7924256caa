//! ptprof's own records, which make a recording self-contained.
//!
//! They have perf's obsolete type 65, which `perf script` skips. The payload is a magic, a `u32`
//! kind and that kind's fields, padded with zeros to 8 bytes. A field of bytes has a `u32`
//! length before it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::fields::{Fields, os_string};
use super::layout::{MAX_RECORD_SIZE, RECORD_HEADER_SIZE, record};

/// The version of these records that this crate writes, and the newest that it reads.
pub const FORMAT_VERSION: u32 = 1;

const MAGIC: [u8; 4] = *b"ptpf";
/// The most bytes in one record, leaving room for any kind's fixed fields.
const PIECE_SIZE: usize = MAX_RECORD_SIZE - 56;
/// Descriptions (the command, filters, a reason) are cut to this size, so two fit a record.
const TEXT_SIZE: usize = 32_000;

const INFO: u32 = 1;
const OBJECT: u32 = 2;
const OBJECT_BYTES: u32 = 3;
const CODE: u32 = 4;
const UNKNOWN_CODE: u32 = 5;
const NAMES: u32 = 6;
const END: u32 = 7;

/// What made a recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Backend {
    /// ptprof, with Intel PT.
    Hardware = 0,
    /// ptprof's translator. Its times are stretched.
    Software = 1,
    /// `ptprof import`, from a raw stream.
    Imported = 2,
    /// `perf record`.
    #[default]
    Perf = 3,
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Backend::Hardware => "hardware",
            Backend::Software => "software",
            Backend::Imported => "imported",
            Backend::Perf => "perf",
        })
    }
}

/// Tells whether a file on disk is still the one that was recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileIdentity {
    /// `st_dev`.
    pub dev: u64,
    /// `st_ino`; 0 for an object that is no file.
    pub inode: u64,
    /// The time of the last change of content.
    pub mtime_ns: u64,
}

impl FileIdentity {
    /// The identity of the file that `metadata` describes.
    pub fn of(metadata: &std::fs::Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let seconds = (metadata.mtime() as u64).wrapping_mul(1_000_000_000);
        let mtime_ns = seconds.wrapping_add(metadata.mtime_nsec() as u64);
        FileIdentity { dev: metadata.dev(), inode: metadata.ino(), mtime_ns }
    }
}

/// The syntax of [`Extension::Names`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NamesKind {
    /// Lines of `START SIZE NAME`, as in `/tmp/perf-PID.map`.
    PerfMap = 0,
}

/// One of ptprof's own records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extension<'a> {
    /// Describes the recording, and comes before the other extensions.
    Info {
        /// [`FORMAT_VERSION`] when the file was written.
        format_version: u32,
        /// What recorded.
        backend: Backend,
        /// The program and its arguments, cut after 32,000 bytes.
        command: Vec<OsString>,
        /// The first process.
        pid: u32,
        /// The filters, as the user gave them.
        filters: String,
    },
    /// Describes the file of every later MMAP2 with this path, until the next `Object` with it.
    Object {
        /// As in the MMAP2 records; `[vdso]` is an object too.
        path: PathBuf,
        /// The GNU build id, by which an object that is not embedded is found.
        build_id: Option<Vec<u8>>,
        /// The size of the file.
        size: u64,
        /// Lets a reader map the file instead of gathering its pieces.
        identity: FileIdentity,
        /// Whether `ObjectBytes` follow.
        is_embedded: bool,
    },
    /// The next bytes of the latest `Object`.
    ObjectBytes {
        /// Any number; they are split over records as needed.
        bytes: &'a [u8],
    },
    /// Code that no file holds, lying over whatever is mapped until a later MMAP2 replaces it.
    Code {
        /// The process.
        pid: u32,
        /// The run-time address.
        address: u64,
        /// Since when. It may be earlier than that of the records before.
        time_ns: u64,
        /// Any number; they are split over records as needed.
        bytes: &'a [u8],
    },
    /// Code changed, and the new bytes were not seen.
    UnknownCode {
        /// The process.
        pid: u32,
        /// The run-time address.
        address: u64,
        /// How many bytes.
        length: u64,
        /// Since when.
        time_ns: u64,
    },
    /// The next bytes of the names of a process's generated code.
    Names {
        /// The process.
        pid: u32,
        /// The syntax.
        kind: NamesKind,
        /// Any number; they are split over records as needed.
        bytes: &'a [u8],
    },
    /// The last record. A file with `Info` and no `End` was left by a killed recorder.
    End {
        /// The program's status as a shell reports it.
        exit_status: i32,
        /// Why tracing stopped before the program did.
        incomplete: Option<String>,
    },
}

/// A record that has ptprof's magic and cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MalformedExtension;

impl<'a> Extension<'a> {
    /// Appends whole perf records, as many as the bytes need.
    pub fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Extension::Info { format_version, backend, command, pid, filters } => {
                let mut arguments = Vec::new();
                for argument in command {
                    arguments.extend_from_slice(argument.as_bytes());
                    arguments.push(0);
                }
                Builder::new(out, INFO)
                    .u32(*format_version)
                    .u32(*backend as u32)
                    .u32(*pid)
                    .text(&arguments)
                    .text(filters.as_bytes())
                    .finish();
            }
            Extension::Object { path, build_id, size, identity, is_embedded } => {
                Builder::new(out, OBJECT)
                    .u64(*size)
                    .u64(identity.dev)
                    .u64(identity.inode)
                    .u64(identity.mtime_ns)
                    .u32(u32::from(*is_embedded))
                    .text(build_id.as_deref().unwrap_or_default())
                    .text(path.as_os_str().as_bytes())
                    .finish();
            }
            Extension::ObjectBytes { bytes } => {
                for piece in bytes.chunks(PIECE_SIZE) {
                    Builder::new(out, OBJECT_BYTES).counted(piece).finish();
                }
            }
            Extension::Code { pid, address, time_ns, bytes } => {
                for (index, piece) in bytes.chunks(PIECE_SIZE).enumerate() {
                    let address = address.wrapping_add((index * PIECE_SIZE) as u64);
                    let fixed = Builder::new(out, CODE).u64(address).u64(*time_ns).u32(*pid);
                    fixed.counted(piece).finish();
                }
            }
            Extension::UnknownCode { pid, address, length, time_ns } => {
                let fixed = Builder::new(out, UNKNOWN_CODE).u64(*address).u64(*time_ns).u32(*pid);
                fixed.u64(*length).finish();
            }
            Extension::Names { pid, kind, bytes } => {
                for piece in bytes.chunks(PIECE_SIZE) {
                    Builder::new(out, NAMES).u32(*pid).u32(*kind as u32).counted(piece).finish();
                }
            }
            Extension::End { exit_status, incomplete } => {
                Builder::new(out, END)
                    .u32(*exit_status as u32)
                    .u32(u32::from(incomplete.is_some()))
                    .text(incomplete.as_deref().unwrap_or_default().as_bytes())
                    .finish();
            }
        }
    }

    /// Reads the payload of a record of type 65. Gives `None` for another tool's record.
    pub fn parse(payload: &'a [u8]) -> Result<Option<Self>, MalformedExtension> {
        let Some(rest) = payload.strip_prefix(&MAGIC) else { return Ok(None) };
        Self::parse_fields(Fields(rest)).map(Some).ok_or(MalformedExtension)
    }

    fn parse_fields(mut fields: Fields<'a>) -> Option<Self> {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Some(match fields.u32()? {
            INFO => Extension::Info {
                format_version: fields.u32()?,
                backend: *[Backend::Hardware, Backend::Software, Backend::Imported, Backend::Perf]
                    .get(fields.u32()? as usize)?,
                pid: fields.u32()?,
                command: (fields.counted()?.split_inclusive(|&byte| byte == 0))
                    .map(|argument| os_string(argument.strip_suffix(&[0]).unwrap_or(argument)))
                    .collect(),
                filters: text(fields.counted()?),
            },
            OBJECT => Extension::Object {
                size: fields.u64()?,
                identity: FileIdentity {
                    dev: fields.u64()?,
                    inode: fields.u64()?,
                    mtime_ns: fields.u64()?,
                },
                is_embedded: fields.u32()? != 0,
                build_id: Some(fields.counted()?.to_vec()).filter(|id| !id.is_empty()),
                path: os_string(fields.counted()?).into(),
            },
            OBJECT_BYTES => Extension::ObjectBytes { bytes: fields.counted()? },
            CODE => Extension::Code {
                address: fields.u64()?,
                time_ns: fields.u64()?,
                pid: fields.u32()?,
                bytes: fields.counted()?,
            },
            UNKNOWN_CODE => Extension::UnknownCode {
                address: fields.u64()?,
                time_ns: fields.u64()?,
                pid: fields.u32()?,
                length: fields.u64()?,
            },
            NAMES => Extension::Names {
                pid: fields.u32()?,
                kind: (fields.u32()? == NamesKind::PerfMap as u32).then_some(NamesKind::PerfMap)?,
                bytes: fields.counted()?,
            },
            END => Extension::End {
                exit_status: fields.u32()? as i32,
                incomplete: (fields.u32()? != 0).then_some(text(fields.counted()?)),
            },
            _ => return None,
        })
    }
}

/// Appends one record, field by field.
struct Builder<'o> {
    out: &'o mut Vec<u8>,
    start: usize,
}

impl<'o> Builder<'o> {
    fn new(out: &'o mut Vec<u8>, kind: u32) -> Self {
        let start = out.len();
        Builder { out, start }.u32(record::EXTENSION).u32(0).raw(&MAGIC).u32(kind)
    }

    fn raw(self, bytes: &[u8]) -> Self {
        self.out.extend_from_slice(bytes);
        self
    }

    fn u32(self, value: u32) -> Self {
        self.raw(&value.to_le_bytes())
    }

    fn u64(self, value: u64) -> Self {
        self.raw(&value.to_le_bytes())
    }

    fn counted(self, bytes: &[u8]) -> Self {
        self.u32(bytes.len() as u32).raw(bytes)
    }

    fn text(self, bytes: &[u8]) -> Self {
        self.counted(&bytes[..bytes.len().min(TEXT_SIZE)])
    }

    fn finish(self) {
        let size = (self.out.len() - self.start).next_multiple_of(8);
        self.out.resize(self.start + size, 0);
        let size = u16::try_from(size).expect("fields are cut to fit a record");
        self.out[self.start..][6..RECORD_HEADER_SIZE].copy_from_slice(&size.to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_all(mut bytes: &[u8]) -> Vec<Extension<'_>> {
        let mut records = Vec::new();
        while !bytes.is_empty() {
            let size = usize::from(u16::from_le_bytes([bytes[6], bytes[7]]));
            assert_eq!((bytes[0], size % 8), (65, 0));
            records.push(Extension::parse(&bytes[8..size]).unwrap().unwrap());
            bytes = &bytes[size..];
        }
        records
    }

    #[test]
    fn every_kind_reads_back() {
        let records = [
            Extension::Info {
                format_version: FORMAT_VERSION,
                backend: Backend::Software,
                command: vec![os_string(b"a \xff"), OsString::new(), "c".into()],
                pid: 7,
                filters: "main".into(),
            },
            Extension::Object {
                path: "/bin/x".into(),
                build_id: Some(vec![1, 2, 3]),
                size: 3,
                identity: FileIdentity { dev: 1, inode: 2, mtime_ns: 3 },
                is_embedded: true,
            },
            Extension::ObjectBytes { bytes: b"abc" },
            Extension::Code { pid: 7, address: 0x1000, time_ns: 5, bytes: b"\xc3" },
            Extension::UnknownCode { pid: 7, address: 0x1000, length: 9, time_ns: 6 },
            Extension::Names { pid: 7, kind: NamesKind::PerfMap, bytes: b"1000 1 f\n" },
            Extension::End { exit_status: -1, incomplete: Some("disk full".into()) },
            Extension::End { exit_status: 0, incomplete: None },
        ];
        let mut out = Vec::new();
        records.iter().for_each(|record| record.encode(&mut out));
        assert_eq!(parse_all(&out), records);
    }

    #[test]
    fn long_code_is_split_at_rising_addresses() {
        let code: Vec<u8> = (0..200_000u32).map(|index| (index % 251) as u8).collect();
        let mut out = Vec::new();
        Extension::Code { pid: 1, address: 0x1000, time_ns: 2, bytes: &code }.encode(&mut out);
        let mut joined = Vec::new();
        for record in parse_all(&out) {
            let Extension::Code { address, bytes, .. } = record else { panic!("{record:?}") };
            assert_eq!(address, 0x1000 + joined.len() as u64);
            joined.extend_from_slice(bytes);
        }
        assert_eq!(joined, code);
    }
}
