//! Reads ELF files of either class. A damaged part reads as an absent one.

pub(super) mod eh_frame;
pub(super) mod functions;
mod go;
pub(super) mod lsda;
mod plt;
pub(super) mod stack_maps;
pub(super) mod xray;

use std::ops::Range;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, Rel, Rela, SectionHeader, Sym};
use object::{LittleEndian as Le, SectionIndex, SymbolIndex};

/// A cursor over little-endian fields.
pub(super) type Cursor<'a> = gimli::EndianSlice<'a, gimli::LittleEndian>;

pub(super) fn cursor(bytes: &[u8]) -> Cursor<'_> {
    Cursor::new(bytes, gimli::LittleEndian)
}

pub(super) struct Elf<'a> {
    data: &'a [u8],
    pub is_64: bool,
    pub sections: Vec<Section<'a>>,
    segments: Vec<Segment<'a>>,
}

pub(super) struct Section<'a> {
    pub name: &'a [u8],
    pub addresses: Range<u64>,
    /// Empty if the file does not hold the contents.
    pub bytes: &'a [u8],
    pub flags: u64,
}

struct Segment<'a> {
    kind: u32,
    is_code: bool,
    address: u64,
    bytes: &'a [u8],
}

pub(super) struct Symbol<'a> {
    pub name: &'a [u8],
    pub address: u64,
    pub size: u64,
    pub kind: u8,
    pub binding: u8,
}

/// A relocation that the loader applies.
pub(super) struct Relocation<'a> {
    pub address: u64,
    /// The name and value of the symbol, if it has one.
    pub symbol: Option<(&'a [u8], u64)>,
    /// `None` if the addend is stored at `address`.
    pub addend: Option<i64>,
    /// The position in the PLT's own table, which lazy stubs pass to the resolver.
    pub plt_index: Option<usize>,
}

/// Calls a method that is generic over the ELF class.
macro_rules! by_class {
    ($elf:expr, $method:ident($($argument:expr),*)) => {
        if $elf.is_64 {
            $elf.$method::<FileHeader64<Le>>($($argument),*)
        } else {
            $elf.$method::<FileHeader32<Le>>($($argument),*)
        }
    };
}

impl<'a> Elf<'a> {
    /// What is not an ELF file has no sections and no segments.
    pub fn parse(data: &'a [u8]) -> Self {
        let is_64 = data.get(4) != Some(&elf::ELFCLASS32);
        let mut elf = Elf { data, is_64, sections: Vec::new(), segments: Vec::new() };
        elf.sections = by_class!(elf, read_sections()).unwrap_or_default();
        elf.segments = by_class!(elf, read_segments()).unwrap_or_default();
        elf
    }

    pub fn address_size(&self) -> u8 {
        if self.is_64 { 8 } else { 4 }
    }

