//! Functions that bend the rules of calls and returns, known by name or by their code.

/// What a function means for call frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// An ordinary function.
    Plain,
    /// Passes control on and is no callee itself: a PLT stub, retpoline or return thunk.
    Stub,
    /// The loader's lazy-binding trampoline, which ends by jumping to the real callee.
    Resolver,
    /// `setjmp` or a relative: a later `longjmp` arrives at its return address.
    SetJump,
    /// `swapcontext` or a relative, which leaves on another stack.
    Switch,
    /// Go's `newstack`: a switch that it makes itself goes back to the goroutine that called it.
    GrowStack,
    /// A part of the JavaScript engine V8.
    V8(V8Role),
}

/// What a function of V8 means for call frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum V8Role {
    /// Searches the stack for the handler of an exception.
    Unwinder,
    /// Takes such a search to the next frame.
    NextFrame,
    /// Pushes a return address in the interpreter's loop, and interprets the current frame.
    Reentry,
    /// The deoptimiser returns here, and not to the code that called it.
    Deoptimized,
}

const PREFIXES: [(&str, Role); 7] = [
    ("__x86_indirect_", Role::Stub),
    ("__x86_return_thunk", Role::Stub),
    ("__llvm_retpoline_", Role::Stub),
    ("__llvm_external_retpoline_", Role::Stub),
    ("__llvm_lvi_thunk_", Role::Stub),
    ("_dl_runtime_resolve", Role::Resolver),
    ("_dl_runtime_profile", Role::Resolver),
];

pub(super) fn of_symbol(symbol: &[u8]) -> Option<Role> {
    match symbol {
        b"setjmp" | b"_setjmp" | b"__setjmp" | b"sigsetjmp" | b"__sigsetjmp" => Some(Role::SetJump),
        b"swapcontext" | b"setcontext" | b"gogo" | b"runtime.gogo" => Some(Role::Switch),
        b"runtime.newstack" => Some(Role::GrowStack),
        b"_ZN2v88internal7Isolate20UnwindAndFindHandlerEv" => Some(Role::V8(V8Role::Unwinder)),
        b"_ZN2v88internal18StackFrameIterator7AdvanceEv" => Some(Role::V8(V8Role::NextFrame)),
        b"Builtins_InterpreterEnterAtBytecode" | b"Builtins_InterpreterEnterAtNextBytecode" => {
            Some(Role::V8(V8Role::Reentry))
        }
        b"Builtins_NotifyDeoptimized" => Some(Role::V8(V8Role::Deoptimized)),
        [b'_', b'_' | b'd', ..] => {
            PREFIXES.iter().find(|(it, _)| symbol.starts_with(it.as_bytes())).map(|&(_, role)| role)
        }
        _ => None,
    }
}

/// The role of a function without a symbol, from its first instructions.
pub(super) fn of_code(code: &[u8]) -> Option<Role> {
    let code = match code {
        [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, after_endbr @ ..] => after_endbr,
        _ => code,
    };
    match code {
        // call 1f; 0: pause; lfence; jmp 0b
        [0xe8, _, 0, 0, 0, 0xf3, 0x90, 0x0f, 0xae, 0xe8, 0xeb | 0xe9, ..] => Some(Role::Stub),
        // glibc: push %rbx; mov %rsp, %rbx; and $-ALIGN, %rsp; sub ..., %rsp
        [0x53, 0x48, 0x89, 0xe3, 0x48, 0x83, 0xe4, _, 0x48, 0x2b | 0x81, rest @ ..]
            // mov %rax, (%rsp), as the count of vector arguments must survive
            if rest.get(5..9) == Some(&[0x48, 0x89, 0x04, 0x24]) =>
        {
            Some(Role::Resolver)
        }
        // glibc, 32 bits: push %eax; push %ecx; push %edx; mov 16(%esp), %edx
        [0x50, 0x51, 0x52, 0x8b, 0x54, 0x24, 0x10, ..] => Some(Role::Resolver),
        _ => None,
    }
}
