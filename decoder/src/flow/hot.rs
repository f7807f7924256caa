//! The loop that most decoding time is spent in: replaying cached moves.
//!
//! Each look-up needs the result of the one before, so one lane alone would wait for the cache
//! most of the time. Several lanes, on separate parts of the trace, fill those waits.

use std::hint::select_unpredictable;

use super::cache::{Key, Phrase, Table};
use super::graph::StateId;
use super::step::StepId;
use super::tokens::{Queue, Token};
use super::walker::Cursor;

/// The most moves that one call makes in each lane.
const ROUNDS: usize = 1024;

/// The return-compression stack. Below its entries lie only [`StateId::NONE`]s.
pub(super) struct Returns {
    entries: Vec<StateId>,
    top: usize,
}

impl Returns {
    /// The hardware keeps 64. More are kept here, so that a damaged trace fails at one place.
    const NEWEST: usize = 256;
    /// There are this many places on either side of the top, so the hot loop checks no bounds.
    const ROOM: usize = ROUNDS + Self::NEWEST;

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

struct Registers {
    key: Key,
    /// Where the key's token came from.
    token: *mut Token,
    top: *mut StateId,
}

/// Advances all tracks in turn until one misses, or for a bounded number of rounds.
#[inline(never)]
pub(super) fn replay<const LANES: usize, const PHRASES: bool>(
    table: &Table,
    mut tracks: [&mut Track; LANES],
) {
    let (slots, phrases) = (table.slots(), table.phrases());
    let mask = slots.len() - 1;
    let steps = tracks.each_mut().map(|track| {
        track.steps.reserve(ROUNDS);
        track.steps.spare_capacity_mut().as_mut_ptr().cast::<StepId>()
    });
    let mut lanes = tracks.each_mut().map(|track| {
        track.returns.make_room();
        let tokens = track.tokens.padded();
        let top = track.returns.entries.as_mut_ptr().wrapping_add(track.returns.top);
        Registers { key: Key::new(track.cursor, tokens[0]), token: tokens.as_mut_ptr(), top }
    });
    let starts = lanes.each_ref().map(|lane| (lane.token, lane.top));

    let mut rounds = 0;
    let missed = 'rounds: loop {
        for (number, lane) in lanes.iter_mut().enumerate() {
            // SAFETY: `mask` keeps an index within the slots, whose phrases exist. The end mark
            // is in no key and no phrase, so `token` never passes it, and a phrase's worth of
            // padding follows. Each round has room for a step, a push and a pop.
            unsafe {
                let mut index = Table::hash(lane.key) & mask;
                while slots.get_unchecked(index).key != lane.key {
                    cold_path();
                    if slots.get_unchecked(index).key == Key::NONE {
                        break 'rounds Some(number);
                    }
                    index = (index + 1) & mask;
                }
                let slot = slots.get_unchecked(index);
                let mut chosen = &slot.single;
                if PHRASES {
                    let phrase = phrases.get_unchecked(slot.phrase as usize);
                    let equal = equal_tokens(&*lane.token.add(1).cast(), &phrase.expected);
                    chosen =
                        select_unpredictable(phrase.needed & !equal == 0, &phrase.whole, chosen);
                }

                *steps[number].add(rounds) = chosen.step;
                lane.token = lane.token.add(chosen.advance.into());
                lane.key = chosen.next_key(*lane.token, *lane.top);
                *lane.top.add(1) = chosen.push;
                lane.top = lane.top.offset(chosen.depth.into());
            }
        }
        rounds += 1;
        if rounds == ROUNDS {
            break None;
        }
    };

    for (number, ((track, lane), start)) in tracks.into_iter().zip(lanes).zip(starts).enumerate() {
        let made = rounds + usize::from(missed.is_some_and(|missed| number < missed));
        // SAFETY: that many steps were written, and both pointers are still in their arrays.
        let (tokens, depth) = unsafe {
            track.steps.set_len(track.steps.len() + made);
            *lane.token = lane.key.token();
            (lane.token.offset_from_unsigned(start.0), lane.top.offset_from(start.1))
        };
        track.tokens.skip(tokens);
        track.returns.top = track.returns.top.wrapping_add_signed(depth);
        track.cursor = lane.key.cursor();
        track.has_missed = missed == Some(number);
        track.silent_steps = if tokens == 0 { track.silent_steps + rounds } else { 0 };
    }
}

/// A bit for each place at which the two hold the same token.
#[inline(always)]
fn equal_tokens(a: &[Token; Phrase::TOKENS], b: &[Token; Phrase::TOKENS]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE2, and sixteen tokens are two vectors of plain integers.
    unsafe {
        use std::arch::x86_64::{__m128i, _mm_cmpeq_epi16, _mm_movemask_epi8, _mm_packs_epi16};
        let [a, b] = [a, b].map(|tokens| tokens.as_ptr().cast::<[__m128i; 2]>().read_unaligned());
        _mm_movemask_epi8(_mm_packs_epi16(_mm_cmpeq_epi16(a[0], b[0]), _mm_cmpeq_epi16(a[1], b[1])))
            as u32
    }
    #[cfg(not(target_arch = "x86_64"))]
    a.iter().zip(b).rfold(0, |bits, (a, b)| bits << 1 | u32::from(a == b))
}

/// Tells the compiler to lay out the path that calls this out of the way.
#[cold]
fn cold_path() {}
