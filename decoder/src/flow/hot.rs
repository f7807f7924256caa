//! The loop that most decoding time is spent in: replaying cached moves.
//!
//! Each look-up needs the result of the one before, so one lane alone would wait for the cache
//! most of the time. Several lanes, on separate parts of the trace, fill those waits.

use std::hint::select_unpredictable;
use std::mem::offset_of;

use arrayvec::ArrayVec;

use super::cache::{Key, Move, Slot, Table};
use super::graph::StateId;
use super::phrase::{Cut, Phrase};
use super::returns::Returns;
use super::step::StepId;
use super::tokens::{Queue, Token};
use super::walker::Cursor;
use crate::prefetch;

/// The most moves that one call makes in each lane.
pub(super) const ROUNDS: usize = 128;
/// Half as many hide the latency of the caches. All are used once the table has outgrown those.
pub(super) const LANES: usize = 32;

/// The part of a lane that the hot loop works on.
pub(super) struct Track {
    pub cursor: Cursor,
    pub tokens: Queue,
    pub returns: Returns,
    pub steps: Vec<StepId>,
    /// The moves made while the trainer was sampling, until it takes them.
    pub log: Vec<Taken>,
    /// Set when the loop stops because the next token is not in the table.
    pub has_missed: bool,
    /// About how many steps there have been since a token was last used up.
    pub silent_steps: usize,
}

/// A move that was made.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    pub key: Key,
    pub phrase: u16,
    /// The number of the phrase's cut, from 1, or else zero.
    pub cut: u8,
}

/// A track while the loop runs.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Registers {
    key: Key,
    /// Where the search for the key begins, and then the ids of the move to make.
    slot: *const Slot,
    chosen: *const Move,
    /// Where the key's token came from.
    token: *mut Token,
    top: *mut StateId,
    step: *mut StepId,
    log: *mut Taken,
    track: usize,
}

impl Registers {
    /// Makes room in the track for [`ROUNDS`] moves.
    fn load(track: &mut Track, number: usize, mode: Mode) -> Self {
        track.steps.reserve(ROUNDS * if mode == SINGLES { 1 } else { Cut::MOST_STEPS });
        track.log.reserve(if mode == LOGGED_PHRASES { ROUNDS } else { 0 });
        let tokens = track.tokens.padded();
        Self {
            key: Key::new(track.cursor, tokens[0]),
            slot: std::ptr::null(),
            chosen: std::ptr::null(),
            token: tokens.as_mut_ptr(),
            top: track.returns.lend(),
            step: track.steps.spare_capacity_mut().as_mut_ptr().cast(),
            log: track.log.spare_capacity_mut().as_mut_ptr().cast(),
            track: number,
        }
    }

    /// # Safety
    ///
    /// They must have been loaded from this track, which nothing else has changed since.
    unsafe fn store(self, track: &mut Track, rounds: usize, has_missed: bool) {
        // SAFETY: the pointers are still in their arrays, which have been written up to there.
        let tokens = unsafe {
            *self.token = self.key.token();
            track.steps.set_len(self.step.offset_from_unsigned(track.steps.as_ptr()));
            track.log.set_len(self.log.offset_from_unsigned(track.log.as_ptr()));
            self.token.offset_from_unsigned(track.tokens.padded().as_ptr())
        };
        track.tokens.skip(tokens);
        track.returns.take_back(self.top);
        (track.cursor, track.has_missed) = (self.key.cursor(), has_missed);
        track.silent_steps = if tokens == 0 { track.silent_steps + rounds } else { 0 };
    }

    /// Picks the longest move from the slot on.
    ///
    /// # Safety
    ///
    /// `slot` must be the key's, in the table that `phrases` are of. With `AVX2`, the processor
    /// must have that.
    #[inline(always)]
    unsafe fn choose<const MODE: Mode, const AVX2: bool>(&mut self, phrases: &[Phrase]) {
        // SAFETY: a slot's phrase exists, a phrase's worth of padding follows the tokens, and
        // there is room on both sides of `top` and in the log.
        unsafe {
            let single = &raw const (*self.slot).single;
            let phrase = phrases.get_unchecked(usize::from((*single).phrase));
            let newest = self.top.sub(Phrase::RETURNS - 1);
            let cut = phrase.longest_cut::<AVX2>(&*self.token.add(1).cast(), &*newest.cast());
            if MODE == LOGGED_PHRASES {
                *self.log = Taken { key: self.key, phrase: (*single).phrase, cut };
                self.log = self.log.add(1);
            }
            let ids = phrase.cuts.as_ptr().wrapping_add(cut.into()).wrapping_sub(1);
            let whole = ids.wrapping_byte_add(offset_of!(Cut, whole)).cast();
            self.chosen = select_unpredictable(cut == 0, single, whole);
            self.slot = select_unpredictable(cut == 0, self.slot, ids.cast());
        }
    }

