//! LLVM's stack maps, from version 3 of `.llvm_stackmaps`.

use std::fmt;

use gimli::{Reader, Register, X86_64};

use super::{Cursor, Elf, cursor, relocated};

/// One `stackmap`, `patchpoint` or `gc.statepoint`. The format does not say which.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StackMapRecord {
    /// The id that the front end chose. It need not be unique.
    pub id: u64,
    /// The ELF address: the next instruction for a stack map, the first reserved byte for a
    /// patch point, the return address for a statepoint.
    pub address: u64,
    /// The entry of the function that holds it.
    pub function: u64,
    /// The size of that function's frame; `None` if it varies.
    pub frame_size: Option<u64>,
    /// Where each recorded value is.
    pub live_values: Vec<LiveValue>,
}

/// Where a value is at a stack map. Displays as `rbx`, `rbp-16`, `[rsp+8]` or `42`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LiveValue {
    /// In the register with this DWARF number.
    Register(u16),
    /// The value is this register plus this offset: the address of a stack slot.
    Direct(u16, i32),
    /// In memory, at this register plus this offset.
    Indirect(u16, i32),
    /// Known at compile time.
    Constant(i64),
}

impl fmt::Display for LiveValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = |number| match X86_64::register_name(Register(number)) {
            Some(name) => name.to_owned(),
            None => format!("dwarf{number}"),
        };
        match *self {
            LiveValue::Register(register) => f.write_str(&name(register)),
            LiveValue::Direct(register, offset) => write!(f, "{}{offset:+}", name(register)),
            LiveValue::Indirect(register, offset) => write!(f, "[{}{offset:+}]", name(register)),
            LiveValue::Constant(value) => write!(f, "{value}"),
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a table has version {0}, and only version 3 is known")]
    Version(u32),
    #[error("a table announces {announced} records and holds {found}")]
    RecordCount { announced: usize, found: usize },
    #[error("a location has the unknown kind {0}")]
    LocationKind(u8),
    #[error("a table is cut short")]
    Truncated(#[from] gimli::Error),
}

type Result<T> = std::result::Result<T, Error>;

const FUNCTION_SIZE: usize = 24;

/// Appends the records of every table. A table that does not parse adds none, and ends the list.
pub fn read(elf: &Elf, records: &mut Vec<StackMapRecord>) -> Result<()> {
    let Some(section) = elf.section(".llvm_stackmaps") else { return Ok(()) };
    let relocations = elf.relocations(section.addresses.clone());
    let whole = cursor(section.bytes);
    let mut input = whole;
    // The linker puts the tables of all object files end to end.
    while !input.is_empty() {
        let version = input.read_u32()? & 0xff;
        if version != 3 {
            return Err(Error::Version(version));
        }
        let function_count = input.read_u32()? as usize;
        let constant_count = input.read_u32()? as usize;
        let record_count = input.read_u32()? as usize;
        let mut functions = input.split(function_count.saturating_mul(FUNCTION_SIZE))?;
        let constants = input.split(constant_count.saturating_mul(8))?;
        let mut table = Vec::new();
        while !functions.is_empty() {
            let field = section.addresses.start.wrapping_add(functions.offset_from(whole) as u64);
            let function = relocated(&relocations, field, functions.read_u64()?);
            let frame_size = Some(functions.read_u64()?).filter(|&size| size != u64::MAX);
            for _ in 0..functions.read_u64()? {
                table.push(read_record(&mut input, constants, function, frame_size)?);
            }
        }
        if table.len() != record_count {
            return Err(Error::RecordCount { announced: record_count, found: table.len() });
        }
        records.append(&mut table);
    }
    Ok(())
}

fn read_record<'a>(
    input: &mut Cursor<'a>,
    constants: Cursor,
    function: u64,
    frame_size: Option<u64>,
) -> Result<StackMapRecord> {
    let start = *input;
    let align = |input: &mut Cursor<'a>| input.skip(input.offset_from(start).wrapping_neg() % 8);
    let id = input.read_u64()?;
    let address = function.wrapping_add(input.read_u32()?.into());
    let _flags = input.read_u16()?;
    let live_values =
        (0..input.read_u16()?).map(|_| read_value(input, constants)).collect::<Result<_>>()?;
    align(input)?;
    let _padding = input.read_u16()?;
    let live_out_registers = usize::from(input.read_u16()?);
    input.skip(4 * live_out_registers)?;
    align(input)?;
    Ok(StackMapRecord { id, address, function, frame_size, live_values })
}

fn read_value(input: &mut Cursor, mut constants: Cursor) -> Result<LiveValue> {
    // Each is followed by fields that are reserved, or give the value's size.
    let kind = input.read_u32()? as u8;
    let register = input.read_u32()? as u16;
    let offset = input.read_i32()?;
    Ok(match kind {
        1 => LiveValue::Register(register),
        2 => LiveValue::Direct(register, offset),
        3 => LiveValue::Indirect(register, offset),
        4 => LiveValue::Constant(offset.into()),
        5 => {
            constants.skip((offset as u32 as usize).saturating_mul(8))?;
            LiveValue::Constant(constants.read_i64()?)
        }
        _ => return Err(Error::LocationKind(kind)),
    })
}
