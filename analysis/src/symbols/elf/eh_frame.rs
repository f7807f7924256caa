//! Function bounds and exception tables from `.eh_frame`, which stripping leaves in place.

use std::ops::Range;

use gimli::{
    BaseAddresses, CallFrameInstruction, CieOrFde, EhFrame, EhFrameHdr, FrameDescriptionEntry,
    LittleEndian, Pointer, UnwindSection,
};
use rustc_hash::FxHashMap;

use super::{Cursor, Elf, span};

/// One frame description entry: a function, or one contiguous part of it.
pub struct Fde {
    pub range: Range<u64>,
    /// The address of its language-specific data area.
    pub lsda: Option<u64>,
    /// The stack holds more than a return address at the first instruction, so no call lands there.
    pub starts_mid_frame: bool,
}

/// All entries in the section's order, up to the first damage.
pub fn read(elf: &Elf) -> Vec<Fde> {
    let Some((address, bytes)) = locate(elf) else { return Vec::new() };
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(elf.address_size());
    let bases = BaseAddresses::default().set_eh_frame(address);
    let mut cies = FxHashMap::default();
    let mut entries = section.entries(&bases);
    let mut found = Vec::new();
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let parsed = partial.parse(|section, bases, offset| {
            cies.entry(offset.0).or_insert_with(|| section.cie_from_offset(bases, offset)).clone()
        });
        if let Some(fde) = parsed.ok().filter(|fde| fde.len() != 0) {
            found.push(Fde {
                range: span(fde.initial_address(), fde.len()),
                lsda: match fde.lsda() {
                    Some(Pointer::Direct(address)) if address != 0 => Some(address),
                    _ => None,
                },
                starts_mid_frame: starts_mid_frame(&fde, &section, &bases),
            });
        }
    }
    found
}

fn locate<'a>(elf: &Elf<'a>) -> Option<(u64, &'a [u8])> {
    if let Some(section) = elf.section(".eh_frame") {
        return Some((section.addresses.start, section.bytes));
    }
    // `sstrip` removes the section headers, but the unwinder needs this segment.
    let segment = elf.segments.iter().find(|it| it.kind == object::elf::PT_GNU_EH_FRAME)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(segment.address);
    let header = EhFrameHdr::new(segment.bytes, LittleEndian).parse(&bases, elf.address_size());
    let address = header.ok()?.eh_frame_ptr().direct().ok()?;
    Some((address, elf.bytes_at(address)))
}

fn starts_mid_frame<'a>(
    fde: &FrameDescriptionEntry<Cursor<'a>>,
    section: &EhFrame<Cursor<'a>>,
    bases: &BaseAddresses,
) -> bool {
    use CallFrameInstruction::*;
    let word = u64::from(fde.cie().address_size());
    let stack_pointer = if word == 8 { gimli::X86_64::RSP } else { gimli::X86::ESP };
    let (mut is_on_stack_pointer, mut frame_size) = (true, word);
    let mut instructions = fde.instructions(section, bases);
    while let Ok(Some(instruction)) = instructions.next() {
        match instruction {
            AdvanceLoc { delta: 1.. } | SetLoc { .. } => break,
            DefCfa { register, offset } => {
                (is_on_stack_pointer, frame_size) = (register == stack_pointer, offset);
            }
            DefCfaRegister { register } => is_on_stack_pointer = register == stack_pointer,
            DefCfaOffset { offset } => frame_size = offset,
            DefCfaExpression { .. } => is_on_stack_pointer = false,
            _ => {}
        }
    }
    !fde.is_signal_trampoline() && (!is_on_stack_pointer || frame_size > word)
}
