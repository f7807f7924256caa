//! How a trace was made: what a decoder must know that the packets do not say.

use std::ops::Range;

use crate::code::{CodeAddress, ObjectId};
use crate::errata::Errata;

/// An Intel processor model, which selects the errata to allow for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    /// The display family, such as 6.
    pub family: u32,
    /// The display model, such as 0x5e.
    pub model: u32,
}

impl Cpu {
    /// Reads perf's `GenuineIntel,6,94,3`.
    pub(crate) fn parse(cpuid: &[u8]) -> Option<Cpu> {
        let mut parts = str::from_utf8(cpuid).ok()?.strip_prefix("GenuineIntel,")?.split(',');
        Some(Cpu { family: parts.next()?.parse().ok()?, model: parts.next()?.parse().ok()? })
    }
}

/// The kernel's constants for turning TSC values into the time of side-band records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TscConversion {
    /// Below 64.
    pub shift: u32,
    /// Nanoseconds for `1 << shift` ticks.
    pub mult: u64,
    /// The time at TSC 0, which may be a wrapped negative.
    pub zero: u64,
}

impl TscConversion {
    /// The time in nanoseconds.
    #[inline]
    pub fn to_ns(self, tsc: u64) -> u64 {
        self.zero.wrapping_add(((u128::from(tsc) * u128::from(self.mult)) >> self.shift) as u64)
    }
}

/// A range of code to which tracing was limited, or at which it stopped for good.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AddressFilter {
    /// The file, or `None` for run-time addresses in the kernel.
    pub object: Option<ObjectId>,
    /// ELF virtual addresses.
    pub range: Range<u64>,
    /// Whether this is a `stop` range, not a `filter`.
    pub stops: bool,
}

impl AddressFilter {
    /// Whether the range holds `at`.
    pub fn contains(&self, at: CodeAddress) -> bool {
        self.object.is_none_or(|object| object == at.object) && self.range.contains(&at.address)
    }
}

/// The settings of a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceConfig {
    /// The processor, if the recording names it.
    pub cpu: Option<Cpu>,
    /// Its errata.
    pub errata: Errata,
    /// Whether a return may be a TNT bit.
    pub return_compression: bool,
    /// Whether there are TSC packets, and constants to convert them.
    pub has_time: bool,
    /// Those constants.
    pub tsc_conversion: TscConversion,
    /// An MTC comes every `1 << mtc_period` crystal ticks; `None` without MTC packets.
    pub mtc_period: Option<u8>,
    /// TSC ticks for each crystal tick, as numerator and denominator; zeros if unknown.
    pub tsc_ctc_ratio: (u32, u32),

    /// The core:bus ratio at which a cycle lasts one TSC tick; 0 if unknown.
    pub max_nonturbo_ratio: u8,
    /// Whether kernel code was traced.
    pub traces_kernel: bool,
    /// The address filters; with none that is not `stops`, all code is traced.
    pub filters: Vec<AddressFilter>,
}

impl TraceConfig {
    /// `mtc_period`, if MTC packets can be turned into time.
    pub(crate) fn usable_mtc_period(&self) -> Option<u8> {
        self.mtc_period.filter(|_| self.tsc_ctc_ratio.0 != 0 && self.tsc_ctc_ratio.1 != 0)
    }

    /// Whether the address filters leave out the code at `at`.
    pub fn is_filtered_out(&self, at: CodeAddress) -> bool {
        let ranges = |stops| self.filters.iter().filter(move |filter| filter.stops == stops);
        let is_selected =
            ranges(false).next().is_none() || ranges(false).any(|filter| filter.contains(at));
        !is_selected || ranges(true).any(|filter| filter.contains(at))
    }
}
