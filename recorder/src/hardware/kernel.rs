//! The running kernel's code, as an ELF image for `--kernel`.
//!
//! The kernel patches itself, so its file on disk is not what runs. The code comes from
//! `/proc/kcore` and the names from `/proc/kallsyms`; modules and BPF programs are included.

use std::fs::{self, File};
use std::ops::Range;

use object::{Object, ObjectSegment, ReadCache, elf};
use ptprof_decoder::perf::layout::{KERNEL_PATH, KERNEL_PID};

use crate::error::Error;
use crate::procfs::Mapping;
use crate::writer::{self, Content, Writer};

/// kallsyms gives no sizes. Code is copied this far past each symbol.
const MAX_FUNCTION_SIZE: u64 = 64 << 10;

const HEADER_SIZE: u64 = 64;
const SEGMENT_SIZE: u64 = 56;
const SECTION_SIZE: u64 = 64;
const SYMBOL_SIZE: u64 = 24;

/// A copy of the kernel's code.
pub(super) struct KernelImage {
    elf: Vec<u8>,
    mappings: Vec<Mapping>,
}

impl KernelImage {
    /// To be called with the events open, since opening them patches the kernel.
    pub fn capture() -> Result<Self, Error> {
        let refusal = |cause: &dyn std::fmt::Display| {
            Error::Refused(format!(
                "--kernel cannot copy the kernel's code from /proc/kcore and /proc/kallsyms: \
                 {cause}; run ptprof with `sudo`, on a kernel that is not locked down"
            ))
        };
        let kcore = ReadCache::new(File::open("/proc/kcore").map_err(|cause| refusal(&cause))?);
        let kcore = object::File::parse(&kcore).map_err(|cause| refusal(&cause))?;
        let kallsyms = fs::read_to_string("/proc/kallsyms").map_err(|cause| refusal(&cause))?;
        let symbols = text_symbols(&kallsyms);
        let mut texts = Vec::new();
        for segment in kcore.segments() {
            let end = segment.address().saturating_add(segment.size());
            for range in covered(&symbols, segment.address()..end) {
                if let Ok(Some(code)) = segment.data_range(range.start, range.end - range.start) {
                    texts.push((range.start, code));
                }
            }
        }
        texts.sort_unstable_by_key(|&(address, _)| address);
        texts.dedup_by_key(|&mut (address, _)| address);
        if texts.is_empty() {
            return Err(refusal(&"their addresses are hidden"));
        }
        Ok(Self::link(&texts, &symbols))
    }

    pub fn write(self, writer: &Writer) {
        writer.object(&writer::Object {
            path: KERNEL_PATH.into(),
            content: Content::Image(self.elf),
        });
        for mapping in &self.mappings {
            writer.bare_mapping(KERNEL_PID, 0, mapping, 0);
        }
    }

