//! Packs branches into TNT and TIP packets. This loop is most of the recorder's own work.
//!
//! Finding each record from the end of the one before would be a chain of dependent loads. So
//! the log is read in windows of 64 bytes, each turned into two bit masks, and the chain runs
//! through registers.

use std::arch::x86_64::{
    _mm_adds_epu8, _mm_loadu_si128, _mm_movemask_epi8, _mm_set1_epi8, _mm_slli_epi64,
};

use super::log;

const TIP: u8 = 0x0d;

/// The hardware compresses the returns of this many calls.
const RETURN_DEPTH: usize = 64;

/// Records that start this far into a window are left for the next. It keeps the pending
/// outcomes, of which a window inherits at most six, within a word.
const WINDOW: usize = 56;
/// What is read for a window.
const WINDOW_BYTES: usize = 64;
/// A power of two, and more than a window writes.
const WINDOW_ROOM: usize = 128;

/// The short TNT packet for up to six outcomes, indexed by them, oldest lowest, below a set bit.
static TNT: [u8; 128] = {
    let mut packets = [0; 128];
    let mut index = 2usize;
    while index < packets.len() {
        let count = index.ilog2();
        packets[index] = (1 << count | (index as u8).reverse_bits() >> (8 - count)) << 1;
        index += 1;
    }
    packets
};

/// The state that changes with every branch.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    /// Bytes written.
    pub length: usize,
    pub last_ip: u64,
    /// Outcomes that are in no packet yet, the oldest lowest.
    outcomes: u64,
    outcome_count: u32,
}

/// Where packets are written.
pub trait Sink {
    fn at<const N: usize>(&mut self, position: usize) -> &mut [u8; N];
}

impl Sink for Vec<u8> {
    fn at<const N: usize>(&mut self, position: usize) -> &mut [u8; N] {
        self[position..].first_chunk_mut().expect("room has been reserved")
    }
}

/// The room for one window's packets, whose bounds need no checks.
impl Sink for [u8; WINDOW_ROOM + 16] {
    #[inline(always)]
    fn at<const N: usize>(&mut self, position: usize) -> &mut [u8; N] {
        self[position % WINDOW_ROOM..].first_chunk_mut().expect("packets are short")
    }
}

impl Cursor {
    #[inline(always)]
    fn push_outcomes(&mut self, outcomes: u64, count: u32) {
        self.outcomes |= outcomes << self.outcome_count;
        self.outcome_count += count;
    }

    /// Leaves at most six outcomes pending.
    #[inline(always)]
    fn write_full_tnts(&mut self, out: &mut impl Sink) {
        while self.outcome_count > 6 {
            *out.at(self.length) = [TNT[64 | self.outcomes as usize & 63]];
            self.length += 1;
            self.outcomes >>= 6;
            self.outcome_count -= 6;
        }
    }

    #[inline(always)]
    pub fn write_tnts(&mut self, out: &mut impl Sink) {
        self.write_full_tnts(out);
        *out.at(self.length) = [TNT[(1 << self.outcome_count | self.outcomes as usize) & 127]];
        self.length += usize::from(self.outcome_count != 0);
        (self.outcomes, self.outcome_count) = (0, 0);
    }

    /// Writes the shortest packet of this kind for `ip`.
    #[inline(always)]
    pub fn write_ip(&mut self, out: &mut impl Sink, kind: u8, ip: u64) {
        let changed = ip ^ self.last_ip;
        let form = 1 + usize::from(changed >> 16 != 0) + usize::from(changed >> 32 != 0);
        let [header, payload @ ..] = out.at::<9>(self.length);
        (*header, *payload) = (kind | (form as u8) << 5, ip.to_le_bytes());
        self.length += 1 + 2 * form;
        self.last_ip = ip;
        if ip >> 47 != 0 {
            self.length += widen(header, form);
        }
    }
}

/// Gives an IP packet all eight bytes, and returns how many more that is.
#[cold]
fn widen(header: &mut u8, form: usize) -> usize {
    *header = *header & 0x1f | 6 << 5;
    8 - 2 * form
}

