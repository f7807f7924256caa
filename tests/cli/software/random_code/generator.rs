//! Writes random assembly that always ends, and whose results depend on no address.

use std::fmt::Write;

/// Every register but rsp, in 64, 32, 16 and 8 bits.
const REGISTERS: [[&str; 4]; 15] = [
    ["rax", "eax", "ax", "al"],
    ["rcx", "ecx", "cx", "cl"],
    ["rdx", "edx", "dx", "dl"],
    ["rbx", "ebx", "bx", "bl"],
    ["rbp", "ebp", "bp", "bpl"],
    ["rsi", "esi", "si", "sil"],
    ["rdi", "edi", "di", "dil"],
    ["r8", "r8d", "r8w", "r8b"],
    ["r9", "r9d", "r9w", "r9b"],
    ["r10", "r10d", "r10w", "r10b"],
    ["r11", "r11d", "r11w", "r11b"],
    ["r12", "r12d", "r12w", "r12b"],
    ["r13", "r13d", "r13w", "r13b"],
    ["r14", "r14d", "r14w", "r14b"],
    ["r15", "r15d", "r15w", "r15b"],
];
/// rcx, r10 and r11, which translations use themselves.
const CONTESTED: [usize; 3] = [1, 9, 10];
const CALLEE_SAVED: [&str; 6] = ["rbx", "rbp", "r12", "r13", "r14", "r15"];
const CONDITIONS: [&str; 16] =
    ["o", "no", "b", "ae", "e", "ne", "be", "a", "s", "ns", "p", "np", "l", "ge", "le", "g"];
const FUNCTIONS: u64 = 6;
const DATA_SIZE: u64 = 512;

struct Generator {
    state: u64,
    text: String,
    /// Pointers and counters, which are not part of the result.
    private_data: String,
    labels: u64,
    /// The function being written. It calls only those with lower numbers.
    function: u64,
    system_calls: bool,
}

macro_rules! emit {
    ($generator:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        writeln!($generator.text, "{line}").unwrap()
    }};
}

/// The source of `generated`, as `random_code.c` declares it.
pub fn generate(seed: u64, system_calls: bool) -> String {
    let (text, private_data) = (String::new(), String::new());
    let mut it =
        Generator { state: seed, text, private_data, labels: 0, function: 0, system_calls };
    emit!(it, ".intel_syntax noprefix\n.text\n.balign 4096\nrun:");
    CALLEE_SAVED.iter().for_each(|register| emit!(it, "push {register}"));
    for (index, [register, ..]) in REGISTERS.iter().enumerate() {
        emit!(it, "mov {register}, [rip + registers + 8 * {index}]");
    }
    it.function = FUNCTIONS;
    emit!(it, "cmp rax, rbx");
    it.sequence(500, 2);
    for (index, [register, ..]) in REGISTERS.iter().enumerate() {
        emit!(it, "mov [rip + registers + 8 * {index}], {register}");
    }
    emit!(it, "lahf; seto al; mov [rip + flags], ax");
    CALLEE_SAVED.iter().rev().for_each(|register| emit!(it, "pop {register}"));
    emit!(it, "ret");
    for function in 0..FUNCTIONS {
        it.function = function;
        emit!(it, "function{function}:");
        it.sequence(function * 2, 1);
        emit!(it, "{}", it.pick(&["ret", "rep ret", "bnd ret"]));
    }
    emit!(it, "end:\n.balign 4096\n.data\n.balign 64\ndata:");
    (0..DATA_SIZE / 8).for_each(|_| emit!(it, ".quad {}", it.next()));
    emit!(it, "registers:");
    REGISTERS.iter().for_each(|_| emit!(it, ".quad {}", it.next()));
    emit!(it, "flags: .quad 0\ndata_end:\n{}", it.private_data);
    emit!(it, ".globl generated; .type generated, @object; .size generated, 32");
    emit!(it, "generated: .quad run, end, data, data_end\n.section .note.GNU-stack, \"\"");
    it.text
}

