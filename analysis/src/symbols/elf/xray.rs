//! XRay's sleds, from `xray_instr_map`.

use gimli::Reader;

use super::{Elf, cursor, relocated};

/// A place that XRay can patch at run time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sled {
    /// The ELF address of its first instruction.
    pub address: u64,
    /// The entry of the function that holds it.
    pub function: u64,
    /// The id under which XRay's run time and logs know that function.
    pub xray_id: u32,
    /// What passing it means.
    pub kind: SledKind,
}

/// What passing a sled means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SledKind {
    /// The function is entered.
    Entry,
    /// It returns.
    Exit,
    /// It leaves by a tail call.
    TailExit,
    /// It is entered, and XRay logs its first argument.
    EntryWithArguments,
    /// `__xray_customevent`.
    CustomEvent,
    /// `__xray_typedevent`.
    TypedEvent,
    /// A kind from a later LLVM.
    Unknown,
}

impl SledKind {
    /// The kind's name in tables.
    pub fn as_str(self) -> &'static str {
        match self {
            SledKind::Entry => "entry",
            SledKind::Exit => "exit",
            SledKind::TailExit => "tail_exit",
            SledKind::EntryWithArguments => "entry_with_arguments",
            SledKind::CustomEvent => "custom_event",
            SledKind::TypedEvent => "typed_event",
            SledKind::Unknown => "unknown",
        }
    }
}

const ENTRY_SIZE: usize = 32;

pub fn sleds(elf: &Elf) -> Vec<Sled> {
    use SledKind::*;
    const KINDS: [SledKind; 6] =
        [Entry, Exit, TailExit, EntryWithArguments, CustomEvent, TypedEvent];
    let Some(section) = elf.section("xray_instr_map") else { return Vec::new() };
    let relocations = elf.relocations(section.addresses.clone());
    let mut sleds: Vec<Sled> = Vec::new();
    for (index, entry) in section.bytes.chunks_exact(ENTRY_SIZE).enumerate() {
        let (kind, version) = (entry[16], entry[18]);
        let pointer = |field: usize| {
            let at = section.addresses.start.wrapping_add((index * ENTRY_SIZE + field) as u64);
            let stored = cursor(&entry[field..]).read_u64().unwrap_or(0);
            if version >= 2 { at.wrapping_add(stored) } else { relocated(&relocations, at, stored) }
        };
        let function = pointer(8);
        // Ids are not stored: the run time counts changes of function.
        let xray_id = sleds.last().map_or(1, |it| it.xray_id + u32::from(it.function != function));
        let kind = KINDS.get(usize::from(kind)).copied().unwrap_or(Unknown);
        sleds.push(Sled { address: pointer(0), function, xray_id, kind });
    }
    sleds
}
