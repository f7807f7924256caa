//! Blocks: code entered at one address and run straight on to an unconditional transfer.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use iced_x86::{Code, DecoderError, DecoderOptions, FlowControl, Mnemonic, Register};

use crate::{CodeAddress, Space, Validity};

const LONGEST_INSTRUCTION: usize = 15;

/// How a run left its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ExitKind {
    /// A conditional branch that was taken: a side exit.
    Conditional,
    /// A direct jump.
    Jump,
    /// A jump through a register or memory.
    IndirectJump,
    /// A direct call.
    Call,
    /// A call through a register or memory.
    IndirectCall,
    /// A near return.
    Return,
    /// `syscall`, `sysenter` or `int 0x80`.
    Syscall,
    /// Any other far transfer, such as `iret` or `int3`.
    Far,
    /// The run was cut short by a signal, a gap or the end of the trace.
    Interrupted,
}

impl ExitKind {
    /// The spelling that every output uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Conditional => "conditional",
            Self::Jump => "jump",
            Self::IndirectJump => "indirect_jump",
            Self::Call => "call",
            Self::IndirectCall => "indirect_call",
            Self::Return => "return",
            Self::Syscall => "syscall",
            Self::Far => "far",
            Self::Interrupted => "interrupted",
        }
    }

    fn of(instruction: &iced_x86::Instruction) -> Option<Self> {
        let flow = instruction.flow_control();
        if flow == FlowControl::Next {
            return None;
        }
        let code = instruction.code();
        Some(match flow {
            FlowControl::ConditionalBranch => Self::Conditional,
            _ if code.is_jmp_short_or_near() => Self::Jump,
            _ if code.is_call_near() => Self::Call,
            _ if code.is_jmp_near_indirect() => Self::IndirectJump,
            _ if code.is_call_near_indirect() => Self::IndirectCall,
            // Transactions and faults show in the trace as events, not as branches.
            FlowControl::XbeginXabortXend | FlowControl::Exception => return None,
            _ => match instruction.mnemonic() {
                Mnemonic::Ret => Self::Return,
                Mnemonic::Syscall | Mnemonic::Sysenter => Self::Syscall,
                Mnemonic::Int if instruction.immediate8() == 0x80 => Self::Syscall,
                _ => Self::Far,
            },
        })
    }
}

impl fmt::Display for ExitKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// An instruction by which a block can be left.
#[derive(Clone, Copy, Debug)]
pub struct Branch {
    /// How many instructions of the block come before it.
    pub index: u32,
    /// Bytes from the block's entry to the end of this instruction.
    pub end_offset: u32,
    /// For a direct branch, its target less the address at which it ends.
    pub displacement: i32,
    /// Never [`ExitKind::Interrupted`].
    pub kind: ExitKind,
}

/// An instruction that is no branch, and that a packet can stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Landmark {
    PtWrite,
    Cr3Write,
}

/// Where one instruction of a block lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Its object and address.
    pub at: CodeAddress,
    /// Bytes from the block's entry.
    pub offset: u32,
    /// Its size in bytes.
    pub length: u8,
}

/// Code entered at one address and run straight on, through untaken conditional branches, up to
/// the first unconditional transfer, trap or unreadable byte.
///
/// A block does not know where it was loaded: equal blocks compare equal across processes.
#[derive(Debug)]
pub struct Block {
    start: CodeAddress,
    /// The instruction indices at which the block passes into another object, as over a patch.
    seams: Box<[(u32, CodeAddress)]>,
    lengths: Box<[u8]>,
    branches: Box<[Branch]>,
    landmarks: Box<[(u32, Landmark)]>,
    bitness: u8,
}

/// Enough of a block to put most in order.
#[derive(Clone, Copy, Debug)]
pub struct BlockKey {
    start: CodeAddress,
    /// The number of instructions and the bitness, if all lie in one object.
    shape: Option<(u32, u8)>,
}

impl BlockKey {
    /// The order of the two blocks, unless it takes more to tell.
    #[inline]
    pub fn compare(self, other: Self) -> Option<Ordering> {
        match self.start.cmp(&other.start) {
            Ordering::Equal => Some(self.shape?.cmp(&other.shape?)),
            order => Some(order),
        }
    }
}

impl Block {
    /// Its key.
    pub fn key(&self) -> BlockKey {
        let shape = self.seams.is_empty().then_some((self.instruction_count(), self.bitness));
        BlockKey { start: self.start, shape }
    }

    /// The address of its entry.
    pub fn start(&self) -> CodeAddress {
        self.start
    }

