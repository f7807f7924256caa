//! Turns one thread's log into Intel PT packets.

use super::log;

const TIP: u8 = 0x0d;
const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
const TSC: u8 = 0x19;
const MODE_EXEC_64: [u8; 2] = [0x99, 0x01];
const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";
const PSB_END: [u8; 2] = [0x02, 0x23];

/// A PSB comes at the first tick or system call after this many bytes.
const PSB_PERIOD: usize = 32 << 10;
/// The hardware compresses the returns of this many calls.
const RETURN_DEPTH: usize = 64;
/// More than the packets of any one event, pending outcomes included.
const EVENT_ROOM: usize = 128;

/// The state that changes with every branch, apart so that it can live in registers.
#[derive(Clone, Copy, Default)]
struct Cursor {
    length: usize,
    /// Outcomes that are in no packet yet, the oldest highest, above `outcome_count` garbage.
    outcomes: u64,
    outcome_count: u32,
    last_ip: u64,
    /// Calls less returns; indexes the return stack modulo its depth.
    top: usize,
}

impl Cursor {
    #[inline(always)]
    fn push_outcomes(&mut self, outcomes: u64, count: u32) {
        self.outcomes = self.outcomes << count | outcomes;
        self.outcome_count += count;
    }

    #[inline(always)]
    fn write_full_tnts(&mut self, out: &mut [u8]) {
        while self.outcome_count > 6 {
            self.outcome_count -= 6;
            out[self.length] = 0x80 | ((self.outcomes >> self.outcome_count) as u8) << 1;
            self.length += 1;
        }
    }

    #[inline(always)]
    fn write_tnts(&mut self, out: &mut [u8]) {
        self.write_full_tnts(out);
        let sentinel = 1u8 << self.outcome_count;
        out[self.length] = (sentinel | self.outcomes as u8 & (sentinel - 1)) << 1;
        self.length += usize::from(self.outcome_count != 0);
        self.outcome_count = 0;
    }

    /// Writes the shortest packet of this kind for `ip`.
    #[inline(always)]
    fn write_ip(&mut self, out: &mut [u8], kind: u8, ip: u64) {
        let changed = ip ^ self.last_ip;
        let mut form = 1 + usize::from(changed >> 16 != 0) + usize::from(changed >> 32 != 0);
        let mut size = 2 * form;
        if ip >> 47 != 0 {
            (form, size) = (6, 8);
        }
        let packet = &mut out[self.length..self.length + 9];
        packet[0] = kind | (form as u8) << 5;
        packet[1..].copy_from_slice(&ip.to_le_bytes());
        self.length += 1 + size;
        self.last_ip = ip;
    }
}

/// The encoder of one stream.
pub struct Packer {
    /// Packets up to `cursor.length`, then room for more.
    out: Vec<u8>,
    cursor: Cursor,
    /// The return record that each open call expects; 0 where there is none.
    returns: [u64; RETURN_DEPTH],
    compress_returns: bool,
    /// The length at which the next PSB is due.
    next_psb: usize,
    is_enabled: bool,
    last_tsc: u64,
}

impl Packer {
    /// A stream that starts with tracing off.
    pub fn new(compress_returns: bool) -> Self {
        let (out, cursor, returns) = (Vec::new(), Cursor::default(), [0; RETURN_DEPTH]);
        Packer {
            out,
            cursor,
            returns,
            compress_returns,
            next_psb: 0,
            is_enabled: false,
            last_tsc: 0,
        }
    }

    /// The whole packets written since the last [`Packer::clear`].
    pub fn packets(&self) -> &[u8] {
        &self.out[..self.cursor.length]
    }

    pub fn clear(&mut self) {
        self.next_psb = self.next_psb.saturating_sub(self.cursor.length);
        self.cursor.length = 0;
    }

    /// Packs whole records. With `exact_ticks`, each timestamp is tied to an instruction, as
    /// the decoder needs in order to choose between versions of code.
    pub fn pack(&mut self, mut log: &[u8], exact_ticks: bool) {
        while !log.is_empty() {
            // No branch's packets are longer than ten eighths of its record.
            self.reserve(log.len() + log.len() / 4);
            log = self.pack_branches(log);
            let mut words = log.chunks_exact(8).map(|word| word_at(word, 0));
            let length = match (words.next(), words.next(), words.next()) {
                (Some(word), Some(tsc), _) if log::tag(word) == log::TICK => {
                    self.tick(log::address(word), tsc, exact_ticks);
                    16
                }
                (Some(word), Some(before), Some(after)) if log::tag(word) == log::SYSTEM_CALL => {
                    self.enter_kernel(before);
                    self.resume(log::address(word), after);
                    24
                }
                // The end, or bytes that the program has scribbled on.
                _ => return,
            };
            log = &log[length..];
        }
    }

