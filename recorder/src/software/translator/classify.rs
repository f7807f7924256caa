//! What each instruction needs from the translator.

use iced_x86::{
    Code, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

/// How an instruction is translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Goes on to the next instruction, and is copied.
    Plain,
    Conditional,
    /// `jrcxz` and `loop`, which have no `setcc` and no long form.
    Counted,
    Jump,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    SystemCall,
    /// Runs, then raises a signal.
    Trap,
    /// Raises a signal instead of running.
    Fault,
    /// Bytes that are no instruction.
    Invalid,
    /// `xbegin`. It may always abort, and here it does.
    Transaction,
    /// With the reason, worded to follow "the program".
    Unsupported(&'static &'static str),
}

/// The refusal of a program that uses GS.
pub const USES_GS: &str = "uses the GS segment register";

impl Kind {
    /// `bytes` start with the instruction.
    pub fn of(instruction: &Instruction, bytes: &[u8]) -> Self {
        if uses_gs(instruction) {
            return Kind::Unsupported(&USES_GS);
        }
        let flow = instruction.flow_control();
        if flow == FlowControl::Next {
            return Kind::Plain;
        }
        match instruction.code() {
            Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Kind::Jump,
            Code::Call_rel32_64 => Kind::Call,
            Code::Jmp_rm64 => Kind::IndirectJump,
            Code::Call_rm64 => Kind::IndirectCall,
            Code::Retnq | Code::Retnq_imm16 => Kind::Return,
            Code::Syscall if instruction.len() == 2 => Kind::SystemCall,
            Code::Syscall => Kind::Unsupported(&"makes a system call with a prefix"),
            Code::Int3 | Code::Int1 => Kind::Trap,
            Code::Int_imm8 if matches!(instruction.immediate8(), 3 | 4) => Kind::Trap,
            Code::Int_imm8 if instruction.immediate8() != 0x80 => Kind::Fault,
            Code::Int_imm8 | Code::Sysenter => Kind::Unsupported(&"makes a 32-bit system call"),
            Code::Vmcall | Code::Vmmcall | Code::Xabort_imm8 | Code::Xend => Kind::Plain,
            Code::Xbegin_rel16 | Code::Xbegin_rel32 if is_x86_feature_detected!("rtm") => {
                Kind::Transaction
            }
            Code::Xbegin_rel16 | Code::Xbegin_rel32 => Kind::Invalid,
            // Extensions arrive under these prefixes: VEX, EVEX and REX2.
            Code::INVALID if matches!(bytes[0], 0xc4 | 0xc5 | 0x62 | 0xd5) => {
                Kind::Unsupported(&"runs an instruction that this version does not know")
            }
            Code::INVALID => Kind::Invalid,
            _ if instruction.is_jcc_short_or_near() => Kind::Conditional,
            _ if flow == FlowControl::ConditionalBranch => Kind::Counted,
            _ if flow == FlowControl::Exception || instruction.is_privileged() => Kind::Fault,
            _ => Kind::Unsupported(&"makes a far jump, call or return"),
        }
    }

    pub fn falls_through(self) -> bool {
        matches!(self, Kind::Plain | Kind::Conditional | Kind::Counted)
    }

    pub fn is_direct_branch(self) -> bool {
        matches!(self, Kind::Conditional | Kind::Counted | Kind::Jump | Kind::Call)
    }

    pub fn is_indirect_branch(self) -> bool {
        matches!(self, Kind::IndirectJump | Kind::IndirectCall | Kind::Return)
    }
}

fn uses_gs(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        Mnemonic::Rdgsbase | Mnemonic::Wrgsbase | Mnemonic::Lgs => true,
        Mnemonic::Mov | Mnemonic::Pop if instruction.op0_register() == Register::GS => true,
        Mnemonic::Nop | Mnemonic::Lea => false,
        _ => instruction.segment_prefix() == Register::GS,
    }
}

/// Whether the status flags are dead before it: it sets them all, and reads none.
pub fn kills_flags(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Cmp | Test | Add | Sub | And | Or | Xor | Neg)
}

pub fn is_r11(register: Register) -> bool {
    matches!(register, Register::R11 | Register::R11D | Register::R11W | Register::R11L)
}

/// Only `syscall` uses r11 without naming it.
pub fn names_r11(instruction: &Instruction) -> bool {
    (0..4).any(|operand| is_r11(instruction.op_register(operand)))
        || is_r11(instruction.memory_base())
        || is_r11(instruction.memory_index())
}

pub fn is_write(access: OpAccess) -> bool {
    use OpAccess::*;
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// Whether it stores anywhere but at the top of the stack, and so might change code.
pub fn may_write_code(instruction: &Instruction, info: &mut InstructionInfoFactory) -> bool {
    let only_registers =
        instruction.op_count() > 0 && instruction.op_kinds().all(|kind| kind == OpKind::Register);
    !only_registers
        && (info.info(instruction).used_memory().iter())
            .any(|memory| is_write(memory.access()) && memory.base() != Register::RSP)
}
