//! The common packets, stripped down to what the flow depends on.

use super::walker::{Bits, Input};
use crate::{ItemBlock, Packet};

/// A TIP's whole target, the byte of a short TNT packet, or one of the two constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Token(pub u64);

impl Token {
    /// Follows the last token. It is in no table, so the hot loop stops at it as at any miss.
    pub const END: Self = Self(0);
    /// The time changed.
    pub const TICK: Self = Self(1);
    /// A TIP to a lower address would look like another token.
    const LOWEST_TARGET: u64 = 256;

    pub fn tnt(bits: Bits) -> Self {
        Self(u64::from(bits.0) << 1)
    }

    pub fn target(self) -> Option<u64> {
        (self.0 >= Self::LOWEST_TARGET).then_some(self.0)
    }

    pub fn input(self) -> Input {
        match self.target() {
            Some(address) => Input::Tip { address, bitness: None },
            None if self == Self::TICK => Input::Tick,
            None => Input::Tnt(Bits(self.0 as u8 >> 1)),
        }
    }

    /// The bits in which this differs from the token of what is left of it.
    pub fn difference(self, rest: Input) -> u8 {
        match rest {
            Input::Tnt(bits) => (self.0 ^ Self::tnt(bits).0) as u8,
            _ => 0,
        }
    }
}

/// What to do about an MTC or CYC packet.
pub(super) enum Timing {
    Skip,
    Tick,
    Stop,
}

/// How the tokenizer treats the packet that starts with some byte.
#[derive(Clone, Copy)]
struct Shape {
    /// The bits of the last IP that the payload replaces.
    ip_mask: u64,
    length: u8,
    /// How far to shift the payload up and back down to extend its sign.
    sign_shift: u8,
    tokens: u8,
    is_common: bool,
}

const SHAPES: [Shape; 256] = {
    let rare = Shape { ip_mask: 0, length: 0, sign_shift: 0, tokens: 0, is_common: false };
    let mut shapes = [rare; 256];
    // A TNT byte is left for the next round.
    let mut byte = 4;
    while byte < 256 {
        shapes[byte].is_common = true;
        byte += 2;
    }
    shapes[0x00] = Shape { length: 1, is_common: true, ..rare };
    let tip = Shape { ip_mask: u64::MAX, tokens: 1, is_common: true, ..rare };
    shapes[0x2D] = Shape { ip_mask: 0xFFFF, length: 3, ..tip };
    shapes[0x4D] = Shape { ip_mask: 0xFFFF_FFFF, length: 5, ..tip };
    shapes[0x6D] = Shape { sign_shift: 16, length: 7, ..tip };
    shapes[0x8D] = Shape { ip_mask: 0xFFFF_FFFF_FFFF, length: 7, ..tip };
    shapes[0xCD] = Shape { length: 9, ..tip };
    shapes
};

/// Eight TNT bytes and the longest TIP.
const WINDOW: usize = 17;
/// Few enough that the queues of all lanes stay in the first-level cache.
const CAPACITY: usize = 512;
/// Room for what one round or one long TNT packet writes, and for the end mark.
const SLACK: usize = 16;

/// Tokens that have been read and not yet walked. [`Token::END`] always follows them.
pub(super) struct Queue {
    tokens: Box<[Token; CAPACITY + SLACK]>,
    next: usize,
    end: usize,
}

impl Queue {
    pub fn new() -> Self {
        Self { tokens: Box::new([Token::END; CAPACITY + SLACK]), next: 0, end: 0 }
    }

    pub fn pending(&mut self) -> &mut [Token] {
        &mut self.tokens[self.next..self.end]
    }

    /// The pending tokens and the end mark.
    pub fn terminated(&mut self) -> &mut [Token] {
        &mut self.tokens[self.next..=self.end]
    }

    pub fn skip(&mut self, count: usize) {
        self.next += count;
    }

