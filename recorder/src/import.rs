//! Wraps a raw packet stream from another tool, and the code that it ran, in a recording.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use object::{Object as _, ObjectSegment, SegmentFlags};
use ptprof_decoder::Backend;

use crate::error::Error;
use crate::options::{Outcome, Output};
use crate::procfs::{Mapping, open_regular};
use crate::writer::{Content, Header, Object, Writer};

/// A raw stream does not say whose it is.
const PID: u32 = 1;

/// A raw stream and what is known about it.
#[derive(Clone, Debug, Default)]
pub struct Import {
    /// The packets. What precedes the first PSB is skipped when they are read.
    pub trace: PathBuf,
    /// For a ring that was saved as it lay in memory: the offset of its oldest byte.
    pub wrap_offset: u64,
    /// ELF files, each with the address of its lowest segment unless it ran where it was linked.
    pub elf_files: Vec<(PathBuf, Option<u64>)>,
    /// Files of bare code, each with its address. They lie over the ELF files.
    pub raw_files: Vec<(PathBuf, u64)>,
    /// The family, model and stepping of the processor, which decide the errata.
    pub cpu: Option<(u32, u32, u32)>,
}

/// Writes a recording of one thread, without time.
pub fn import(import: &Import, output: &Output) -> Result<Outcome, Error> {
    let mut packets = read(&import.trace)?;
    if packets.starts_with(&ptprof_decoder::perf::layout::MAGIC) {
        return Err(unusable(&import.trace, "it is a perf.data file; `ptprof report` reads it"));
    }
    if import.wrap_offset > packets.len() as u64 {
        return Err(unusable(&import.trace, "it is shorter than the offset of --wrap"));
    }
    packets.rotate_left(import.wrap_offset as usize);
    if ptprof_decoder::find_psb(&packets).is_none() {
        return Err(unusable(&import.trace, "it has no PSB packet; give --pt raw Intel PT data"));
    }

    let program = import.elf_files.first().map_or(&import.trace, |(path, _)| path);
    let header = Header::new(Backend::Imported, &[program.into()], PID);
    let writer = Writer::create(output, Header { cpu: import.cpu, traces_kernel: true, ..header })?;
    writer.comm(PID, PID, program.file_name().unwrap_or_default().as_encoded_bytes(), false, 0);
    for (path, base) in &import.elf_files {
        let file = open_regular(path).map_err(|cause| unusable(path, cause))?;
        let path = fs::canonicalize(path).map_err(|cause| unusable(path, cause))?;
        let mappings = text_mappings(&file, &path, *base)?;
        writer.object(&Object { path, content: Content::File(file) });
        mappings.iter().for_each(|mapping| writer.bare_mapping(PID, PID, mapping, 0));
    }
    for (path, address) in &import.raw_files {
        let code = read(path)?;
        if address.checked_add(code.len() as u64).is_none() {
            return Err(unusable(path, "it would pass the end of memory; check its address"));
        }
        writer.code(PID, *address, 0, &code);
    }
    // One record, since perf cannot read a packet that straddles two.
    writer.trace(0, PID, None, 0, &packets);
    writer.finish(0, None)
}

/// Where the executable segments were.
fn text_mappings(file: &File, path: &Path, base: Option<u64>) -> Result<Vec<Mapping>, Error> {
    let cache = object::ReadCache::new(file);
    let elf = object::File::parse(&cache)
        .map_err(|_| unusable(path, "it is not an ELF file; use --raw for bare code"))?;
    let lowest = elf.segments().map(|segment| segment.address()).min().unwrap_or(0);
    let bias = base.map_or(0, |base| base.wrapping_sub(lowest));
    let texts = elf.segments().filter(|segment| {
        matches!(segment.flags(), SegmentFlags::Elf { p_flags } if p_flags & object::elf::PF_X != 0)
    });
    let mappings = Vec::from_iter(texts.map(|segment| Mapping {
        start: segment.address().wrapping_add(bias),
        offset: segment.file_range().0,
        length: segment.file_range().1,
        prot: (libc::PROT_READ | libc::PROT_EXEC) as u32,
        flags: libc::MAP_PRIVATE as u32,
        path: path.into(),
        ..Mapping::default()
    }));
    if mappings.is_empty() {
        return Err(unusable(path, "it has no executable segment; give --elf a linked file"));
    }
    Ok(mappings)
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let result = open_regular(path).and_then(|mut file| file.read_to_end(&mut bytes));
    result.map(|_| bytes).map_err(|cause| unusable(path, cause))
}

fn unusable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::Refused(format!("cannot import {path:?}: {cause}"))
}