    /// # Safety
    ///
    /// `slot` and `chosen` must be the ids and the move for the key, in one of [`ROUNDS`] rounds.
    #[inline(always)]
    unsafe fn make_move<const MODE: Mode>(&mut self) {
        // SAFETY: each round has room for the most steps, pops and pushes of a cut, and a slot is
        // as long as the ids that are copied from it. The end mark is in no key and no phrase, so
        // `token` never passes it.
        unsafe {
            let (chosen, ids) = (*self.chosen, self.slot.cast::<StepId>());
            let above = self.top.add(1).sub(chosen.pops.into());
            let popped = *above;
            if MODE == SINGLES {
                (*self.step, *above) = ((*self.slot).step, (*self.slot).push);
            } else {
                self.step.copy_from_nonoverlapping(ids, Cut::MOST_STEPS);
                above.copy_from_nonoverlapping(
                    ids.add(chosen.steps.into()).cast(),
                    Cut::MOST_PUSHES,
                );
            }
            self.top = above.add(chosen.pushes.into()).sub(1);
            self.step = self.step.add(chosen.steps.into());
            self.token = self.token.add(chosen.advance.into());
            self.key = chosen.next_key(*self.token, popped);
        }
    }
}

/// Which moves the loop makes. It would be an enum if those could be const parameters.
pub(super) type Mode = u8;
pub(super) const SINGLES: Mode = 0;
pub(super) const PHRASES: Mode = 1;
/// Phrases, with each move noted in [`Track::log`].
pub(super) const LOGGED_PHRASES: Mode = 2;

/// Advances all tracks in turn until a quarter have missed, or for a bounded number of rounds.
/// Returns about how many moves it made.
pub(super) fn replay<const MODE: Mode>(table: &mut Table, tracks: &mut [&mut Track]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if MODE != SINGLES && is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<const MODE: Mode>(table: &mut Table, tracks: &mut [&mut Track]) -> usize {
            // SAFETY: the processor has the feature.
            unsafe { make_rounds::<MODE, true>(table, tracks) }
        }
        // SAFETY: the same.
        return unsafe { with_avx2::<MODE>(table, tracks) };
    }
    // SAFETY: it uses no feature.
    unsafe { make_rounds::<MODE, false>(table, tracks) }
}

/// # Safety
///
/// With `AVX2`, the processor must have that.
#[inline(always)]
unsafe fn make_rounds<const MODE: Mode, const AVX2: bool>(
    table: &mut Table,
    tracks: &mut [&mut Track],
) -> usize {
    let (slots, phrases) = table.contents();
    let (mask, slots) = (slots.len() - 1, slots.as_mut_ptr());
    let aim = |lane: &mut Registers| {
        lane.slot = slots.wrapping_add(Table::hash(lane.key) & mask);
        prefetch(lane.slot);
    };
    let mut lanes: ArrayVec<Registers, LANES> =
        tracks.iter_mut().zip(0..).map(|(track, it)| Registers::load(track, it, MODE)).collect();
    lanes.iter_mut().for_each(aim);

    let (mut rounds, fewest) = (0, lanes.len() - lanes.len() / 4);
    // SAFETY: `mask` keeps a lane's slot within the table, and only the key's own is used.
    unsafe {
        while rounds < ROUNDS && lanes.len() >= fewest {
            // Each stage goes over all lanes, so that it finds its inputs ready.
            let (mut number, mut displaced) = (0, None);
            while let Some(lane) = lanes.get_mut(number) {
                if (*lane.slot).key != lane.key {
                    cold_path();
                    let home = lane.slot.offset_from_unsigned(slots);
                    let index =
                        Table::index_of(std::slice::from_raw_parts(slots, mask + 1), lane.key);
                    lane.slot = slots.add(index);
                    if (*lane.slot).key != lane.key {
                        let lane = lanes.swap_remove(number);
                        lane.store(tracks[lane.track], rounds, true);
                        continue;
                    }
                    displaced = Some((home, index));
                }
                if MODE == SINGLES {
                    lane.chosen = &raw const (*lane.slot).single;
                    lane.make_move::<MODE>();
                    aim(lane);
                } else {
                    lane.choose::<MODE, AVX2>(phrases);
                }
                number += 1;
            }
            for lane in lanes.iter_mut().filter(|_| MODE != SINGLES) {
                lane.make_move::<MODE>();
                aim(lane);
            }
            // A key in use moves to where its search begins. The key that was there moves further
            // along its own search, past no free slot.
            if let Some((home, index)) = displaced {
                slots.add(home).swap(slots.add(index));
            }
            rounds += 1;
        }
        lanes.iter().for_each(|lane| lane.store(tracks[lane.track], rounds, false));
    }
    rounds * tracks.len()
}

/// Tells the compiler to lay out the path that calls this out of the way.
#[cold]
fn cold_path() {}
