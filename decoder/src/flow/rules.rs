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
    /// The same, for a transaction that aborted.
    Aborts,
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
        status.address.take_if(|_| matches!(next_flow(&mut reader), Some(Packet::TipPge(_))));
        Some(status)
    }
}

/// The next packet that bears on the flow, unless trace is lost or damaged before it.
fn next_flow(reader: &mut Reader<'_>) -> Option<Packet> {
    loop {
        let Item::Packet(packet) = reader.next() else { return None };
        if is_flow(&packet) {
            return Some(packet);
        }
    }
}

/// Whether what comes next shows that tracing is off.
fn is_disabled_ahead(mut reader: Reader<'_>) -> bool {
    match next_flow(&mut reader) {
        Some(Packet::TipPge(_)) => true,
        Some(Packet::Psb) => Status::peek(reader).is_some_and(|status| status.address.is_none()),
        _ => false,
    }
}

fn translate(address: u64, follower: &Follower, shared: &Shared<'_, '_>) -> u64 {
    shared.engine.graph.view_of(follower.space).translate(address)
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
            && self.next_fup == Fup::Interrupts
    }

    /// Ends the flow that precedes a PSB. This is apart from [`Self::after_psb`] because one
    /// slice may end here and another begin.
    pub fn before_psb(
        follower: &mut Follower,
        shared: &mut Shared<'_, '_>,
        status: Option<&Status>,
    ) {
        follower.expect_no_tokens(&mut shared.engine.graph);
        match status.map(|status| status.address) {
            Some(Some(address)) => {
                follower.feed(shared, Input::Reach(translate(address, follower, shared)));
            }
            Some(None) if follower.is_following() => {
                follower.lose(&mut shared.engine.graph, GapReason::Mismatch);
            }
            _ => {}
        }
    }

    /// Ends a slice. If a PSB is next, the flow up to its address belongs to this one.
    pub fn before_cut(follower: &mut Follower, shared: &mut Shared<'_, '_>, mut ahead: Reader<'_>) {
        if let Item::Packet(Packet::Psb) = ahead.next() {
            Self::before_psb(follower, shared, Status::peek(ahead).as_ref());
        }
    }

    /// Starts afresh, exactly as a decoder that begins at this PSB would.
    pub fn after_psb(&mut self, follower: &mut Follower, status: Option<&Status>) {
        *self = Self { in_psb: true, bitness: status.and_then(|s| s.bitness), ..Self::default() };
        follower.forget_returns();
    }

    /// Applies any packet but a PSB. `ahead` stands just after it.
    pub fn apply(
        &mut self,
        packet: &Packet,
        ahead: &Reader<'_>,
        follower: &mut Follower,
        shared: &mut Shared<'_, '_>,
    ) {
        let address = match packet {
            Packet::Tip(ip) | Packet::TipPge(ip) | Packet::TipPgd(ip) | Packet::Fup(ip) => {
                ip.resolve(self.last_ip)
            }
            _ => None,
        };
        self.last_ip = address.unwrap_or(self.last_ip);
        let address = address.map(|address| translate(address, follower, shared));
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
                self.next_fup = Fup::Interrupts;
                follower.track.tokens.push_outcomes(bits, count);
            }
            Packet::Tip(_) => self.tip(address, follower, shared),
            Packet::TipPge(_) => self.enable(address, follower, shared),
            Packet::TipPgd(_) => self.disable(address, follower, shared),
            Packet::Fup(_) => self.fup(address, ahead, follower, shared),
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
            // While tracing is off no FUP follows, and the next TIP.PGE clears this.
            Packet::ModeTsx { aborted, .. } => {
                self.next_fup = if aborted { Fup::Aborts } else { Fup::Locates }
            }
            Packet::Ptw { value, has_fup, .. } => {
                follower.ptwrite(shared, value);
                self.next_fup = if has_fup { Fup::Repeats } else { Fup::Interrupts };
            }
            Packet::Pip { .. } if !self.is_interrupted && follower.is_between_packets() => {
                follower.feed(shared, Input::Paging)
            }
            _ if packet.binds_fup() => self.next_fup = Fup::Locates,
            _ => {}
        }
    }

    /// Goes on where a PSB+ says the thread is. Its timing packets must have been read.
    pub fn start(&self, follower: &mut Follower, shared: &mut Shared<'_, '_>, status: &Status) {
        if let Some(address) = status.address {
            let address = translate(address, follower, shared);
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

    fn fup(
        &mut self,
        address: Option<u64>,
        ahead: &Reader<'_>,
        follower: &mut Follower,
        shared: &mut Shared<'_, '_>,
    ) {
        let purpose = std::mem::take(&mut self.next_fup);
        self.is_interrupted = matches!(purpose, Fup::Interrupts | Fup::Aborts);
        self.is_mode_pending &= purpose != Fup::Locates;
        let Some(address) = address.filter(|_| purpose != Fup::Repeats) else { return };
        let errata = shared.engine.graph.recording.config().errata;
        // The branch before the abort went elsewhere than the trace said. Nothing ran there.
        if purpose == Fup::Aborts && errata.bdm64 && !follower.can_reach(shared, address) {
            return;
        }
        follower.feed(shared, Input::Reach(address));
        if self.is_interrupted && follower.is_spinning(shared) {
            follower.lose(&mut shared.engine.graph, GapReason::EndlessLoop);
        }
        // Events are located also while tracing is off, and so is an overflow (erratum APL12).
        if follower.is_lost() && !(purpose == Fup::Locates && is_disabled_ahead(ahead.clone())) {
            follower.resume(&mut shared.engine.graph, address, self.bitness);
        }
    }

    fn disable(
        &mut self,
        address: Option<u64>,
        follower: &mut Follower,
        shared: &mut Shared<'_, '_>,
    ) {
        let graph = &mut shared.engine.graph;
        let is_vm_entry = graph.recording.config().errata.skd022 && follower.is_at_vm_entry(graph);
        if std::mem::take(&mut self.is_interrupted) && !is_vm_entry {
            follower.suspend(graph);
        } else {
            follower.feed(shared, Input::Disable(address));
        }
    }
}
