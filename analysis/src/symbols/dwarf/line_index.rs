//! Finds the line program of an address from `.debug_line` alone.
//!
//! The usual way leads through `.debug_info`, which is several times larger. Where that is
//! compressed, it is quicker to skim every line program than to inflate it. Only programs of
//! version 5 can do without their unit, as older ones do not name the compiler's folder.

use std::ops::Range;

use gimli::{DwLne, DwLns, Reader};
use rayon::prelude::*;

use crate::symbols::elf::{Cursor, cursor};

/// What it takes to follow a line program's address, without its files, lines or columns.
struct Program<'a> {
    offset: usize,
    version: u16,
    /// From `minimum_instruction_length` on.
    header: Cursor<'a>,
    opcodes: Cursor<'a>,
}

/// The addresses of each sequence, with the offset of its program. `None` if a program is older
/// than version 5, or damaged.
pub fn sequences(debug_line: &[u8]) -> Option<Vec<(Range<u64>, usize)>> {
    let mut input = cursor(debug_line);
    let mut programs = Vec::new();
    while !input.is_empty() {
        let program = Program::parse(debug_line.len() - input.len(), &mut input).ok()?;
        match program.version {
            _ if program.opcodes.is_empty() => {}
            5 => programs.push(program),
            _ => return None,
        }
    }
    let skimmed: Option<Vec<_>> = programs.into_par_iter().map(|it| it.skim().ok()).collect();
    Some(skimmed?.concat())
}

impl<'a> Program<'a> {
    fn parse(offset: usize, input: &mut Cursor<'a>) -> gimli::Result<Self> {
        let (length, format) = input.read_initial_length()?;
        let mut opcodes = input.split(length)?;
        let version = opcodes.read_u16()?;
        // The sizes of an address and of a segment selector.
        opcodes.skip(if version >= 5 { 2 } else { 0 })?;
        let header_length = opcodes.read_length(format)?;
        let header = opcodes.split(header_length)?;
        Ok(Program { offset, version, header, opcodes })
    }

    fn skim(self) -> gimli::Result<Vec<(Range<u64>, usize)>> {
        let Program { offset, mut header, mut opcodes, .. } = self;
        let [scale, _, _, _, line_range, opcode_base] = header.read_u8_array()?;
        let operand_counts = header.split(usize::from(opcode_base.saturating_sub(1)))?.slice();
        let line_range = std::num::NonZero::new(line_range).ok_or(gimli::Error::LineRangeZero)?;
        let advance_of = |opcode: u8| u64::from((opcode - opcode_base) / line_range);

        let mut sequences = Vec::new();
        let (mut start, mut address) = (None, 0u64);
        while !opcodes.is_empty() {
            let opcode = opcodes.read_u8()?;
            let mut advance = 0;
            match DwLns(opcode) {
                DwLns(0) => {
                    let length = opcodes.read_uleb128_u32()?;
                    let mut operands = opcodes.split(length as usize)?;
                    match DwLne(operands.read_u8()?) {
                        gimli::DW_LNE_set_address => {
                            address = operands.read_address(operands.len() as u8)?;
                            start.get_or_insert(address);
                        }
                        gimli::DW_LNE_end_sequence => {
                            sequences.push((start.unwrap_or(0)..address, offset));
                            (start, address) = (None, 0);
                        }
                        _ => {}
                    }
                }
                _ if opcode >= opcode_base => advance = advance_of(opcode),
                gimli::DW_LNS_advance_pc => advance = opcodes.read_uleb128()?,
                gimli::DW_LNS_const_add_pc => advance = advance_of(u8::MAX),
                gimli::DW_LNS_fixed_advance_pc => {
                    address = address.wrapping_add(opcodes.read_u16()?.into());
                }
                _ => {
                    for _ in 0..operand_counts[usize::from(opcode) - 1] {
                        opcodes.skip_leb128()?;
                    }
                }
            }
            address = address.wrapping_add(advance.wrapping_mul(scale.into()));
        }
        Ok(sequences)
    }
}
