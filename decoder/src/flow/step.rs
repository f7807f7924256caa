//! Runs and steps: what the decoder tells its consumers.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::block::{Block, ExitKind, Instruction};
use crate::CodeAddress;

/// A place that control went to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Target {
    /// The run-time address.
    pub address: u64,
    /// The code there, unless it is missing.
    pub code: Option<CodeAddress>,
}

/// One pass through a block, from its entry to an exit.
#[derive(Clone, Debug)]
pub struct Run {
    /// The block.
    pub block: Arc<Block>,
    /// The run-time address of its entry.
    pub entry: u64,
    /// How many of its instructions ran: at least one.
    pub instructions: u32,
    /// How it was left.
    pub kind: ExitKind,
    /// Where a jump or call led. After a return, system call or interruption, the next
    /// [`Arrival`] says that.
    pub target: Option<Target>,
}

impl Run {
    /// The last instruction that ran.
    pub fn last(&self) -> Instruction {
        self.block.instruction(self.instructions - 1)
    }

    /// The run-time address just past the last instruction: for a call, its return address.
    pub fn end(&self) -> u64 {
        self.entry.wrapping_add(self.block.offset_of(self.instructions).into())
    }
}

/// Why control arrived somewhere, when the run before it could not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// The return instruction at `from` led here.
    Return {
        /// The address of that instruction.
        from: CodeAddress,
    },
    /// The kernel or the processor sent the thread here, after a system call or interruption.
    Resume {
        /// The last instruction before that and how it ended its run, unless the thread stood
        /// between two blocks.
        from: Option<(CodeAddress, ExitKind)>,
        /// Where the thread would otherwise have gone on.
        expected: Target,
    },
    /// The thread is back from code that an address filter leaves out.
    Unfiltered {
        /// How the run ended by which it had left.
        left_by: ExitKind,
    },
    /// What came before is unknown: the trace starts here, or goes on after a gap or an exec.
    Start,
}

/// Control arrived at the entry of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arrival {
    /// Why.
    pub cause: Cause,
    /// Where.
    pub to: Target,
}

/// Names a [`Run`] of one [`Steps`]. Ids are dense, so they can index a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunId(pub u32);

/// Names a [`Step`] of one [`Steps`]. Ids are dense, so they can index a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct StepId(pub u32);

impl StepId {
    /// The step in which nothing happens.
    pub const EMPTY: Self = Self(0);
}

/// A short stretch of flow: an arrival, then either runs or a timestamp. Any part may be absent.
///
/// Only the last run can be a call, a return, an indirect or far transfer, or a jump that
/// [`Consumer::ends_step`](super::Consumer::ends_step) picked. The exception is the way into
/// a stub that [`Consumer::passes_through`](super::Consumer::passes_through).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step<'a> {
    /// How the thread came to the first block.
    pub arrival: Option<Arrival>,
    /// The runs that ended in this step.
    pub runs: &'a [RunId],
    /// If set, the next of [`Piece::times`](super::Piece::times) was read with the thread here.
    pub tick: Option<Target>,
}

/// Indices into the vectors of `Steps`, whose first entries mean "none".
#[derive(Clone, Copy)]
struct StoredStep {
    runs_end: u32,
    mark: u32,
    phrase: u32,
}

#[derive(Clone, Copy)]
struct Mark {
    cause: Option<Cause>,
    is_tick: bool,
    at: Target,
}

/// Every distinct step and run that one worker has met. It only grows, until it is retired.
pub struct Steps {
    runs: Vec<Run>,
    steps: Vec<StoredStep>,
    step_runs: Vec<RunId>,
    marks: Vec<Mark>,
    /// The parts of each phrase. The first is empty.
    phrases: Vec<Box<[StepId]>>,
    /// The latest step with each hash.
    by_hash: FxHashMap<u32, StepId>,
}

impl Steps {
    pub(super) fn new() -> Self {
        let nothing = Mark { cause: None, is_tick: false, at: Target { address: 0, code: None } };
        Self {
            runs: Vec::new(),
            steps: vec![StoredStep { runs_end: 0, mark: 0, phrase: 0 }],
            step_runs: Vec::new(),
            marks: vec![nothing],
            by_hash: FxHashMap::default(),
            phrases: vec![Box::default()],
        }
    }

    /// One more than the highest step id.
    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// The step with this id.
    pub fn step(&self, id: StepId) -> Step<'_> {
        let stored = self.steps[id.0 as usize];
        let runs_start = self.steps[id.0.saturating_sub(1) as usize].runs_end;
        let mark = self.marks[stored.mark as usize];
        Step {
            arrival: mark.cause.map(|cause| Arrival { cause, to: mark.at }),
            runs: &self.step_runs[runs_start as usize..stored.runs_end as usize],
            tick: mark.is_tick.then_some(mark.at),
        }
    }

    /// If the id is a phrase's, the steps that it stands for, none of which is a phrase.
    /// A phrase's own [`Step`] is empty.
    pub fn parts(&self, id: StepId) -> &[StepId] {
        &self.phrases[self.steps[id.0 as usize].phrase as usize]
    }

    /// All runs, indexed by id.
    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    /// The run with this id.
    pub fn run(&self, id: RunId) -> &Run {
        &self.runs[id.0 as usize]
    }

    pub(super) fn add_run(&mut self, run: Run) -> RunId {
        self.runs.push(run);
        RunId(self.runs.len() as u32 - 1)
    }

    pub(super) fn add_phrase(&mut self, parts: &[StepId]) -> StepId {
        let (runs_end, phrase) = (self.step_runs.len() as u32, self.phrases.len() as u32);
        self.phrases.push(parts.into());
        self.steps.push(StoredStep { runs_end, mark: 0, phrase });
        StepId(self.steps.len() as u32 - 1)
    }

    /// Many keys make the same step, as they differ only in outcomes that it leaves unused.
    pub(super) fn add_step(&mut self, step: Step<'_>) -> StepId {
        let at = step.arrival.map(|arrival| arrival.to).or(step.tick);
        if at.is_none() && step.runs.is_empty() {
            return StepId::EMPTY;
        }
        let hash = FxBuildHasher.hash_one(step) as u32;
        if let Some(&id) = self.by_hash.get(&hash)
            && self.step(id) == step
        {
            return id;
        }
        let mark = at.map_or(0, |at| {
            let cause = step.arrival.map(|arrival| arrival.cause);
            self.marks.push(Mark { cause, is_tick: step.tick.is_some(), at });
            self.marks.len() as u32 - 1
        });
        let id = StepId(self.steps.len() as u32);
        self.step_runs.extend_from_slice(step.runs);
        self.steps.push(StoredStep { runs_end: self.step_runs.len() as u32, mark, phrase: 0 });
        self.by_hash.insert(hash, id);
        id
    }
}
