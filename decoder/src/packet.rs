//! Intel PT packets: bytes in, one [`Packet`] at a time out. Names are those of Intel's manual.

use std::fmt;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::errata::Errata;

/// The bytes of a PSB packet, which no other run of packets can hold.
pub const PSB: [u8; 16] = *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";

/// An instruction pointer as a packet holds it: the bits that differ from the last one sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ip {
    /// No address is given, and the last one stays.
    Suppressed,
    /// Replaces the low 16 bits.
    Low16(u16),
    /// Replaces the low 32 bits.
    Low32(u32),
    /// Replaces the low 48 bits.
    Low48(u64),
    /// 48 bits, of which the highest fills the rest.
    SignExtended48(u64),
    /// All 64 bits.
    Full(u64),
}

impl Ip {
    /// The whole address, given the last one that any IP packet gave (0 after a PSB).
    #[inline]
    pub fn resolve(self, last_ip: u64) -> Option<u64> {
        Some(match self {
            Ip::Suppressed => return None,
            Ip::Low16(low) => last_ip & !0xffff | u64::from(low),
            Ip::Low32(low) => last_ip & !0xffff_ffff | u64::from(low),
            Ip::Low48(low) => last_ip & !0xffff_ffff_ffff | low,
            Ip::SignExtended48(low) => ((low << 16) as i64 >> 16) as u64,
            Ip::Full(address) => address,
        })
    }
}

/// One packet. A `has_fup` field says that a FUP follows which only locates the event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant's comment explains its fields")]
pub enum Packet {
    /// Filler.
    Pad,
    /// Outcomes of `count` branches in the low bits of `bits`: oldest highest, 1 is taken.
    Tnt { bits: u64, count: u8, is_long: bool },
    /// The target of an indirect branch, a return or an interrupt.
    Tip(Ip),
    /// Tracing starts here.
    TipPge(Ip),
    /// Tracing stops; the address, if any, is where the flow went.
    TipPgd(Ip),
    /// Where an event struck.
    Fup(Ip),
    /// A point at which decoding can start. Up to `PsbEnd`, packets state facts, not events.
    Psb,
    /// Ends those facts.
    PsbEnd,
    /// The processor dropped packets.
    Overflow,
    /// The flow entered a stop range.
    TraceStop,
    /// The code is 16-, 32- or 64-bit from the next TIP on.
    ModeExec { bitness: u8, interrupts_enabled: bool },
    /// A transaction began, committed or aborted.
    ModeTsx { in_transaction: bool, aborted: bool },
    /// The low 56 bits of the time-stamp counter.
    Tsc(u64),
    /// The crystal clock at the latest TSC, and the TSC ticks since that clock last ticked.
    Tma { ctc: u16, fast_counter: u16 },
    /// Eight bits of the crystal clock.
    Mtc(u8),
    /// Core cycles since the previous CYC.
    Cyc(u64),
    /// The ratio of the core's clock to the bus's.
    Cbr(u8),
    /// The page tables changed.
    Pip { cr3: u64, is_guest: bool },
    /// The address of a virtual machine's control structure.
    Vmcs(u64),
    /// A model-specific value.
    Mnt(u64),
    /// The operand of a PTWRITE, of `size` 4 or 8 bytes.
    Ptw { value: u64, size: u8, has_fup: bool },
    /// Execution stopped for a power event.
    ExStop { has_fup: bool },
    /// The operands of an MWAIT.
    Mwait { hints: u32, extensions: u32 },
    /// A sleep state was entered.
    Pwre { state: u8, sub_state: u8 },
    /// A sleep state was left.
    Pwrx { last_state: u8, deepest_state: u8, wake_reason: u8 },
    /// Opens a block of items of `item_size` bytes.
    Bbp { kind: u8, item_size: u8 },
    /// An item of a block.
    Bip { id: u8, value: u64 },
    /// Closes a block.
    Bep { has_fup: bool },
    /// A control-flow event, such as an interrupt or IRET.
    Cfe { kind: u8, vector: u8, has_fup: bool },
    /// Data of the next control-flow event.
    Evd { kind: u8, value: u64 },
    /// Triggers fired, perhaps some `instructions` after the latest anchor.
    Trig { triggers: u8, instructions: Option<u16>, has_fup: bool },
}

/// Why bytes are no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PacketError {
    /// They end in mid-packet.
    #[error("packet cut short")]
    Truncated,
    /// No packet begins so.
    #[error("invalid packet")]
    Invalid,
}

/// Whether a block of items is open, and how large its items are. A BIP has the first byte of a
/// short TNT and does not give its own length, so parsing needs this much state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ItemBlock {
    /// No block is open, as after a PSB.
    #[default]
    Closed,
    /// Items have 4 bytes.
    Narrow,
    /// Items have 8 bytes.
    Wide,
}

