//! Instruction sequences that bend the rules of calls and returns, known without symbols.

use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};
use ptprof_decoder::{CodeAddress, Run};

use crate::symbols::Symbols;

/// What a run does to the stack pointer before its last jump or return.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StackMove {
    None,
    /// Sets it from a register, as `longjmp` and unwinders do.
    FromRegister,
    /// Loads it from memory outside the stack.
    FromMemory,
    /// Saves it and takes up another.
    Swap,
}

pub(super) fn stack_move(run: &Run, symbols: &Symbols<'_>) -> StackMove {
    let length = run.end().wrapping_sub(run.entry) as usize;
    let code = symbols.code_at(run.block.start()).get(..length).unwrap_or_default();
    // Few blocks have the bytes of a `mov` to the stack pointer, and the rest need no decoding.
    let may_load = |pair: &[u8]| match *pair {
        [0x89, operands] => operands & 0b1100_0111 == 0b1100_0100,
        [0x8b, operands] => operands & 0b0011_1000 == 0b0010_0000,
        _ => false,
    };
    if code.windows(2).any(may_load) {
        decode_stack_move(code, run.block.bitness())
    } else {
        StackMove::None
    }
}

fn decode_stack_move(code: &[u8], bitness: u8) -> StackMove {
    let mut found = StackMove::None;
    let mut is_saved = false;
    let mut written = Vec::new();
    for instruction in Decoder::new(bitness.into(), code, DecoderOptions::NONE) {
        // An operand that is no register reads as `Register::None`.
        let target = instruction.op0_register().full_register();
        let source = instruction.op1_register().full_register();
        let base = instruction.memory_base().full_register();
        let is_from_memory = instruction.op1_kind() == OpKind::Memory;
        match (instruction.mnemonic(), target) {
            (Mnemonic::Mov, Register::RSP) => {
                let from = if is_from_memory { base } else { source };
                found = match from {
                    // An epilogue, which goes back to the function's own frame.
                    Register::RSP | Register::RBP => StackMove::None,
                    _ if is_saved && (is_from_memory || !written.contains(&from)) => {
                        StackMove::Swap
                    }
                    _ if is_from_memory => StackMove::FromMemory,
                    _ => StackMove::FromRegister,
                };
            }
            (Mnemonic::Leave, _) => found = StackMove::None,
            (Mnemonic::Mov, _) => is_saved |= source == Register::RSP && target != Register::RBP,
            _ => {}
        }
        if instruction.mnemonic() != Mnemonic::Push {
            written.push(target);
        }
    }
    found
}

/// `pause; lfence`: the trap for speculation that follows a retpoline's inner call.
pub(super) fn is_speculation_trap(code: &[u8]) -> bool {
    code.starts_with(&[0xf3, 0x90, 0x0f, 0xae, 0xe8])
}

/// Whether a retpoline or return thunk begins here.
pub(super) fn is_thunk(code: &[u8]) -> bool {
    matches!(code, [0xe8, _, _, _, _, rest @ ..] if is_speculation_trap(rest))
}

/// Whether the `ret` here follows `mov REGISTER, (%rsp)`, and so is really an indirect jump.
pub(super) fn is_retpoline_return(at: CodeAddress, symbols: &Symbols<'_>) -> bool {
    matches!(before(at, 3, symbols), [0x89, operands, 0x24, ..] if operands & 0b1100_0111 == 0b100)
}

/// Whether the system call here is `rt_sigreturn`, or one of its two 32-bit forms.
pub(super) fn is_signal_return(at: CodeAddress, symbols: &Symbols<'_>) -> bool {
    match before(at, 6, symbols) {
        // mov $15, %r8d
        [0x41, 0xb8, ..] => false,
        // mov $15, %rax or %eax; syscall
        [0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05, ..] | [_, 0xb8, 15, 0, 0, 0, 0x0f, 0x05, ..] => true,
        // mov $119 or $173, %eax; int $0x80
        [_, 0xb8, 119 | 173, 0, 0, 0, 0xcd, 0x80, ..] => true,
        _ => false,
    }
}

/// Whether the jump here is the one by which V8 enters an exception's handler.
pub(super) fn is_v8_catch(at: CodeAddress, symbols: &Symbols<'_>) -> bool {
    // A branch lies between the loads and the jump, so they need not be in one run.
    const REACH: usize = 64;
    // mov handler_sp(%r13), %rsp; mov handler_fp(%r13), %rbp
    let loads_frame = |code: &[u8]| matches!(code, [0x49, 0x8b, 0xa5, .., 0x49, 0x8b, 0xad]);
    // jmp *%rdi
    symbols.code_at(at).starts_with(&[0xff, 0xe7])
        && before(at, REACH as u64, symbols).windows(10).take(REACH - 10).any(loads_frame)
}

/// Whether this address follows `mov (%r15,%r10,8), %rcx; call *%rcx`, by which the loop of V8's
/// interpreter calls the code for a bytecode.
pub(super) fn is_v8_dispatch(at: CodeAddress, symbols: &Symbols<'_>) -> bool {
    before(at, 6, symbols).starts_with(&[0x4b, 0x8b, 0x0c, 0xd7, 0xff, 0xd1])
}

fn before<'r>(at: CodeAddress, bytes: u64, symbols: &Symbols<'r>) -> &'r [u8] {
    symbols.code_at(CodeAddress { address: at.address.wrapping_sub(bytes), ..at })
}

#[cfg(test)]
mod tests {
    use iced_x86::IcedError;
    use iced_x86::code_asm::*;

    use super::{StackMove, decode_stack_move};

    fn of(write: impl Fn(&mut CodeAssembler) -> Result<(), IcedError>) -> StackMove {
        let mut code = CodeAssembler::new(64).unwrap();
        write(&mut code).unwrap();
        decode_stack_move(&code.assemble(0).unwrap(), 64)
    }

    #[test]
    fn tells_switches_from_epilogues() {
        let boost_context = of(|a| a.mov(rax, rsp).and(a.mov(rsp, rdi)));
        assert_eq!(boost_context, StackMove::Swap);
        assert_eq!(of(|a| a.mov(ptr(rsi), rsp).and(a.mov(rsp, ptr(rdi)))), StackMove::Swap);
        assert_eq!(of(|a| a.mov(rsp, ptr(rdx + 0xa0))), StackMove::FromMemory);
        let realigned = of(|a| a.mov(r11, rsp).and(a.and(rsp, -64)).and(a.mov(rsp, r11)));
        assert_eq!(realigned, StackMove::FromRegister);
        assert_eq!(of(|a| a.mov(rsp, rbx).and(a.leave())), StackMove::None);
        assert_eq!(of(|a| a.mov(rax, rsp).and(a.mov(rsp, ptr(rsp + 8)))), StackMove::None);
    }
}
