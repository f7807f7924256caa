//! Finds the packets in 64 bytes at a time, where the processor has AVX-512 with VBMI2.
//!
//! Each byte is given the place at which the next packet would begin, if it began one. Composing
//! that map with itself five times gives the places 2, 4, ... 32 packets on, and from those, where
//! every packet begins.

use std::arch::x86_64::*;
use std::mem::MaybeUninit;

use arrayvec::ArrayVec;

use super::{CAPACITY, Numbering, Queue, Timing, Token, after_tip, tip_length};
use crate::{Packet, prefetch};

const WIDTH: usize = 64;
/// A packet that begins in the last byte, and the word that is read for a TIP, end within this.
const WINDOW: usize = WIDTH + 8;
const MOST_VECTORS: usize = 64;
const MTC: u8 = 0x59;

/// The length of a packet by its first byte, or zero for one that is left to the narrow loop. The
/// first table has no CYC. In the second, one that goes on counts as two bytes.
static LENGTHS: [[u8; 256]; 2] = {
    let mut lengths = [[0; 256]; 2];
    let mut first = 0;
    while first < 256 {
        lengths[0][first] = match (first as u8, tip_length(first as u8)) {
            (_, Some(length)) => length,
            (MTC, _) => 2,
            (0x02, _) => 0,
            _ => (first % 2 == 0) as u8,
        };
        lengths[1][first] = match first & 7 {
            3 => 1,
            7 => 2,
            _ => lengths[0][first],
        };
        first += 1;
    }
    lengths
};

static PLACES: [u8; WIDTH] = {
    let (mut places, mut place) = ([0; WIDTH], 0);
    while place < WIDTH {
        places[place] = place as u8;
        place += 1;
    }
    places
};

/// The packets that begin in one vector.
#[derive(Clone, Copy)]
struct Packets {
    /// Where each begins.
    starts: __m512i,
    /// The first byte of each.
    firsts: __m512i,
    /// A bit for each.
    all: u64,
}

/// The packets whose tokens are not their own first bytes.
struct Unfinished {
    /// Where each begins.
    offsets: [MaybeUninit<u16>; CAPACITY + WIDTH],
    /// Where its token belongs.
    places: [MaybeUninit<u16>; CAPACITY + WIDTH],
    count: usize,
}

impl Queue {
    /// As [`Self::fill`], but it may stop earlier, and does nothing on other processors.
    pub(super) fn fill_wide(
        &mut self,
        bytes: &[u8],
        last_ip: &mut u64,
        targets: &mut Numbering<'_>,
        timing: &mut Option<impl FnMut(&Packet) -> Timing>,
    ) -> usize {
        let is_supported = is_x86_feature_detected!("avx512vbmi2")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("bmi1")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        if !is_supported {
            return 0;
        }
        // SAFETY: the processor has the features.
        unsafe { self.fill_in_stages(bytes, last_ip, targets, timing) }
    }

    /// Each stage is a loop of its own, short enough for the processor to overlap its rounds.
    #[target_feature(enable = "avx512vbmi,avx512vbmi2,bmi1,bmi2,popcnt")]
    fn fill_in_stages(
        &mut self,
        bytes: &[u8],
        last_ip: &mut u64,
        targets: &mut Numbering<'_>,
        timing: &mut Option<impl FnMut(&Packet) -> Timing>,
    ) -> usize {
        let mut vectors = ArrayVec::new();
        let read = split(bytes, timing.is_some(), CAPACITY.saturating_sub(self.end), &mut vectors);
        let (offsets, places) = ([MaybeUninit::uninit(); _], [MaybeUninit::uninit(); _]);
        let mut unfinished = Unfinished { offsets, places, count: 0 };
        self.append(&vectors, timing.is_some(), &mut unfinished);

        let (mut ip, tokens) = (*last_ip, self.tokens.as_mut_ptr());
        let mut stop = (read, self.end);
        let Unfinished { offsets, places, count } = &unfinished;
        for (offset, place) in offsets[..*count].iter().zip(&places[..*count]) {
            // SAFETY: `append` has written that many, each at least eight bytes before the end.
            let (offset, place, word) = unsafe {
                let (offset, place) = (offset.assume_init().into(), place.assume_init().into());
                (offset, place, bytes.as_ptr().add(offset).cast::<u64>().read_unaligned())
            };
            let token = if let Some(timing) = timing
                && word as u8 == MTC
            {
                match timing(&Packet::Mtc((word >> 8) as u8)) {
                    Timing::Tick => Token::TICK,
                    verdict => {
                        stop = (offset + 2 * usize::from(matches!(verdict, Timing::Skip)), place);
                        break;
                    }
                }
            } else {
                let target = after_tip(ip, word as u8, word >> 8);
                let Some(token) = targets.token(target) else {
                    stop = (offset, place);
                    break;
                };
                ip = target;
                token
            };
            // SAFETY: `append` has written a token there.
            unsafe { *tokens.add(place) = token };
        }
        (self.tokens[stop.1], self.end, *last_ip) = (Token::END, stop.1, ip);
        stop.0
    }