/// A bit for each byte: whether it is no outcome, and its lowest bit.
#[inline(always)]
fn masks(window: &[u8; WINDOW_BYTES]) -> (u64, u64) {
    let (mut others, mut outcomes) = (0, 0);
    for (index, part) in window.as_chunks::<16>().0.iter().enumerate() {
        // SAFETY: every x86-64 processor has SSE2, and `part` has the 16 bytes that are loaded.
        let (other, outcome) = unsafe {
            let bytes = _mm_loadu_si128(part.as_ptr().cast());
            let other = _mm_movemask_epi8(_mm_adds_epu8(bytes, _mm_set1_epi8(126)));
            (other, _mm_movemask_epi8(_mm_slli_epi64(bytes, 7)))
        };
        others |= u64::from(other as u16) << (16 * index);
        outcomes |= u64::from(outcome as u16) << (16 * index);
    }
    (others, outcomes)
}

/// The calls whose returns can be compressed.
pub struct Branches {
    /// The return record that each open call expects. Nothing below a 0 is ever reached.
    returns: [u64; RETURN_DEPTH],
    /// Calls less returns.
    top: usize,
    /// Turns a call's record into that of its return, or else into none that can match.
    to_return: u64,
}

impl Branches {
    pub fn new(compress_returns: bool) -> Self {
        let to_return = if compress_returns { log::CALL ^ log::RETURN } else { 0 };
        Branches { returns: [0; RETURN_DEPTH], top: 0, to_return: to_return.into() }
    }

    /// No branch's packets are longer than ten eighths of its record.
    pub fn room_for(log: &[u8]) -> usize {
        log.len() + log.len() / 4 + 2 * WINDOW_ROOM
    }

    /// Makes the returns of the open calls TIP packets.
    pub fn forget_calls(&mut self) {
        self.returns[self.top % RETURN_DEPTH] = 0;
    }

