//! Counts steps and frames as they pass, and turns step counts into run counts at the end.

use std::sync::Arc;

use ptprof_decoder::{
    Block, BlockKey, Cause, CodeAddress, Event, ExitKind, Step, StepId, Steps, Target, ThreadId,
};
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::{ByNesting, Calls, ThreadGap, Transfer};
use crate::Cost;
use crate::frames::{Frame, FrameObserver};
use crate::replay::Observer;

/// The runs of one block to one exit.
pub(super) struct RunCount {
    /// Here so that sorting seldom has to follow the pointer.
    pub key: BlockKey,
    pub block: Arc<Block>,
    pub instructions: u32,
    pub kind: ExitKind,
    pub count: ByNesting<u64>,
}

impl RunCount {
    pub fn cmp_blocks(&self, other: &Self) -> std::cmp::Ordering {
        self.key.compare(other.key).unwrap_or_else(|| self.block.cmp(&other.block))
    }
}

pub(super) struct Tally {
    /// Sorted by block and exit.
    pub runs: Vec<RunCount>,
    /// Sorted.
    pub transfers: Vec<Transfer>,
    /// Four for each edge key: see [`Self::calls_by`].
    calls: Vec<Calls>,
    /// By edge key, whether the edge is to be listed even if it has no calls.
    pub uncounted_edges: Vec<bool>,
    pub time_ns: FxHashMap<CodeAddress, ByNesting<u64>>,
    /// By step id, as far as the last step with a tick.
    step_time_ns: Vec<ByNesting<u64>>,
    pub gaps: Vec<ThreadGap>,
    pub thread_instructions: Vec<u64>,
    thread: ThreadId,
    /// The clock at the latest switch, unless only some frames are visible. Then those count.
    switched_at: Option<u64>,
}

/// Sorts `items`, which may be sorted stretches, and adds up those that are equal.
pub(super) fn merge_equal<T>(
    items: &mut Vec<T>,
    compare: impl Fn(&T, &T) -> std::cmp::Ordering,
    add: impl Fn(&mut T, &T),
) {
    items.sort_by(&compare);
    items.dedup_by(|later, kept| {
        let is_equal = compare(kept, later).is_eq();
        if is_equal {
            add(kept, later);
        }
        is_equal
    });
}

impl Tally {
    pub fn new(threads: usize) -> Self {
        Self {
            runs: Vec::new(),
            transfers: Vec::new(),
            calls: Vec::new(),
            uncounted_edges: Vec::new(),
            time_ns: FxHashMap::default(),
            step_time_ns: Vec::new(),
            gaps: Vec::new(),
            thread_instructions: vec![0; threads],
            thread: ThreadId(0),
            switched_at: None,
        }
    }

    /// For each edge key, its calls by the nesting of the caller and of the callee.
    pub fn calls_by(&self) -> impl Iterator<Item = [ByNesting<Calls>; 2]> {
        let edges = self.calls.chunks_exact(4);
        edges.map(|calls| [ByNesting([calls[0], calls[1]]), ByNesting([calls[2], calls[3]])])
    }

    pub fn sum(tallies: Vec<Self>) -> Self {
        let sum = tallies.into_par_iter().reduce_with(|mut sum, other| {
            sum.add(other);
            sum.merge();
            sum
        });
        sum.expect("there is at least one job")
    }

    /// Adds what `other` has seen, with counts of zero.
    pub fn add_uncounted(&mut self, other: Self) {
        let count = ByNesting::default();
        self.runs.extend(other.runs.into_iter().map(|run| RunCount { count, ..run }));
        self.transfers
            .extend(other.transfers.into_iter().map(|transfer| Transfer { count, ..transfer }));
        self.calls.resize(self.calls.len().max(other.calls.len()), Calls::default());
        self.uncounted_edges =
            other.calls.chunks_exact(4).map(|calls| calls.iter().any(Calls::is_any)).collect();
        self.merge();
    }

    fn add(&mut self, mut other: Self) {
        self.runs.append(&mut other.runs);
        self.transfers.append(&mut other.transfers);
        self.gaps.append(&mut other.gaps);
        self.calls.resize(self.calls.len().max(other.calls.len()), Calls::default());
        self.calls.iter_mut().zip(other.calls).for_each(|(sum, calls)| *sum = *sum + calls);
        for (at, time_ns) in other.time_ns {
            *self.time_ns.entry(at).or_default() += time_ns;
        }
        let threads = self.thread_instructions.iter_mut().zip(other.thread_instructions);
        threads.for_each(|(sum, instructions)| *sum += instructions);
    }

    fn merge_runs(runs: &mut Vec<RunCount>) {
        let exit = |run: &RunCount| (run.instructions, run.kind);
        let compare = |a: &RunCount, b: &_| a.cmp_blocks(b).then(exit(a).cmp(&exit(b)));
        merge_equal(runs, compare, |sum, run| sum.count += run.count);
    }

    fn merge_transfers(transfers: &mut Vec<Transfer>) {
        let key = |transfer: &Transfer| (transfer.from, transfer.to, transfer.kind);
        merge_equal(transfers, |a, b| key(a).cmp(&key(b)), |sum, it| sum.count += it.count);
    }