    pub fn section(&self, name: &str) -> Option<&Section<'a>> {
        self.sections.iter().find(|it| it.name == name.as_bytes() && !it.bytes.is_empty())
    }

    /// The executable sections in order or, if there are none, the executable segments.
    pub fn code_ranges(&self) -> Vec<Range<u64>> {
        let is_code = |section: &&Section| section.flags & u64::from(elf::SHF_EXECINSTR) != 0;
        let mut ranges: Vec<_> =
            self.sections.iter().filter(is_code).map(|it| it.addresses.clone()).collect();
        if ranges.is_empty() {
            let code = self.segments.iter().filter(|it| it.kind == elf::PT_LOAD && it.is_code);
            ranges.extend(code.map(|it| span(it.address, it.bytes.len() as u64)));
        }
        ranges.retain(|range| !range.is_empty());
        ranges.sort_by_key(|range| range.start);
        ranges
    }

    /// The bytes from `address` to the end of its segment; empty if nothing is loaded there.
    pub fn bytes_at(&self, address: u64) -> &'a [u8] {
        let mut loaded = self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD);
        let rest = loaded.find_map(|segment| {
            let offset = usize::try_from(address.checked_sub(segment.address)?).ok()?;
            segment.bytes.get(offset..).filter(|rest| !rest.is_empty())
        });
        rest.unwrap_or_default()
    }

    /// As much of `range` as the file holds.
    pub fn bytes_in(&self, range: &Range<u64>) -> &'a [u8] {
        let bytes = self.bytes_at(range.start);
        &bytes[..range.end.saturating_sub(range.start).min(bytes.len() as u64) as usize]
    }

    pub fn build_id(&self) -> Option<&'a [u8]> {
        by_class!(self, read_build_id())
    }

    /// Visits the defined symbols of the table of type `table`, in the file's order.
    pub fn for_each_symbol(&self, table: u32, mut visit: impl FnMut(Symbol<'a>)) {
        by_class!(self, read_symbols(table, &mut visit));
    }

    /// The loader's relocations inside `addresses`, sorted by address.
    pub fn relocations(&self, addresses: Range<u64>) -> Vec<Relocation<'a>> {
        let mut found = by_class!(self, read_relocations(&addresses)).unwrap_or_default();
        found.sort_by_key(|relocation| relocation.address);
        found
    }

    fn read_sections<H: FileHeader<Endian = Le>>(&self) -> Option<Vec<Section<'a>>> {
        let table = H::parse(self.data).ok()?.sections(Le, self.data).ok()?;
        let sections = table.iter().map(|header| Section {
            name: table.section_name(Le, header).unwrap_or_default(),
            addresses: span(header.sh_addr(Le).into(), header.sh_size(Le).into()),
            bytes: header.data(Le, self.data).unwrap_or_default(),
            flags: header.sh_flags(Le).into(),
        });
        Some(sections.collect())
    }

    fn read_segments<H: FileHeader<Endian = Le>>(&self) -> Option<Vec<Segment<'a>>> {
        let headers = H::parse(self.data).ok()?.program_headers(Le, self.data).ok()?;
        let segments = headers.iter().map(|header| Segment {
            kind: header.p_type(Le),
            is_code: header.p_flags(Le) & elf::PF_X != 0,
            address: header.p_vaddr(Le).into(),
            bytes: header.data(Le, self.data).unwrap_or_default(),
        });
        Some(segments.collect())
    }

    fn read_build_id<H: FileHeader<Endian = Le>>(&self) -> Option<&'a [u8]> {
        let table = H::parse(self.data).ok()?.sections(Le, self.data).ok()?;
        let sections = table.iter().filter_map(|header| header.notes(Le, self.data).ok()?);
        let mut notes = sections.flat_map(|notes| notes.map_while(Result::ok));
        let note = notes.find(|note| {
            note.name() == elf::ELF_NOTE_GNU && note.n_type(Le) == elf::NT_GNU_BUILD_ID
        });
        Some(note?.desc())
    }

    fn read_symbols<H: FileHeader<Endian = Le>>(
        &self,
        table: u32,
        visit: &mut impl FnMut(Symbol<'a>),
    ) -> Option<()> {
        let sections = H::parse(self.data).ok()?.sections(Le, self.data).ok()?;
        let symbols = sections.symbols(Le, self.data, table).ok()?;
        for symbol in symbols.iter() {
            let kind = symbol.st_type();
            let is_defined = !matches!(symbol.st_shndx(Le), elf::SHN_UNDEF | elf::SHN_ABS);
            let may_be_code = matches!(kind, elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE);
            if kind == elf::STT_FILE || (is_defined && may_be_code) {
                visit(Symbol {
                    name: symbol.name(Le, symbols.strings()).unwrap_or_default(),
                    address: symbol.st_value(Le).into(),
                    size: symbol.st_size(Le).into(),
                    kind,
                    binding: symbol.st_bind(),
                });
            }
        }
        Some(())
    }

    fn read_relocations<H: FileHeader<Endian = Le>>(
        &self,
        addresses: &Range<u64>,
    ) -> Option<Vec<Relocation<'a>>> {
        let sections = H::parse(self.data).ok()?.sections(Le, self.data).ok()?;
        let mut found = Vec::new();
        // Tables that are not loaded come from `--emit-relocs`, and have been applied already.
        let is_loaded =
            |it: &&H::SectionHeader| it.sh_flags(Le).into() as u32 & elf::SHF_ALLOC != 0;
        for header in sections.iter().filter(is_loaded) {
            if !matches!(header.sh_type(Le), elf::SHT_RELA | elf::SHT_REL) {
                continue;
            }
            let is_plt = sections.section_name(Le, header).is_ok_and(|it| it.ends_with(b".plt"));
            let link = SectionIndex(header.sh_link(Le) as usize);
            let symbols = sections.symbol_table_by_index(Le, self.data, link).unwrap_or_default();
            let mut add = |position: usize, address: u64, symbol: u32, addend: Option<i64>| {
                if addresses.contains(&address) {
                    let symbol = symbols.symbol(SymbolIndex(symbol as usize)).ok().and_then(|it| {
                        Some((it.name(Le, symbols.strings()).ok()?, it.st_value(Le).into()))
                    });
                    let plt_index = is_plt.then_some(position);
                    found.push(Relocation { address, symbol, addend, plt_index });
                }
            };
            if let Ok(Some((entries, _))) = header.rela(Le, self.data) {
                for (position, it) in entries.iter().enumerate() {
                    let addend = Some(it.r_addend(Le).into());
                    add(position, it.r_offset(Le).into(), it.r_sym(Le, false), addend);
                }
            } else if let Ok(Some((entries, _))) = header.rel(Le, self.data) {
                for (position, it) in entries.iter().enumerate() {
                    add(position, it.r_offset(Le).into(), it.r_sym(Le), None);
                }
            }
        }
        Some(found)
    }
}

/// The relocation at `address`, in the result of [`Elf::relocations`].
fn relocation_at<'s, 'a>(sorted: &'s [Relocation<'a>], address: u64) -> Option<&'s Relocation<'a>> {
    Some(&sorted[sorted.binary_search_by_key(&address, |it| it.address).ok()?])
}

/// What the pointer at `address` holds once loaded without a bias. `stored` is what the file
/// holds there: lld leaves zero where a relocation will write.
fn relocated(sorted: &[Relocation], address: u64, stored: u64) -> u64 {
    relocation_at(sorted, address).map_or(stored, |relocation| {
        let base = relocation.symbol.map_or(0, |(_, value)| value);
        base.wrapping_add(relocation.addend.map_or(stored, |addend| addend as u64))
    })
}

pub(super) fn span(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length)
}
