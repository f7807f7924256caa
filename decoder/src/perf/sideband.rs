//! The kernel's records about threads, mappings and the trace buffer.

use std::ops::Range;
use std::path::PathBuf;

use super::attributes::SampleId;
use super::fields::{Fields, os_string};
use super::layout::{misc, record};

const PROT_EXEC: u32 = 4;

/// A side-band record about the thread `tid` of process `pid`.
pub(crate) struct Event {
    /// 0 if the record has none.
    pub time_ns: u64,
    pub cpu: Option<u32>,
    pub pid: u32,
    pub tid: u32,
    pub kind: EventKind,
}

pub(crate) enum EventKind {
    Name {
        name: Box<str>,
        is_exec: bool,
    },
    Fork {
        parent_pid: u32,
        parent_tid: u32,
        is_synthetic: bool,
    },
    Exit,
    Map(Box<Map>),
    /// Tracing starts afresh for the thread.
    TraceStart,
    SwitchIn,
    SwitchOut,
    /// Records were dropped since the previous one of this CPU.
    Lost,
}

/// An executable mapping.
pub(crate) struct Map {
    pub range: Range<u64>,
    pub offset: u64,
    pub path: PathBuf,
    pub build_id: Option<Vec<u8>>,
    /// Which of the recording's own object records describes the file.
    pub described: Option<usize>,
}

/// An AUX record: a thread added bytes to a trace buffer.
pub(crate) struct AuxNote {
    pub time_ns: u64,
    pub cpu: Option<u32>,
    pub tid: u32,
    /// Offsets as in AUXTRACE records.
    pub range: Range<u64>,
    pub flags: u64,
}

/// The kernel rewrote some of its code.
pub(crate) struct TextPoke {
    pub time_ns: u64,
    pub address: u64,
    pub bytes: Vec<u8>,
}

pub(super) enum Sideband {
    Event(Event),
    Aux(AuxNote),
    TextPoke(TextPoke),
    Irrelevant,
}

/// Whether [`parse`] knows records of this type.
pub(super) fn is_sideband(kind: u32) -> bool {
    use record::*;
    matches!(kind, MMAP | LOST | COMM | EXIT | FORK | MMAP2 | AUX | ITRACE_START)
        || matches!(kind, SWITCH | SWITCH_CPU_WIDE | TEXT_POKE)
}

/// Reads the body of a record. `None` means that it is damaged.
pub(super) fn parse(kind: u32, flags: u16, body: &[u8], id: SampleId) -> Option<Sideband> {
    let mut fields = Fields(body);
    let (time_ns, cpu) = (id.time_ns.unwrap_or(0), id.cpu);
    let (mut pid, mut tid) = id.task.unwrap_or((u32::MAX, u32::MAX));
    let kind = match kind {
        record::COMM => {
            (pid, tid) = (fields.u32()?, fields.u32()?);
            let name = String::from_utf8_lossy(fields.string()).into();
            EventKind::Name { name, is_exec: flags & misc::COMM_EXEC != 0 }
        }
        record::FORK | record::EXIT => {
            let (parent_pid, parent_tid);
            (pid, parent_pid) = (fields.u32()?, fields.u32()?);
            (tid, parent_tid) = (fields.u32()?, fields.u32()?);
            let is_synthetic = flags & misc::FORK_SYNTHETIC != 0;
            match kind {
                record::FORK => EventKind::Fork { parent_pid, parent_tid, is_synthetic },
                _ => EventKind::Exit,
            }
        }
        record::MMAP | record::MMAP2 => {
            (pid, tid) = (fields.u32()?, fields.u32()?);
            let (start, length, offset) = (fields.u64()?, fields.u64()?, fields.u64()?);
            let (mut build_id, mut is_code) = (None, flags & misc::MMAP_DATA == 0);
            if kind == record::MMAP2 {
                let (file, protection, _flags) = (fields.bytes(24)?, fields.u32()?, fields.u32()?);
                let id = &file[4..][..usize::from(file[0].min(20))];
                build_id =
                    (flags & misc::MMAP_BUILD_ID != 0 && !id.is_empty()).then(|| id.to_vec());
                is_code &= protection == 0 || protection & PROT_EXEC != 0;
            }
            if !is_code {
                return Some(Sideband::Irrelevant);
            }
            let (range, path) = (start..start.saturating_add(length), os_string(fields.string()));
            let map = Map { range, offset, path: path.into(), build_id, described: None };
            EventKind::Map(Box::new(map))
        }
        record::ITRACE_START => {
            (pid, tid) = (fields.u32()?, fields.u32()?);
            EventKind::TraceStart
        }
        record::SWITCH | record::SWITCH_CPU_WIDE if flags & misc::SWITCH_OUT != 0 => {
            EventKind::SwitchOut
        }
        record::SWITCH | record::SWITCH_CPU_WIDE => EventKind::SwitchIn,
        record::LOST => EventKind::Lost,
        record::AUX => {
            let (offset, size, flags) = (fields.u64()?, fields.u64()?, fields.u64()?);
            let range = offset..offset.checked_add(size)?;
            return Some(Sideband::Aux(AuxNote { time_ns, cpu, tid, range, flags }));
        }
        record::TEXT_POKE => {
            let (address, old_size, new_size) = (fields.u64()?, fields.u16()?, fields.u16()?);
            fields.bytes(old_size.into())?;
            let bytes = fields.bytes(new_size.into())?.to_vec();
            return Some(Sideband::TextPoke(TextPoke { time_ns, address, bytes }));
        }
        _ => return Some(Sideband::Irrelevant),
    };
    Some(Sideband::Event(Event { time_ns, cpu, pid, tid, kind }))
}
