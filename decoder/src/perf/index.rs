//! One pass over a perf.data file, which keeps the side-band and notes where the trace lies.
//!
//! Trace and embedded objects are stepped over, not read.

use std::ops::Range;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::attributes::{Attribute, Attributes};
use super::compressed::Decompressor;
use super::extension::{Backend, Extension, FORMAT_VERSION, FileIdentity};
use super::features::Features;
use super::fields::Fields;
use super::layout::{self, MAGIC, PIPE_HEADER_SIZE, RECORD_HEADER_SIZE, record};
use super::sideband::{self, AuxNote, Event, EventKind, Sideband, TextPoke};
use super::trace_info::TraceInfo;
use crate::bytes::{Bytes, Trail};
use crate::config::TraceConfig;
use crate::error::Defect;
use crate::limits;
use crate::recording::Info;

/// An AUXTRACE record.
pub(crate) struct TracePiece {
    /// Where its trace lies in the file, padding included.
    pub bytes: Range<usize>,
    /// Its place in its ring's endless stream.
    pub offset: u64,
    pub reference_tsc: u64,
    pub ring: u32,
    pub tid: u32,
    pub cpu: Option<u32>,
    /// The file ends before the trace does.
    pub is_cut_short: bool,
}

/// An object record, with the places of its bytes in the file.
#[derive(Clone)]
pub(crate) struct DescribedObject {
    pub build_id: Option<Vec<u8>>,
    pub size: u64,
    pub identity: FileIdentity,
    pub pieces: Option<Vec<Range<usize>>>,
}

/// A record of code that no file holds.
pub(crate) struct CodeRecord<'a> {
    pub pid: u32,
    pub time_ns: u64,
    pub range: Range<u64>,
    /// `None` if the code changed unseen.
    pub bytes: Option<&'a [u8]>,
    /// How many events precede it in the file, which breaks ties in time.
    pub sequence: usize,
}

/// What a file holds, in file order.
#[derive(Default)]
pub(crate) struct Index<'a> {
    pub info: Info,
    pub config: TraceConfig,
    pub trace_info: TraceInfo,
    pub features: Features,
    pub events: Vec<Event>,
    /// Some events have no time, so their order against the trace is unknown.
    pub lacks_event_times: bool,
    pub aux_notes: Vec<AuxNote>,
    pub text_pokes: Vec<TextPoke>,
    pub trace: Vec<TracePiece>,
    pub objects: Vec<DescribedObject>,
    pub code: Vec<CodeRecord<'a>>,
    pub jit_names: FxHashMap<u32, Vec<u8>>,
}

struct Record<'a> {
    kind: u32,
    flags: u16,
    payload: &'a [u8],
}

impl<'a> Record<'a> {
    /// The size that the record at the start of `bytes` claims.
    fn size(bytes: &[u8]) -> Option<usize> {
        Fields(bytes.get(6..)?).u16().map(usize::from)
    }

    fn parse(bytes: &'a [u8]) -> Option<Record<'a>> {
        let mut fields = Fields(bytes);
        let payload = bytes.get(RECORD_HEADER_SIZE..Self::size(bytes)?)?;
        Some(Record { kind: fields.u32()?, flags: fields.u16()?, payload })
    }
}

struct Reader<'a> {
    file: &'a Bytes,
    index: Index<'a>,
    attributes: Attributes,
    decompressor: Option<Decompressor>,
    object_by_path: FxHashMap<PathBuf, usize>,
    has_trace_info: bool,
    has_end: bool,
}

