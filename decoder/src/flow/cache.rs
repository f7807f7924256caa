//! Remembers what the walker did from each cursor on each token.

use memmap2::MmapMut;

use super::graph::StateId;
use super::step::StepId;
use super::tokens::Token;
use super::walker::{Cursor, Outcome, StackEffect, Transition};

/// A transition in the form that the hot loop applies without a branch. All zeros is a free slot.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Slot {
    pub cursor: u64,
    pub token: Token,
    /// The next state, or zero if it comes from the return stack.
    pub next: u32,
    /// The state to push or, for a return, the id of its instruction.
    pub link: u32,
    pub step: StepId,
    /// Exclusive-ored into the token, this leaves the bits that the step did not use.
    pub unused: u8,
    /// 1 if the token is used up.
    pub advance: u8,
    /// The change of the return stack's depth: 1, 0 or -1.
    pub depth: i8,
    /// -1 for a compressed return.
    pub is_compressed: i8,
}

impl Slot {
    /// The transition as a slot, unless it needs more than the hot loop does.
    pub fn new(cursor: Cursor, token: Token, transition: &Transition) -> Option<Self> {
        let (unused, advance) = match transition.outcome {
            Outcome::Done => (0, 1),
            Outcome::Again(rest) => (token.difference(rest), 0),
            _ => return None,
        };
        let (link, depth) = match transition.stack {
            StackEffect::None => (0, 0),
            StackEffect::Push(state) => (state.0, 1),
            StackEffect::Pop | StackEffect::PopAndGo => (transition.next.returned, -1),
        };
        Some(Self {
            cursor: pack(cursor),
            token,
            next: transition.next.state.0,
            link,
            step: transition.step,
            unused,
            advance,
            depth,
            is_compressed: -i8::from(transition.stack == StackEffect::PopAndGo),
        })
    }
}

pub(super) fn pack(cursor: Cursor) -> u64 {
    u64::from(cursor.returned) << 32 | u64::from(cursor.state.0)
}

pub(super) fn unpack(cursor: u64) -> Cursor {
    Cursor { state: StateId(cursor as u32), returned: (cursor >> 32) as u32 }
}

/// An open-addressed table. A hit costs two multiplications and one cache line.
pub(super) struct Table {
    memory: MmapMut,
    used: usize,
}

impl Table {
    /// Small enough that a short trace does not pay for clearing it.
    const FIRST_SLOTS: usize = 1 << 16;
    /// Up to this size the table stays sparse, as each extra probe is a mispredicted branch.
    const SPARSE_SLOTS: usize = 1 << 19;

    pub fn new() -> Self {
        Self::with_slots(Self::FIRST_SLOTS)
    }

    fn with_slots(count: usize) -> Self {
        let memory = MmapMut::map_anon(count * size_of::<Slot>()).expect("out of memory");
        // Look-ups are random, so small pages would miss the TLB. Only speed depends on this.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        Self { memory, used: 0 }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// A power of two of them, at least half free.
    pub fn slots(&self) -> &[Slot] {
        // SAFETY: a mapping is page-aligned, and any bytes are a valid `Slot`.
        unsafe { self.memory.align_to().1 }
    }

    /// Where the search for a key begins, before masking.
    #[inline(always)]
    pub fn hash(cursor: u64, token: Token) -> usize {
        let token = token.0.wrapping_mul(0xD6E8_FEB8_6659_FD93);
        (cursor.wrapping_mul(0x9E37_79B9_7F4A_7C15).wrapping_add(token) >> 40) as usize
    }

    /// Adds a slot whose key is not in the table.
    pub fn insert(&mut self, slot: Slot) {
        let count = self.slots().len();
        let (limit, growth) =
            if count < Self::SPARSE_SLOTS { (count / 4, 4) } else { (count / 2, 2) };
        if self.used >= limit {
            let old = std::mem::replace(self, Self::with_slots(count * growth));
            old.slots().iter().filter(|slot| slot.cursor != 0).for_each(|slot| self.place(*slot));
        }
        self.place(slot);
    }

    fn place(&mut self, slot: Slot) {
        // SAFETY: as in `slots`.
        let slots: &mut [Slot] = unsafe { self.memory.align_to_mut().1 };
        let mask = slots.len() - 1;
        let mut index = Self::hash(slot.cursor, slot.token) & mask;
        while slots[index].cursor != 0 {
            index = (index + 1) & mask;
        }
        slots[index] = slot;
        self.used += 1;
    }
}