    /// The number of instructions up to and including the final transfer.
    pub fn instruction_count(&self) -> u32 {
        self.lengths.len() as u32
    }

    /// 16, 32 or 64.
    pub fn bitness(&self) -> u8 {
        self.bitness
    }

    /// Its side exits in order, then the final transfer unless it ends at a trap or bad byte.
    pub fn branches(&self) -> &[Branch] {
        &self.branches
    }

    /// The number of its conditional branches.
    pub fn side_exits(&self) -> u32 {
        self.conditionals_in(self.instruction_count())
    }

    /// The number of conditional branches among the first `instructions`.
    pub fn conditionals_in(&self, instructions: u32) -> u32 {
        let is_counted =
            |branch: &Branch| branch.index < instructions && branch.kind == ExitKind::Conditional;
        self.branches.partition_point(is_counted) as u32
    }

    /// Its instructions in order.
    pub fn instructions(&self) -> impl Iterator<Item = Instruction> + '_ {
        let (mut at, mut offset, mut seams) = (self.start, 0, &self.seams[..]);
        self.lengths.iter().zip(0..).map(move |(&length, index)| {
            if let [(first, next), rest @ ..] = seams
                && *first == index
            {
                (at, seams) = (*next, rest);
            }
            let instruction = Instruction { at, offset, length };
            at.address = at.address.wrapping_add(length.into());
            offset += u32::from(length);
            instruction
        })
    }

    /// The instruction with this index, which must be below [`Self::instruction_count`].
    pub fn instruction(&self, index: u32) -> Instruction {
        let (first, start) = match self.seams.partition_point(|seam| seam.0 <= index) {
            0 => (0, self.start),
            after => self.seams[after - 1],
        };
        let offset = self.offset_of(index);
        let address = start.address.wrapping_add((offset - self.offset_of(first)).into());
        let at = CodeAddress { address, ..start };
        Instruction { at, offset, length: self.lengths[index as usize] }
    }

    /// Bytes taken by the first `instructions`.
    pub fn offset_of(&self, instructions: u32) -> u32 {
        let passed = self.branches.partition_point(|branch| branch.index < instructions);
        let (from, offset) = match passed.checked_sub(1) {
            Some(last) => (self.branches[last].index + 1, self.branches[last].end_offset),
            None => (0, 0),
        };
        let rest = &self.lengths[from as usize..instructions as usize];
        offset + rest.iter().map(|&length| u32::from(length)).sum::<u32>()
    }

    /// The index, from `first` to `last`, of the instruction that starts at this offset.
    pub(super) fn index_at(&self, offset: u64, first: u32, last: u32) -> Option<u32> {
        let mut here = u64::from(self.offset_of(first));
        for index in first..=last {
            if here >= offset {
                return (here == offset).then_some(index);
            }
            here += u64::from(*self.lengths.get(index as usize)?);
        }
        None
    }

    /// The index of the first such instruction at or after `first`.
    pub(super) fn next_landmark(&self, kind: Landmark, first: u32) -> Option<u32> {
        let later = &self.landmarks[self.landmarks.partition_point(|&(index, _)| index < first)..];
        later.iter().find(|landmark| landmark.1 == kind).map(|landmark| landmark.0)
    }

    /// Code at one `CodeAddress` never changes, so these fix everything else.
    fn identity(&self) -> (CodeAddress, &[(u32, CodeAddress)], usize, u8) {
        (self.start, &self.seams, self.lengths.len(), self.bitness)
    }
}

impl PartialEq for Block {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Block {}

impl Hash for Block {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.start.hash(state);
    }
}