impl<'a> Index<'a> {
    pub fn read(file: &'a Bytes) -> Result<Index<'a>, Defect> {
        let mut reader = Reader {
            file,
            index: Index::default(),
            attributes: Attributes::default(),
            decompressor: None,
            object_by_path: FxHashMap::default(),
            has_trace_info: false,
            has_end: false,
        };
        let data = reader.read_header()?;
        match reader.read_records(data) {
            Err(Defect::Damaged { part, offset }) if reader.has_trace_info => {
                reader.index.mark_incomplete(format!(
                    "the file is damaged or cut short: nothing after the {part} at byte {offset} was read"
                ));
            }
            result => result?,
        }
        if !reader.has_trace_info {
            return Err(Defect::NoTrace);
        }
        let mut index = reader.index;
        if index.info.backend != Backend::Perf && !reader.has_end {
            index.mark_incomplete("the recorder was killed".into());
        }
        index.config = index.trace_info.config(&reader.attributes, index.features.cpu)?;
        Ok(index)
    }

    /// Keeps the first reason.
    pub fn mark_incomplete(&mut self, reason: String) {
        self.info.incomplete.get_or_insert(reason);
    }
}

/// Reads an `(offset, size)` pair.
fn section(fields: &mut Fields) -> Option<Range<usize>> {
    let (offset, size) =
        (usize::try_from(fields.u64()?).ok()?, usize::try_from(fields.u64()?).ok()?);
    Some(offset..offset.checked_add(size)?)
}

impl<'a> Reader<'a> {
    /// Reads the attributes and features, and tells where the records are.
    fn read_header(&mut self) -> Result<Range<usize>, Defect> {
        let file: &'a [u8] = self.file;
        let damaged = |part, offset| Defect::Damaged { part, offset };
        let mut fields = Fields(file.strip_prefix(&MAGIC).ok_or(Defect::NotPerfData)?);
        if fields.u64() == Some(PIPE_HEADER_SIZE as u64) {
            return Ok(PIPE_HEADER_SIZE..file.len());
        }
        let (Some(entry_size @ 64..=4096), Some(attributes), Some(data), Some(feature_bits)) = (
            fields.u64(),
            section(&mut fields),
            section(&mut fields),
            file.get(layout::FEATURE_BITS_OFFSET..layout::FILE_HEADER_SIZE),
        ) else {
            return Err(damaged("header", 0));
        };

        let bad_attributes = || damaged("list of events", attributes.start);
        let entries = file.get(attributes.clone()).ok_or_else(bad_attributes)?;
        for entry in entries.chunks_exact(entry_size as usize) {
            let ids = section(&mut Fields(&entry[entry.len() - 16..]));
            let parsed = Attribute::parse(entry).zip(ids.and_then(|ids| file.get(ids)));
            let (attribute, ids) = parsed.ok_or_else(bad_attributes)?;
            self.attributes.add(attribute, ids)?;
        }

        // A killed perf leaves the size 0. A killed ptprof leaves it behind, and no features.
        if data.is_empty() {
            self.index.mark_incomplete("the recorder was killed".into());
        }
        if data.is_empty() || feature_bits.iter().all(|&bits| bits == 0) {
            return Ok(data.start..file.len().max(data.end));
        }
        let mut table = Fields(file.get(data.end..).unwrap_or_default());
        for number in (0..256).filter(|bit| feature_bits[bit / 8] >> (bit % 8) & 1 != 0) {
            let content = section(&mut table).and_then(|range| file.get(range));
            if content.and_then(|bytes| self.index.features.read(number as u32, bytes)).is_none() {
                self.index.mark_incomplete("the end of the file is damaged or missing".into());
            }
        }
        Ok(data)
    }

    fn read_records(&mut self, data: Range<usize>) -> Result<(), Defect> {
        let file: &'a [u8] = &self.file[..data.end.min(self.file.len())];
        let mut trail = Trail::new(self.file, data.start);
        let mut offset = data.start;
        while offset < data.end {
            let damaged = Defect::Damaged { part: "record", offset };
            let Some(record) = file.get(offset..).and_then(Record::parse) else {
                return Err(damaged);
            };
            let end = offset + RECORD_HEADER_SIZE + record.payload.len();
            let mut fields = Fields(record.payload);
            let mut trailing = 0;
            match record.kind {
                record::AUXTRACE => {
                    trailing = self.note_trace(fields, end, file.len()).ok_or(damaged)?
                }
                record::HEADER_TRACING_DATA => trailing = fields.u32().ok_or(damaged)? as usize,
                record::EXTENSION => self.read_extension(record.payload, offset)?,
                record::COMPRESSED => self.read_compressed(record.payload, offset)?,
                record::COMPRESSED2 => {
                    let payload = fields.u64().and_then(|size| fields.bytes(size.try_into().ok()?));
                    self.read_compressed(payload.ok_or(damaged)?, offset)?;
                }
                _ => self.read_plain(&record, offset)?,
            }
            self.check_size()?;
            offset = (end.checked_add(trailing).filter(|&next| next <= file.len()))
                .ok_or(Defect::Damaged { part: "record", offset })?;
            trail.reach(offset);
        }
        Ok(())
    }

    fn check_size(&self) -> Result<(), Defect> {
        let Index { events, aux_notes, text_pokes, trace, code, objects, .. } = &self.index;
        limits::OBJECTS.check(objects.len())?;
        let records = events.len() + aux_notes.len() + text_pokes.len() + trace.len() + code.len();
        limits::RECORDS.check(records)
    }

    /// Notes the trace that begins at `start`, and gives the size that it should have.
    fn note_trace(&mut self, mut fields: Fields, start: usize, file_end: usize) -> Option<usize> {
        let size = usize::try_from(fields.u64()?).ok()?;
        let end = start.checked_add(size)?;
        self.index.trace.push(TracePiece {
            bytes: start..end.min(file_end),
            offset: fields.u64()?,
            reference_tsc: fields.u64()?,
            ring: fields.u32()?,
            tid: fields.u32()?,
            cpu: Some(fields.u32()?).filter(|&cpu| cpu != u32::MAX),
            is_cut_short: end > file_end,
        });
        Some(size)
    }

