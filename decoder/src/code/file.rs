//! A mapped file: found on first use, and reduced to the segments that can hold code.

use std::ops::Range;
use std::sync::OnceLock;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian, Object as _};

use super::Unavailable;
use super::locate::Wanted;
use crate::bytes::Bytes;

pub(super) struct ObjectFile {
    pub wanted: Wanted,
    image: OnceLock<Result<Image, Unavailable>>,
}

impl ObjectFile {
    pub fn new(wanted: Wanted) -> Self {
        ObjectFile { wanted, image: OnceLock::new() }
    }

    pub fn image(&self) -> Result<&Image, &Unavailable> {
        self.image.get_or_init(|| self.wanted.find().map(Image::new)).as_ref()
    }
}

/// Bytes of the file, and the virtual address of the first.
pub(super) struct Segment {
    pub offsets: Range<u64>,
    pub address: u64,
}

impl Segment {
    /// A virtual address less its file offset.
    pub fn displacement(&self) -> u64 {
        self.address.wrapping_sub(self.offsets.start)
    }
}

pub(super) struct Image {
    bytes: Bytes,
    /// `None` unless it is an ELF file.
    pub entry_point: Option<u64>,
    pub bitness: u8,
    /// Executable ones first.
    pub segments: Vec<Segment>,
}

impl Image {
    fn new(bytes: Bytes) -> Image {
        let wide = segments::<FileHeader64<LittleEndian>>(&bytes).map(|found| (64, found));
        let parsed = wide.or_else(|| Some((32, segments::<FileHeader32<LittleEndian>>(&bytes)?)));
        let entry_point = parsed.as_ref().map(|(_, (entry_point, _))| *entry_point);
        let parsed = parsed.map(|(bitness, (_, segments))| (bitness, segments));
        // A program may map any file and run it. Offsets then serve as addresses.
        let whole = || (64, vec![Segment { offsets: 0..bytes.len() as u64, address: 0 }]);
        let (bitness, segments) = parsed.unwrap_or_else(whole);
        Image { bytes, entry_point, bitness, segments }
    }

    pub fn elf(&self) -> Option<&[u8]> {
        self.entry_point.map(|_| &*self.bytes)
    }

    /// The virtual address of a file offset, and the code from there to the end of its segment.
    pub fn code_at_offset(&self, offset: u64) -> Option<(u64, &[u8])> {
        let segment = self.segments.iter().find(|segment| segment.offsets.contains(&offset))?;
        let address = offset.wrapping_add(segment.displacement());
        Some((address, &self.bytes[offset as usize..segment.offsets.end as usize]))
    }

    pub fn code_at_address(&self, address: u64) -> Option<&[u8]> {
        self.segments.iter().find_map(|segment| {
            let offset = address.wrapping_sub(segment.displacement());
            let end = segment.offsets.end as usize;
            segment.offsets.contains(&offset).then(|| &self.bytes[offset as usize..end])
        })
    }

    /// The segment that a mapping of these file offsets is for.
    pub fn segment_in(&self, offsets: Range<u64>) -> Option<&Segment> {
        let overlaps = |segment: &&Segment| {
            segment.offsets.start < offsets.end && offsets.start < segment.offsets.end
        };
        self.segments.iter().find(overlaps)
    }
}

/// The entry point and the segments. Data segments are left out: if a program runs one, the
/// file does not say what it holds.
fn segments<Header: FileHeader<Endian = LittleEndian>>(
    bytes: &[u8],
) -> Option<(u64, Vec<Segment>)> {
    let file_header = Header::parse(bytes).ok()?;
    let headers = file_header.program_headers(LittleEndian, bytes).ok()?;
    let has = |header: &Header::ProgramHeader, flag| header.p_flags(LittleEndian) & flag != 0;
    let mut loaded: Vec<_> = (headers.iter())
        .filter(|header| header.p_type(LittleEndian) == elf::PT_LOAD)
        .filter(|header| has(header, elf::PF_X) || !has(header, elf::PF_W))
        .collect();
    loaded.sort_by_key(|header| !has(header, elf::PF_X));
    let segment = |header: &Header::ProgramHeader| {
        let (offset, size) = header.file_range(LittleEndian);
        let address: u64 = header.p_vaddr(LittleEndian).into();
        let end = offset.saturating_add(size.min(u64::MAX - address)).min(bytes.len() as u64);
        (offset < end).then_some(Segment { offsets: offset..end, address })
    };
    Some((
        file_header.e_entry(LittleEndian).into(),
        loaded.into_iter().filter_map(segment).collect(),
    ))
}

/// The GNU build id of an ELF file.
pub(super) fn build_id(bytes: &[u8]) -> Option<&[u8]> {
    object::File::parse(bytes).ok()?.build_id().ok()?
}
