//! What the rare packets mean, alone and in sequence (Intel SDM volume 3, "Packet Definitions").

use super::follower::{Follower, Shared};
use super::piece::GapReason;
use super::reader::{Item, Reader};
use super::walker::Input;
use crate::Packet;

/// What a FUP is for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Fup {
    /// It marks an interruption, and a TIP or TIP.PGD says what came next.
    #[default]
    Interrupts,
    /// It only says where the packet before it happened.
    Locates,
    /// It names a PTWRITE, which has been walked already.
    Repeats,
}

/// What a PSB+ says about the flow.
pub(super) struct Status {
    /// Where the thread is, if tracing is on.
    address: Option<u64>,
    bitness: Option<u8>,
}

impl Status {
    /// Reads ahead from just after a PSB. A PSB+ that is cut or broken says nothing.
    pub fn peek(mut reader: Reader<'_>) -> Option<Self> {
        let mut status = Self { address: None, bitness: None };
        loop {
            let Item::Packet(packet) = reader.next() else { return None };
            match packet {
                Packet::Fup(ip) => status.address = ip.resolve(0),
                Packet::ModeExec { bitness, .. } => status.bitness = Some(bitness),
                Packet::PsbEnd => break,
                Packet::Overflow if status.address.is_some() => return Some(status),
                _ if is_flow(&packet) => return None,
                _ => {}
            }
        }
        // Erratum BDM70: a PSB+ just before a TIP.PGE has a FUP although tracing is off.
        while status.address.is_some()
            && let Item::Packet(packet) = reader.next()
        {
            match packet {
                Packet::TipPge(_) => status.address = None,
                _ if is_flow(&packet) => break,
                _ => {}
            }
        }
        Some(status)
    }
}

fn is_flow(packet: &Packet) -> bool {
    use Packet::{Fup, Overflow, Psb, Tip, TipPgd, TipPge, Tnt};
    matches!(packet, Tnt { .. } | Tip(_) | TipPge(_) | TipPgd(_) | Fup(_) | Psb | Overflow)
}

/// The state that packets leave for later packets.
#[derive(Default)]
pub(super) struct Rules {
    pub last_ip: u64,
    in_psb: bool,
    next_fup: Fup,
    /// A FUP has marked an interruption whose TIP or TIP.PGD is still to come.
    is_interrupted: bool,
    /// The mode that the trace last announced.
    bitness: Option<u8>,
    /// A MODE.Exec waits for its TIP.
    is_mode_pending: bool,
}

impl Rules {
    /// Whether TNT and TIP packets mean no more than they usually do.
    pub fn is_plain(&self) -> bool {
        !(self.in_psb || self.is_interrupted || self.is_mode_pending)
    }

    /// Ends the flow that precedes a PSB. This is apart from [`Self::after_psb`] because one
    /// slice may end here and another begin.
    pub fn before_psb(follower: &mut Follower, shared: &mut Shared<'_, '_>, status: &Status) {
        follower.expect_no_tokens(&mut shared.engine.graph);
        match status.address {
            Some(address) => follower.feed(shared, Input::Reach(address)),
            None if follower.is_following() => {
                follower.lose(&mut shared.engine.graph, GapReason::Mismatch);
            }
            None => {}
        }
    }

    /// Starts afresh, exactly as a decoder that begins at this PSB would.
    pub fn after_psb(&mut self, follower: &mut Follower, status: Option<&Status>) {
        *self = Self { in_psb: true, bitness: status.and_then(|s| s.bitness), ..Self::default() };
        follower.forget_returns();
    }

    /// Applies any packet but a PSB or a timing packet.
    pub fn apply(&mut self, packet: &Packet, follower: &mut Follower, shared: &mut Shared<'_, '_>) {
        let address = match packet {
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                ip.resolve(self.last_ip)
            }
            _ => None,
        };
        self.last_ip = address.unwrap_or(self.last_ip);
        self.in_psb &= !is_flow(packet) || matches!(packet, Packet::Fup(_));
        if is_flow(packet)
            && !matches!(packet, Packet::Tnt { .. } | Packet::Tip(_) | Packet::Overflow)
        {
            follower.expect_no_tokens(&mut shared.engine.graph);
        }

