//! Turns one thread's log into Intel PT packets.

use ptprof_decoder::packet::PSB;

use super::branches::{Branches, Cursor};
use super::log;

const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;
const TSC: u8 = 0x19;
const MODE_EXEC_64: [u8; 2] = [0x99, 0x01];
const PSB_END: [u8; 2] = [0x02, 0x23];

/// A PSB comes at the first tick or system call after this many bytes.
const PSB_PERIOD: usize = 32 << 10;
/// More than the packets of any one event, pending outcomes included.
const EVENT_ROOM: usize = 128;

/// The encoder of one stream.
pub struct Packer {
    /// Packets up to `cursor.length`, then room for more.
    out: Vec<u8>,
    cursor: Cursor,
    branches: Branches,
    /// The length at which the next PSB is due.
    next_psb: usize,
    is_enabled: bool,
    last_tsc: u64,
}

impl Packer {
    /// A stream that starts with tracing off.
    pub fn new(compress_returns: bool) -> Self {
        let (out, cursor, branches) =
            (Vec::new(), Cursor::default(), Branches::new(compress_returns));
        Packer { out, cursor, branches, next_psb: 0, is_enabled: false, last_tsc: 0 }
    }

    /// The whole packets written since the last [`Packer::clear`].
    pub fn packets(&self) -> &[u8] {
        &self.out[..self.cursor.length]
    }

    pub fn clear(&mut self) {
        self.next_psb = self.next_psb.saturating_sub(self.cursor.length);
        self.cursor.length = 0;
    }

    /// Frees the room that packing a segment took.
    pub fn shrink(&mut self) {
        self.out.truncate(self.cursor.length);
        self.out.shrink_to_fit();
    }

    /// Packs whole records. With `exact_ticks`, each timestamp is tied to an instruction, as
    /// the decoder needs in order to choose between versions of code.
    pub fn pack(&mut self, mut log: &[u8], exact_ticks: bool) {
        while !log.is_empty() {
            self.reserve(Branches::room_for(log));
            log = self.branches.pack(log, &mut self.cursor, &mut self.out);
            let mut words = log.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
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

    /// Writes the outcomes that wait for a packet to fill.
    pub fn write_outcomes(&mut self) {
        self.reserve(0);
        self.cursor.write_tnts(&mut self.out);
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
        self.write_outcomes();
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
        self.branches.forget_calls();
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
