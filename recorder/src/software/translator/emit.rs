//! Writes the translation of a fragment.
//!
//! r11 is the log pointer, and the bytes just past it are where rcx and r10 are spilled. Nothing
//! but a [`Check::Compare`] touches the flags, and the stack holds the program's own return
//! addresses. Each sequence changes the program's state in one instruction; the marks before it
//! say how to roll back, and those after it how to finish.

use std::mem::offset_of;

use iced_x86::{Code, Instruction, InstructionInfoFactory, MemoryOperand, OpKind, Register};

use super::assembler::{
    Assembler, Exit, JMP, RESTORE_R10, RESTORE_RCX, SPILL_R10, SPILL_RCX, STUB_AFTER_RCX,
    STUB_AFTER_SPILLS,
};
use super::classify::{Kind, is_r11, is_write, names_r11};
use super::fragment::{Check, Fragment, Step};
use super::marks::{self, Place, SWAPPED};
use crate::software::runtime::block::{Action, Block};
use crate::software::runtime::label;
use crate::software::trace::log;

const RCX: u8 = 1;
const R10: u8 = 10;
const R11: u8 = 11;
const BOTH: u16 = marks::RCX | marks::R10;

/// Opcodes that take a register and memory.
const STORE: u8 = 0x89;
const LOAD: u8 = 0x8b;
const COMPARE: u8 = 0x3b;

/// `lea rcx, [rcx + r10]`
const ADD_R10_TO_RCX: [u8; 4] = [0x4a, 0x8d, 0x0c, 0x11];
/// `jrcxz` over the `jmp` that follows.
const SKIP_JUMP_IF_ZERO: [u8; 2] = [0xe3, 0x05];

/// What the cache needs to know of a translation. Reused from one fragment to the next.
#[derive(Default)]
pub struct Emitted {
    /// The offset of the landing pad, and the site that it leaves by for other targets.
    pub pad: Option<(u32, u32)>,
    /// Addresses that branches may enter at, with their offsets.
    pub entries: Vec<(u64, u32)>,
    pub exits: Vec<Exit>,
}

struct Emitter<'a> {
    code: &'a mut Assembler,
    info: &'a mut InstructionInfoFactory,
    fragment: &'a Fragment,
    emitted: &'a mut Emitted,
    /// [`SWAPPED`] while r11 holds the program's value, else 0.
    swapped: u16,
    /// Whether that value is newer than the block's.
    is_r11_dirty: bool,
    /// The site of a `push`, and the return address that it needs to find after the fragment.
    literal: Option<(u32, u64)>,
}

/// Translates a planned fragment. Its exits are left for the caller to point somewhere.
pub fn emit(
    code: &mut Assembler,
    info: &mut InstructionInfoFactory,
    fragment: &Fragment,
    with_pad: bool,
    emitted: &mut Emitted,
) {
    emitted.entries.clear();
    emitted.exits.clear();
    let mut emitter =
        Emitter { code, info, fragment, emitted, swapped: 0, is_r11_dirty: false, literal: None };
    emitter.emitted.pad = with_pad.then(|| emitter.pad(fragment.window.address));
    for (index, step) in fragment.steps.iter().enumerate() {
        emitter.step(step, index == 0);
    }
    emitter.finish();
}

