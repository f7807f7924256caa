//! Processor errata, under Intel's identifiers.
//!
//! Only workarounds that would misread a correct trace depend on the model. The others are always
//! on, as no correct trace has their symptom: a FUP in PSB+ while tracing is off (BDM70), a FUP
//! missing (SKD010) or a FUP or TIP.PGD too many (APL12, APL11) after an overflow, and a TIP.PGD
//! without its address at the edge of a filter (SKL014).

use crate::config::Cpu;
use crate::packet::{ItemBlock, Packet, PacketError};

/// The errata of a processor model that need a workaround of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Errata {
    /// The outcome of the branch just before a transaction aborts may be wrong.
    pub bdm64: bool,
    /// An OVF may replace all but the first byte of a CYC.
    pub skd007: bool,
    /// A VM entry that turns tracing off may send a FUP, as if it had been interrupted.
    pub skd022: bool,
    /// In a guest, a TMA may be corrupt and one byte too long.
    pub skz84: bool,
}

impl Errata {
    /// Those of a model; none for an unknown one.
    pub fn of(cpu: Option<Cpu>) -> Errata {
        let none = Errata::default();
        let core = Errata { skd022: true, ..none };
        match cpu.map(|cpu| (cpu.family, cpu.model)) {
            // Broadwell.
            Some((6, 0x3d | 0x47 | 0x4f | 0x56)) => Errata { bdm64: true, ..none },
            // Skylake to Comet Lake.
            Some((6, 0x4e | 0x5e | 0x8e | 0x9e | 0xa5 | 0xa6)) => Errata { skd007: true, ..core },
            // Xeon from Skylake on.
            Some((6, 0x55 | 0x6a | 0x6c | 0x8f | 0xcf | 0xad | 0xae) | (0x13, 1)) => {
                Errata { skz84: true, ..core }
            }
            // Cannon Lake to Rocket Lake, then Alder Lake and its successors.
            Some((6, 0x66 | 0x7d | 0x7e | 0x8c | 0x8d | 0xa7 | 0xa8)) => core,
            Some((6, 0x97 | 0x9a | 0xb7 | 0xba | 0xbf | 0xaa | 0xac | 0xb5 | 0xbd)) => core,
            Some((6, 0xc5 | 0xc6 | 0xcc | 0xd5) | (0x12, 1 | 3)) => core,
            _ => none,
        }
    }

    /// Like [`Packet::parse`], but gives what an erratum has spoilt as one PAD.
    #[inline]
    pub fn parse(self, bytes: &[u8], block: ItemBlock) -> Result<(Packet, usize), PacketError> {
        match (Packet::parse(bytes, block), bytes) {
            (Ok((Packet::Cyc(_), 2)), [_, 0x02, 0xf3, ..]) if self.skd007 => Ok((Packet::Pad, 1)),
            (Err(PacketError::Invalid), [0x02, 0x73, _, _, _, _, _, _, ..]) if self.skz84 => {
                Ok((Packet::Pad, 8))
            }
            (parsed, _) => parsed,
        }
    }
}