impl Ord for Block {
    fn cmp(&self, other: &Self) -> Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl PartialOrd for Block {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Disassembles blocks, reusing its buffers from one to the next.
#[derive(Default)]
pub(super) struct BlockReader {
    seams: Vec<(u32, CodeAddress)>,
    lengths: Vec<u8>,
    branches: Vec<Branch>,
    landmarks: Vec<(u32, Landmark)>,
    size: u32,
}

enum Stop {
    BlockEnds,
    BytesEnd,
}

impl BlockReader {
    /// The block at `entry`, if there is code there, and the time for which that answer holds.
    /// Without a `bitness` from the trace, the object's own is used.
    pub fn read(
        &mut self,
        space: &Space<'_>,
        entry: u64,
        bitness: Option<u8>,
        time_ns: u64,
    ) -> (Option<Block>, Validity) {
        let (first, mut validity) = space.code_at(entry, time_ns);
        let Ok(first) = first else { return (None, validity) };
        let bitness = bitness.unwrap_or(first.bitness);
        let mut code_at = |address| {
            let (code, valid) = space.code_at(address, time_ns);
            validity = validity.intersect(valid);
            code.ok()
        };

        self.seams.clear();
        self.lengths.clear();
        self.branches.clear();
        self.landmarks.clear();
        self.size = 0;
        let mut start = first.at;
        let mut expected = first.at;
        let mut piece = Some(first);
        while let Some(code) = piece {
            let (before, count) = (self.size, self.lengths.len() as u32);
            let mut at = code.at;
            let mut stop = self.disassemble(code.bytes, bitness, usize::MAX);
            if matches!(stop, Stop::BytesEnd) && self.size == before {
                // The instruction straddles pieces. It belongs to the newest of them.
                let address = entry.wrapping_add(before.into());
                let mut bytes = code.bytes.to_vec();
                let mut newest = vec![(bytes.len(), at.object)];
                while bytes.len() < LONGEST_INSTRUCTION
                    && let Some(more) = code_at(address.wrapping_add(bytes.len() as u64))
                    && !more.bytes.is_empty()
                {
                    bytes.extend(more.bytes.iter().take(LONGEST_INSTRUCTION));
                    newest.push((bytes.len(), at.object.max(more.at.object)));
                    at.object = at.object.max(more.at.object);
                }
                stop = self.disassemble(&bytes, bitness, 1);
                let length = (self.size - before) as usize;
                at.object =
                    newest.iter().find(|end| end.0 >= length).map_or(at.object, |end| end.1);
            }
            if self.size == before {
                break;
            }
            if count == 0 {
                start = at;
            } else if at != expected {
                self.seams.push((count, at));
            }
            expected.object = at.object;
            expected.address = at.address.wrapping_add((self.size - before).into());
            piece = match stop {
                Stop::BlockEnds => None,
                Stop::BytesEnd => code_at(entry.wrapping_add(self.size.into())),
            };
        }
        let block = Block {
            start,
            seams: self.seams[..].into(),
            lengths: self.lengths[..].into(),
            branches: self.branches[..].into(),
            landmarks: self.landmarks[..].into(),
            bitness,
        };
        (Some(block), validity)
    }

    /// Appends at most `limit` instructions from `bytes`.
    fn disassemble(&mut self, bytes: &[u8], bitness: u8, limit: usize) -> Stop {
        /// A trace that leads into a large stretch of zeros must not decode all of it.
        const LARGEST_BLOCK: u32 = 1 << 22;
        let mut decoder =
            iced_x86::Decoder::new(bitness.into(), bytes, DecoderOptions::NO_INVALID_CHECK);
        let mut instruction = iced_x86::Instruction::default();
        for _ in 0..limit {
            let start = decoder.position();
            decoder.decode_out(&mut instruction);
            match decoder.last_error() {
                // iced does not know APX. Its JMPABS is traced like an indirect jump.
                DecoderError::InvalidInstruction
                    if bitness == 64 && bytes[start..].starts_with(&[0xd5, 0x00, 0xa1]) =>
                {
                    instruction = iced_x86::Instruction::default();
                    instruction.set_code(Code::Jmp_rm64);
                    instruction.set_len(11);
                }
                DecoderError::None if self.size < LARGEST_BLOCK => {}
                DecoderError::NoMoreBytes => return Stop::BytesEnd,
                _ => return Stop::BlockEnds,
            }
            if instruction.flow_control() == FlowControl::Exception {
                return Stop::BlockEnds;
            }
            let index = self.lengths.len() as u32;
            self.lengths.push(instruction.len() as u8);
            self.size += instruction.len() as u32;
            if let Some(kind) = ExitKind::of(&instruction) {
                let distance = instruction.near_branch_target().wrapping_sub(instruction.next_ip());
                let displacement =
                    if bitness == 16 { (distance as i16).into() } else { distance as i32 };
                self.branches.push(Branch { index, end_offset: self.size, displacement, kind });
                if kind != ExitKind::Conditional {
                    return Stop::BlockEnds;
                }
            } else if matches!(instruction.code(), Code::Ptwrite_rm32 | Code::Ptwrite_rm64) {
                self.landmarks.push((index, Landmark::PtWrite));
            } else if matches!(instruction.code(), Code::Mov_cr_r32 | Code::Mov_cr_r64)
                && instruction.op0_register() == Register::CR3
            {
                self.landmarks.push((index, Landmark::Cr3Write));
            }
        }
        Stop::BytesEnd
    }
}