        match *packet {
            Packet::PsbEnd => self.in_psb = false,
            _ if self.in_psb => {}
            Packet::Tnt { bits, count, .. } => {
                if std::mem::take(&mut self.is_interrupted) {
                    follower.lose(&mut shared.engine.graph, GapReason::Mismatch);
                }
                follower.track.tokens.push_outcomes(bits, count);
            }
            Packet::Tip(_) => self.tip(address, follower, shared),
            Packet::TipPge(_) => self.enable(address, follower, shared),
            Packet::TipPgd(_) if std::mem::take(&mut self.is_interrupted) => {
                follower.suspend(&mut shared.engine.graph);
            }
            Packet::TipPgd(_) => follower.feed(shared, Input::Disable(address)),
            Packet::Fup(_) => self.fup(address, follower, shared),
            Packet::Overflow => {
                follower.lose(&mut shared.engine.graph, GapReason::Overflow);
                // A FUP now says that tracing went on, and where.
                *self = Self {
                    next_fup: Fup::Locates,
                    last_ip: self.last_ip,
                    bitness: self.bitness,
                    ..Self::default()
                };
            }
            Packet::ModeExec { bitness, .. } => {
                (self.bitness, self.is_mode_pending) = (Some(bitness), true);
                self.next_fup = Fup::Locates;
            }
            Packet::ModeTsx { aborted, .. } if !aborted && follower.is_following() => {
                self.next_fup = Fup::Locates;
            }
            Packet::Ptw { value, has_fup, .. } => {
                follower.ptwrite(shared, value);
                self.next_fup = if has_fup { Fup::Repeats } else { Fup::Interrupts };
            }
            _ if packet.binds_fup() => self.next_fup = Fup::Locates,
            _ => {}
        }
    }

    /// Goes on where a PSB+ says the thread is. Its timing packets must have been read.
    pub fn start(&self, follower: &mut Follower, shared: &mut Shared<'_, '_>, status: &Status) {
        if let Some(address) = status.address {
            follower.resume(&mut shared.engine.graph, address, self.bitness);
        }
    }

    fn tip(&mut self, address: Option<u64>, follower: &mut Follower, shared: &mut Shared<'_, '_>) {
        let bitness = self.bitness.filter(|_| std::mem::take(&mut self.is_mode_pending));
        let is_interrupted = std::mem::take(&mut self.is_interrupted);
        self.next_fup = Fup::Interrupts;
        let Some(address) = address else {
            return follower.lose(&mut shared.engine.graph, GapReason::Mismatch);
        };
        if is_interrupted {
            return follower.divert(&mut shared.engine.graph, address, self.bitness);
        }
        if follower.is_following() {
            follower.feed(shared, Input::Tip { address, bitness });
        }
        if !follower.is_following() {
            follower.lose(&mut shared.engine.graph, GapReason::Mismatch);
            follower.resume(&mut shared.engine.graph, address, self.bitness);
        }
    }

    fn enable(
        &mut self,
        address: Option<u64>,
        follower: &mut Follower,
        shared: &mut Shared<'_, '_>,
    ) {
        (self.is_interrupted, self.is_mode_pending, self.next_fup) =
            (false, false, Fup::Interrupts);
        let graph = &mut shared.engine.graph;
        if follower.is_following() || address.is_none() {
            follower.lose(graph, GapReason::Mismatch);
        }
        if let Some(address) = address {
            follower.resume(graph, address, self.bitness);
        }
    }

    fn fup(&mut self, address: Option<u64>, follower: &mut Follower, shared: &mut Shared<'_, '_>) {
        let purpose = std::mem::take(&mut self.next_fup);
        self.is_interrupted = purpose == Fup::Interrupts;
        self.is_mode_pending &= purpose != Fup::Locates;
        let Some(address) = address.filter(|_| purpose != Fup::Repeats) else { return };
        follower.feed(shared, Input::Reach(address));
        if follower.is_lost() {
            follower.resume(&mut shared.engine.graph, address, self.bitness);
        }
    }
}
