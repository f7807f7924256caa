//! The common packets, stripped down to what the flow depends on.

mod targets;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod wide;

use super::phrase::Phrase;
use super::walker::{Bits, Input};
use crate::{ItemBlock, Packet};
use targets::Numbering;
pub(super) use targets::Targets;

/// The byte of a short TNT packet, a number for a TIP's target, or one of the two constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Token(pub u16);

impl Token {
    /// Follows the last token. It is in no table, so the hot loop stops at it as at any miss.
    pub const END: Self = Self(0);
    /// The time changed.
    pub const TICK: Self = Self(1);
    const FIRST_TARGET: u16 = 256;

    pub fn tnt(bits: Bits) -> Self {
        Self(u16::from(bits.0) << 1)
    }

    pub fn is_tip(self) -> bool {
        self.0 >= Self::FIRST_TARGET
    }

    /// The token for what a step has left of this one.
    pub fn rest(self, rest: Input) -> Self {
        match rest {
            Input::Tnt(bits) => Self::tnt(bits),
            _ => self,
        }
    }
}

/// What to do about an MTC or CYC packet.
pub(super) enum Timing {
    Skip,
    Tick,
    Stop,
}

/// The length of the packet that begins with this byte, if it is a TIP that replaces part of the
/// last address or gives 48 bits.
const fn tip_length(first: u8) -> Option<u8> {
    match first {
        0x2D => Some(3),
        0x4D => Some(5),
        0x6D | 0x8D => Some(7),
        _ => None,
    }
}

/// The target of such a TIP.
#[inline(always)]
fn after_tip(last_ip: u64, first: u8, payload: u64) -> u64 {
    const KEPT: [u64; 8] = [0, !0 << 16, !0 << 32, 0, !0 << 48, 0, 0, 0];
    let kept = KEPT[usize::from(first >> 5)];
    last_ip & kept | ((payload << 16) as i64 >> 16) as u64 & !kept
}

/// The longest TIP.
const WINDOW: usize = 9;
/// Each refill interrupts the hot loop, but the queues of all lanes should stay in the cache.
const CAPACITY: usize = 3072;
/// Room for what one vector of packets writes, the end mark, and a phrase's look past that.
const SLACK: usize = 64 + 1 + Phrase::TOKENS;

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

    /// The pending tokens, the end mark and a phrase's worth of anything.
    pub fn padded(&mut self) -> &mut [Token] {
        &mut self.tokens[self.next..=self.end + Phrase::TOKENS]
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
    /// room. Returns the number of bytes read. Without `timing`, MTC and CYC packets are skipped.
    pub fn fill(
        &mut self,
        bytes: &[u8],
        last_ip: &mut u64,
        targets: &mut Numbering<'_>,
        mut timing: Option<impl FnMut(&Packet) -> Timing>,
    ) -> usize {
        #[cfg(target_arch = "x86_64")]
        if let read @ 1.. = self.fill_wide(bytes, last_ip, targets, &mut timing) {
            return read;
        }
        let timing = |packet: &Packet| timing.as_mut().map_or(Timing::Skip, |it| it(packet));
        self.fill_narrow(bytes, last_ip, targets, timing)
    }

    #[inline(never)]
    fn fill_narrow(
        &mut self,
        bytes: &[u8],
        last_ip: &mut u64,
        targets: &mut Numbering<'_>,
        mut timing: impl FnMut(&Packet) -> Timing,
    ) -> usize {
        let (mut read, mut end, mut ip) = (0, self.end, *last_ip);
        let tokens = &mut *self.tokens;
        // Branching on each packet beats computing its length: the next packet's position would
        // have to wait for that, and the processor predicts the order of packets well.
        while let Some(window) = bytes.get(read..).and_then(<[u8]>::first_chunk::<WINDOW>)
            && end < CAPACITY
        {
            let [first, payload @ ..] = *window;
            if first & 1 == 0 && first > 2 {
                tokens[end] = Token(first.into());
                (read, end) = (read + 1, end + 1);
                continue;
            }
            let payload = u64::from_le_bytes(payload);
            // The two commonest have branches of their own, in which all else is constant.
            let tip = |first| Some((after_tip(ip, first, payload), tip_length(first)?.into()));
            let tip: Option<(u64, usize)> = match first {
                0x2D => tip(0x2D),
                0x4D => tip(0x4D),
                0xCD => Some((payload, 9)),
                _ => tip(first),
            };
            if let Some((target, length)) = tip {
                let Some(token) = targets.token(target) else { break };
                (ip, tokens[end]) = (target, token);
                (read, end) = (read + length, end + 1);
                continue;
            }
            if first == 0 {
                read += 1;
                continue;
            }
            // A CYC that is followed by 0x02 or 0xF3 may be cut by an overflow (erratum SKD007),
            // which only the rules can tell.
            let (packet, length) = match window[..] {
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
                    tokens[end] = Token::TICK;
                    end += 1;
                }
                Timing::Stop => break,
            }
            read += length;
        }
        tokens[end] = Token::END;
        (self.end, *last_ip) = (end, ip);
        read
    }
}