type Parsed = Result<(Packet, usize), PacketError>;

/// The little-endian value of `bytes[start..end]`.
#[inline(always)]
fn field(bytes: &[u8], start: usize, end: usize) -> Result<u64, PacketError> {
    let mut value = [0; 8];
    value[..end - start].copy_from_slice(bytes.get(start..end).ok_or(PacketError::Truncated)?);
    Ok(u64::from_le_bytes(value))
}

impl Packet {
    /// The packet at the start of `bytes`, and its length.
    #[inline]
    pub fn parse(bytes: &[u8], block: ItemBlock) -> Parsed {
        let &first = bytes.first().ok_or(PacketError::Truncated)?;
        if first & 1 == 0 {
            return match (first, block) {
                (0, _) => Ok((Packet::Pad, 1)),
                (2, _) => parse_extended(bytes),
                (_, ItemBlock::Narrow) if first & 7 == 4 => {
                    Ok((Packet::Bip { id: first >> 3, value: field(bytes, 1, 5)? }, 5))
                }
                (_, ItemBlock::Wide) if first & 7 == 4 => {
                    Ok((Packet::Bip { id: first >> 3, value: field(bytes, 1, 9)? }, 9))
                }
                _ => Ok((tnt(u64::from(first >> 1), false), 1)),
            };
        }
        match first & 0x1f {
            0x0d => parse_ip(bytes, Packet::Tip),
            0x11 => parse_ip(bytes, Packet::TipPge),
            0x01 => parse_ip(bytes, Packet::TipPgd),
            0x1d => parse_ip(bytes, Packet::Fup),
            _ => match first {
                _ if first & 3 == 3 => parse_cyc(bytes),
                0x19 => Ok((Packet::Tsc(field(bytes, 1, 8)?), 8)),
                0x59 => Ok((Packet::Mtc(field(bytes, 1, 2)? as u8), 2)),
                0x99 => Ok((mode(field(bytes, 1, 2)? as u8)?, 2)),
                0xd9 => parse_trig(bytes),
                _ => Err(PacketError::Invalid),
            },
        }
    }

    /// Whether the next FUP belongs to this packet.
    pub fn binds_fup(&self) -> bool {
        match *self {
            Packet::Ptw { has_fup, .. }
            | Packet::ExStop { has_fup }
            | Packet::Bep { has_fup }
            | Packet::Cfe { has_fup, .. }
            | Packet::Trig { has_fup, .. } => has_fup,
            _ => false,
        }
    }

    /// The state in which to parse the packet after this one.
    #[inline]
    pub fn block_open_after(&self, block: ItemBlock) -> ItemBlock {
        use Packet::*;
        match self {
            Bbp { item_size: 4, .. } => ItemBlock::Narrow,
            Bbp { .. } => ItemBlock::Wide,
            Pad | Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) | Cbr(_) | Fup(_) | Mnt(_) => block,
            ExStop { .. } | Pwre { .. } | Pwrx { .. } | Bip { .. } => block,
            _ => ItemBlock::Closed,
        }
    }
}

/// `marked` holds the outcomes below its highest set bit.
#[inline(always)]
fn tnt(marked: u64, is_long: bool) -> Packet {
    let count = marked.ilog2();
    Packet::Tnt { bits: marked ^ 1 << count, count: count as u8, is_long }
}

#[inline(always)]
fn parse_ip(bytes: &[u8], packet: impl Fn(Ip) -> Packet) -> Parsed {
    let (ip, length) = match bytes[0] >> 5 {
        0 => (Ip::Suppressed, 1),
        1 => (Ip::Low16(field(bytes, 1, 3)? as u16), 3),
        2 => (Ip::Low32(field(bytes, 1, 5)? as u32), 5),
        3 => (Ip::SignExtended48(field(bytes, 1, 7)?), 7),
        4 => (Ip::Low48(field(bytes, 1, 7)?), 7),
        6 => (Ip::Full(field(bytes, 1, 9)?), 9),
        _ => return Err(PacketError::Invalid),
    };
    Ok((packet(ip), length))
}

#[inline]
fn parse_cyc(bytes: &[u8]) -> Parsed {
    let mut cycles = u64::from(bytes[0] >> 3);
    let mut continues = bytes[0] & 4 != 0;
    let mut length = 1;
    while continues {
        let &byte = bytes.get(length).ok_or(PacketError::Truncated)?;
        let shift = 7 * length as u32 - 2;
        cycles |= u64::from(byte >> 1).checked_shl(shift).ok_or(PacketError::Invalid)?;
        continues = byte & 1 != 0;
        length += 1;
    }
    Ok((Packet::Cyc(cycles), length))
}

