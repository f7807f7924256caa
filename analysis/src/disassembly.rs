//! Instructions as text.

use iced_x86::{Decoder, DecoderOptions, Formatter, Instruction, IntelFormatter, OpKind};
use ptprof_decoder::CodeAddress;

use crate::Analysis;
use crate::symbols::shorten;

/// Writes instructions in Intel's syntax, with a location for each direct branch's target.
pub(crate) struct Disassembler<'a, 'r> {
    analysis: &'a Analysis<'r>,
    formatter: IntelFormatter,
    /// A target's location is shortened to this many characters.
    pub name_width: usize,
}

impl<'a, 'r> Disassembler<'a, 'r> {
    pub fn new(analysis: &'a Analysis<'r>) -> Self {
        let mut formatter = IntelFormatter::new();
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_space_after_operand_separator(true);
        options.set_rip_relative_addresses(true);
        options.set_show_branch_size(false);
        Self { analysis, formatter, name_width: usize::MAX }
    }

    /// `None` where there is no code, or no whole instruction.
    pub fn decode(&self, at: CodeAddress, bitness: u8) -> Option<Instruction> {
        let bytes = self.analysis.recording.objects()[at.object.0 as usize].code_at(at.address)?;
        let options = DecoderOptions::NO_INVALID_CHECK;
        let instruction = Decoder::with_ip(bitness.into(), bytes, at.address, options).decode();
        (!instruction.is_invalid()).then_some(instruction)
    }

    pub fn text(&mut self, at: CodeAddress, bitness: u8) -> String {
        let Some(instruction) = self.decode(at, bitness) else { return "(unreadable)".into() };
        let mut text = String::new();
        match direct_target(&instruction) {
            Some(address) => {
                self.formatter.format_mnemonic(&instruction, &mut text);
                let location = self.analysis.symbols.location(CodeAddress { address, ..at });
                text + " " + &shorten(&location, self.name_width)
            }
            None => {
                self.formatter.format(&instruction, &mut text);
                text
            }
        }
    }
}

/// Where a direct jump or call leads.
pub(crate) fn direct_target(instruction: &Instruction) -> Option<u64> {
    use OpKind::{NearBranch16, NearBranch32, NearBranch64};
    matches!(instruction.op0_kind(), NearBranch16 | NearBranch32 | NearBranch64)
        .then(|| instruction.near_branch_target())
}
