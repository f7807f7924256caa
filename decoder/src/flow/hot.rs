//! The loop that nearly all decoding time is spent in: replaying cached transitions.
//!
//! Each look-up needs the result of the one before, so one lane alone would wait for the cache
//! most of the time. Several lanes, on separate parts of the trace, fill those waits.

use super::cache::{self, Table};
use super::graph::StateId;
use super::step::StepId;
use super::tokens::{Queue, Token};
use super::walker::Cursor;

/// The return-compression stack. The hardware keeps 64 entries, so a ring of 256 is enough.
pub(super) struct Returns {
    pub ring: [StateId; 256],
    pub top: u8,
}

impl Returns {
    pub const EMPTY: Self = Self { ring: [StateId::NONE; 256], top: 0 };

    pub fn push(&mut self, state: StateId) {
        self.top = self.top.wrapping_add(1);
        self.ring[usize::from(self.top)] = state;
    }

    pub fn pop(&mut self) -> StateId {
        let state = std::mem::replace(&mut self.ring[usize::from(self.top)], StateId::NONE);
        self.top = self.top.wrapping_sub(1);
        state
    }
}

/// The part of a lane that the hot loop works on.
pub(super) struct Track {
    pub cursor: Cursor,
    pub tokens: Queue,
    pub returns: Returns,
    pub steps: Vec<StepId>,
    /// Set when the loop stops because the next token is not in the table.
    pub has_missed: bool,
    /// About how many steps there have been since a token was last used up.
    pub silent_steps: usize,
}

/// The most steps that one call makes in each lane.
const ROUNDS: usize = 2048;

struct Registers {
    cursor: u64,
    token: *mut Token,
    step: *mut StepId,
    ring: *mut StateId,
    top: u8,
}

/// Advances all tracks in turn until one misses, or for a bounded number of rounds.
pub(super) fn replay<const LANES: usize>(table: &Table, mut tracks: [&mut Track; LANES]) {
    let slots = table.slots();
    let mask = slots.len() - 1;
    let mut lanes = tracks.each_mut().map(|track| {
        track.steps.reserve(ROUNDS);
        Registers {
            cursor: cache::pack(track.cursor),
            token: track.tokens.terminated().as_mut_ptr(),
            step: track.steps.spare_capacity_mut().as_mut_ptr().cast(),
            ring: track.returns.ring.as_mut_ptr(),
            top: track.returns.top,
        }
    });
    let starts = lanes.each_ref().map(|lane| (lane.token, lane.step));

    let mut rounds = 0;
    let missed = 'rounds: loop {
        for (number, lane) in lanes.iter_mut().enumerate() {
            // SAFETY: `token` passes only tokens that are in the table, which the end mark never
            // is. `step` moves at most once a round, within the reserved room. A `u8` indexes
            // the ring, and `mask` the slots. A cursor is never zero, so no free slot matches.
            unsafe {
                let token = *lane.token;
                let mut index = Table::hash(lane.cursor, token) & mask;
                let mut slot = slots.get_unchecked(index);
                while (slot.cursor ^ lane.cursor) | (slot.token.0 ^ token.0) != 0 {
                    if slot.cursor == 0 {
                        break 'rounds Some(number);
                    }
                    index = (index + 1) & mask;
                    slot = slots.get_unchecked(index);
                }

                *lane.step = slot.step;
                lane.step = lane.step.add(usize::from(slot.step != StepId::EMPTY));
                *lane.token = Token(token.0 ^ u64::from(slot.unused));
                lane.token = lane.token.add(slot.advance.into());

                let is_return = (i32::from(slot.depth) >> 7) as u32;
                let popped = (*lane.ring.add(lane.top.into())).0 & slot.is_compressed as u32;
                *lane.ring.add(lane.top.wrapping_add(1).into()) = StateId(slot.link & !is_return);
                lane.top = lane.top.wrapping_add_signed(slot.depth);
                lane.cursor =
                    u64::from(slot.link & is_return) << 32 | u64::from(slot.next | popped);
            }
        }
        rounds += 1;
        if rounds == ROUNDS {
            break None;
        }
    };

    for (number, ((track, lane), start)) in tracks.into_iter().zip(lanes).zip(starts).enumerate() {
        // SAFETY: both pointers have only moved forwards, and every step passed was written.
        let tokens = unsafe {
            track.steps.set_len(track.steps.len() + lane.step.offset_from_unsigned(start.1));
            lane.token.offset_from_unsigned(start.0)
        };
        track.tokens.skip(tokens);
        track.cursor = cache::unpack(lane.cursor);
        track.returns.top = lane.top;
        track.has_missed = missed == Some(number);
        track.silent_steps = if tokens == 0 { track.silent_steps + rounds } else { 0 };
    }
}