    /// Moves the pending tokens to the front. Returns whether there is room for more.
    pub fn make_room(&mut self) -> bool {
        self.tokens.copy_within(self.next..=self.end, 0);
        (self.next, self.end) = (0, self.end - self.next);
        self.end < CAPACITY
    }

    /// Appends a token. There is room for eight after [`Self::make_room`] has said yes.
    pub fn push(&mut self, token: Token) {
        self.tokens[self.end] = token;
        self.end += 1;
        self.tokens[self.end] = Token::END;
    }

    /// Appends the `count` outcomes of a TNT packet of either length.
    pub fn push_outcomes(&mut self, bits: u64, mut count: u8) {
        while count > 0 {
            let taken = count.min(6);
            count -= taken;
            let sentinel = 1 << taken;
            self.push(Token::tnt(Bits((bits >> count) as u8 & (sentinel - 1) | sentinel)));
        }
    }

    /// Reads packets up to the first rare one, or until it nears the end of `bytes` or of its own
    /// room. Returns the number of bytes read.
    pub fn fill(
        &mut self,
        bytes: &[u8],
        last_ip: &mut u64,
        mut timing: impl FnMut(&Packet) -> Timing,
    ) -> usize {
        let (mut read, mut end, mut ip) = (0, self.end, *last_ip);
        // A round takes a run of TNT bytes and one more packet, with no branch on their kinds.
        while let Some(window) = bytes.get(read..).and_then(<[u8]>::first_chunk::<WINDOW>)
            && end < CAPACITY
        {
            for (token, &byte) in self.tokens[end..end + 8].iter_mut().zip(window) {
                *token = Token(byte.into());
            }
            let run = leading_tnt_bytes(word_at(window, 0));
            (read, end) = (read + run, end + run);

            let shape = SHAPES[usize::from(window[run])];
            let payload = (word_at(window, run + 1) << shape.sign_shift) as i64 >> shape.sign_shift;
            let target = ip & !shape.ip_mask | payload as u64 & shape.ip_mask;
            if shape.is_common & (target >= Token::LOWEST_TARGET * u64::from(shape.tokens)) {
                ip = target;
                self.tokens[end] = Token(target);
                read += usize::from(shape.length);
                end += usize::from(shape.tokens);
                continue;
            }
            // A CYC that is followed by 0x02 or 0xF3 may be cut by an overflow (erratum SKD007),
            // which only the rules can tell.
            let (packet, length) = match window[run..] {
                [0x59, ctc, ..] => (Packet::Mtc(ctc), 2),
                [first, ..] if first & 7 == 3 => (Packet::Cyc((first >> 3).into()), 1),
                [first, second, ..] if first & 7 == 7 && second & 1 == 0 && second != 0x02 => {
                    (Packet::Cyc(u64::from(first >> 3) | u64::from(second >> 1) << 5), 2)
                }
                _ => match Packet::parse(&bytes[read..], ItemBlock::Closed) {
                    Ok((packet @ Packet::Cyc(_), length))
                        if bytes.get(read + length) != Some(&0xF3) =>
                    {
                        (packet, length)
                    }
                    _ => break,
                },
            };
            match timing(&packet) {
                Timing::Skip => {}
                Timing::Tick => {
                    self.tokens[end] = Token::TICK;
                    end += 1;
                }
                Timing::Stop => break,
            }
            read += length;
        }
        self.tokens[end] = Token::END;
        (self.end, *last_ip) = (end, ip);
        read
    }
}

#[inline(always)]
fn word_at(window: &[u8; WINDOW], offset: usize) -> u64 {
    u64::from_le_bytes(*window[offset..].first_chunk().expect("the window has room"))
}

/// How many of the word's bytes, from the lowest, are even and above 2.
#[inline(always)]
fn leading_tnt_bytes(word: u64) -> usize {
    const ONES: u64 = 0x0101_0101_0101_0101;
    // Subtracting borrows into the top bit of the lowest byte that is below 4.
    let is_small = word.wrapping_sub(4 * ONES) & !word;
    ((is_small | word << 7) & (0x80 * ONES)).trailing_zeros() as usize / 8
}