fn mode(payload: u8) -> Result<Packet, PacketError> {
    match (payload >> 5, payload & 3) {
        (0, size @ 0..=2) => Ok(Packet::ModeExec {
            bitness: [16, 64, 32][usize::from(size)],
            interrupts_enabled: payload & 4 != 0,
        }),
        (1, state @ 0..=2) => {
            Ok(Packet::ModeTsx { in_transaction: state == 1, aborted: state == 2 })
        }
        _ => Err(PacketError::Invalid),
    }
}

fn parse_trig(bytes: &[u8]) -> Parsed {
    let [flags, triggers, ..] = field(bytes, 1, 3)?.to_le_bytes();
    let has_count = flags & 0x40 != 0;
    let instructions = if has_count { Some(field(bytes, 3, 5)? as u16) } else { None };
    let packet = Packet::Trig { triggers, instructions, has_fup: flags & 0x80 != 0 };
    Ok((packet, if has_count { 5 } else { 3 }))
}

/// Packets whose first byte is 2.
fn parse_extended(bytes: &[u8]) -> Parsed {
    let second = field(bytes, 1, 2)? as u8;
    let has_fup = second & 0x80 != 0;
    let payload = |end| field(bytes, 2, end);
    Ok(match second {
        0x82 if bytes.starts_with(&PSB) => (Packet::Psb, 16),
        0x82 if PSB.starts_with(bytes) => return Err(PacketError::Truncated),
        0x23 => (Packet::PsbEnd, 2),
        0xf3 => (Packet::Overflow, 2),
        0x83 => (Packet::TraceStop, 2),
        0xa3 => match payload(8)? {
            0 | 1 => return Err(PacketError::Invalid),
            marked => (tnt(marked, true), 8),
        },
        0x03 => (Packet::Cbr(payload(4)? as u8), 4),
        0x73 => {
            const RESERVED: u64 = 0xfe_00ff_0000;
            let value = payload(7)?;
            if value & RESERVED != 0 {
                return Err(PacketError::Invalid);
            }
            (Packet::Tma { ctc: value as u16, fast_counter: (value >> 24) as u16 & 0x1ff }, 7)
        }
        0x43 => {
            let value = payload(8)?;
            (Packet::Pip { cr3: value >> 1 << 5, is_guest: value & 1 != 0 }, 8)
        }
        0xc8 => (Packet::Vmcs(payload(7)? << 12), 7),
        0xc3 if payload(3)? == 0x88 => (Packet::Mnt(field(bytes, 3, 11)?), 11),
        0x12 | 0x92 => (Packet::Ptw { value: payload(6)?, size: 4, has_fup }, 6),
        0x32 | 0xb2 => (Packet::Ptw { value: payload(10)?, size: 8, has_fup }, 10),
        0x62 | 0xe2 => (Packet::ExStop { has_fup }, 2),
        0xc2 => {
            let value = payload(10)?;
            (Packet::Mwait { hints: value as u32, extensions: (value >> 32) as u32 }, 10)
        }
        0x22 => {
            let [_, states, ..] = payload(4)?.to_le_bytes();
            (Packet::Pwre { state: states >> 4, sub_state: states & 15 }, 4)
        }
        0xa2 => {
            let [states, wake_reason, ..] = payload(7)?.to_le_bytes();
            (Packet::Pwrx { last_state: states >> 4, deepest_state: states & 15, wake_reason }, 7)
        }
        0x63 => {
            let value = payload(3)? as u8;
            (Packet::Bbp { kind: value & 0x1f, item_size: if value < 0x80 { 8 } else { 4 } }, 3)
        }
        0x33 | 0xb3 => (Packet::Bep { has_fup }, 2),
        0x13 => {
            let [kind, vector, ..] = payload(4)?.to_le_bytes();
            (Packet::Cfe { kind: kind & 0x1f, vector, has_fup: kind & 0x80 != 0 }, 4)
        }
        0x53 => (Packet::Evd { kind: payload(3)? as u8 & 0x3f, value: field(bytes, 3, 11)? }, 11),
        _ => return Err(PacketError::Invalid),
    })
}

/// Where the first PSB in `bytes` begins.
pub fn find_psb(bytes: &[u8]) -> Option<usize> {
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(&PSB));
    let start = FINDER.find(bytes)?;
    // The packet before may end in the same two bytes, so the PSB is the end of the run.
    let extra = bytes[start + PSB.len()..].chunks_exact(2).take_while(|pair| **pair == PSB[..2]);
    Some(start + 2 * extra.count())
}

/// The packets in some bytes, each with its offset. After an error it goes on at the next PSB.
#[derive(Clone)]
pub struct Packets<'a> {
    bytes: &'a [u8],
    offset: usize,
    block: ItemBlock,
    errata: Errata,
}

impl<'a> Packets<'a> {
    /// Starts at `offset`, where a packet must begin.
    pub fn at(bytes: &'a [u8], offset: usize) -> Self {
        Packets { bytes, offset, block: ItemBlock::Closed, errata: Errata::default() }
    }

