//! What a stretch of flow costs.

use std::ops::{Add, AddAssign, Mul, Sub};

use ptprof_decoder::{ExitKind, Run};

/// Counts of what ran. As a thread's running total, it is that thread's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Cost {
    /// Instructions. A `rep` instruction counts once.
    pub instructions: u64,
    /// Conditional branches executed.
    pub conditionals: u64,
    /// Conditional branches taken.
    pub taken: u64,
    /// Indirect jumps and calls. Returns are not among them.
    pub indirect: u64,
    /// Elapsed time or, in a clock, the latest timestamp. Zero unless time was asked for.
    pub time_ns: u64,
}

impl Cost {
    /// The cost of one run, without time.
    pub fn of(run: &Run) -> Self {
        Self {
            instructions: run.instructions.into(),
            conditionals: run.block.conditionals_in(run.instructions).into(),
            taken: (run.kind == ExitKind::Conditional).into(),
            indirect: matches!(run.kind, ExitKind::IndirectJump | ExitKind::IndirectCall).into(),
            time_ns: 0,
        }
    }

    #[inline(always)]
    fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            instructions: combine(self.instructions, other.instructions),
            conditionals: combine(self.conditionals, other.conditionals),
            taken: combine(self.taken, other.taken),
            indirect: combine(self.indirect, other.indirect),
            time_ns: combine(self.time_ns, other.time_ns),
        }
    }
}

// Timestamps come from the file, so sums of them may be anything: they wrap rather than panic.
impl Add for Cost {
    type Output = Self;

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_add)
    }
}

impl Sub for Cost {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::wrapping_sub)
    }
}

impl Mul<u64> for Cost {
    type Output = Self;

    #[inline(always)]
    fn mul(self, times: u64) -> Self {
        self.zip(self, |count, _| count.wrapping_mul(times))
    }
}

impl AddAssign for Cost {
    #[inline(always)]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl std::iter::Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Self::add)
    }
}
