// The only code of ours that runs inside the program, apart from translations. It is copied to
// the start of the code cache. It uses no stack and no vector register, and GS points at the
// thread's `Block`.
//
// A signal may strike at any instruction here. The tracer then abandons the routine and takes
// the program's state from wherever the labels say it is (`tracer/context.rs`). So the order of
// the labels matters, and each change of state is a single instruction.

.macro label name
    .globl ptprof_runtime_\name
    .hidden ptprof_runtime_\name
ptprof_runtime_\name:
.endm

.macro save_scratch
    mov gs:[{rax}], rax
    mov gs:[{rdx}], rdx
    mov gs:[{rsi}], rsi
    mov gs:[{rdi}], rdi
    mov gs:[{r8}], r8
.endm

.macro save_flags
    lahf
    seto al
    mov gs:[{flags}], ax
.endm

.macro restore_flags_and_arguments
    mov ax, gs:[{flags}]
    add al, 0x7f
    sahf
    mov rdx, gs:[{rdx}]
    mov rsi, gs:[{rsi}]
    mov rdi, gs:[{rdi}]
    mov r8, gs:[{r8}]
    mov r10, gs:[{r10}]
.endm

.macro read_tsc
    rdtsc
    shl rdx, 32
    or rax, rdx
.endm

// Clobbers rax, rcx, rsi, rdi, r10 and r11. The value is in edx.
.macro futex word, operation
    mov rdi, gs:[{this}]
    add rdi, \word
    mov esi, \operation
    xor r10d, r10d
    mov eax, {SYS_FUTEX}
    syscall
.endm

.macro ring_bell
    mov eax, {BELL_RUNG}
    xchg gs:[{bell}], eax
    cmp eax, {BELL_SLEEPING}
    jne 9f
    mov edx, 1
    futex {bell}, {FUTEX_WAKE}
9:
.endm

// Makes a request, and goes on at `next` once it is answered.
.macro request kind, next
    mov ecx, \kind
    lea r8, [rip + \next]
    jmp .Lrequest
.endm

.pushsection .rodata.ptprof_runtime, "a"
.balign 64
label start

// In transit: r10 is the program's address, and its rcx and r10 lie at [r11] and [r11 + 8].
label missing_pad
    mov ecx, {MISSING_PAD}
    jmp ptprof_runtime_enter
label over_limit
    mov ecx, offset .Llook_up_offset
// ecx is an `Action`, or the offset at which to go on after a tick.
label enter
    mov gs:[{address}], r10
    mov gs:[{action}], ecx
    mov gs:[{log}], r11
    save_scratch
    mov rcx, [r11]
    mov gs:[{rcx}], rcx
    mov rcx, [r11 + 8]
    mov gs:[{r10}], rcx
label entered
    save_flags

// From here on the block holds the program's state, unless a comment says otherwise.
label saved
    mov ecx, gs:[{action}]
    cmp ecx, {SYSTEM_CALL}
    je .Lsystem_call
    ja .Ltick
    request ecx, .Lleave

.Lrequest:
    mov gs:[{request}], ecx
    mov dword ptr gs:[{state}], {WAITING}
    ring_bell
1:  cmp dword ptr gs:[{state}], {WAITING}
    jne 2f
    mov edx, {WAITING}
    futex {state}, {FUTEX_WAIT}
    jmp 1b
2:  jmp r8

.Ltick:
    lea rax, [rip + ptprof_runtime_start]
    add rax, rcx
    mov gs:[{resume}], rax
    mov r11, gs:[{log}]
    cmp r11, gs:[{segment_end}]
    jb ptprof_runtime_has_segment
    mov eax, gs:[{filled}]
    and eax, gs:[{ring_mask}]
    mov gs:[{ends} + rax * 8], r11
    mov qword ptr gs:[{settled}], 0
    lock inc dword ptr gs:[{filled}]
// The saved log pointer lies in a segment that has been handed over.
label lacks_segment
    // Waking the server costs microseconds, so let a quarter of the ring fill first.
    mov eax, gs:[{filled}]
    sub eax, gs:[{drained}]
    shl eax, 2
    cmp eax, gs:[{ring_mask}]
    jbe 2f
    ring_bell
1:  mov edx, gs:[{drained}]
    mov eax, gs:[{filled}]
    sub eax, edx
    cmp eax, gs:[{ring_mask}]
    jbe 2f
    futex {drained}, {FUTEX_WAIT}
    jmp 1b
2:  mov eax, gs:[{filled}]
    and eax, gs:[{ring_mask}]
    imul eax, eax, {SEGMENT_STRIDE}
    add rax, gs:[{this}]
    add rax, {RING_OFFSET}
    mov r11, gs:[{segment_size}]
    add r11, rax
    mov gs:[{segment_end}], r11
    mov gs:[{log}], rax