impl Generator {
    /// SplitMix64.
    fn next(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, limit: u64) -> u64 {
        self.next() % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    fn register(&mut self) -> [&'static str; 4] {
        if self.below(3) == 0 { REGISTERS[self.pick(&CONTESTED)] } else { self.pick(&REGISTERS) }
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!(".L{}", self.labels)
    }

    fn memory(&mut self) -> String {
        format!("[rip + data + {}]", self.below(DATA_SIZE - 64))
    }

    /// A private word with this initial value.
    fn word(&mut self, value: &str) -> String {
        let label = self.label();
        writeln!(self.private_data, "{label}: .quad {value}").unwrap();
        label
    }

    fn sequence(&mut self, length: u64, depth: u32) {
        for _ in 0..length {
            match self.below(10) {
                0..=3 => self.arithmetic(),
                4..=6 => self.memory_operand(),
                7 if depth > 0 => self.conditional(depth - 1),
                _ => self.transfer(),
            }
        }
    }

    fn arithmetic(&mut self) {
        let (width, condition) = (self.below(4) as usize, self.pick(&CONDITIONS));
        let (a, b, c) = (self.register(), self.register(), self.register());
        let binary = self.pick(&["add", "sub", "adc", "sbb", "xor", "cmp", "test", "xchg", "xadd"]);
        let unary = self.pick(&["inc", "dec", "not", "neg"]);
        match self.below(8) {
            0..=2 => emit!(self, "{binary} {}, {}", a[width], b[width]),
            3 => emit!(self, "{unary} {}", a[width]),
            4 => emit!(self, "lea {}, [{} + {} * 4 + {}]", a[0], b[0], c[0], self.below(1 << 30)),
            5 => emit!(self, "cmov{condition} {}, {}", a[0], b[0]),
            6 => emit!(self, "set{condition} {}", a[3]),
            _ => emit!(self, "rcl {}, 1", a[width]),
        }
    }

    fn memory_operand(&mut self) {
        let (width, memory, a) = (self.below(4) as usize, self.memory(), self.register());
        let operation = self.pick(&["add", "adc", "xor", "mov", "xchg", "sbb"]);
        match self.below(13) {
            0 | 1 => emit!(self, "{operation} {}, {memory}", a[width]),
            2 | 3 => emit!(self, "{operation} {memory}, {}", a[width]),
            4 => emit!(self, "mov {}, {memory}", a[width % 2]),
            5 => emit!(self, "adc dword ptr {memory}, {}", self.below(1 << 20)),
            6 => emit!(self, "add {}, {memory}", self.pick(&["ah", "bh", "ch", "dh"])),
            7 => emit!(self, "push qword ptr {memory}; pop qword ptr {}", self.memory()),
            8 => emit!(self, "lock cmpxchg16b [rip + data + 16 * {}]", self.below(8)),
            9 => emit!(self, "lea {0}, {memory}; mov {0}, [{0}]", a[0]),
            10 => {
                emit!(self, "push rsi; push rdi; push rcx; lea rsi, {memory}");
                emit!(self, "lea rdi, {}; mov ecx, {}", self.memory(), self.below(4));
                emit!(self, "rep movsb; pop rcx; pop rdi; pop rsi");
            }
            11 if is_x86_feature_detected!("avx512f") => {
                emit!(self, "vpbroadcastq zmm17, {}; vpaddd zmm18, zmm17, {memory}", a[0]);
                emit!(self, "vpternlogd zmm18, zmm17, dword ptr {}{{1to16}}, 0x96", self.memory());
                emit!(self, "vmovdqu64 {}, zmm18", self.memory());
            }
            _ => emit!(self, "pshufd xmm1, [rip + data + 32], 0x1b; movq {}, xmm1", a[0]),
        }
    }

    fn conditional(&mut self, depth: u32) {
        let (label, length) = (self.label(), self.below(8));
        match self.below(7) {
            0..=2 => {
                let form = self.pick(&["", "{disp32} ", "ds "]);
                emit!(self, "{form}j{} {label}", self.pick(&CONDITIONS));
                self.sequence(length, depth);
                emit!(self, "{label}:");
            }
            3 => {
                let branch =
                    self.pick(&["jrcxz", "jecxz", "loop", "loope", "loopne", "addr32 loop"]);
                emit!(self, "push rcx; mov ecx, {}; {branch} {label}", self.below(3));
                self.arithmetic();
                emit!(self, "{label}: add [rsp], rcx; pop rcx");
            }
            4 => emit!(self, "push rcx; mov ecx, {}; {label}: loop {label}; pop rcx", length + 1),
            _ => {
                // The carry flag lives on across the backward branch, unless `sub` ends the loop.
                let counter = format!("qword ptr [rip + {}]", self.word("0"));
                emit!(self, "mov {counter}, {}\n{label}:", self.below(4) + 1);
                self.sequence(length, depth);
                match self.below(2) {
                    0 => emit!(self, "dec {counter}; jnz {label}"),
                    _ => emit!(self, "sub {counter}, 1; jnz {label}"),
                }
            }
        }
    }

    /// Branches to `target` in some indirect way. Registers that hold addresses are saved around it.
    fn indirect(&mut self, branch: &str, target: &str, after: &str) {
        let (base, index) = (self.register()[0], self.register()[0]);
        let (pointer, saved) = (self.word(target), [self.word("0"), self.word("0")]);
        let branch = format!("{}{branch}", self.pick(&["", "notrack ", "bnd "]));
        if self.below(4) == 0 {
            return emit!(self, "{branch} qword ptr [rip + {pointer}]\n{after}");
        }
        emit!(self, "mov [rip + {}], {base}; mov [rip + {}], {index}", saved[0], saved[1]);
        match self.below(3) {
            0 => emit!(self, "lea {base}, [rip + {target}]; {branch} {base}"),
            1 if base != index => {
                emit!(self, "lea {base}, [rip + {pointer} - 40]; mov {index}, 3");
                emit!(self, "{branch} qword ptr [{base} + {index} * 8 + 16]");
            }
            _ => emit!(self, "lea {base}, [rip + {pointer}]; {branch} qword ptr [{base}]"),
        }
        emit!(self, "{after}\nmov {base}, [rip + {}]; mov {index}, [rip + {}]", saved[0], saved[1]);
    }

    fn transfer(&mut self) {
        let (label, other) = (self.label(), self.label());
        let leaf = format!("jmp {other}; {label}: cmc; ret; {other}:");
        match self.below(11) {
            0 => emit!(self, "{}jmp {label}; ud2; {label}:", self.pick(&["", "{disp32} "])),
            1 | 2 if self.function > 0 => emit!(self, "call function{}", self.below(self.function)),
            3 | 4 => self.indirect("jmp", &label, &format!("int3; {label}:")),
            5 | 6 => self.indirect("call", &label, &leaf),
            7 => emit!(self, "call {label}; {label}: lea rsp, [rsp + 8]"),
            8 => emit!(self, "push rax; call {label}; jmp {other}; {label}: ret 8; {other}:"),
            // Single-stepping shows in the flags that the kernel leaves in r11.
            9 if self.system_calls => {
                emit!(self, "mov eax, 102; syscall; {label}: and r11d, 0x8d5");
                emit!(self, "lea rax, [rip + {label}]; sub rcx, rax; mov eax, 1");
            }
            _ => {
                let pointer = self.word(&label);
                match self.below(2) {
                    0 => emit!(self, "push qword ptr [rip + {pointer}]; ret; {label}:"),
                    _ => emit!(
                        self,
                        "push [rip + {pointer}]; jmp [rsp]; {label}: lea rsp, [rsp + 8]"
                    ),
                }
            }
        }
    }
}
