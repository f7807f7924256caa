//! Instructions that ask the processor about itself.

use std::arch::x86_64::{__cpuid_count, _mm_lfence, _rdtsc, CpuidResult};

/// The first subleaf of a CPUID leaf.
#[allow(unused_unsafe, reason = "the intrinsic is unsafe in older Rust")]
pub fn cpuid(leaf: u32) -> CpuidResult {
    // SAFETY: every x86-64 processor has CPUID, and a leaf that it lacks does not fault.
    unsafe { __cpuid_count(leaf, 0) }
}

/// Reads the time stamp counter, after every earlier instruction.
pub fn now_tsc() -> u64 {
    // SAFETY: every x86-64 processor has both instructions, and they touch no memory.
    unsafe {
        _mm_lfence();
        _rdtsc()
    }
}