    /// Packs up to the first record that is no branch, and returns the log from there.
    pub fn pack<'l>(&mut self, log: &'l [u8], cursor: &mut Cursor, out: &mut [u8]) -> &'l [u8] {
        if is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") {
            // SAFETY: the processor has these.
            return unsafe { self.pack_with_bmi(log, cursor, out) };
        }
        self.pack_windows(log, cursor, out)
    }

    #[target_feature(enable = "bmi1,bmi2")]
    fn pack_with_bmi<'l>(
        &mut self,
        log: &'l [u8],
        cursor: &mut Cursor,
        out: &mut [u8],
    ) -> &'l [u8] {
        self.pack_windows(log, cursor, out)
    }

    #[inline(always)]
    fn pack_windows<'l>(
        &mut self,
        mut log: &'l [u8],
        saved: &mut Cursor,
        out: &mut [u8],
    ) -> &'l [u8] {
        let (mut cursor, mut written) = (*saved, saved.length);
        let mut tail;
        loop {
            let window = match log.first_chunk() {
                Some(window) => window,
                None => {
                    // The padding is no branch, so it ends the packing.
                    tail = [0xff; WINDOW_BYTES];
                    tail[..log.len()].copy_from_slice(log);
                    &tail
                }
            };
            cursor.length = 0;
            let room = out[written..].first_chunk_mut().expect("room has been reserved");
            let (consumed, goes_on) = self.pack_window(window, &mut cursor, room);
            written += cursor.length;
            log = log.get(consumed..).unwrap_or_default();
            if !goes_on {
                *saved = Cursor { length: written, ..cursor };
                return log;
            }
        }
    }

    /// Returns how many bytes it has packed, and whether branches follow.
    #[inline(always)]
    fn pack_window(
        &mut self,
        window: &[u8; WINDOW_BYTES],
        cursor: &mut Cursor,
        out: &mut [u8; WINDOW_ROOM + 16],
    ) -> (usize, bool) {
        let (others, outcomes) = masks(window);
        let (mut position, mut top) = (0, self.top);
        let goes_on = loop {
            let count = ((others | 1 << WINDOW) >> position).trailing_zeros();
            cursor.push_outcomes(outcomes >> position & ((1 << count) - 1), count);
            position += count as usize;
            if position >= WINDOW {
                break true;
            }
            let word = u64::from_le_bytes(*window[position..].first_chunk().expect("it fits"));
            let expected = &mut self.returns[top % RETURN_DEPTH];
            // Choosing without branches has been measured, and is slower.
            match log::tag(word) {
                log::CALL => {
                    top = top.wrapping_add(1);
                    self.returns[top % RETURN_DEPTH] = word ^ self.to_return;
                }
                log::RETURN if *expected == word => {
                    *expected = 0;
                    top = top.wrapping_sub(1);
                    cursor.push_outcomes(1, 1);
                }
                tag @ (log::RETURN | log::INDIRECT) => {
                    // perf pops at a return that is not compressed, and libipt does not. They
                    // agree if no older call is relied on again.
                    if tag == log::RETURN {
                        *expected = 0;
                    }
                    cursor.write_tnts(out);
                    cursor.write_ip(out, TIP, log::address(word));
                }
                _ => break false,
            }
            position += 8;
            if position >= WINDOW {
                break true;
            }
        };
        self.top = top;
        cursor.write_full_tnts(out);
        (position, goes_on)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use ptprof_decoder::Packet;

    use super::*;

    /// What a decoder needs for one branch.
    #[derive(Debug, PartialEq)]
    enum Token {
        Outcome(bool),
        Target(u64),
    }

    /// The log of these branches, and their tokens by the plainest reading of the rules.
    fn model(branches: &[(u8, u64)]) -> (Vec<u8>, Vec<Token>) {
        let (mut bytes, mut tokens, mut calls) = (Vec::new(), Vec::new(), Vec::new());
        for &(tag, mut address) in branches {
            match tag {
                0 | 1 => tokens.push(Token::Outcome(tag == 1)),
                log::CALL => {
                    calls.push(address);
                    calls.drain(..calls.len().saturating_sub(RETURN_DEPTH));
                }
                log::RETURN if address % 16 != 0 && !calls.is_empty() => {
                    address = calls.pop().unwrap();
                    tokens.push(Token::Outcome(true));
                }
                _ => {
                    if tag == log::RETURN {
                        // No call has this address.
                        address |= 1 << 40;
                        calls.clear();
                    }
                    tokens.push(Token::Target(address));
                }
            }
            match tag {
                0 | 1 => bytes.push(tag),
                _ => bytes.extend(log::word(tag, address).to_le_bytes()),
            }
        }
        (bytes, tokens)
    }

    proptest! {
        #[test]
        fn packets_say_what_the_log_does(
            runs in prop::collection::vec((0..=log::CALL, 1..80u64, 0..4usize), 0..40),
        ) {
            let bases = [0x1000, 0x7_0000, 0x7e00_0000_0000, 0xffff_8000_0000_0000];
            let branches: Vec<_> = (runs.into_iter())
                .map(|(tag, length, base)| (tag, if length % 4 == 0 { length } else { 1 }, base))
                .flat_map(|(tag, length, base)| (1..=length).map(move |n| (tag, bases[base] + n)))
                .collect();
            let (bytes, expected) = model(&branches);
            let (mut cursor, mut out) = (Cursor::default(), vec![0; Branches::room_for(&bytes)]);
            prop_assert!(Branches::new(true).pack(&bytes, &mut cursor, &mut out).is_empty());
            cursor.write_tnts(&mut out);

            let (mut tokens, mut last_ip, mut rest) = (Vec::new(), 0, &out[..cursor.length]);
            while !rest.is_empty() {
                let (packet, length) = Packet::parse(rest, Default::default()).unwrap();
                match packet {
                    Packet::Tnt { bits, count, .. } => {
                        tokens.extend((0..count).rev().map(|bit| Token::Outcome(bits >> bit & 1 != 0)));
                    }
                    Packet::Tip(ip) => {
                        last_ip = ip.resolve(last_ip).unwrap();
                        tokens.push(Token::Target(last_ip));
                    }
                    other => panic!("{other}"),
                }
                rest = &rest[length..];
            }
            prop_assert_eq!(tokens, expected);
        }
    }
}
