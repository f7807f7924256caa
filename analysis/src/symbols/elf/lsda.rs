//! Landing pads, from the call-site tables in `.gcc_except_table` that C++, Rust and C share.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{DwEhPe, Reader};

use super::eh_frame::Fde;
use super::{Cursor, Elf, cursor, span};
use crate::symbols::ranges::find;

/// The landing pads of one object. Each function's table is parsed on first use.
#[derive(Default)]
pub struct LandingPads {
    tables: Vec<(Range<u64>, Table)>,
}

struct Table {
    address: u64,
    call_sites: OnceLock<Vec<(Range<u64>, u64)>>,
}

impl LandingPads {
    pub fn new(fdes: &[Fde]) -> Self {
        let table = |fde: &Fde| {
            Some((fde.range.clone(), Table { address: fde.lsda?, call_sites: OnceLock::new() }))
        };
        let mut tables: Vec<_> = fdes.iter().filter_map(table).collect();
        tables.sort_by_key(|(range, _)| range.start);
        LandingPads { tables }
    }

    /// Where an exception lands that passes through the call before `return_address`.
    pub fn after_call(&self, elf: &Elf, return_address: u64) -> Option<u64> {
        // The call may be the last instruction of its range.
        let inside_call = return_address.checked_sub(1)?;
        Some(find(self.call_sites_around(elf, inside_call)?, inside_call)?.1)
    }

    pub fn is_pad(&self, elf: &Elf, address: u64) -> bool {
        let call_sites = self.call_sites_around(elf, address).unwrap_or_default();
        call_sites.iter().any(|&(_, pad)| pad == address)
    }

    fn call_sites_around(&self, elf: &Elf, address: u64) -> Option<&[(Range<u64>, u64)]> {
        let (function, table) = find(&self.tables, address)?;
        let parse = || call_sites(elf, table.address, function.start).unwrap_or_default();
        Some(table.call_sites.get_or_init(parse))
    }
}

fn call_sites(elf: &Elf, address: u64, function: u64) -> Option<Vec<(Range<u64>, u64)>> {
    let mut input = cursor(elf.bytes_at(address));
    // Pads lie in another section than the calls if the compiler split the function.
    let pad_base = match DwEhPe(input.read_u8().ok()?) {
        gimli::DW_EH_PE_omit => function,
        encoding => {
            let is_relative = encoding.application() == gimli::DW_EH_PE_pcrel;
            let base = if is_relative { address.wrapping_add(1) } else { 0 };
            base.wrapping_add(read_value(&mut input, encoding, elf)?)
        }
    };
    if DwEhPe(input.read_u8().ok()?) != gimli::DW_EH_PE_omit {
        let _type_table = input.read_uleb128().ok()?;
    }
    let encoding = DwEhPe(input.read_u8().ok()?);
    let length = usize::try_from(input.read_uleb128().ok()?).ok()?;
    let mut table = input.split(length).ok()?;
    let mut sites: Vec<(Range<u64>, u64)> = Vec::new();
    let mut read_site = || {
        let mut field = || read_value(&mut table, encoding, elf);
        let site = (span(function.wrapping_add(field()?), field()?), field()?);
        let _action = table.read_uleb128().ok()?;
        Some(site)
    };
    // For a split function, LLVM's length also covers the tables of the later parts.
    let mut end = 0;
    while let Some((calls, pad)) = read_site().filter(|(calls, _)| calls.start >= end) {
        end = calls.end;
        if pad != 0 {
            sites.push((calls, pad_base.wrapping_add(pad)));
        }
    }
    Some(sites)
}

fn read_value(input: &mut Cursor, encoding: DwEhPe, elf: &Elf) -> Option<u64> {
    match encoding.format() {
        gimli::DW_EH_PE_absptr => input.read_address(elf.address_size()),
        gimli::DW_EH_PE_uleb128 => input.read_uleb128(),
        gimli::DW_EH_PE_udata2 => input.read_u16().map(u64::from),
        gimli::DW_EH_PE_udata4 => input.read_u32().map(u64::from),
        gimli::DW_EH_PE_udata8 | gimli::DW_EH_PE_sdata8 => input.read_u64(),
        gimli::DW_EH_PE_sleb128 => input.read_sleb128().map(|value| value as u64),
        gimli::DW_EH_PE_sdata2 => input.read_i16().map(|value| value as u64),
        gimli::DW_EH_PE_sdata4 => input.read_i32().map(|value| value as u64),
        _ => return None,
    }
    .ok()
}
