//! Machine code for tests, in which every instruction can be named.

/// Where programs are loaded: high enough to need every IP form, and just below a 4 GiB boundary.
pub const BASE: u64 = 0x7f12_ffff_ff00;

/// An instruction. Targets are indexes into the program.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    Plain(Vec<u8>),
    Conditional(usize),
    Jump(usize),
    Call(usize),
    IndirectJump,
    IndirectCall,
    Return,
    Syscall,
    PtWrite,
}

impl Op {
    fn opcode(&self) -> &[u8] {
        match self {
            Op::Plain(bytes) => bytes,
            Op::Conditional(_) => &[0x0f, 0x84],
            Op::Jump(_) => &[0xe9],
            Op::Call(_) => &[0xe8],
            Op::IndirectJump => &[0xff, 0xe0],
            Op::IndirectCall => &[0xff, 0xd0],
            Op::Return => &[0xc3],
            Op::Syscall => &[0x0f, 0x05],
            Op::PtWrite => &[0xf3, 0x0f, 0xae, 0xe0],
        }
    }

    fn target(&self) -> Option<usize> {
        match *self {
            Op::Conditional(target) | Op::Jump(target) | Op::Call(target) => Some(target),
            _ => None,
        }
    }
}

pub struct Program {
    pub ops: Vec<Op>,
    /// Of each instruction, and of the end.
    pub addresses: Vec<u64>,
    labels: Vec<String>,
}

impl Program {
    pub fn new(ops: Vec<Op>) -> Self {
        let mut addresses = vec![BASE];
        for op in &ops {
            let size = op.opcode().len() + op.target().map_or(0, |_| 4);
            addresses.push(addresses[addresses.len() - 1] + size as u64);
        }
        Program { ops, addresses, labels: Vec::new() }
    }

    /// Reads `a: nop; b: jz a; c: call *; d: db 0f 05`.
    pub fn parse(text: &str) -> Self {
        let lines: Vec<_> = text.split(';').map(|line| line.split_once(':').unwrap()).collect();
        let labels: Vec<String> = lines.iter().map(|(label, _)| label.trim().into()).collect();
        let index = |name| labels.iter().position(|label| label == name).unwrap();
        let ops =
            lines.iter().map(|(_, line)| match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["nop"] => Op::Plain(vec![0x90]),
                ["jz", target] => Op::Conditional(index(target)),
                ["jmp", "*"] => Op::IndirectJump,
                ["call", "*"] => Op::IndirectCall,
                ["jmp", target] => Op::Jump(index(target)),
                ["call", target] => Op::Call(index(target)),
                ["ret"] => Op::Return,
                ["syscall"] => Op::Syscall,
                ["ptwrite"] => Op::PtWrite,
                ["db", ref bytes @ ..] => Op::Plain(super::trace::hex(&bytes.concat())),
                _ => panic!("unknown instruction {line}"),
            });
        Program { labels: labels.clone(), ..Program::new(ops.collect()) }
    }

    /// The address of a label. `nowhere` is not mapped.
    pub fn address(&self, name: &str) -> u64 {
        match self.labels.iter().position(|label| label == name) {
            Some(index) => self.addresses[index],
            None if name == "nowhere" => BASE - 0x10_0000,
            None => panic!("unknown label {name}"),
        }
    }

    pub fn label(&self, address: u64) -> &str {
        &self.labels[self.addresses.binary_search(&address).expect("an instruction's address")]
    }

    pub fn code(&self) -> Vec<u8> {
        let mut code = Vec::new();
        for (op, end) in self.ops.iter().zip(&self.addresses[1..]) {
            code.extend(op.opcode());
            if let Some(target) = op.target() {
                code.extend((self.addresses[target].wrapping_sub(*end) as u32).to_le_bytes());
            }
        }
        code
    }
}
