//! The time stamp counter, and its conversion to nanoseconds.

use std::time::Duration;

use ptprof_decoder::TscConversion;

use crate::os::cpu::now_tsc;
use crate::os::monotonic_ns;

/// Tells the time as a recording does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TscClock(pub TscConversion);

impl TscClock {
    /// Measures the counter against `CLOCK_MONOTONIC`. One millisecond gives the rate to about
    /// one part in 10,000.
    pub fn estimate() -> Self {
        // Leaves `mult` within 32 bits for counters down to 63 MHz.
        const SHIFT: u32 = 28;
        let first = Reading::now();
        std::thread::sleep(Duration::from_millis(1));
        let second = Reading::now();
        let ticks = second.tsc.saturating_sub(first.tsc).max(1);
        let mult = (u128::from(second.monotonic_ns - first.monotonic_ns) << SHIFT) / ticks as u128;
        let from_zero = TscConversion { shift: SHIFT, mult: mult as u64, zero: 0 };
        let zero = first.monotonic_ns.wrapping_sub(from_zero.to_ns(first.tsc));
        TscClock(TscConversion { zero, ..from_zero })
    }

    pub fn to_ns(self, tsc: u64) -> u64 {
        self.0.to_ns(tsc)
    }

    pub fn now_ns(self) -> u64 {
        self.to_ns(now_tsc())
    }
}

/// The counter and `CLOCK_MONOTONIC` at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub tsc: u64,
    pub monotonic_ns: u64,
}

impl Reading {
    /// The tightest of a few tries, since any one may be preempted.
    pub fn now() -> Self {
        let attempt = |_| {
            let (before, monotonic_ns) = (now_tsc(), monotonic_ns());
            let spread = now_tsc().wrapping_sub(before);
            (spread, Reading { tsc: before + spread / 2, monotonic_ns })
        };
        (0..5).map(attempt).min_by_key(|&(spread, _)| spread).expect("there were tries").1
    }
}
