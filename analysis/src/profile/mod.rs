//! The profile: how often everything ran, and what each function and call cost.
//!
//! Every list is sorted by object and address, and an item's id is its index.

mod basic_blocks;
mod build;
mod graph;
mod tally;

use std::ops::{Add, AddAssign, Range};
use std::sync::Arc;

use ptprof_decoder::{Block, CodeAddress, Event, ExitKind, Gap, Run, ThreadId};

use crate::frames::{CallKind, EdgeKey, FunctionKey, Seeds};
use crate::replay::Needs;
use crate::symbols::{FunctionRef, SourceLine, Symbols};
use crate::{Analysis, Cost, Scope};
pub use basic_blocks::{BasicBlock, BasicEdge, ControlFlow, PathStep};
pub use graph::{FunctionGraph, Loop};
use tally::Tally;

/// A figure, split by whether the function was its own outermost activation on the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByNesting<T>(pub [T; 2]);

impl<T: Copy + Add<Output = T>> ByNesting<T> {
    /// Of all activations.
    pub fn total(self) -> T {
        self.0[0] + self.0[1]
    }

    /// Of the outermost activations, or of the others.
    pub fn get(self, is_nested: bool) -> T {
        self.0[usize::from(is_nested)]
    }
}

impl<T: Copy + Add<Output = T>> AddAssign for ByNesting<T> {
    fn add_assign(&mut self, other: Self) {
        self.0 = [self.0[0] + other.0[0], self.0[1] + other.0[1]];
    }
}

/// A function that ran, or that called one that did.
#[derive(Clone, Debug)]
pub struct Function {
    /// What [`Symbols`] knows it by.
    pub symbol: FunctionRef,
    /// How often it was called, in any way.
    pub calls: u64,
    /// Whether it was ever on the stack twice.
    pub is_recursive: bool,
    /// The cost of its own instructions.
    pub own: Cost,
    /// The cost of its outermost activations, and at least `own`.
    pub inclusive: Cost,
}

/// An instruction that ran.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// Where it is.
    pub at: CodeAddress,
    /// How often it ran.
    pub executions: ByNesting<u64>,
    /// How often it left its block: for a conditional branch, how often it was taken.
    pub taken: ByNesting<u64>,
    /// The time that was seen to pass just before it ran.
    pub time_ns: ByNesting<u64>,
    /// The id of its function.
    pub function: u32,
    /// Its size in bytes.
    pub length: u8,
    /// 16, 32 or 64.
    pub bitness: u8,
    /// Its kind, if it is a branch.
    pub branch: Option<ExitKind>,
    /// Whether a block starts at it, or flows into it from elsewhere than the address before.
    is_entered: bool,
    /// Whether a run ends after it, or flows on into another object.
    is_left: bool,
}

impl Instruction {
    /// What it cost in the outermost activations of its function, or in the others.
    pub fn cost(&self, is_nested: bool) -> Cost {
        let executions = self.executions.get(is_nested);
        let is_conditional = self.branch == Some(ExitKind::Conditional);
        let is_indirect =
            matches!(self.branch, Some(ExitKind::IndirectJump | ExitKind::IndirectCall));
        Cost {
            instructions: executions,
            conditionals: if is_conditional { executions } else { 0 },
            taken: if is_conditional { self.taken.get(is_nested) } else { 0 },
            indirect: if is_indirect { executions } else { 0 },
            time_ns: self.time_ns.get(is_nested),
        }
    }
}

/// A block that ran.
#[derive(Clone, Debug)]
pub struct BlockProfile {
    /// The block.
    pub block: Arc<Block>,
    /// The id of the function in which it starts.
    pub function: u32,
    /// How often it was entered.
    pub executions: u64,
    /// Its part of [`Profile::exits`], by rising number.
    pub exits: Range<usize>,
}

/// A way out of a block that some run got as far as.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// The id of the block.
    pub block: u32,
    /// Side exits count from 0, then comes the final transfer, then each interruption.
    pub number: u32,
    /// Its kind. The side exits are those of kind [`ExitKind::Conditional`].
    pub kind: ExitKind,
    /// The last instruction that a run to this exit executes.
    pub at: CodeAddress,
    /// How many instructions such a run executes.
    pub instructions: u32,
    /// How many runs left by it.
    pub count: u64,
}

/// Control passing from one instruction to another, other than by falling through.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The instruction that ran last.
    pub from: CodeAddress,
    /// The one that was next.
    pub to: CodeAddress,
    /// How `from` ended its run.
    pub kind: ExitKind,
    /// How often. A return counts by the nesting of the frame that it leads to.
    pub count: ByNesting<u64>,
}

/// A number of calls with their inclusive cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Calls {
    /// How many.
    pub count: u64,
    /// The cost of those that were not inside another call by the same edge.
    pub inclusive: Cost,
}

impl Calls {
    /// A call that a fiber resumes has a cost here, but was counted where it was made.
    fn is_any(&self) -> bool {
        self.count > 0 || self.inclusive.instructions > 0
    }
}

impl Add for Calls {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { count: self.count + other.count, inclusive: self.inclusive + other.inclusive }
    }
}

