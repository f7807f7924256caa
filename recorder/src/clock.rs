//! The time stamp counter, and its conversion to nanoseconds.

use std::time::Duration;

/// perf's conversion of TSC values: `ns = zero + (tsc * mult >> shift)`, wrapping.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TscClock {
    pub shift: u16,
    pub mult: u32,
    pub zero: u64,
}

impl TscClock {
    /// Measures the counter against `CLOCK_MONOTONIC`. One millisecond gives the rate to about
    /// one part in 10,000.
    pub fn estimate() -> Self {
        // Leaves `mult` within 32 bits for counters down to 63 MHz.
        const SHIFT: u16 = 28;
        let first = Reading::now();
        std::thread::sleep(Duration::from_millis(1));
        let second = Reading::now();
        let ticks = second.tsc.saturating_sub(first.tsc).max(1);
        let mult = (u128::from(second.monotonic_ns - first.monotonic_ns) << SHIFT) / ticks as u128;
        let from_zero = TscClock { shift: SHIFT, mult: mult as u32, zero: 0 };
        TscClock { zero: first.monotonic_ns.wrapping_sub(from_zero.to_ns(first.tsc)), ..from_zero }
    }

    /// Reads the counter, after every earlier instruction.
    pub fn now_tsc() -> u64 {
        // SAFETY: every x86-64 processor has both instructions, and they touch no memory.
        unsafe {
            std::arch::x86_64::_mm_lfence();
            std::arch::x86_64::_rdtsc()
        }
    }

    pub fn to_ns(self, tsc: u64) -> u64 {
        self.zero.wrapping_add(((u128::from(tsc) * u128::from(self.mult)) >> self.shift) as u64)
    }

    pub fn now_ns(self) -> u64 {
        self.to_ns(Self::now_tsc())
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
            let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
            let before = TscClock::now_tsc();
            // SAFETY: `time` is valid for writing.
            unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
            let spread = TscClock::now_tsc().wrapping_sub(before);
            let monotonic_ns = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
            (spread, Reading { tsc: before + spread / 2, monotonic_ns })
        };
        (0..5).map(attempt).min_by_key(|&(spread, _)| spread).expect("there were tries").1
    }
}
