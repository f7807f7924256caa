//! The DWARF sections that lines and inlining need, decompressed on first use.

use std::sync::OnceLock;

use gimli::{Reader, SectionId};
use object::elf::{ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD, SHF_COMPRESSED};
use rayon::prelude::*;

use crate::symbols::elf::{Cursor, Elf, Section, cursor};

/// Locations, macros, types and name indexes, often more than half of the DWARF, are never read.
/// But gimli cuts a package's unit out of every section, so a package needs the last ones too.
const NEEDED: [SectionId; 15] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugCuIndex,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
];
const ONLY_IN_PACKAGES: &[SectionId] = NEEDED.split_at(11).1;

/// Deflate cannot do better, so a header that claims more is damaged.
const MAX_RATIO: u64 = 1032;

/// Keeps the decompressed sections of one file.
#[derive(Default)]
pub struct SectionCache([OnceLock<Vec<u8>>; NEEDED.len()]);

pub struct Sections<'a>(Vec<&'a [u8]>);

impl<'a> Sections<'a> {
    /// An absent or damaged section is empty. The `Result` is for gimli's loaders.
    pub fn get(&self, id: SectionId) -> Result<Cursor<'a>, gimli::Error> {
        let found = NEEDED.iter().zip(&self.0).find(|&(&it, _)| it == id);
        Ok(cursor(found.map_or(&[], |(_, bytes)| bytes)))
    }
}

impl SectionCache {
    /// `suffix` is `.dwo` for split DWARF.
    pub fn load<'a>(&'a self, elf: &Elf<'a>, suffix: &str) -> Sections<'a> {
        let is_package = find(elf, SectionId::DebugCuIndex.name()).is_some();
        self.load_only(elf, suffix, |id| is_package || !ONLY_IN_PACKAGES.contains(&id))
    }

    /// Leaves the sections empty that are not wanted.
    pub fn load_only<'a>(
        &'a self,
        elf: &Elf<'a>,
        suffix: &str,
        is_wanted: impl Fn(SectionId) -> bool + Sync,
    ) -> Sections<'a> {
        let load = |(&id, cache): (&SectionId, &'a OnceLock<Vec<u8>>)| {
            let suffix = if id == SectionId::DebugCuIndex { "" } else { suffix };
            match find(elf, &format!("{}{suffix}", id.name())).filter(|_| is_wanted(id)) {
                None => &[][..],
                Some(section) if !is_compressed(section) => section.bytes,
                Some(section) => cache.get_or_init(|| decompress(elf, section).unwrap_or_default()),
            }
        };
        Sections(NEEDED.par_iter().zip(&self.0).with_max_len(1).map(load).collect())
    }
}

pub fn find<'e, 'a>(elf: &'e Elf<'a>, name: &str) -> Option<&'e Section<'a>> {
    // GCC's split files hold each type unit in a section of the same name, ahead of the code's.
    let named = |name: &str| elf.sections.iter().rfind(|it| it.name == name.as_bytes());
    named(name).or_else(|| named(&format!(".z{}", &name[1..]))).filter(|it| !it.bytes.is_empty())
}

pub fn is_compressed(section: &Section) -> bool {
    section.flags & u64::from(SHF_COMPRESSED) != 0 || section.name.starts_with(b".z")
}

fn decompress(elf: &Elf, section: &Section) -> Option<Vec<u8>> {
    let (format, size, input) = if section.name.starts_with(b".z") {
        let (size, input) = section.bytes.strip_prefix(b"ZLIB")?.split_first_chunk()?;
        (ELFCOMPRESS_ZLIB, u64::from_be_bytes(*size), input)
    } else {
        let mut header = cursor(section.bytes);
        let mut word = || header.read_address(elf.address_size()).ok();
        let (format, size, _alignment) = (word()? as u32, word()?, word()?);
        (format, size, header.slice())
    };
    if size / MAX_RATIO > input.len() as u64 {
        return None;
    }
    let size = usize::try_from(size).ok()?;
    // `vec!` aborts where memory cannot be had, but leaves untouched pages free.
    Vec::<u8>::new().try_reserve_exact(size).ok()?;
    let mut output = vec![0; size];
    let length = match format {
        ELFCOMPRESS_ZLIB => {
            libdeflater::Decompressor::new().zlib_decompress(input, &mut output).ok()?
        }
        ELFCOMPRESS_ZSTD => zstd::bulk::decompress_to_buffer(input, &mut output[..]).ok()?,
        _ => return None,
    };
    output.truncate(length);
    Some(output)
}