    /// Appends the first byte of each packet that needs a token.
    #[target_feature(enable = "avx512vbmi,avx512vbmi2,bmi1,bmi2,popcnt")]
    #[inline]
    fn append(&mut self, vectors: &[Packets], has_time: bool, unfinished: &mut Unfinished) {
        let (out, places) = (self.tokens.as_mut_ptr().cast::<u16>(), load(&PLACES));
        let (mut end, mut count) = (self.end, 0);
        for (&Packets { starts, firsts, all: is_packet }, start) in
            vectors.iter().zip((0..).step_by(WIDTH))
        {
            let is_skipped = _mm512_testn_epi8_mask(firsts, firsts)
                | _mm512_cmpeq_epi8_mask(_mm512_and_si512(firsts, all(3)), all(3))
                | _mm512_cmpeq_epi8_mask(firsts, all(if has_time { 0 } else { MTC }));
            let is_kept = is_packet & !is_skipped;
            let is_unfinished = _mm512_mask_test_epi8_mask(is_kept, firsts, all(1));
            let tokens = _mm512_maskz_compress_epi8(is_kept, firsts);
            let offsets = _mm512_maskz_compress_epi8(is_unfinished, starts);
            let numbers = _mm512_maskz_compress_epi8(_mm512_test_epi8_mask(tokens, all(1)), places);
            // SAFETY: `split` stops within a vector of `CAPACITY`, and there is room for that. No
            // more packets are unfinished than have tokens, and in one vector at most 32.
            unsafe {
                store(out.add(end), _mm512_castsi512_si256(tokens), 0);
                store(out.add(end + 32), _mm512_extracti64x4_epi64::<1>(tokens), 0);
                let low = _mm512_castsi512_si256;
                store(unfinished.offsets.as_mut_ptr().add(count).cast(), low(offsets), start);
                store(unfinished.places.as_mut_ptr().add(count).cast(), low(numbers), end);
            }
            end += is_kept.count_ones() as usize;
            count += is_unfinished.count_ones() as usize;
        }
        (self.end, unfinished.count) = (end, count);
    }
}

/// Finds packets up to a rare one, or until there are `wanted`. Returns the number of bytes read.
#[target_feature(enable = "avx512vbmi,avx512vbmi2,bmi1,bmi2,popcnt")]
#[inline]
fn split(
    bytes: &[u8],
    has_time: bool,
    wanted: usize,
    vectors: &mut ArrayVec<Packets, MOST_VECTORS>,
) -> usize {
    let of = |table, indices| _mm512_permutexvar_epi8(indices, table);
    let table = &LENGTHS[usize::from(!has_time)];
    let table: [_; 4] = std::array::from_fn(|part| load(&table[part * WIDTH..]));
    let places = load(&PLACES);
    let (mut start, mut entry, mut found) = (0, all(0), 0);
    while let Some(window) = bytes.get(start..start + WINDOW)
        && found < wanted
        && !vectors.is_full()
    {
        prefetch(window.as_ptr().wrapping_add(2048));
        let firsts = load(window);
        let low = _mm512_permutex2var_epi8(table[0], firsts, table[1]);
        let high = _mm512_permutex2var_epi8(table[2], firsts, table[3]);
        let lengths = _mm512_mask_blend_epi8(_mm512_movepi8_mask(firsts), low, high);
        // The narrow loop takes longer CYCs, and those that an overflow may have cut.
        let (seconds, kinds) = (load(&window[1..]), _mm512_and_si512(firsts, all(7)));
        let is_odd_cyc =
            _mm512_test_epi8_mask(seconds, all(1)) | _mm512_cmpeq_epi8_mask(seconds, all(0x02));
        let is_odd_cyc = _mm512_mask_cmpeq_epi8_mask(is_odd_cyc, kinds, all(7));

        // The last packet leads to itself, as does a rare one.
        let ends = _mm512_mask_add_epi8(places, !is_odd_cyc, places, lengths);
        let mut jump = _mm512_mask_mov_epi8(places, _mm512_cmplt_epu8_mask(ends, all(64)), ends);
        let mut starts = entry;
        for bit in 0..6 {
            let has_bit = _mm512_test_epi8_mask(places, all(1 << bit));
            starts = _mm512_mask_permutexvar_epi8(starts, has_bit, starts, jump);
            jump = of(jump, jump);
        }
        let before_last = _mm512_cmpneq_epi8_mask(starts, of(jump, entry));
        entry = _mm512_sub_epi8(of(of(ends, jump), entry), all(64));
        let is_rare = _mm512_movepi8_mask(entry) != 0;
        let packets = if is_rare { before_last } else { before_last << 1 | 1 };
        vectors.push(Packets { starts, firsts: of(firsts, starts), all: packets });
        (start, found) = (start + WIDTH, found + packets.count_ones() as usize);
        if is_rare {
            break;
        }
    }
    start.wrapping_add_signed((_mm_cvtsi128_si32(_mm512_castsi512_si128(entry)) as i8).into())
}

#[target_feature(enable = "avx512f")]
#[inline]
fn all(byte: u8) -> __m512i {
    _mm512_set1_epi8(byte as i8)
}

#[target_feature(enable = "avx512f")]
#[inline]
fn load(bytes: &[u8]) -> __m512i {
    // SAFETY: the index has checked that there are that many.
    unsafe { _mm512_loadu_si512(bytes[..WIDTH].as_ptr().cast()) }
}

/// Writes `base` plus each byte.
///
/// # Safety
///
/// There must be room for 32 numbers.
#[target_feature(enable = "avx512bw")]
#[inline]
unsafe fn store(out: *mut u16, bytes: __m256i, base: usize) {
    let sums = _mm512_add_epi16(_mm512_cvtepu8_epi16(bytes), _mm512_set1_epi16(base as i16));
    // SAFETY: the caller's promise.
    unsafe { _mm512_storeu_si512(out.cast(), sums) }
}