/// A call site and a callee.
#[derive(Clone, Debug)]
pub struct CallEdge {
    /// The id of the function that holds the site.
    pub caller: u32,
    /// The id of the function called.
    pub callee: u32,
    /// How.
    pub kind: CallKind,
    /// The call or jump, or the instruction that a signal struck at.
    pub site: CodeAddress,
    /// The address after a call instruction.
    pub return_address: Option<CodeAddress>,
    /// By the nesting of the caller, and then of the callee.
    pub calls: [ByNesting<Calls>; 2],
}

impl CallEdge {
    /// All calls by this edge.
    pub fn total(&self) -> Calls {
        self.calls[0].total() + self.calls[1].total()
    }
}

/// A gap and where it lies.
#[derive(Clone, Debug)]
pub struct ThreadGap {
    /// The thread.
    pub thread: ThreadId,
    /// The instructions that the thread had executed.
    pub clock: u64,
    /// The gap.
    pub gap: Gap,
}

impl ThreadGap {
    /// The gap that an event is, if it is one.
    pub fn of(event: &Event, thread: ThreadId, clock: &Cost) -> Option<Self> {
        let Event::Gap(gap) = event else { return None };
        Some(Self { thread, clock: clock.instructions, gap: gap.clone() })
    }

    /// A key for sorting that does not depend on which worker met them.
    pub fn order(&self) -> impl Ord + use<> {
        (
            self.thread,
            self.clock,
            self.gap.time_ns,
            self.gap.reason.to_string(),
            self.gap.at.map(|at| at.address),
        )
    }
}

/// What a profile is to hold.
#[derive(Clone, Debug)]
pub struct ProfileOptions {
    /// Calls and inclusive costs. Without them, decoding is faster.
    pub frames: bool,
    /// Time, if the recording has it.
    pub time: bool,
    /// Keeps what ran only outside the scope, with counts of zero, so that ids are those of the
    /// whole recording. With a narrowed scope that takes another pass.
    pub stable_ids: bool,
}

impl Default for ProfileOptions {
    fn default() -> Self {
        Self { frames: true, time: false, stable_ids: false }
    }
}

/// How often everything in the scope ran.
#[derive(Debug, Default)]
pub struct Profile {
    /// The cost of everything.
    pub total: Cost,
    /// The instructions that each thread executed, by thread id.
    pub thread_instructions: Vec<u64>,
    /// Functions.
    pub functions: Vec<Function>,
    /// Instructions.
    pub instructions: Vec<Instruction>,
    /// Blocks.
    pub blocks: Vec<BlockProfile>,
    /// Exits, by block and number.
    pub exits: Vec<Exit>,
    /// Transfers, by source and target.
    pub transfers: Vec<Transfer>,
    /// Call edges, by site and callee.
    pub call_edges: Vec<CallEdge>,
    /// Gaps, by thread and clock.
    pub gaps: Vec<ThreadGap>,
    function_ids: Vec<Option<u32>>,
    call_edge_ids: Vec<Option<u32>>,
}

impl Profile {
    /// The id of the instruction at this address, if it ran.
    pub fn instruction_id(&self, at: CodeAddress) -> Option<usize> {
        self.instructions.binary_search_by_key(&at, |instruction| instruction.at).ok()
    }

    /// The id of a function, if it is in the profile.
    pub fn function_id(&self, function: FunctionRef) -> Option<u32> {
        self.functions
            .binary_search_by_key(&function, |known| known.symbol)
            .ok()
            .map(|id| id as u32)
    }

    /// The id of a frame's function.
    pub fn function_of(&self, key: FunctionKey) -> Option<u32> {
        *self.function_ids.get(key.0 as usize)?
    }

    /// The id of the call edge that opened a frame, if its site was seen.
    pub fn call_edge_of(&self, key: EdgeKey) -> Option<u32> {
        *self.call_edge_ids.get(key.0 as usize)?
    }

    /// The index in [`Self::exits`] of the exit that a run took.
    pub fn exit_of(&self, run: &Run) -> Option<usize> {
        let block = self.blocks.binary_search_by(|known| known.block.cmp(&run.block)).ok()?;
        let mut exits = self.blocks[block].exits.clone();
        exits.find(|&exit| {
            (self.exits[exit].instructions, self.exits[exit].kind) == (run.instructions, run.kind)
        })
    }

    /// The source line of each instruction.
    pub fn lines(&self, symbols: &Symbols<'_>) -> Vec<Option<SourceLine>> {
        let objects = self.instructions.chunk_by(|a, b| a.at.object == b.at.object);
        let lines = objects.flat_map(|instructions| {
            let addresses: Vec<_> = instructions.iter().map(|known| known.at.address).collect();
            symbols.lines(instructions[0].at.object, &addresses)
        });
        lines.collect()
    }
}

impl Analysis<'_> {
    /// Decodes the recording and adds it up.
    pub fn profile(&self, options: &ProfileOptions) -> Profile {
        let needs = Needs { frames: options.frames, time: options.time, ..Needs::default() };
        let make = || Tally::new(self.recording.threads().len());
        let mut tally = Tally::sum(self.replay_whole(&needs, make));
        if options.stable_ids && self.scope != Scope::default() {
            let (everything, _) =
                self.pass(&Scope::default(), &needs, &Seeds::default(), None, make);
            tally.add_uncounted(Tally::sum(everything));
        }
        build::profile(tally, self)
    }
}
