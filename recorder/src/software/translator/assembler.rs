//! Appends machine code to the code cache, with the marks that describe it.

use iced_x86::{Encoder, Instruction};

use super::marks::{self, Mark, Place, Undo};
use crate::software::runtime::label;
use crate::software::runtime::shared::{CACHE_SIZE, CodeMemory};

/// A branch that leaves its fragment, or a part of it that has not been written yet.
#[derive(Clone, Copy)]
pub struct Exit {
    /// The offset of its 32-bit displacement.
    pub site: u32,
    /// The program's address.
    pub target: u64,
}

/// Code is fetched in aligned blocks of at least this size, so a store within one is atomic.
const FETCH_BLOCK: u32 = 16;

/// Each stub takes this much of the cold end of the cache.
const STUB_SIZE: u32 = 32;
/// Where to enter a stub with rcx spilled already.
pub const STUB_AFTER_RCX: u32 = 3;
/// Where to enter it with r10 spilled too.
pub const STUB_AFTER_SPILLS: u32 = 7;

/// `mov [r11], rcx`
pub const SPILL_RCX: [u8; 3] = [0x49, 0x89, 0x0b];
/// `mov [r11 + 8], r10`
pub const SPILL_R10: [u8; 4] = [0x4d, 0x89, 0x53, 0x08];
/// `mov rcx, [r11]`
pub const RESTORE_RCX: [u8; 3] = [0x49, 0x8b, 0x0b];
/// `mov r10, [r11 + 8]`
pub const RESTORE_R10: [u8; 4] = [0x4d, 0x8b, 0x53, 0x08];
pub const JMP: [u8; 1] = [0xe9];

/// Translations grow up from the runtime, and stubs, which rarely run, down from the end.
pub struct Assembler {
    pub memory: CodeMemory,
    /// The fragment being written.
    code: Vec<u8>,
    /// Where it will lie.
    start: u32,
    lowest_stub: u32,
    marks: Vec<Mark>,
    encoder: Encoder,
}

impl Assembler {
    pub fn new(memory: CodeMemory) -> Self {
        let (start, lowest_stub) = (label::end(), CACHE_SIZE);
        let encoder = Encoder::new(64);
        Assembler { memory, code: Vec::new(), start, lowest_stub, marks: Vec::new(), encoder }
    }

    /// Starts again. No thread may be in the code.
    pub fn clear(&mut self) {
        (self.start, self.lowest_stub) = (label::end(), CACHE_SIZE);
        self.marks.clear();
    }

    pub fn room(&self) -> u32 {
        self.lowest_stub - self.start
    }

    /// The offset of the next byte.
    pub fn here(&self) -> u32 {
        self.start + self.code.len() as u32
    }

    /// Copies the fragment into the cache.
    pub fn commit(&mut self) {
        assert!(self.here() <= self.lowest_stub, "the code cache has overflowed");
        self.memory.write(self.start, &self.code);
        self.start = self.here();
        self.code.clear();
    }

    /// The state of a thread that is about to run `offset`, which is past the runtime.
    pub fn mark_at(&self, offset: u32) -> Option<Mark> {
        if offset < self.lowest_stub {
            return marks::find(&self.marks, offset);
        }
        let stub = offset - offset % STUB_SIZE;
        let address = u64::from_le_bytes(self.memory.read(stub + STUB_AFTER_SPILLS + 2));
        let spilled = match offset - stub {
            0 => 0,
            STUB_AFTER_RCX => marks::RCX,
            _ => marks::RCX | marks::R10,
        };
        Some(Mark { offset, undo: Undo { place: Place::Before, logged: 0, spilled }, address })
    }

    /// Describes the code from here on.
    #[inline]
    pub fn mark(&mut self, place: Place, address: u64, logged: u8, spilled: u16) {
        let mark = Mark { offset: self.here(), undo: Undo { place, logged, spilled }, address };
        match self.marks.last_mut() {
            Some(last) if last.offset == mark.offset => *last = mark,
            Some(last)
                if last.undo == mark.undo
                    && place == Place::Copied
                    && address.wrapping_sub(last.address)
                        == u64::from(mark.offset - last.offset) => {}
            _ => self.marks.push(mark),
        }
    }

    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    /// An instruction that ends in 32 bits.
    #[inline]
    pub fn with_u32(&mut self, opcode: &[u8], value: u32) {
        self.bytes(opcode);
        self.bytes(&value.to_le_bytes());
    }

