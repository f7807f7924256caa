//! Assembles programs, traces and perf.data files, and collects what they decode to.

mod file;
mod flow;
mod program;
mod trace;

pub use file::{PID, PerfFile, Settings, elf};
pub use flow::{Flow, decode_flows, flows_for_any_cut};
pub use program::{BASE, Op, Program};
pub use trace::{Trace, hex};

/// A small generator, so that a failure is known by its seed.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Random(seed)
    }

    /// SplitMix64.
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }
}