    fn read_compressed(&mut self, payload: &[u8], offset: usize) -> Result<(), Defect> {
        let mut decompressor = self.decompressor.take().map_or_else(Decompressor::new, Ok)?;
        decompressor.feed(payload, offset, |bytes| {
            let mut rest = bytes;
            while let Some(size) = Record::size(rest).filter(|&size| size <= rest.len()) {
                let damaged = Defect::Damaged { part: "compressed record", offset };
                self.read_plain(&Record::parse(rest).ok_or(damaged)?, offset)?;
                rest = &rest[size..];
            }
            self.check_size()?;
            Ok(bytes.len() - rest.len())
        })?;
        self.decompressor = Some(decompressor);
        Ok(())
    }

    /// Reads a record of which nothing is borrowed.
    fn read_plain(&mut self, record: &Record, offset: usize) -> Result<(), Defect> {
        let damaged = || Defect::Damaged { part: "record", offset };
        let &Record { kind, flags, payload } = record;
        let index = &mut self.index;
        match kind {
            record::AUXTRACE_INFO => {
                index.trace_info = TraceInfo::parse(payload).ok_or(Defect::NoTrace)?;
                self.has_trace_info = true;
            }
            record::HEADER_ATTR => {
                let size = payload.get(4..).and_then(|rest| Fields(rest).u32());
                let ids = size.and_then(|size| payload.get(size as usize..));
                let (attribute, ids) = Attribute::parse(payload).zip(ids).ok_or_else(damaged)?;
                self.attributes.add(attribute, ids)?;
            }
            record::HEADER_FEATURE => {
                let mut fields = Fields(payload);
                let number = fields.u64().ok_or_else(damaged)?;
                index.features.read(number as u32, fields.0).ok_or_else(damaged)?;
            }
            record::HEADER_BUILD_ID => {
                index.features.read_build_id(flags, payload).ok_or_else(damaged)?;
            }
            _ if sideband::is_sideband(kind) => {
                let (body, id) = self.attributes.split(payload).ok_or_else(damaged)?;
                match sideband::parse(kind, flags, body, id).ok_or_else(damaged)? {
                    Sideband::Event(mut event) => {
                        if let EventKind::Map(map) = &mut event.kind {
                            map.described = self.object_by_path.get(&map.path).copied();
                        }
                        index.lacks_event_times |= id.time_ns.is_none();
                        index.events.push(event);
                    }
                    Sideband::Aux(note) => index.aux_notes.push(note),
                    Sideband::TextPoke(poke) => index.text_pokes.push(poke),
                    Sideband::Irrelevant => {}
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn read_extension(&mut self, payload: &'a [u8], offset: usize) -> Result<(), Defect> {
        let damaged = || Defect::Damaged { part: "record", offset };
        let Some(extension) = Extension::parse(payload).map_err(|_| damaged())? else {
            return Ok(());
        };
        let index = &mut self.index;
        let mut add_code = |pid, address: u64, length, time_ns, bytes| {
            let range = address..address.checked_add(length).ok_or_else(damaged)?;
            index.code.push(CodeRecord {
                pid,
                time_ns,
                range,
                bytes,
                sequence: index.events.len(),
            });
            Ok::<(), Defect>(())
        };
        match extension {
            Extension::Code { pid, address, time_ns, bytes } => {
                add_code(pid, address, bytes.len() as u64, time_ns, Some(bytes))?;
            }
            Extension::UnknownCode { pid, address, length, time_ns } => {
                add_code(pid, address, length, time_ns, None)?;
            }
            Extension::Info { format_version, .. } if format_version > FORMAT_VERSION => {
                return Err(Defect::NewerFormat(format_version));
            }
            Extension::Info { format_version, backend, command, pid, filters } => {
                let incomplete = index.info.incomplete.take();
                let exit_status = None;
                index.info = Info {
                    command,
                    pid,
                    backend,
                    format_version,
                    filters,
                    incomplete,
                    exit_status,
                };
            }
            Extension::Object { path, build_id, size, identity, is_embedded } => {
                self.object_by_path.insert(path, index.objects.len());
                let pieces = is_embedded.then(Vec::new);
                index.objects.push(DescribedObject { build_id, size, identity, pieces });
            }
            Extension::ObjectBytes { bytes } => {
                let pieces = index.objects.last_mut().and_then(|object| object.pieces.as_mut());
                let start = bytes.as_ptr().addr() - self.file.as_ptr().addr();
                pieces.ok_or_else(damaged)?.push(start..start + bytes.len());
            }
            Extension::Names { pid, kind: _, bytes } => {
                index.jit_names.entry(pid).or_default().extend_from_slice(bytes);
            }
            Extension::End { exit_status, incomplete } => {
                self.has_end = true;
                index.info.exit_status = Some(exit_status);
                index.info.incomplete = incomplete.or(index.info.incomplete.take());
            }
        }
        Ok(())
    }
}
