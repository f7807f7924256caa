//! Picks the longest calls, in one pass and bounded memory.

use ptprof_decoder::{Event, Step, Steps, ThreadId};

use crate::frames::{Frame, FrameObserver, FunctionKey};
use crate::replay::Observer;
use crate::{Cost, ThreadGap};

/// A viewer draws a row for each level. Deeper calls count as part of their caller.
pub(super) const MAX_DEPTH: u32 = 250;

/// A clock, and the latest timestamp at that point.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moment {
    pub clock: u64,
    pub time_ns: u64,
}

impl Moment {
    #[inline(always)]
    fn of(cost: &Cost) -> Self {
        Self { clock: cost.instructions, time_ns: cost.time_ns }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Call {
    pub thread: ThreadId,
    pub function: FunctionKey,
    pub depth: u32,
    pub start: Moment,
    pub end: Moment,
}

impl Call {
    /// Instructions or nanoseconds, so that a call that sleeps is long too. Never more than the
    /// caller's, so the calls that are kept form a tree.
    #[inline(always)]
    fn length(&self) -> u64 {
        (self.end.clock - self.start.clock).max(self.end.time_ns.saturating_sub(self.start.time_ns))
    }
}

/// The calls of at least some length: the least power of two that leaves few enough.
pub(super) struct Selection {
    pub calls: Vec<Call>,
    pub least_length: u64,
    /// All calls, kept or not.
    pub seen: u64,
    pub gaps: Vec<(ThreadGap, Moment)>,
    limit: usize,
    thread: ThreadId,
}

impl Selection {
    pub fn new(limit: usize) -> Self {
        let (calls, gaps) = (Vec::new(), Vec::new());
        Self { calls, least_length: 0, seen: 0, gaps, limit, thread: ThreadId(0) }
    }

    /// A part never needs a greater length than the whole, so the result does not depend on how
    /// the calls were shared out.
    pub fn merge(mut self, mut other: Self) -> Self {
        self.calls.append(&mut other.calls);
        self.gaps.append(&mut other.gaps);
        self.seen += other.seen;
        self.thin(self.least_length.max(other.least_length));
        self
    }

    #[cold]
    fn thin(&mut self, mut least_length: u64) {
        loop {
            self.calls.retain(|call| call.length() >= least_length);
            self.least_length = least_length;
            if self.calls.len() <= self.limit || least_length == u64::MAX {
                return self.calls.truncate(self.limit);
            }
            least_length = least_length.saturating_mul(2).max(1);
        }
    }
}

impl FrameObserver for Selection {
    fn switch(&mut self, thread: ThreadId, _: &[Frame], _: &Cost) {
        self.thread = thread;
    }

    #[inline(always)]
    fn close(&mut self, frame: &Frame, _: &[Frame], clock: &Cost, _: bool) {
        let (start, end) = (Moment::of(&frame.start), Moment::of(clock));
        let call = Call {
            thread: self.thread,
            function: frame.function,
            depth: frame.depth(),
            start,
            end,
        };
        let has_run = start.clock < end.clock;
        self.seen += u64::from(has_run);
        if call.length() >= self.least_length && call.depth < MAX_DEPTH && has_run {
            self.calls.push(call);
            if self.calls.len() > self.limit {
                self.thin(self.least_length);
            }
        }
    }
}

impl Observer for Selection {
    type Memo = ();

    fn learn(&mut self, _: &Step<'_>, _: &Steps) {}

    #[inline(always)]
    fn step(&mut self, (): &mut (), _: &Frame, _: &Cost) {}

    fn event(&mut self, event: &Event, clock: &Cost) {
        let gap = ThreadGap::of(event, self.thread, clock);
        self.gaps.extend(gap.map(|gap| (gap, Moment::of(clock))));
    }
}
