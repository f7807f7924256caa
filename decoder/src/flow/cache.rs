//! Remembers what the walker did from each cursor on each token.

use memmap2::MmapMut;

use super::graph::StateId;
use super::step::StepId;
use super::tokens::Token;
use super::walker::{Cursor, Outcome, StackEffect, Transition};

/// A cursor and a token in one word: 24 bits of return id, 24 of state, and the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

/// A transition in the form that the hot loop applies without a branch.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(super) struct Move {
    /// The next key, with zeros for what the two masks fill in.
    pub next: Key,
    /// The state to push, if `depth` is 1.
    pub push: StateId,
    pub step: StepId,
    /// How far to go on in the queue.
    pub advance: u8,
    /// -1 if the next token is the one there, and not the rest of one that is partly used.
    pub token_mask: i8,
    /// -1 if the next state is the top of the return stack.
    pub state_mask: i8,
    /// The change of the return stack's depth: 1, 0 or -1.
    pub depth: i8,
}

impl Move {
    /// The transition as a move, unless it needs more than the hot loop does.
    pub fn new(token: Token, transition: &Transition) -> Option<Self> {
        let rest = match transition.outcome {
            Outcome::Done => None,
            Outcome::Again(rest) => Some(token.rest(rest)),
            _ => return None,
        };
        let (push, depth) = match transition.stack {
            StackEffect::None => (StateId::NONE, 0),
            StackEffect::Push(state) => (state, 1),
            StackEffect::Pop | StackEffect::PopAndGo => (StateId::NONE, -1),
        };
        Some(Self {
            next: Key::new(transition.next, rest.unwrap_or(Token(0))),
            push,
            step: if transition.step == StepId::EMPTY { StepId::IDLE } else { transition.step },
            advance: rest.is_none().into(),
            token_mask: -i8::from(rest.is_none()),
            state_mask: -i8::from(transition.stack == StackEffect::PopAndGo),
            depth,
        })
    }

    /// The key after this move, given the token that it advances to and the stack's top before it.
    #[inline(always)]
    pub fn next_key(&self, token: Token, top: StateId) -> Key {
        let token = u32::from(token.0) & self.token_mask as u32;
        let state = u64::from(top.0 & self.state_mask as u32) << Key::STATE_SHIFT;
        Key({ self.next }.0 | state | u64::from(token))
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(32))]
pub(super) struct Slot {
    pub key: Key,
    pub single: Move,
    /// An index into the table's phrases. The first of them never matches.
    pub phrase: u32,
}

/// Several moves in one, for when the tokens after the current one are as expected.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Phrase {
    pub expected: [Token; Self::TOKENS],
    pub whole: Move,
    /// A bit for each of `expected` that counts.
    pub needed: u32,
}

impl Phrase {
    pub const TOKENS: usize = 16;
}

/// An open-addressed table. A hit costs one multiplication and one cache line.
pub(super) struct Table {
    memory: MmapMut,
    used: usize,
    phrases: Vec<Phrase>,
}

impl Table {
    /// Small enough that a short trace does not pay for clearing it.
    const FIRST_SLOTS: usize = 1 << 16;
    /// Up to this size the table stays sparse, as each extra probe is a mispredicted branch.
    const SPARSE_SLOTS: usize = 1 << 18;

    pub fn new() -> Self {
        let memory = Self::allocate(Self::FIRST_SLOTS);
        let mut table = Self { memory, used: 0, phrases: Vec::new() };
        let (expected, whole) = ([Token::END; Phrase::TOKENS], table.slots()[0].single);
        table.phrases.push(Phrase { expected, whole, needed: u32::MAX });
        table
    }

    fn allocate(slots: usize) -> MmapMut {
        MmapMut::map_anon(slots * size_of::<Slot>()).expect("out of memory")
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// A power of two of them, at least half free.
    pub fn slots(&self) -> &[Slot] {
        slots_in(&self.memory)
    }

    fn slots_mut(&mut self) -> &mut [Slot] {
        // SAFETY: as in `slots_in`.
        unsafe { self.memory.align_to_mut().1 }
    }

    /// Every slot's `phrase` is an index into these.
    pub fn phrases(&self) -> &[Phrase] {
        &self.phrases
    }

    /// Where the search for a key begins, before masking.
    #[inline(always)]
    pub fn hash(key: Key) -> usize {
        (key.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 42) as usize
    }

    /// The index of the key's slot, or of the free one where it belongs.
    fn index_of(&self, key: Key) -> usize {
        let slots = self.slots();
        let mut index = Self::hash(key) & (slots.len() - 1);
        while slots[index].key != key && slots[index].key != Key::NONE {
            index = (index + 1) & (slots.len() - 1);
        }
        index
    }

    pub fn get(&self, key: Key) -> Option<&Slot> {
        Some(&self.slots()[self.index_of(key)]).filter(|slot| slot.key != Key::NONE)
    }

    pub fn insert(&mut self, key: Key, single: Move) {
        let count = self.slots().len();
        if self.used >= if count < Self::SPARSE_SLOTS { count / 4 } else { count / 2 } {
            let old = std::mem::replace(&mut self.memory, Self::allocate(count * 4));
            slots_in(&old)
                .iter()
                .filter(|slot| slot.key != Key::NONE)
                .for_each(|slot| self.place(*slot));
        }
        self.place(Slot { key, single, phrase: 0 });
        self.used += 1;
    }

    /// Gives a key that is in the table this phrase, in place of any other.
    pub fn set_phrase(&mut self, key: Key, phrase: Phrase) {
        let (index, new) = (self.index_of(key), self.phrases.len() as u32);
        match self.slots()[index].phrase {
            0 => {
                self.phrases.push(phrase);
                self.slots_mut()[index].phrase = new;
            }
            old => self.phrases[old as usize] = phrase,
        }
    }

    fn place(&mut self, slot: Slot) {
        let index = self.index_of(slot.key);
        self.slots_mut()[index] = slot;
    }
}

fn slots_in(memory: &MmapMut) -> &[Slot] {
    // SAFETY: a mapping is page-aligned, and any bytes are a valid `Slot`.
    unsafe { memory.align_to().1 }
}
