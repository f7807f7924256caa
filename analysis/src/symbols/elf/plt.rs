//! Finds and names PLT stubs by reading their code, as every linker lays them out differently.
//!
//! A stub is cut into fragments at unconditional jumps. A fragment says which function it serves
//! either by the GOT slot that it reads or by the relocation index that it pushes:
//!
//! ```text
//! GNU ld, gold, lld     jmp *slot | push index; jmp header
//! the same, with IBT    .plt.sec: endbr64; jmp *slot      .plt: endbr64; push index; jmp header
//! mold                  endbr64; mov index, %r11d; jmp *slot
//! lld -z retpolineplt   mov slot, %r11; call ...; jmp ... | push index; jmp header
//! ```

use std::ops::Range;

use gimli::Reader;
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;

use super::{Elf, Section, cursor, relocated, relocation_at};

pub struct Stub<'a> {
    /// The first part holds the entry.
    pub parts: Vec<Range<u64>>,
    pub target: Target<'a>,
}

pub enum Target<'a> {
    Symbol(&'a [u8]),
    /// Whatever the IFUNC resolver at this address picks.
    Ifunc(u64),
    /// The code that all lazy stubs share.
    Header,
}

#[derive(Default)]
struct Fragment {
    range: Range<u64>,
    slot: Option<u64>,
    pushed: Option<u32>,
}

pub fn stubs<'a>(elf: &Elf<'a>) -> Vec<Stub<'a>> {
    let names = [".plt", ".plt.sec", ".plt.got", ".plt.bnd", ".iplt"];
    let sections = names.iter().filter_map(|name| elf.section(name));
    let mut fragments: Vec<_> = sections.flat_map(|section| fragments(elf, section)).collect();
    let slots = || fragments.iter().filter_map(|fragment| fragment.slot);
    let (Some(first), Some(last)) = (slots().min(), slots().max()) else { return Vec::new() };
    let relocations = elf.relocations(first..last.saturating_add(1));
    let slot_of_index: FxHashMap<_, _> =
        relocations.iter().filter_map(|it| Some((it.plt_index?, it.address))).collect();

    fragments.sort_by_key(|fragment| fragment.slot.is_none());
    let mut stubs: Vec<Stub> = Vec::new();
    let mut stub_of_slot = FxHashMap::default();
    for fragment in fragments {
        // 32-bit stubs push the offset of the relocation rather than its index.
        let index = fragment.pushed.map(|it| if elf.is_64 { it } else { it / 8 } as usize);
        let slot = fragment.slot.or_else(|| slot_of_index.get(&index?).copied());
        let relocation = slot.and_then(|slot| relocation_at(&relocations, slot));
        let stub = *stub_of_slot.entry(relocation.map(|it| it.address)).or_insert_with(|| {
            let target = match relocation.map(|it| (it.address, it.symbol)) {
                None => Target::Header,
                Some((_, Some((name, _)))) => Target::Symbol(name),
                Some((slot, None)) => {
                    let stored = cursor(elf.bytes_at(slot)).read_address(elf.address_size());
                    Target::Ifunc(relocated(&relocations, slot, stored.unwrap_or(0)))
                }
            };
            stubs.push(Stub { parts: Vec::new(), target });
            stubs.len() - 1
        });
        match stubs[stub].parts.last_mut() {
            Some(last) if last.end == fragment.range.start => last.end = fragment.range.end,
            _ => stubs[stub].parts.push(fragment.range),
        }
    }
    stubs
}

fn fragments(elf: &Elf, section: &Section) -> Vec<Fragment> {
    let got = elf.section(".got.plt").or(elf.section(".got")).map_or(0, |it| it.addresses.start);
    let bitness = u32::from(elf.address_size()) * 8;
    let start = section.addresses.start;
    let mut fragments: Vec<Fragment> = Vec::new();
    let mut has_jumped = true;
    for instruction in Decoder::with_ip(bitness, section.bytes, start, DecoderOptions::NONE) {
        let mnemonic = instruction.mnemonic();
        let is_padding = matches!(mnemonic, Mnemonic::Nop | Mnemonic::Int3);
        if fragments.is_empty() || (has_jumped && !is_padding) {
            fragments.push(Fragment { range: instruction.ip()..0, ..Fragment::default() });
            has_jumped = false;
        }
        let Some(fragment) = fragments.last_mut() else { continue };
        fragment.range.end = instruction.next_ip();
        match (mnemonic, instruction.op0_kind()) {
            (Mnemonic::Jmp | Mnemonic::Mov, _) => {
                fragment.slot = fragment.slot.or(slot_read_by(&instruction, got));
            }
            (Mnemonic::Push, OpKind::Immediate32 | OpKind::Immediate32to64) => {
                fragment.pushed = Some(instruction.immediate32());
            }
            _ => {}
        }
        has_jumped |= matches!(mnemonic, Mnemonic::Jmp | Mnemonic::Ret);
    }
    fragments
}

fn slot_read_by(instruction: &Instruction, got: u64) -> Option<u64> {
    if !instruction.op_kinds().any(|kind| kind == OpKind::Memory) {
        return None;
    }
    match instruction.memory_base() {
        Register::RIP | Register::None => Some(instruction.memory_displacement64()),
        // Position-independent 32-bit code keeps the GOT's address in EBX.
        Register::EBX => {
            Some((got as u32).wrapping_add(instruction.memory_displacement32()).into())
        }
        _ => None,
    }
}