    /// Packs up to the first record that is no branch, and returns the log from there.
    fn pack_branches<'l>(&mut self, log: &'l [u8]) -> &'l [u8] {
        const LOW_BITS: u64 = 0x0101_0101_0101_0101;
        let (mut cursor, out, returns) = (self.cursor, &mut self.out[..], &mut self.returns);
        // What turns a call's record into that of its return, or else into none that can match.
        let to_return = if self.compress_returns { log::CALL ^ log::RETURN } else { 0 };
        let mut position = 0;
        loop {
            let rest = log.len() - position;
            let bytes = if rest >= 16 { word_at(log, position) } else { padded(&log[position..]) };
            let count = (bytes & !LOW_BITS).trailing_zeros() / 8;
            // The product gathers the bytes' low bits in its top byte, the first one highest.
            let gathered = (bytes & LOW_BITS).wrapping_mul(0x8040_2010_0804_0201) >> 56;
            cursor.push_outcomes(gathered >> (8 - count), count);
            position += count as usize;
            if cursor.outcome_count > 48 {
                cursor.write_full_tnts(out);
            }
            if count == 8 {
                continue;
            }
            if log.len() - position < 8 {
                break;
            }
            let word = word_at(log, position);
            match log::tag(word) {
                log::CALL => {
                    cursor.top = cursor.top.wrapping_add(1);
                    returns[cursor.top % RETURN_DEPTH] = word ^ u64::from(to_return);
                }
                log::RETURN if returns[cursor.top % RETURN_DEPTH] == word => {
                    returns[cursor.top % RETURN_DEPTH] = 0;
                    cursor.top = cursor.top.wrapping_sub(1);
                    cursor.push_outcomes(1, 1);
                }
                tag @ (log::RETURN | log::INDIRECT) => {
                    // perf pops at a return that is not compressed, and libipt does not. They
                    // agree if no older call is relied on again.
                    if tag == log::RETURN {
                        returns[cursor.top % RETURN_DEPTH] = 0;
                    }
                    cursor.write_tnts(out);
                    cursor.write_ip(out, TIP, log::address(word));
                }
                _ => break,
            }
            position += 8;
        }
        self.cursor = cursor;
        &log[position..]
    }

    /// The thread has run a system call or a trap.
    pub fn enter_kernel(&mut self, tsc: u64) {
        self.disable(None, tsc);
    }

    /// The thread was stopped before it ran `address`.
    pub fn interrupt(&mut self, address: u64, tsc: u64) {
        self.disable(Some(log::address(log::word(0, address))), tsc);
    }

    /// The thread goes on at `address`.
    pub fn resume(&mut self, address: u64, tsc: u64) {
        self.reserve(0);
        if self.cursor.length >= self.next_psb {
            self.write_psb(None, tsc);
            self.write(&MODE_EXEC_64);
        }
        self.write_tsc(tsc);
        self.cursor.write_ip(&mut self.out, TIP_PGE, address);
        self.is_enabled = true;
    }

    /// Makes the next [`Packer::resume`] start afresh, as after `exec`.
    pub fn request_psb(&mut self) {
        self.next_psb = 0;
    }

    fn disable(&mut self, interrupted_at: Option<u64>, tsc: u64) {
        if !std::mem::take(&mut self.is_enabled) {
            return;
        }
        self.reserve(0);
        self.cursor.write_tnts(&mut self.out);
        if let Some(address) = interrupted_at {
            self.cursor.write_ip(&mut self.out, FUP, address);
        }
        self.write(&[TIP_PGD]);
        self.write_tsc(tsc);
    }

    fn tick(&mut self, address: u64, tsc: u64, is_exact: bool) {
        if is_exact {
            self.interrupt(address, tsc);
            return self.resume(address, tsc);
        }
        self.cursor.write_tnts(&mut self.out);
        if self.cursor.length >= self.next_psb {
            self.write_psb(Some(address), tsc);
        } else {
            self.write_tsc(tsc);
        }
    }

    fn write_psb(&mut self, address: Option<u64>, tsc: u64) {
        self.next_psb = self.cursor.length + PSB_PERIOD;
        self.returns[self.cursor.top % RETURN_DEPTH] = 0;
        self.cursor.last_ip = 0;
        self.write(&PSB);
        self.write_tsc(tsc);
        if let Some(address) = address {
            self.write(&MODE_EXEC_64);
            // Not compressed against the zero, which some decoders do not assume.
            self.cursor.last_ip = !address;
            self.cursor.write_ip(&mut self.out, FUP, address);
        }
        self.write(&PSB_END);
    }

    fn write_tsc(&mut self, tsc: u64) {
        // The counters of two processors may differ by a little.
        self.last_tsc = self.last_tsc.max(tsc);
        self.write(&(self.last_tsc << 8 | u64::from(TSC)).to_le_bytes());
    }

    fn write(&mut self, packet: &[u8]) {
        self.out[self.cursor.length..][..packet.len()].copy_from_slice(packet);
        self.cursor.length += packet.len();
    }

    /// Makes room for `size` bytes and one event.
    fn reserve(&mut self, size: usize) {
        let needed = self.cursor.length + size + EVENT_ROOM;
        if self.out.len() < needed {
            self.out.resize(needed, 0);
        }
    }
}

#[inline(always)]
fn word_at(bytes: &[u8], position: usize) -> u64 {
    u64::from_le_bytes(bytes[position..position + 8].try_into().expect("the length is 8"))
}

/// The first word of `bytes`. What is missing of it reads as no outcome.
#[cold]
fn padded(bytes: &[u8]) -> u64 {
    let mut word = [0xff; 8];
    let length = bytes.len().min(8);
    word[..length].copy_from_slice(&bytes[..length]);
    u64::from_le_bytes(word)
}
