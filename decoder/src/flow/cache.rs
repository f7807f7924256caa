//! Remembers what the walker did from each cursor on each token.

use memmap2::{MmapMut, MmapOptions};

use super::graph::StateId;
use super::phrase::Phrase;
use super::step::StepId;
use super::tokens::Token;
use super::walker::{Cursor, Outcome, StackEffect, Transition};
use crate::make_room;

/// A cursor and a token in one word: 24 bits of return id, 24 of state, and the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(super) struct Key(pub u64);

impl Key {
    /// Marks a free slot. No cursor is all zeros.
    pub const NONE: Self = Self(0);
    /// A graph with more states than this cannot use keys.
    pub const MOST_STATES: usize = 1 << 24;
    pub const STATE_SHIFT: u32 = 16;

    pub fn new(cursor: Cursor, token: Token) -> Self {
        let state = u64::from(cursor.state.0) << Self::STATE_SHIFT;
        Self(u64::from(cursor.returned) << 40 | state | u64::from(token.0))
    }

    pub fn cursor(self) -> Cursor {
        let state = (self.0 >> Self::STATE_SHIFT) as u32 % Self::MOST_STATES as u32;
        Cursor { state: StateId(state), returned: (self.0 >> 40) as u32 }
    }

    pub fn token(self) -> Token {
        Token(self.0 as u16)
    }
}

/// One transition or several, in the form that the hot loop applies without a branch.
///
/// It goes with a list of ids: the steps that it makes, then the states that it pushes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Move {
    /// The next key, with zeros for what the two masks fill in.
    pub next: Key,
    /// How far to go on in the queue.
    pub advance: u8,
    /// -1 if the next token is the one there, and not the rest of one that is partly used.
    pub token_mask: i8,
    /// -1 if the next state is the last one popped.
    pub state_mask: i8,
    /// The pops come before the pushes.
    pub pops: u8,
    pub pushes: u8,
    pub steps: u8,
    /// In a [`Slot`], an index into the table's phrases. The first of them never matches.
    pub phrase: u16,
}

impl Move {
    /// The key after this move, given the token that it advances to and the last state popped.
    #[inline(always)]
    pub fn next_key(&self, token: Token, popped: StateId) -> Key {
        let token = u32::from(token.0) & self.token_mask as u32;
        let state = u64::from(popped.0 & self.state_mask as u32) << Key::STATE_SHIFT;
        Key(self.next.0 | state | u64::from(token))
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Slot {
    pub step: StepId,
    pub push: StateId,
    pub single: Move,
    pub key: Key,
}

impl Slot {
    /// The transition as a slot, unless it needs more than the hot loop does.
    pub fn new(key: Key, transition: &Transition) -> Option<Self> {
        let rest = match transition.outcome {
            Outcome::Done => None,
            Outcome::Again(rest) => Some(key.token().rest(rest)),
            _ => return None,
        };
        let (push, pops) = match transition.stack {
            StackEffect::None => (StateId::NONE, 0),
            StackEffect::Push(state) => (state, 0),
            StackEffect::Pop | StackEffect::PopAndGo => (StateId::NONE, 1),
        };
        let single = Move {
            next: Key::new(transition.next, rest.unwrap_or(Token(0))),
            advance: rest.is_none().into(),
            token_mask: -i8::from(rest.is_none()),
            state_mask: -i8::from(transition.stack == StackEffect::PopAndGo),
            pops,
            pushes: (push != StateId::NONE).into(),
            steps: (transition.step != StepId::EMPTY).into(),
            phrase: 0,
        };
        Some(Self { step: transition.step, push, single, key })
    }
}

/// An open-addressed table. A hit costs one multiplication and one cache line.
pub(super) struct Table {
    memory: MmapMut,
    used: usize,
    phrases: Vec<Phrase>,
}

impl Table {
    /// Small enough that a short trace does not pay for clearing it.
    const FIRST_SLOTS: usize = 1 << 14;
    /// Up to this size the table stays sparse, as each extra probe is a mispredicted branch.
    const SPARSE_SLOTS: usize = 1 << 18;

    pub fn new() -> Self {
        Self { memory: Self::allocate(Self::FIRST_SLOTS), used: 0, phrases: vec![Phrase::NEVER] }
    }

    fn allocate(slots: usize) -> MmapMut {
        // Keys go all over it, and each page would otherwise fault when read and again when written.
        MmapOptions::new()
            .len(slots * size_of::<Slot>())
            .populate()
            .map_anon()
            .expect("out of memory")
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Whether it has outgrown the processor's caches.
    pub fn is_large(&self) -> bool {
        slots_in(&self.memory).len() > Self::SPARSE_SLOTS
    }

    /// A power of two of slots, at least half free, and the phrases that they name.
    pub fn contents(&mut self) -> (&mut [Slot], &[Phrase]) {
        // SAFETY: as in `slots_in`.
        (unsafe { self.memory.align_to_mut().1 }, &self.phrases)
    }

    /// Where the search for a key begins, before masking.
    #[inline(always)]
    pub fn hash(key: Key) -> usize {
        (key.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 42) as usize
    }

    /// The index of the key's slot, or of the free one where it belongs.
    #[inline(always)]
    pub fn index_of(slots: &[Slot], key: Key) -> usize {
        let mut index = Self::hash(key) & (slots.len() - 1);
        while slots[index].key != key && slots[index].key != Key::NONE {
            index = (index + 1) & (slots.len() - 1);
        }
        index
    }

    pub fn get(&self, key: Key) -> Option<&Slot> {
        let slots = slots_in(&self.memory);
        Some(&slots[Self::index_of(slots, key)]).filter(|slot| slot.key != Key::NONE)
    }

    pub fn insert(&mut self, slot: Slot) {
        let count = slots_in(&self.memory).len();
        if self.used >= if count < Self::SPARSE_SLOTS { count / 4 } else { count / 2 } {
            let larger = count * if count > Self::SPARSE_SLOTS { 2 } else { 4 };
            let old = std::mem::replace(&mut self.memory, Self::allocate(larger));
            slots_in(&old)
                .iter()
                .filter(|slot| slot.key != Key::NONE)
                .for_each(|slot| *self.slot_for(slot.key) = *slot);
        }
        *self.slot_for(slot.key) = slot;
        self.used += 1;
    }

    /// Gives a key that is in the table this phrase, in place of any other. Returns the phrase's
    /// index, unless those have run out.
    pub fn set_phrase(&mut self, key: Key, phrase: Phrase) -> Option<usize> {
        let mut index = self.slot_for(key).single.phrase;
        if index == 0 {
            index = self.phrases.len().try_into().ok()?;
            self.slot_for(key).single.phrase = index;
            make_room(&mut self.phrases, 1);
            self.phrases.push(phrase);
        }
        self.phrases[usize::from(index)] = phrase;
        Some(index.into())
    }

    fn slot_for(&mut self, key: Key) -> &mut Slot {
        let slots = self.contents().0;
        &mut slots[Self::index_of(slots, key)]
    }
}

fn slots_in(memory: &MmapMut) -> &[Slot] {
    // SAFETY: a mapping is page-aligned, and any bytes are a valid `Slot`.
    unsafe { memory.align_to().1 }
}
