//! The unit of translation: straight-line code up to an unconditional transfer, and where in it
//! to check the log's limit and the code's own bytes.

use std::ops::Range;

use iced_x86::{Decoder, DecoderError, DecoderOptions, Instruction, InstructionInfoFactory};

use super::classify::{Kind, kills_flags, may_write_code};
use crate::software::trace::log::UNCHECKED_WINDOW;

/// No fragment has more bytes of the program than this.
pub const MAX_LENGTH: usize = 512;

/// The program's bytes from an address on, and how they must be treated.
#[derive(Default)]
pub struct Window {
    pub address: u64,
    pub bytes: Vec<u8>,
    /// They can change at any time, so the translation compares them before it runs.
    pub is_volatile: bool,
    /// No object in the recording has them.
    pub must_save: bool,
    /// The decoder will choose them by time, so a thread must take any tick that is due first.
    pub is_versioned: bool,
}

/// A check of the log's limit before an instruction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    None,
    /// The flags are dead, so a comparison does it.
    Compare,
    KeepFlags,
    /// Within an indirect branch, once it has its target.
    AtTarget,
}

/// An instruction, and what goes before it.
pub struct Step {
    pub instruction: Instruction,
    pub kind: Kind,
    /// Where its RIP-relative displacement is, if it has one.
    pub displacement_offset: u8,
    /// A branch of the fragment leads here.
    pub is_label: bool,
    pub check: Check,
    /// This many bytes from here on are compared with what was translated.
    pub verify: u16,
}

/// Decoded code with its plan. Reused from one fragment to the next.
#[derive(Default)]
pub struct Fragment {
    pub window: Window,
    pub steps: Vec<Step>,
    /// A check before the jump that follows a last instruction which falls through.
    pub final_check: bool,
}

impl Fragment {
    /// Decodes the window, stopping early where a branch falls into code that `is_translated`.
    /// Returns whether the end of the window cut it short.
    pub fn decode(&mut self, is_translated: impl Fn(u64) -> bool) -> bool {
        let Window { address, bytes, must_save, .. } = &self.window;
        let mut decoder = Decoder::with_ip(64, bytes, *address, DecoderOptions::NONE);
        self.steps.clear();
        loop {
            let position = decoder.position();
            let instruction = decoder.decode();
            if decoder.last_error() == DecoderError::NoMoreBytes {
                return true;
            }
            let kind = Kind::of(&instruction, &bytes[position..]);
            let displacement_offset = match instruction.is_ip_rel_memory_operand() {
                true => decoder.get_constant_offsets(&instruction).displacement_offset() as u8,
                false => 0,
            };
            let (is_label, check, verify) = (false, Check::None, 0);
            self.steps.push(Step {
                instruction,
                kind,
                displacement_offset,
                is_label,
                check,
                verify,
            });
            // Saved code is kept in whole blocks, so that the decoder finds each in one version.
            let joins = kind != Kind::Plain && !must_save && is_translated(instruction.next_ip());
            if !kind.falls_through() || joins {
                return false;
            }
        }
    }

    pub fn range(&self) -> Range<u64> {
        let start = self.window.address;
        start..self.steps.last().map_or(start, |step| step.instruction.next_ip())
    }

    pub fn bytes(&self, range: Range<u64>) -> &[u8] {
        let position = |address: u64| (address - self.window.address) as usize;
        &self.window.bytes[position(range.start)..position(range.end)]
    }

    /// The step to which a branch can go without leaving the fragment.
    pub fn index_of(&self, address: u64) -> Option<usize> {
        if !self.range().contains(&address) {
            return None;
        }
        self.steps.binary_search_by_key(&address, |step| step.instruction.ip()).ok()
    }

    /// Places labels, checks and comparisons.
    pub fn plan(&mut self, info: &mut InstructionInfoFactory) {
        for index in 0..self.steps.len() {
            let Step { instruction, kind, .. } = &self.steps[index];
            if kind.is_direct_branch()
                && let Some(target) = self.index_of(instruction.near_branch64())
            {
                self.steps[target].is_label = true;
            }
        }
        self.place_checks();
        if self.window.is_volatile {
            self.place_comparisons(info);
        }
    }

    /// Every cycle and every long way forward must pass a check.
    fn place_checks(&mut self) {
        let Window { address: start, is_versioned, is_volatile, .. } = self.window;
        let is_far = |target: u64| target / UNCHECKED_WINDOW != start / UNCHECKED_WINDOW;
        let mut is_checked = false;
        let mut flags_dead_at = None;
        for index in 0..self.steps.len() {
            let Step { instruction, kind, is_label, .. } = self.steps[index];
            if is_label {
                (is_checked, flags_dead_at) = (false, None);
            }
            // Code that may have changed may need the flags after all.
            if !is_volatile && kills_flags(&instruction) {
                flags_dead_at = Some(index);
            }
            let target = instruction.near_branch64();
            let needs_check = kind.is_indirect_branch()
                || (index == 0 && is_versioned)
                || (kind.is_direct_branch() && (target <= instruction.ip() || is_far(target)));
            if needs_check && !std::mem::replace(&mut is_checked, true) {
                let is_inside = kind.is_indirect_branch() && !(index == 0 && is_versioned);
                match flags_dead_at {
                    Some(index) => self.steps[index].check = Check::Compare,
                    None if is_inside => self.steps[index].check = Check::AtTarget,
                    None => self.steps[index].check = Check::KeepFlags,
                }
            }
        }
        self.final_check = !is_checked && is_far(self.range().end);
    }

    /// Bytes are compared after the last store or label before them.
    fn place_comparisons(&mut self, info: &mut InstructionInfoFactory) {
        let mut first = 0;
        for index in 0..self.steps.len() {
            let Step { instruction, is_label, .. } = self.steps[index];
            if is_label {
                first = index;
            }
            self.steps[first].verify += instruction.len() as u16;
            if may_write_code(&instruction, info) {
                first = index + 1;
            }
        }
    }
}