    /// An executable with one segment and one section for each text, and a symbol table.
    fn link(texts: &[(u64, &[u8])], symbols: &[(u64, &str)]) -> Self {
        let count = texts.len() as u64;
        let mut body = Vec::new();
        let body_offset = HEADER_SIZE + count * SEGMENT_SIZE + (count + 3) * SECTION_SIZE;
        let mut append = |bytes: &[u8]| {
            let offset = body_offset + body.len() as u64;
            body.extend_from_slice(bytes);
            body.resize(body.len().next_multiple_of(8), 0);
            (offset, bytes.len() as u64)
        };
        // Fields that are narrower than a word are packed into one, lowest first.
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        let mut names = b"\0.text\0.symtab\0.strtab\0".to_vec();
        let (text_name, symtab_name, strtab_name) = (1, 7, 15);
        let (mut segments, mut sections, mut table) = (Vec::new(), vec![0; 8], vec![0; 3]);
        let mut mappings = Vec::new();
        for (section, &(start, code)) in (1..).zip(texts) {
            let (offset, length) = append(code);
            let load = pair(elf::PT_LOAD, elf::PF_R | elf::PF_X);
            segments.extend([load, offset, start, start, length, length, 1]);
            let flags = (elf::SHF_ALLOC | elf::SHF_EXECINSTR).into();
            sections.extend([
                pair(text_name, elf::SHT_PROGBITS),
                flags,
                start,
                offset,
                length,
                0,
                1,
                0,
            ]);
            let (prot, flags) =
                ((libc::PROT_READ | libc::PROT_EXEC) as u32, libc::MAP_PRIVATE as u32);
            mappings.push(Mapping {
                start,
                length,
                offset,
                prot,
                flags,
                path: KERNEL_PATH.into(),
                dev: 0,
                inode: 0,
            });

            let after = |address| symbols.partition_point(|&(other, _)| other <= address);
            for &(address, name) in &symbols[after(start - 1)..after(start + length - 1)] {
                let next = symbols.get(after(address)).map_or(u64::MAX, |&(next, _)| next);
                let kind = u32::from(elf::STB_GLOBAL << 4 | elf::STT_FUNC) | section << 16;
                table.extend([
                    pair(names.len() as u32, kind),
                    address,
                    next.min(start + length) - address,
                ]);
                names.extend(name.bytes().chain([0]));
            }
        }
        let strtab = count as u32 + 2;
        let (offset, size) = append(&bytes_of(&table));
        let symtab = pair(symtab_name, elf::SHT_SYMTAB);
        sections.extend([symtab, 0, 0, offset, size, pair(strtab, 1), 8, SYMBOL_SIZE]);
        let (offset, size) = append(&names);
        sections.extend([pair(strtab_name, elf::SHT_STRTAB), 0, 0, offset, size, 0, 1, 0]);

        let kind = u32::from(elf::ET_EXEC) | u32::from(elf::EM_X86_64) << 16;
        let header = [
            u64::from_le_bytes(*b"\x7fELF\x02\x01\x01\0"),
            0,
            pair(kind, elf::EV_CURRENT.into()),
            0,
            HEADER_SIZE,
            HEADER_SIZE + count * SEGMENT_SIZE,
            HEADER_SIZE << 32 | SEGMENT_SIZE << 48,
            count | SECTION_SIZE << 16 | (count + 3) << 32 | u64::from(strtab) << 48,
        ];
        let elf = [bytes_of(&header), bytes_of(&segments), bytes_of(&sections), body].concat();
        KernelImage { elf, mappings }
    }
}

fn bytes_of(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The functions of a kallsyms, by address.
fn text_symbols(kallsyms: &str) -> Vec<(u64, &str)> {
    let mut symbols = Vec::from_iter(kallsyms.lines().filter_map(|line| {
        let mut fields = line.split_ascii_whitespace();
        let address = u64::from_str_radix(fields.next()?, 16).ok()?;
        let is_text = matches!(fields.next()?, "t" | "T" | "w" | "W");
        (is_text && address >> 63 != 0).then_some((address, fields.next()?))
    }));
    symbols.sort_unstable();
    symbols
}

/// The parts of `within` that the symbols may cover.
fn covered(symbols: &[(u64, &str)], within: Range<u64>) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for &(address, _) in symbols.iter().filter(|(address, _)| within.contains(address)) {
        let end = address.saturating_add(MAX_FUNCTION_SIZE).min(within.end);
        match ranges.last_mut() {
            Some(last) if address <= last.end => last.end = end,
            _ => ranges.push(address..end),
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use object::ObjectSymbol;

    use super::*;

    #[test]
    fn the_image_is_an_executable_with_sized_symbols() {
        const TEXT: u64 = 0xffff_ffff_8100_0000;
        const MODULE: u64 = 0xffff_ffff_c000_0000;
        let symbols = text_symbols(
            "0000000000000000 A percpu\nffffffffc0000000 t probe\t[module]\n\
             ffffffff81000000 T first\nffffffff81000002 t second\nffffffff82000000 D data\n",
        );
        assert_eq!(covered(&symbols, TEXT..MODULE + 9), [TEXT..TEXT + 0x10002, MODULE..MODULE + 9]);

        let image = KernelImage::link(&[(TEXT, b"\x90\xc3\xc3"), (MODULE, b"\xcc")], &symbols);
        let elf = object::File::parse(&image.elf[..]).unwrap();
        let found = elf.symbols().map(|it| (it.name().unwrap(), it.address(), it.size()));
        let expected = [("first", TEXT, 2), ("second", TEXT + 2, 1), ("probe", MODULE, 1)];
        assert_eq!(Vec::from_iter(found), expected);
        let segments = elf.segments().map(|it| (it.address(), it.data().unwrap()));
        assert_eq!(Vec::from_iter(segments), [(TEXT, &b"\x90\xc3\xc3"[..]), (MODULE, b"\xcc")]);
        assert_eq!(image.elf[image.mappings[1].offset as usize], 0xcc);
    }
}
