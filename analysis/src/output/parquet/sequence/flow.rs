//! The `flow` table. Until it is encoded, a row is only the index of its exit in the profile.

use std::io;
use std::ops::Range;

use ptprof_decoder::{Step, Steps, ThreadId};

use super::backlog::Backlog;
use crate::Profile;
use crate::output::parquet::encode::{Encoded, RowGroup};
use crate::output::parquet::report::Report;

const ROWS_PER_GROUP: usize = 1 << 19;

/// So many exits are copied for every step, and the surplus dropped: a loop over the true number
/// would be mispredicted at most steps.
const COPIED: usize = 8;

#[derive(Clone, Copy)]
pub struct Row {
    clock: u64,
    block: u32,
    exit: u32,
}

pub fn add_rows(group: &mut RowGroup, thread: ThreadId, rows: &[Row]) {
    group
        .add(rows)
        .column("thread_id", |_| thread)
        .column("clock", |row| row.clock)
        .column("block_id", |row| row.block)
        .column("exit", |row| row.exit);
}

/// What all workers share.
pub struct ExitRows<'a> {
    profile: &'a Profile,
    /// For each of the profile's exits: its block, number and instructions, packed for the cache.
    exits: Vec<[u32; 3]>,
    clocks: Range<u64>,
}

impl<'a> ExitRows<'a> {
    pub fn new(report: &Report<'a, '_>) -> Self {
        let exits =
            report.profile.exits.iter().map(|exit| [exit.block, exit.number, exit.instructions]);
        Self { profile: report.profile, exits: exits.collect(), clocks: report.clocks.clone() }
    }

    /// Works out the rows of runs to these exits, from `clock` on, and keeps those that are wanted.
    fn expand<'r>(&self, exits: &[u32], clock: &mut u64, rows: &'r mut Vec<Row>) -> &'r [Row] {
        let mut end = *clock;
        rows.clear();
        rows.extend(exits.iter().map(|&index| {
            let [block, exit, instructions] = self.exits[index as usize];
            let clock = end;
            end += u64::from(instructions);
            Row { clock, block, exit }
        }));
        *clock = end;
        if end <= self.clocks.start {
            return &[];
        }
        let first = rows.partition_point(|row| row.clock <= self.clocks.start).saturating_sub(1);
        let rows = &rows[first..];
        &rows[..rows.partition_point(|row| row.clock < self.clocks.end)]
    }
}

/// A step's part of [`FlowRows::step_exits`].
#[derive(Clone, Copy, Default)]
pub struct StepExits {
    first: u32,
    count: u32,
    instructions: u32,
}

/// One worker's rows.
pub struct FlowRows<'a> {
    shared: &'a ExitRows<'a>,
    /// By run id, its exit. `None` for a run that the decoder prepared and no thread made.
    run_exits: Vec<Option<u32>>,
    /// The exits of all steps, end to end.
    step_exits: Vec<u32>,
    backlog: Backlog<u32>,
    thread: ThreadId,
    /// The clock at which the open span would go on.
    next_clock: u64,
}

impl<'a> FlowRows<'a> {
    const NO_SPAN: u64 = u64::MAX;

    pub fn new(shared: &'a ExitRows<'a>) -> Self {
        let (run_exits, step_exits, backlog) = (Vec::new(), Vec::new(), Backlog::new());
        Self {
            shared,
            run_exits,
            step_exits,
            backlog,
            thread: ThreadId(0),
            next_clock: Self::NO_SPAN,
        }
    }

    pub fn learn(&mut self, step: &Step<'_>, steps: &Steps) -> StepExits {
        let new_runs = steps.runs()[self.run_exits.len()..].iter();
        self.run_exits
            .extend(new_runs.map(|run| self.shared.profile.exit_of(run).map(|exit| exit as u32)));
        let first = self.step_exits.len() as u32;
        self.step_exits.extend(step.runs.iter().filter_map(|run| self.run_exits[run.0 as usize]));
        let instructions = step.runs.iter().map(|&run| steps.run(run).instructions).sum();
        StepExits { first, count: self.step_exits.len() as u32 - first, instructions }
    }

    pub fn forget_steps(&mut self) {
        self.run_exits.clear();
        self.step_exits.clear();
    }

    pub fn switch(&mut self, thread: ThreadId) {
        (self.thread, self.next_clock) = (thread, Self::NO_SPAN);
    }

    #[inline(always)]
    pub fn add(&mut self, step: StepExits, clock: u64) {
        let rows = &mut self.backlog.rows;
        let (length, count) = (rows.len(), step.count as usize);
        let first = step.first as usize;
        match self.step_exits.get(first..first + COPIED) {
            Some(exits)
                if clock == self.next_clock
                    && count <= COPIED
                    && length + COPIED < ROWS_PER_GROUP =>
            {
                rows.extend_from_slice(exits);
                rows.truncate(length + count);
                self.next_clock += u64::from(step.instructions);
            }
            _ => self.add_one_by_one(step, clock),
        }
    }

    #[inline(never)]
    fn add_one_by_one(&mut self, step: StepExits, mut clock: u64) {
        for index in step.first..step.first + step.count {
            if clock != self.next_clock {
                self.backlog.begin_span(self.thread, clock);
            }
            let exit = self.step_exits[index as usize];
            self.backlog.rows.push(exit);
            let [.., instructions] = self.shared.exits[exit as usize];
            clock += u64::from(instructions);
            self.next_clock = clock;
            if self.backlog.rows.len() == ROWS_PER_GROUP {
                self.encode();
            }
        }
    }

    fn encode(&mut self) {
        let mut rows = Vec::with_capacity(RowGroup::STRIDE);
        self.backlog.encode(|group, span, exits| {
            let mut clock = span.clock;
            for exits in exits.chunks(RowGroup::STRIDE) {
                add_rows(group, span.thread, self.shared.expand(exits, &mut clock, &mut rows));
            }
        });
        self.next_clock = Self::NO_SPAN;
    }

    /// Takes the rows so far.
    pub fn take(&mut self) -> Vec<io::Result<Encoded>> {
        self.encode();
        self.backlog.take()
    }
}
