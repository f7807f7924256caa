//! The return-compression stack: the places that the calls since the last PSB return to.

use super::graph::StateId;
use super::hot::ROUNDS;
use super::phrase::Phrase;

/// Below its entries lie only [`StateId::NONE`]s.
pub(super) struct Returns {
    entries: Vec<StateId>,
    top: usize,
}

impl Returns {
    /// The hardware keeps 64. More are kept here, so that a damaged trace fails at one place.
    const NEWEST: usize = 256;
    /// There are this many places on either side of the top, so the hot loop checks no bounds.
    const ROOM: usize = ROUNDS * Phrase::RETURNS + Self::NEWEST;

    pub fn new() -> Self {
        Self { entries: vec![StateId::NONE; 3 * Self::ROOM], top: Self::ROOM + ROUNDS / 2 }
    }

    pub fn clear(&mut self) {
        self.entries[..=self.top].fill(StateId::NONE);
        self.top = self.top.min(Self::ROOM + ROUNDS / 2);
    }

    /// The newest entries, from the oldest of them on. Those that were never pushed are `NONE`.
    pub fn newest(&mut self) -> &mut [StateId] {
        self.make_room();
        &mut self.entries[self.top + 1 - Self::NEWEST..=self.top]
    }

    pub fn push(&mut self, state: StateId) {
        self.make_room();
        self.top += 1;
        self.entries[self.top] = state;
    }

    pub fn pop(&mut self) -> StateId {
        self.make_room();
        self.top -= 1;
        self.entries[self.top + 1]
    }

    /// The top, with room on both sides for what [`ROUNDS`] moves pop and push.
    pub fn lend(&mut self) -> *mut StateId {
        self.make_room();
        self.entries.as_mut_ptr().wrapping_add(self.top)
    }

    /// Moves the top to where the pointer from [`Self::lend`] has got.
    pub fn take_back(&mut self, top: *mut StateId) {
        self.top = (top.addr() - self.entries.as_ptr().addr()) / size_of::<StateId>();
    }

    fn make_room(&mut self) {
        if self.top < Self::ROOM {
            self.entries.truncate(self.top + 1);
            self.entries.splice(..0, [StateId::NONE; Self::ROOM]);
            self.top += Self::ROOM;
        }
        if self.entries.len() <= self.top + Self::ROOM {
            self.entries.resize(self.top + 2 * Self::ROOM, StateId::NONE);
        }
    }
}