label has_segment
    // The limit is set before the time is read, so a zero that it overwrites is older than that.
    mov r11, gs:[{log}]
    lea rax, [r11 + {TICK_INTERVAL}]
    mov gs:[{limit}], rax
    neg rax
    xchg gs:[{negative_limit}], rax
    lfence
    read_tsc
    mov [r11 + 8], rax
    mov rax, gs:[{address}]
    lea rax, [rax * 8 + {TAG_TICK}]
    mov [r11], rax
    add qword ptr gs:[{log}], 16
    lfence
    xor eax, eax
    xchg gs:[{is_disturbed}], eax
    test eax, eax
    jz .Lleave

// Goes on at the program's address, in whichever translation is current.
label reenter
    lea rax, [rip + ptprof_runtime_look_up]
    mov gs:[{resume}], rax
    mov eax, {RUNNING}
    xchg gs:[{state}], eax
    cmp dword ptr gs:[{must_park}], 0
    je .Lleave
    request {PARK}, .Lleave

.Lleave:
    restore_flags_and_arguments
    mov rax, gs:[{rax}]
    mov rcx, gs:[{rcx}]
    mov r11, gs:[{log}]
    jmp qword ptr gs:[{resume}]

label look_up
    mov [r11], rcx
    mov [r11 + 8], r10
    movzx ecx, word ptr gs:[{address}]
    mov r10, gs:[{table}]
    mov rcx, [r10 + rcx * 8]
    mov r10, gs:[{address}]
    jmp rcx
.set .Llook_up_offset, ptprof_runtime_look_up - ptprof_runtime_start

label go_native
    mov r11, gs:[{r11}]
    jmp qword ptr gs:[{address}]

.Lsystem_call:
    mov rax, gs:[{address}]
    add rax, 2
    mov gs:[{next}], rax
    mov rax, gs:[{rax}]
    mov gs:[{number}], rax
    mov eax, eax
    xor edx, edx
    cmp eax, {WATCH_TABLE_SIZE}
    jae 2f
    // Most calls of mmap and openat are of no interest, and too frequent to ask about.
    cmp eax, {SYS_MMAP}
    jne 1f
    test byte ptr gs:[{rdx}], {PROT_EXEC}
    jnz 1f
    test byte ptr gs:[{r10}], {MAP_FIXED}
    jz 2f
1:  cmp eax, {SYS_OPENAT}
    jne 1f
    test byte ptr gs:[{rdx}], {O_ACCMODE}
    jz 2f
1:  lea rdx, [rip + ptprof_runtime_watch_table]
    movzx edx, byte ptr [rdx + rax]
2:  mov gs:[{watch}], edx
    test edx, {WATCH_BEFORE}
    jz .Lapproved
    request {BEFORE_SYSTEM_CALL}, .Lapproved
.Lapproved:
    mov rax, gs:[{log}]
    mov gs:[{settled}], rax
    read_tsc
    mov gs:[{call_tsc}], rax
    mov dword ptr gs:[{state}], {IN_KERNEL}
    cmp dword ptr gs:[{number}], {SYS_RT_SIGRETURN}
    je .Lsigreturn
    restore_flags_and_arguments
    mov rax, gs:[{number}]
    // The kernel sets rcx, which tells a call that it will restart from one not yet made.
    mov ecx, 0
label system_call
    syscall
// The call has been made, but is not in the log. rax and r11 are the program's.
label returned
    mov gs:[{rax}], rax
    mov gs:[{r11}], r11
    mov rcx, gs:[{next}]
    mov gs:[{rcx}], rcx
    jmp ptprof_runtime_unlogged

// The kernel must not return to the program's own code, so the frame is pointed back here.
.Lsigreturn:
label sigreturn
    mov rax, [rsp + {FRAME_RIP}]
    mov gs:[{next}], rax
    lea rax, [rip + ptprof_runtime_sigreturned]
    mov [rsp + {FRAME_RIP}], rax
label frame_redirected
    mov eax, {SYS_RT_SIGRETURN}
    syscall
    ud2
// Every register is the program's.
label sigreturned
    save_scratch
    mov gs:[{rcx}], rcx
    mov gs:[{r10}], r10
    mov gs:[{r11}], r11
label sigreturned_entered
    save_flags

// The program is at `next`, after a call that is not in the log.
label unlogged
    test dword ptr gs:[{watch}], {WATCH_AFTER}
    jz .Lnoted
    request {AFTER_SYSTEM_CALL}, .Lnoted
.Lnoted:
    mov r11, gs:[{log}]
    mov rax, gs:[{next}]
    lea rax, [rax * 8 + {TAG_SYSTEM_CALL}]
    mov [r11], rax
    mov rax, gs:[{call_tsc}]
    mov [r11 + 8], rax
    lfence
    read_tsc
    mov [r11 + 16], rax
    add r11, 24
    mov gs:[{log}], r11
// The program is at `next`.
label logged
    mov rax, gs:[{next}]
    mov gs:[{address}], rax
label moved_on
    cmp r11, gs:[{limit}]
    jb ptprof_runtime_reenter
    mov dword ptr gs:[{is_disturbed}], 1
    jmp .Ltick

label watch_table
    .zero {WATCH_TABLE_SIZE}
label end
.popsection

.purgem label
.purgem save_scratch
.purgem save_flags
.purgem restore_flags_and_arguments
.purgem read_tsc
.purgem futex
.purgem ring_bell
.purgem request