impl Emitter<'_> {
    /// The program is about to run `address`, and nothing is pending.
    fn before(&mut self, address: u64) {
        self.code.mark(Place::Before, address, 0, self.swapped);
    }

    /// Where indirect branches land. It passes on those whose target is not `address`.
    fn pad(&mut self, address: u64) -> (u32, u32) {
        let short = i32::try_from(address).ok();
        let length = if short.is_some() { 7 } else { 14 } + SKIP_JUMP_IF_ZERO.len() + JMP.len();
        self.code.skip(Assembler::misalignment(self.code.here() + length as u32));
        let pad = self.code.here();
        self.code.mark(Place::Target, 0, 0, BOTH);
        match short {
            // lea rcx, [r10 - address]
            Some(address) => self.code.with_u32(&[0x49, 0x8d, 0x8a], -address as u32),
            None => {
                self.code.load_constant(RCX, address.wrapping_neg());
                self.code.bytes(&ADD_R10_TO_RCX);
            }
        }
        self.code.bytes(&SKIP_JUMP_IF_ZERO);
        self.code.branch(&JMP, label::missing_pad());
        let site = self.code.here() - 4;
        self.code.bytes(&RESTORE_RCX);
        self.code.bytes(&RESTORE_R10);
        (pad, site)
    }

    fn step(&mut self, step: &Step, is_first: bool) {
        let instruction = &step.instruction;
        let address = instruction.ip();
        if step.is_label
            || step.check != Check::None
            || step.verify != 0
            || step.kind != Kind::Plain
        {
            self.swap_out(address);
        }
        if is_first || step.is_label {
            self.emitted.entries.push((address, self.code.here()));
        }
        match step.check {
            Check::Compare => self.check_by_comparing(address),
            Check::KeepFlags => self.check_keeping_flags(address),
            Check::None | Check::AtTarget => {}
        }
        if step.verify != 0 {
            self.verify(address, step.verify.into());
        }
        if step.kind == Kind::Plain {
            return self.plain(step);
        }
        self.before(address);
        match step.kind {
            Kind::Plain => {}
            Kind::Conditional => self.conditional(instruction),
            Kind::Counted => self.counted(instruction),
            Kind::Jump => self.exit(&JMP, instruction.near_branch64()),
            Kind::Call => self.call(instruction),
            Kind::IndirectJump | Kind::IndirectCall | Kind::Return => self.indirect(step),
            Kind::SystemCall => self.enter_runtime(address, Action::SystemCall),
            Kind::Transaction => self.enter_runtime(address, Action::Aborted),
            Kind::Unsupported(_) => self.enter_runtime(address, Action::Unsupported),
            Kind::Invalid => self.code.bytes(&[0x0f, 0x0b]),
            Kind::Fault | Kind::Trap => {
                self.code.bytes(self.fragment.bytes(address..instruction.next_ip()));
                self.code.mark(Place::Trapped, instruction.next_ip(), 0, 0);
                self.enter_runtime(instruction.next_ip(), Action::MissingEntry);
            }
        }
    }

    fn finish(&mut self) {
        if self.fragment.steps.last().is_some_and(|step| step.kind.falls_through()) {
            let next = self.fragment.range().end;
            self.swap_out(next);
            if self.fragment.final_check {
                self.check_keeping_flags(next);
            }
            self.before(next);
            self.exit(&JMP, next);
        }
        if let Some((site, value)) = self.literal {
            self.code.bind(site, self.code.here());
            self.code.bytes(&value.to_le_bytes());
        }
        let Emitted { entries, exits, .. } = self.emitted;
        exits.retain(|exit| {
            let inside = entries.iter().find(|&&(address, _)| address == exit.target);
            inside.inspect(|&&(_, offset)| self.code.bind(exit.site, offset)).is_none()
        });
        // Only the first entry has the check that versioned code needs.
        if self.fragment.window.is_versioned {
            entries.truncate(1);
        }
        self.code.commit();
    }

    fn exit(&mut self, opcode: &[u8], target: u64) {
        let site = self.code.patchable_branch(opcode);
        self.emitted.exits.push(Exit { site, target });
    }

    fn enter_runtime(&mut self, address: u64, action: Action) {
        let stub = self.code.stub(address, action as u32);
        self.code.branch(&JMP, stub);
    }

    fn check_by_comparing(&mut self, address: u64) {
        self.before(address);
        let stub = self.code.stub(address, self.code.here());
        self.code.with_block(COMPARE, R11, offset_of!(Block, limit));
        self.code.branch(&[0x0f, 0x83], stub); // jae
    }

    fn check_keeping_flags(&mut self, address: u64) {
        self.before(address);
        let stub = self.code.stub(address, self.code.here());
        self.code.bytes(&SPILL_RCX);
        self.code.mark(Place::Before, address, 0, marks::RCX);
        self.load_excess();
        self.code.bytes(&[0x48, 0xf7, 0xd1]); // not rcx
        self.keep_top_byte();
        self.code.bytes(&SKIP_JUMP_IF_ZERO);
        self.code.branch(&JMP, stub + STUB_AFTER_RCX);
        self.code.bytes(&RESTORE_RCX);
    }

    /// Sets rcx to the log pointer less its limit.
    fn load_excess(&mut self) {
        self.code.with_block(LOAD, RCX, offset_of!(Block, negative_limit));
        self.code.bytes(&[0x4a, 0x8d, 0x0c, 0x19]); // lea rcx, [rcx + r11]
    }

    /// Makes rcx zero unless it is negative.
    fn keep_top_byte(&mut self) {
        self.code.bytes(&[0x48, 0x0f, 0xc9, 0x0f, 0xb6, 0xc9]); // bswap rcx; movzx ecx, cl
    }

    /// Leaves for the runtime unless the program still has the bytes that were translated.
    fn verify(&mut self, address: u64, length: u64) {
        self.before(address);
        let stub = self.code.stub(address, Action::Stale as u32);
        self.code.bytes(&SPILL_RCX);
        self.code.bytes(&SPILL_R10);
        self.code.mark(Place::Before, address, 0, BOTH);
        // The last word overlaps the one before, since the bytes beyond may be data.
        let width = 1 << length.min(8).ilog2();
        for offset in (0..length).step_by(width as usize) {
            let at = address + offset.min(length - width);
            let mut expected = [0; 8];
            expected[..width as usize].copy_from_slice(self.fragment.bytes(at..at + width));
            self.code.load_constant(RCX, at);
            self.code.bytes(match width {
                1 => &[0x0f, 0xb6, 0x09], // movzx ecx, byte [rcx]
                2 => &[0x0f, 0xb7, 0x09], // movzx ecx, word [rcx]
                4 => &[LOAD, 0x09],
                _ => &[0x48, LOAD, 0x09],
            });
            self.code.load_constant(R10, u64::from_le_bytes(expected).wrapping_neg());
            self.code.bytes(&ADD_R10_TO_RCX);
            self.code.bytes(&SKIP_JUMP_IF_ZERO);
            self.code.branch(&JMP, stub + STUB_AFTER_SPILLS);
        }
        self.code.bytes(&RESTORE_RCX);
        self.code.bytes(&RESTORE_R10);
    }

    /// Gives r11 to the program, until the log pointer is needed again.
    fn swap_in(&mut self, instruction: &Instruction) {
        if self.swapped == 0 {
            self.before(instruction.ip());
            self.code.with_block(STORE, R11, offset_of!(Block, log));
            self.code.with_block(LOAD, R11, offset_of!(Block, r11));
            (self.swapped, self.is_r11_dirty) = (SWAPPED, false);
        }
        let mut registers = self.info.info(instruction).used_registers().iter();
        self.is_r11_dirty |=
            registers.any(|used| is_r11(used.register()) && is_write(used.access()));
    }

    fn swap_out(&mut self, address: u64) {
        if self.swapped != 0 {
            self.before(address);
            if self.is_r11_dirty {
                self.code.with_block(STORE, R11, offset_of!(Block, r11));
            }
            self.code.with_block(LOAD, R11, offset_of!(Block, log));
            self.swapped = 0;
        }
    }

    fn plain(&mut self, step: &Step) {
        let instruction = &step.instruction;
        if names_r11(instruction) {
            self.swap_in(instruction);
        }
        let start = self.code.here();
        let bytes = self.fragment.bytes(instruction.ip()..instruction.next_ip());
        if step.displacement_offset == 0 {
            self.code.mark(Place::Copied, instruction.ip(), 0, self.swapped);
            return self.code.bytes(bytes);
        }
        let target = instruction.ip_rel_memory_address();
        match self.code.displacement_to(target, bytes.len()) {
            Some(displacement) if instruction.memory_base() == Register::RIP => {
                self.code.mark(Place::Copied, instruction.ip(), 0, self.swapped);
                self.code.bytes(bytes);
                let site = start + u32::from(step.displacement_offset);
                self.code.fill(site, &displacement.to_le_bytes());
            }
            _ => self.out_of_reach(*instruction, target),
        }
    }

    /// A RIP-relative operand that is too far from the cache.
    fn out_of_reach(&mut self, mut instruction: Instruction, target: u64) {
        let (address, destination) = (instruction.ip(), instruction.op0_register());
        self.before(address);
        match instruction.code() {
            Code::Lea_r64_m => return self.code.load_constant(destination.number() as u8, target),
            _ if i32::try_from(target).is_ok() => {
                self.code.mark(Place::Relocated, address, 0, self.swapped);
                instruction.set_memory_base(Register::None);
                instruction.set_memory_displ_size(8);
                return self.code.encode(&instruction);
            }
            _ => {}
        }
        // A load can take its address in the register that it is about to overwrite.
        let is_load = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_r32_rm32)
            && !matches!(destination.full_register(), Register::RSP | Register::R11);
        let base = match is_load {
            true => destination.full_register(),
            false => self.unused_register(&instruction),
        };
        let number = base.number() as u8;
        self.move_borrowed(STORE, number);
        self.code.mark(Place::Relocated, address, 0, self.swapped | 1 << number);
        self.code.load_constant(number, target);
        instruction.set_memory_base(base);
        instruction.set_memory_displacement64(0);
        instruction.set_memory_displ_size(0);
        self.code.encode(&instruction);
        if !is_load {
            self.code.mark(Place::Before, instruction.next_ip(), 0, self.swapped | 1 << number);
            self.move_borrowed(LOAD, number);
        }
    }

    /// One that needs no REX prefix, which instructions with ah, bh, ch or dh cannot have.
    fn unused_register(&mut self, instruction: &Instruction) -> Register {
        let used = self.info.info(instruction).used_registers();
        let candidates = [Register::RSI, Register::RDI, Register::RBX, Register::RBP];
        let is_unused = |&candidate: &Register| {
            used.iter().all(|it| it.register().full_register() != candidate)
        };
        candidates.into_iter().find(is_unused).expect("no instruction uses them all and memory")
    }

    fn move_borrowed(&mut self, opcode: u8, register: u8) {
        if self.swapped == 0 {
            // With [r11].
            self.code.bytes(&[0x49 | register >> 3 << 2, opcode, (register & 7) << 3 | 3]);
        } else {
            self.code.with_block(opcode, register, offset_of!(Block, borrowed));
        }
    }

    fn conditional(&mut self, instruction: &Instruction) {
        // iced counts the conditions from 1, in the order of their opcodes.
        let condition = instruction.condition_code() as u8 - 1;
        self.code.bytes(&[0x41, 0x0f, 0x90 | condition, 0x03]); // setcc [r11]
        self.code.advance_log(1);
        self.code.mark(Place::Before, instruction.ip(), 1, 0);
        self.exit(&[0x0f, 0x80 | condition], instruction.near_branch64());
    }

    /// Logs the branch as taken, and corrects that if it is not.
    fn counted(&mut self, instruction: &Instruction) {
        let address = instruction.ip();
        self.code.advance_log(1);
        self.code.mark(Place::Before, address, 1, 0);
        self.code.bytes(&SPILL_RCX);
        self.code.mark(Place::Before, address, 1, marks::RCX);
        self.code.bytes(&[0x41, 0xc6, 0x43, 0xff, 1]); // mov byte [r11 - 1], 1
        self.code.bytes(self.fragment.bytes(address..instruction.next_ip() - 1));
        // The displacement to the exit; mov byte [r11 - 1], 0; a short jump over the exit.
        self.code.bytes(&[7, 0x41, 0xc6, 0x43, 0xff, 0, 0xeb, 0]);
        let taken = self.code.here();
        self.exit(&JMP, instruction.near_branch64());
        self.code.fill(taken - 1, &[(self.code.here() - taken) as u8]);
    }

    fn call(&mut self, instruction: &Instruction) {
        let (target, next) = (instruction.near_branch64(), instruction.next_ip());
        // The hardware does not count a call that only fetches its own address.
        if target != next {
            self.log_call(next, 0);
            self.code.advance_log(8);
            self.code.mark(Place::Before, instruction.ip(), 8, 0);
        }
        self.push(next);
        self.before(target);
        self.exit(&JMP, target);
    }

    /// Writes a call's record at `offset` from the log pointer.
    fn log_call(&mut self, next: u64, offset: i8) {
        let word = log::word(log::CALL, next);
        if i32::try_from(word).is_ok() {
            self.code.with_u32(&[0x49, 0xc7, 0x43, offset as u8], word as u32);
        } else {
            self.code.with_u32(&[0x41, 0xc7, 0x43, offset as u8], word as u32);
            self.code.with_u32(&[0x41, 0xc7, 0x43, (offset + 4) as u8], (word >> 32) as u32);
        }
    }

    /// One store, which the processor can forward to the return's load.
    fn push(&mut self, value: u64) {
        if i32::try_from(value).is_ok() {
            self.code.with_u32(&[0x68], value as u32);
        } else {
            self.code.with_u32(&[0xff, 0x35], 0); // push [rip + literal]
            self.literal = Some((self.code.here() - 4, value));
        }
    }

    fn indirect(&mut self, step: &Step) {
        let Step { instruction, kind, check, .. } = step;
        let address = instruction.ip();
        let logged = if *kind == Kind::IndirectCall { 16 } else { 8 };
        self.code.advance_log(logged);
        self.code.mark(Place::Before, address, logged, 0);
        self.code.bytes(&SPILL_RCX);
        self.code.bytes(&SPILL_R10);
        self.code.mark(Place::Before, address, logged, BOTH);
        let tag = if *kind == Kind::Return {
            self.code.bytes(&[0x41, 0x5a]); // pop r10
            self.code.mark(Place::Popped, address, logged, BOTH);
            log::RETURN
        } else {
            self.load_target(instruction);
            log::INDIRECT
        };
        self.code.with_u32(&[0x4a, 0x8d, 0x0c, 0xd5], tag.into()); // lea rcx, [r10 * 8 + tag]
        self.code.bytes(&[0x49, STORE, 0x4b, 0xf8]); // mov [r11 - 8], rcx
        if *kind == Kind::IndirectCall {
            self.log_call(instruction.next_ip(), -16);
            self.push(instruction.next_ip());
        } else if instruction.code() == Code::Retnq_imm16 {
            // lea rsp, [rsp + size]
            self.code.with_u32(&[0x48, 0x8d, 0xa4, 0x24], instruction.immediate16().into());
        }
        self.code.mark(Place::Target, 0, 0, BOTH);
        if *check == Check::AtTarget {
            self.load_excess();
            self.keep_top_byte();
            self.code.bytes(&[0xe3, 11]); // jrcxz over the next two
        }
        self.code.bytes(&[0x41, 0x0f, 0xb7, 0xca]); // movzx ecx, r10w
        // jmp [table + rcx * 8]
        self.code.with_u32(&[0xff, 0x24, 0xcd], self.code.memory.table_address as u32);
        if *check == Check::AtTarget {
            self.code.branch(&JMP, label::over_limit());
        }
    }

    /// Loads r10 from the operand of an indirect jump or call. It may clobber rcx.
    fn load_target(&mut self, instruction: &Instruction) {
        if instruction.op0_kind() == OpKind::Register {
            return match instruction.op0_register().number() as u8 {
                R11 => self.code.with_block(LOAD, R10, offset_of!(Block, r11)),
                source => self.code.bytes(&[0x4c | source >> 3, LOAD, 0xd0 | source & 7]),
            };
        }
        let mut operand = MemoryOperand::new(
            instruction.memory_base(),
            instruction.memory_index(),
            instruction.memory_index_scale(),
            instruction.memory_displacement64() as i64,
            instruction.memory_displ_size(),
            false,
            instruction.segment_prefix(),
        );
        if instruction.is_ip_rel_memory_operand() {
            self.code.load_constant(R10, instruction.ip_rel_memory_address());
            (operand.base, operand.displacement, operand.displ_size) = (Register::R10, 0, 0);
        } else if names_r11(instruction) {
            let parts = [&mut operand.base, &mut operand.index];
            let names_r10 = parts.iter().any(|part| part.full_register() == Register::R10);
            let spare = if names_r10 { RCX } else { R10 };
            self.code.with_block(LOAD, spare, offset_of!(Block, r11));
            for part in parts.into_iter().filter(|part| is_r11(**part)) {
                let first = if part.is_gpr64() { Register::RAX } else { Register::EAX };
                *part = first + u32::from(spare);
            }
        }
        let load = Instruction::with2(Code::Mov_r64_rm64, Register::R10, operand);
        self.code.encode(&load.expect("the operands fit the instruction"));
    }
}
