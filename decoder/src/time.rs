//! Time from TSC, TMA, MTC and CYC packets.
//!
//! A TSC gives the time outright. The TMA after it ties it to the crystal clock, of which MTCs
//! then give eight bits at a steady period. CYCs count core cycles in between.

use crate::config::{TraceConfig, TscConversion};
use crate::packet::Packet;

/// Follows the time of one stream. Its state after a PSB+ does not depend on earlier packets, so
/// decoding gives the same times wherever it starts. The price is that the TSC of a PSB+ may lie a
/// little before an estimate made just ahead of it.
#[derive(Clone, Debug)]
pub struct Timer {
    conversion: Option<TscConversion>,
    mtc_period: Option<u8>,
    tsc_ctc_ratio: (u32, u32),
    max_nonturbo_ratio: u8,
    reference_tsc: u64,
    /// The best estimate, in TSC ticks.
    now: Option<u64>,
    /// The latest TSC or MTC since the PSB, from which `cycles` count.
    anchor: Option<u64>,
    cycles: u64,
    /// TSC ticks for each cycle, times 2^16; 0 until a CBR.
    cycle_length: u64,
    crystal: Option<Crystal>,
}

/// The crystal clock since the latest TMA.
#[derive(Clone, Copy, Debug)]
struct Crystal {
    /// The TSC at the start of the MTC period that held the TMA.
    base: u64,
    /// Crystal ticks from `base` to the latest MTC.
    ticks: u64,
    /// The payload of the latest MTC.
    last: u8,
    /// Which bits of `last` are known. A TMA has only 16 bits of the clock.
    known: u8,
    /// When the next MTC is due. Cycles cannot take the time past it.
    next_tsc: u64,
}

/// A TSC outside PSB+ that lies less than this before the estimate does not move time back.
const BACKWARD_SLACK: u64 = 0x10000;

impl Timer {
    /// `reference_tsc` is a TSC value near the trace, which gives the byte that packets lack.
    pub fn new(config: &TraceConfig, reference_tsc: u64) -> Timer {
        Timer {
            conversion: config.has_time.then_some(config.tsc_conversion),
            mtc_period: config.usable_mtc_period(),
            tsc_ctc_ratio: config.tsc_ctc_ratio,
            max_nonturbo_ratio: config.max_nonturbo_ratio,
            reference_tsc,
            now: None,
            anchor: None,
            cycles: 0,
            cycle_length: 0,
            crystal: None,
        }
    }

    /// Takes in any packet, and tells whether the time moved. Every TSC counts as a move.
    #[inline]
    pub fn observe(&mut self, packet: &Packet) -> bool {
        match *packet {
            Packet::Cyc(cycles) => return self.count_cycles(cycles),
            Packet::Mtc(payload) => return self.tick(payload),
            Packet::Tsc(low) => return self.set_tsc(low),
            Packet::Tma { ctc, fast_counter } => self.align(ctc, fast_counter),
            Packet::Cbr(ratio) => self.set_ratio(ratio),
            Packet::Psb => (self.anchor, self.crystal, self.cycle_length) = (None, None, 0),
            _ => {}
        }
        false
    }

    /// The time in the side-band's nanoseconds, once a TSC has been seen.
    #[inline]
    pub fn now_ns(&self) -> Option<u64> {
        Some(self.conversion?.to_ns(self.now?))
    }

    fn set_tsc(&mut self, low: u64) -> bool {
        let distance = (low.wrapping_sub(self.reference_tsc) << 8) as i64 >> 8;
        let tsc = self.reference_tsc.checked_add_signed(distance).unwrap_or(low);
        let slips = |&now: &u64| self.anchor.is_some() && now.wrapping_sub(tsc) < BACKWARD_SLACK;
        self.now = self.now.filter(slips).or(Some(tsc));
        (self.anchor, self.cycles, self.crystal) = (Some(tsc), 0, None);
        self.conversion.is_some()
    }

    fn align(&mut self, ctc: u16, fast_counter: u16) {
        let (Some(tsc), Some(period)) = (self.anchor, self.mtc_period) else { return };
        let into_period = self.crystal_to_tsc(u64::from(ctc) & ((1 << period) - 1));
        let base = tsc.wrapping_sub(u64::from(fast_counter)).wrapping_sub(into_period);
        self.crystal = Some(Crystal {
            base,
            ticks: 0,
            last: (ctc >> period) as u8,
            known: (0xffff_u16 >> period) as u8,
            next_tsc: base.wrapping_add(self.crystal_to_tsc(1 << period)),
        });
    }

    fn tick(&mut self, payload: u8) -> bool {
        let (Some(mut crystal), Some(period)) = (self.crystal, self.mtc_period) else {
            return false;
        };
        // An equal payload means that the counter went all the way round.
        let periods = u64::from(payload.wrapping_sub(crystal.last).wrapping_sub(1) & crystal.known);
        crystal.ticks = crystal.ticks.wrapping_add((periods + 1) << period);
        (crystal.last, crystal.known) = (payload, u8::MAX);
        let at = |ticks| crystal.base.wrapping_add(self.crystal_to_tsc(ticks));
        let (tsc, next_tsc) = (at(crystal.ticks), at(crystal.ticks.wrapping_add(1 << period)));
        self.crystal = Some(Crystal { next_tsc, ..crystal });
        (self.anchor, self.cycles) = (Some(tsc), 0);
        self.advance_to(tsc)
    }

    fn set_ratio(&mut self, ratio: u8) {
        let length = (u64::from(self.max_nonturbo_ratio) << 16).checked_div(u64::from(ratio));
        // The cycles so far ran at the old rate.
        (self.anchor, self.cycles) = (self.estimate(), 0);
        self.cycle_length = length.unwrap_or(0);
    }

    #[inline]
    fn count_cycles(&mut self, cycles: u64) -> bool {
        self.cycles = self.cycles.saturating_add(cycles);
        self.estimate().is_some_and(|tsc| self.advance_to(tsc))
    }

    #[inline]
    fn estimate(&self) -> Option<u64> {
        let tsc = self.anchor?.saturating_add(self.cycles.saturating_mul(self.cycle_length) >> 16);
        Some(self.crystal.map_or(tsc, |crystal| tsc.min(crystal.next_tsc.wrapping_sub(1))))
    }

    #[inline]
    fn advance_to(&mut self, tsc: u64) -> bool {
        let moves = Some(tsc) > self.now;
        self.now = self.now.max(Some(tsc));
        moves && self.conversion.is_some()
    }

    fn crystal_to_tsc(&self, ticks: u64) -> u64 {
        let (numerator, denominator) = self.tsc_ctc_ratio;
        ticks.wrapping_mul(u64::from(numerator)) / u64::from(denominator)
    }
}