    fn merge(&mut self) {
        let Self { runs, transfers, .. } = self;
        rayon::join(|| Self::merge_runs(runs), || Self::merge_transfers(transfers));
    }

    #[cold]
    fn count_since(&mut self, start: u64, now: u64) {
        self.thread_instructions[self.thread.0 as usize] += now - start;
    }

    #[cold]
    fn cover(&mut self, index: usize) -> &mut Calls {
        self.calls.resize((index + 1).next_multiple_of(4), Calls::default());
        &mut self.calls[index]
    }
}

impl FrameObserver for Tally {
    fn switch(&mut self, thread: ThreadId, frames: &[Frame], clock: &Cost) {
        self.thread = thread;
        let is_narrowed = frames.first().is_some_and(Frame::is_hidden);
        self.switched_at = (!is_narrowed).then_some(clock.instructions);
    }

    #[inline(always)]
    fn close(&mut self, frame: &Frame, _below: &[Frame], clock: &Cost, _has_end: bool) {
        self.repeat_call(frame, clock, 1);
        if frame.is_outermost() && self.switched_at.is_none() {
            self.count_since(frame.start.instructions, clock.instructions);
        }
    }
}

impl Observer for Tally {
    type Memo = ByNesting<u64>;

    const ADDS_UP: bool = true;

    fn learn(&mut self, step: &Step<'_>, steps: &Steps) -> Self::Memo {
        if step.tick.is_some() {
            self.step_time_ns.resize(steps.step_count(), ByNesting::default());
        }
        ByNesting::default()
    }

    #[inline(always)]
    fn step(&mut self, count: &mut Self::Memo, frame: &Frame, _: &Cost) {
        Self::repeat_step(count, frame, 1);
    }

    fn repeats(count: &Self::Memo, is_nested: bool) -> u64 {
        count.get(is_nested)
    }

    #[inline(always)]
    fn repeat_step(count: &mut Self::Memo, frame: &Frame, times: u64) {
        count.0[usize::from(frame.is_nested())] += times;
    }

    #[inline(always)]
    fn repeat_call(&mut self, frame: &Frame, clock: &Cost, times: u64) {
        let nesting = usize::from(frame.is_caller_nested()) * 2 + usize::from(frame.is_nested());
        let index = frame.edge.0 as usize * 4 + nesting;
        let calls =
            if index < self.calls.len() { &mut self.calls[index] } else { self.cover(index) };
        calls.count += if frame.is_resumed() { 0 } else { times };
        if !frame.is_edge_nested() {
            calls.inclusive += (*clock - frame.start) * times;
        }
    }

    #[inline(always)]
    fn tick(&mut self, step: StepId, elapsed_ns: u64, frame: &Frame, _: &Cost) {
        let time_ns = &mut self.step_time_ns[step.0 as usize].0[usize::from(frame.is_nested())];
        *time_ns = time_ns.wrapping_add(elapsed_ns);
    }

    fn event(&mut self, event: &Event, clock: &Cost) {
        if let Event::Gap(gap) = event {
            self.gaps.push(ThreadGap {
                thread: self.thread,
                clock: clock.instructions,
                gap: gap.clone(),
            });
        }
    }

    fn end_piece(&mut self, clock: &Cost, _: bool) {
        if let Some(start) = self.switched_at {
            self.count_since(start, clock.instructions);
        }
    }

    fn retire(&mut self, counts: &mut dyn Iterator<Item = Self::Memo>, steps: &Steps) {
        for (time_ns, id) in self.step_time_ns.drain(..).zip(0..) {
            if let Some(Target { code: Some(at), .. }) = steps.step(StepId(id)).tick {
                *self.time_ns.entry(at).or_default() += time_ns;
            }
        }

        let mut run_counts = vec![ByNesting::default(); steps.runs().len()];
        let mut arrivals: FxHashMap<_, ByNesting<u64>> = FxHashMap::default();
        for (count, id) in counts.zip(0..).filter(|(count, _)| count.total() > 0) {
            let step = steps.step(StepId(id));
            step.runs.iter().for_each(|run| run_counts[run.0 as usize] += count);
            let Some((cause, Some(to))) =
                step.arrival.map(|arrival| (arrival.cause, arrival.to.code))
            else {
                continue;
            };
            let (from, kind) = match cause {
                Cause::Return { from } => (from, ExitKind::Return),
                Cause::Resume { from: Some(from), .. } => from,
                _ => continue,
            };
            *arrivals.entry((from, to, kind)).or_default() += count;
        }

        let arrivals = arrivals.into_iter().map(|((from, to, kind), count)| Transfer {
            from,
            to,
            kind,
            count,
        });
        self.transfers.extend(arrivals);
        for (run, count) in
            steps.runs().iter().zip(run_counts).filter(|(_, count)| count.total() > 0)
        {
            let (block, instructions, kind) = (run.block.clone(), run.instructions, run.kind);
            self.runs.push(RunCount { key: block.key(), block, instructions, kind, count });
            if let Some(Target { code: Some(to), .. }) = run.target {
                self.transfers.push(Transfer { from: run.last().at, to, kind, count });
            }
        }
        Self::merge_runs(&mut self.runs);
        Self::merge_transfers(&mut self.transfers);
    }
}