    /// Overwrites bytes of the fragment being written.
    pub fn fill(&mut self, offset: u32, bytes: &[u8]) {
        self.code[(offset - self.start) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Points a displacement of the fragment being written at `target`.
    pub fn bind(&mut self, site: u32, target: u32) {
        self.fill(site, &target.wrapping_sub(site + 4).to_le_bytes());
    }

    /// A branch that never changes.
    #[inline]
    pub fn branch(&mut self, opcode: &[u8], target: u32) {
        let end = self.here() + opcode.len() as u32 + 4;
        self.with_u32(opcode, target.wrapping_sub(end));
    }

    /// A branch whose target can be changed while threads run it. Returns its site.
    #[inline]
    pub fn patchable_branch(&mut self, opcode: &[u8]) -> u32 {
        self.bytes(match Self::misalignment(self.here() + opcode.len() as u32) {
            0 => &[],
            1 => &[0x90],
            2 => &[0x66, 0x90],
            _ => &[0x0f, 0x1f, 0x00],
        });
        self.with_u32(opcode, 0);
        self.here() - 4
    }

    /// How far a site must move to lie within a fetch block.
    pub fn misalignment(site: u32) -> u32 {
        let rest = FETCH_BLOCK - site % FETCH_BLOCK;
        if rest < 4 { rest } else { 0 }
    }

    /// Skips bytes that never run.
    pub fn skip(&mut self, count: u32) {
        self.code.resize(self.code.len() + count as usize, 0xcc);
    }

    /// `mov register, value`
    #[inline]
    pub fn load_constant(&mut self, register: u8, value: u64) {
        let (extension, opcode) = (register >> 3, 0xb8 | register & 7);
        match u32::try_from(value) {
            Ok(value) if extension == 0 => self.with_u32(&[opcode], value),
            Ok(value) => self.with_u32(&[0x41, opcode], value),
            Err(_) => {
                self.bytes(&[0x48 | extension, opcode]);
                self.bytes(&value.to_le_bytes());
            }
        }
    }

    /// `opcode` with a 64-bit register and the field of the thread's block at `field`.
    #[inline]
    pub fn with_block(&mut self, opcode: u8, register: u8, field: usize) {
        let rex = 0x48 | register >> 3 << 2;
        self.with_u32(&[0x65, rex, opcode, (register & 7) << 3 | 4, 0x25], field as u32);
    }

    /// `lea r11, [r11 + size]`
    #[inline]
    pub fn advance_log(&mut self, size: u8) {
        self.bytes(&[0x4d, 0x8d, 0x5b, size]);
    }

    /// An instruction that was decoded, and then given another memory operand.
    pub fn encode(&mut self, instruction: &Instruction) {
        let address = self.memory.address + u64::from(self.here());
        self.encoder.set_buffer(std::mem::take(&mut self.code));
        let result = self.encoder.encode(instruction, address);
        self.code = self.encoder.take_buffer();
        result.expect("any memory operand can stand in for another");
    }

    /// The displacement that reaches `address` from an instruction of `length` written here.
    pub fn displacement_to(&self, address: u64, length: usize) -> Option<i32> {
        let next = self.memory.address + u64::from(self.here()) + length as u64;
        (address.wrapping_sub(next) as i64).try_into().ok()
    }

    /// Writes a way into the runtime, for a thread that is about to run `address`. `action` is
    /// an `Action`, or the offset at which to go on after a tick.
    pub fn stub(&mut self, address: u64, action: u32) -> u32 {
        self.lowest_stub -= STUB_SIZE;
        let stub = self.lowest_stub;
        let mut code = [0xcc; STUB_SIZE as usize];
        code[..3].copy_from_slice(&SPILL_RCX);
        code[3..7].copy_from_slice(&SPILL_R10);
        code[7..9].copy_from_slice(&[0x49, 0xba]); // mov r10, address
        code[9..17].copy_from_slice(&address.to_le_bytes());
        code[17] = 0xb9; // mov ecx, action
        code[18..22].copy_from_slice(&action.to_le_bytes());
        code[22] = JMP[0];
        code[23..27].copy_from_slice(&label::enter().wrapping_sub(stub + 27).to_le_bytes());
        self.memory.write(stub, &code);
        stub
    }
}