    /// Allows for the errata of the processor that wrote the bytes.
    pub fn with_errata(self, errata: Errata) -> Self {
        Packets { errata, ..self }
    }

    /// Starts at the first PSB.
    pub fn from_first_psb(bytes: &'a [u8]) -> Self {
        Self::at(bytes, find_psb(bytes).unwrap_or(bytes.len()))
    }
}

impl Iterator for Packets<'_> {
    type Item = (usize, Result<Packet, PacketError>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let start = self.offset;
        let rest = self.bytes.get(start..).filter(|rest| !rest.is_empty())?;
        match self.errata.parse(rest, self.block) {
            Ok((packet, length)) => {
                self.offset += length;
                self.block = packet.block_open_after(self.block);
                Some((start, Ok(packet)))
            }
            Err(error) => {
                self.offset += find_psb(rest).unwrap_or(rest.len());
                Some((start, Err(error)))
            }
        }
    }
}

impl fmt::Display for Ip {
    /// Bits that come from the last address are shown as `?`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Ip::Suppressed => f.write_str("suppressed"),
            Ip::Low16(low) => write!(f, "????????????{low:04x}"),
            Ip::Low32(low) => write!(f, "????????{low:08x}"),
            Ip::Low48(low) => write!(f, "????{low:012x}"),
            Ip::SignExtended48(_) | Ip::Full(_) => {
                write!(f, "{:016x}", self.resolve(0).unwrap_or_default())
            }
        }
    }
}

impl fmt::Display for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use Packet::*;
        match *self {
            Pad => f.write_str("PAD"),
            Tnt { bits, count, is_long } => {
                f.write_str(if is_long { "TNT.64 " } else { "TNT " })?;
                let outcome = |bit: u8| if bits >> bit & 1 == 1 { "T" } else { "N" };
                (0..count).rev().try_for_each(|bit| f.write_str(outcome(bit)))
            }
            Tip(ip) => write!(f, "TIP {ip}"),
            TipPge(ip) => write!(f, "TIP.PGE {ip}"),
            TipPgd(ip) => write!(f, "TIP.PGD {ip}"),
            Fup(ip) => write!(f, "FUP {ip}"),
            Psb => f.write_str("PSB"),
            PsbEnd => f.write_str("PSBEND"),
            Overflow => f.write_str("OVF"),
            TraceStop => f.write_str("TraceStop"),
            ModeExec { bitness, interrupts_enabled } => {
                write!(f, "MODE.Exec {bitness}{}", if interrupts_enabled { " if" } else { "" })
            }
            ModeTsx { in_transaction: true, .. } => f.write_str("MODE.TSX begin"),
            ModeTsx { aborted: true, .. } => f.write_str("MODE.TSX abort"),
            ModeTsx { .. } => f.write_str("MODE.TSX outside"),
            Tsc(tsc) => write!(f, "TSC {tsc:#x}"),
            Tma { ctc, fast_counter } => write!(f, "TMA ctc={ctc:#x} fast={fast_counter:#x}"),
            Mtc(ctc) => write!(f, "MTC {ctc:#x}"),
            Cyc(cycles) => write!(f, "CYC {cycles}"),
            Cbr(ratio) => write!(f, "CBR {ratio}"),
            Pip { cr3, is_guest } => {
                write!(f, "PIP {cr3:#x}{}", if is_guest { " guest" } else { "" })
            }
            Vmcs(address) => write!(f, "VMCS {address:#x}"),
            Mnt(value) => write!(f, "MNT {value:#x}"),
            Ptw { value, size, .. } => write!(f, "PTW {value:#x} size={size}"),
            ExStop { .. } => f.write_str("EXSTOP"),
            Mwait { hints, extensions } => write!(f, "MWAIT {hints:#x} {extensions:#x}"),
            Pwre { state, sub_state } => write!(f, "PWRE state={state} sub={sub_state}"),
            Pwrx { last_state, deepest_state, wake_reason } => {
                write!(f, "PWRX last={last_state} deepest={deepest_state} wake={wake_reason:#x}")
            }
            Bbp { kind, item_size } => write!(f, "BBP type={kind} size={item_size}"),
            Bip { id, value } => write!(f, "BIP id={id} {value:#x}"),
            Bep { .. } => f.write_str("BEP"),
            Cfe { kind, vector, .. } => write!(f, "CFE type={kind} vector={vector}"),
            Evd { kind, value } => write!(f, "EVD type={kind} {value:#x}"),
            Trig { triggers, instructions: None, .. } => write!(f, "TRIG {triggers:#x}"),
            Trig { triggers, instructions: Some(count), .. } => {
                write!(f, "TRIG {triggers:#x} instructions={count}")
            }
        }?;
        if self.binds_fup() { f.write_str(" ip") } else { Ok(()) }
    }
}
