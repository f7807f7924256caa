//! What each instruction consumes from the trace (Intel SDM volume 3, "Packet Generation").
//!
//! The walker is plain and slow. It goes no further than its input proves that the thread went,
//! since an interrupt may strike at any later instruction.

use super::block::{Block, Branch, ExitKind, Landmark};
use super::graph::{Boundaries, Entry, Graph, ReturnId, StateId};
use super::piece::GapReason;
use super::step::{Arrival, RunId, Step, StepId};
use crate::Validity;
use crate::code::is_stand_in;

/// Direct jumps consume nothing, so a cycle of them would be walked for ever.
pub(super) const LONGEST_SILENT_WALK: usize = 100_000;

/// Up to six branch outcomes, oldest highest, below a sentinel bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Bits(pub u8);

impl Bits {
    const EMPTY: Self = Self(1);
    pub const TAKEN: Self = Self(0b11);

    fn split_oldest(self) -> (bool, Self) {
        let oldest = 1 << (self.0.ilog2() - 1);
        (self.0 & oldest != 0, Self(self.0 & (oldest - 1) | oldest))
    }
}

/// What the trace says next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Input {
    /// Outcomes of conditional branches and compressed returns.
    Tnt(Bits),
    /// The next indirect branch went here, into another mode if `bitness` is set.
    Tip { address: u64, bitness: Option<u8> },
    /// The thread got to this address without a branch that needs a packet.
    Reach(u64),
    /// The thread ran the next PTWRITE.
    PtWrite,
    /// The page tables changed: by a write to CR3, if one is next.
    Paging,
    /// A branch turned tracing off, by going to this address if it is known.
    Disable(Option<u64>),
    /// The time changed.
    Tick,
}

/// Where the walker stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
pub(super) struct Cursor {
    pub state: StateId,
    /// The return that has just led to `state`. A compressed return learns its target from the
    /// stack only after its step, so it is the next step that reports the arrival.
    pub returned: ReturnId,
}

impl Cursor {
    pub fn at(state: StateId) -> Self {
        Self { state, returned: 0 }
    }
}

/// What a step does to the return-compression stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StackEffect {
    None,
    Push(StateId),
    /// An uncompressed return drops an entry, as in perf. (libipt keeps it.)
    Pop,
    /// A compressed return goes on at the popped entry.
    PopAndGo,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// The input is used up.
    Done,
    /// The step ended early, and this is left of the input.
    Again(Input),
    /// An indirect branch comes before these bits: its TIP was deferred.
    NeedsTip,
    /// Tracing went off, and this run was the last. Without one, the block is still open.
    Disabled(Option<RunId>),
    /// The code does not fit the trace. The cursor stands where that showed.
    Failed(GapReason),
}

#[derive(Clone, Debug)]
pub(super) struct Transition {
    pub step: StepId,
    pub next: Cursor,
    pub stack: StackEffect,
    pub outcome: Outcome,
    /// The time for which the code that was walked stays the same.
    pub validity: Validity,
}

/// Makes one step. The block at the cursor must be the one that is there at `time_ns`.
pub(super) fn walk(
    graph: &mut Graph<'_>,
    runs: &mut Vec<RunId>,
    from: Cursor,
    input: Input,
    time_ns: u64,
    boundaries: Boundaries<'_>,
) -> Transition {
    runs.clear();
    let validity = graph.place(from.state).validity;
    let (cursor, stack) = (Cursor::at(from.state), StackEffect::None);
    let mut walker = Walker { graph, runs, boundaries, time_ns, cursor, input, stack, validity };
    let outcome = loop {
        if let Some(outcome) = walker.next_branch() {
            break outcome;
        }
        walker.graph.spend(4);
        let reason = match walker.graph.allowance {
            0 => GapReason::TooMuchWork,
            _ if walker.runs.len() > LONGEST_SILENT_WALK => GapReason::EndlessLoop,
            _ => continue,
        };
        walker.runs.clear();
        (walker.cursor, walker.stack) = (cursor, stack);
        break Outcome::Failed(reason);
    };
    let Walker { cursor: next, input: rest, stack, validity, .. } = walker;
    let has_moved = !runs.is_empty() || next != from;
    let outcome = match outcome {
        Outcome::NeedsTip if has_moved => Outcome::Again(rest),
        outcome => outcome,
    };

    let arrival =
        graph.returned(from.returned).map(|cause| Arrival { cause, to: graph.target(from.state) });
    let tick = (input == Input::Tick).then(|| graph.target(from.state));
    let step = graph.steps.add_step(Step { arrival, runs, tick });
    Transition { step, next, stack, outcome, validity }
}

/// The address after a branch of the block at `entry`, and its target if it is direct.
fn successors(entry: Entry, branch: Branch) -> (u64, u64) {
    let after = entry.address.wrapping_add(branch.end_offset.into());
    let direct = match entry.bitness {
        Some(16 | 32) if !is_stand_in(after) => {
            (after as u32).wrapping_add_signed(branch.displacement).into()
        }
        _ => after.wrapping_add_signed(branch.displacement.into()),
    };
    (after, direct)
}

struct Walker<'a, 'r> {
    graph: &'a mut Graph<'r>,
    runs: &'a mut Vec<RunId>,
    boundaries: Boundaries<'a>,
    time_ns: u64,
    cursor: Cursor,
    input: Input,
    stack: StackEffect,
    validity: Validity,
}

impl Walker<'_, '_> {
    /// Goes to the next branch and past it. Returns the outcome if the step ends there.
    fn next_branch(&mut self) -> Option<Outcome> {
        use ExitKind::{Call, Conditional, Jump, Return};

        let state = *self.graph.state(self.cursor.state);
        let place = self.graph.place(self.cursor.state);
        let (entry, first_state) = (place.entry, place.first_state);
        let block = place.block.as_deref();
        let branch = block.and_then(|block| block.branches().get(state.branch as usize).copied());
        let end = branch.map_or(block.map_or(0, |block| block.instruction_count()), |b| b.index);

        let stop = match (self.input, block) {
            (Input::Tick, _) => return Some(Outcome::Done),
            (Input::Reach(address), None) => (address == entry.address).then_some(0),
            (Input::Reach(address), Some(block)) => {
                block.index_at(address.wrapping_sub(entry.address), state.position, end)
            }
            (Input::PtWrite, Some(block)) => block
                .next_landmark(Landmark::PtWrite, state.position)
                .filter(|&index| index < end)
                .map(|at| at + 1),
            // A write to CR3 can turn tracing off, and so can running off the end of a filter.
            (Input::Disable(None) | Input::Paging, Some(block)) => block
                .next_landmark(Landmark::Cr3Write, state.position)
                .filter(|&index| index < end)
                .map(|at| at + 1),
            (Input::Disable(Some(address)), Some(block))
                if self.is_filtered_out(entry, address) =>
            {
                block.index_at(address.wrapping_sub(entry.address), state.position, end)
            }
            _ => None,
        };
        if let Some(position) = stop {
            self.seek(position);
            let is_disabled = matches!(self.input, Input::Disable(_));
            return Some(if is_disabled { Outcome::Disabled(None) } else { Outcome::Done });
        }
        let Some(branch) = branch else {
            self.seek(end);
            let reason = self.graph.why_unreadable(self.cursor.state, self.time_ns);
            return Some(Outcome::Failed(reason));
        };

        if self.input == Input::Paging {
            return Some(Outcome::Done);
        }

        let (after, direct) = successors(entry, branch);
        // Every cycle has a branch that does not go forwards.
        if matches!(branch.kind, Jump | Call)
            && direct <= entry.address
            && self.never_leaves(entry, direct)
        {
            self.seek(branch.index);
            return Some(Outcome::Failed(GapReason::EndlessLoop));
        }
        let fall_through = StateId(first_state.0 + state.branch + 1);
        // A call to the next instruction only reads the instruction pointer, and is not pushed.
        if branch.kind == ExitKind::IndirectCall && !matches!(self.input, Input::Tnt(_))
            || branch.kind == Call && direct != after
        {
            let return_site = self.graph.enter(Entry { address: after, ..entry }, self.time_ns);
            self.stack = StackEffect::Push(return_site);
        }

        // A conditional branch that leaves a filter names no target, and by erratum SKL014 a jump or
        // call may not either.
        let disables = match (branch.kind, self.input) {
            (Jump | Call | Conditional, Input::Disable(Some(address))) => address == direct,
            (Jump | Call, Input::Disable(None)) => self.is_filtered_out(entry, direct),
            (Conditional, Input::Disable(None)) => {
                self.is_filtered_out(entry, direct) || !self.is_filtered_out(entry, after)
            }
            _ => false,
        };
        match (branch.kind, self.input) {
            _ if disables => {
                self.take(Some((direct, entry.bitness)));
                Some(self.disabled())
            }
            (Jump | Call, _) => {
                let ends_step = self.take(Some((direct, entry.bitness)));
                (ends_step && !self.passes_through()).then_some(Outcome::Again(self.input))
            }
            (Conditional, Input::Tnt(bits)) => {
                let (is_taken, rest) = bits.split_oldest();
                self.input = Input::Tnt(rest);
                if !is_taken {
                    self.cursor.state = fall_through;
                }
                let ends_step = is_taken && self.take(Some((direct, entry.bitness)));
                (ends_step || rest == Bits::EMPTY).then(|| Self::rest(rest))
            }
            (Conditional, Input::Disable(address))
                if address.is_none_or(|address| address == after) =>
            {
                self.cursor.state = fall_through;
                Some(Outcome::Disabled(None))
            }
            (Return, Input::Tnt(bits)) => match bits.split_oldest() {
                (true, rest) => {
                    self.take_return(StateId::NONE);
                    self.stack = StackEffect::PopAndGo;
                    Some(Self::rest(rest))
                }
                (false, _) => Some(self.mismatch(branch.index)),
            },
            (Conditional, _)
            | (_, Input::Reach(_) | Input::PtWrite | Input::Paging | Input::Tick) => {
                Some(self.mismatch(branch.index))
            }
            (_, Input::Tnt(_)) => Some(Outcome::NeedsTip),
            (Return, Input::Tip { address, bitness }) => {
                let bitness = bitness.or(entry.bitness);
                let next = self.graph.enter(Entry { address, bitness, ..entry }, self.time_ns);
                self.take_return(next);
                self.stack = StackEffect::Pop;
                Some(Outcome::Done)
            }
            (_, Input::Tip { address, bitness }) => {
                self.take(Some((address, bitness.or(entry.bitness))));
                Some(Outcome::Done)
            }
            (Return, Input::Disable(_)) => {
                self.take(None);
                self.stack = StackEffect::Pop;
                Some(self.disabled())
            }
            (_, Input::Disable(address)) => {
                self.take(address.map(|address| (address, entry.bitness)));
                Some(self.disabled())
            }
        }
    }

    fn is_filtered_out(&self, from: Entry, address: u64) -> bool {
        let recording = self.graph.recording;
        !recording.config().filters.is_empty()
            && match recording.space(from.space).code_at(address, self.time_ns).0 {
                Ok(code) => recording.config().is_filtered_out(code.at),
                Err(_) => recording.config().filters.iter().any(|filter| !filter.stops),
            }
    }

    /// Whether direct jumps and calls lead from `address` round a short cycle, in which the input
    /// would never be used. Walking it would make up runs.
    fn never_leaves(&mut self, entry: Entry, address: u64) -> bool {
        const LONGEST_CYCLE: usize = 64;
        let wanted = match self.input {
            Input::Tnt(_) | Input::Tip { .. } => None,
            Input::Reach(wanted) => Some(wanted),
            _ => return false,
        };
        let (mut next, mut validity) = (Entry { address, ..entry }, self.validity);
        for _ in 0..LONGEST_CYCLE {
            let state = self.graph.enter(next, self.time_ns);
            let place = self.graph.place(state);
            validity = validity.intersect(place.validity);
            let Some(&[branch]) = place.block.as_deref().map(Block::branches) else { break };
            let (after, direct) = successors(next, branch);
            if !matches!(branch.kind, ExitKind::Jump | ExitKind::Call)
                || wanted.is_some_and(|wanted| (next.address..after).contains(&wanted))
            {
                break;
            }
            if direct == address {
                self.validity = validity;
                return true;
            }
            next.address = direct;
        }
        false
    }

    /// Whether the latest run has led to a stub, whose jump uses the input and may join the step.
    fn passes_through(&mut self) -> bool {
        let (Input::Tip { address, bitness: None }, state) = (self.input, self.cursor.state) else {
            return false;
        };
        let place = self.graph.place(state);
        // An `endbr64` may come first.
        let Some([Branch { kind: ExitKind::IndirectJump, index: 0 | 1, .. }]) =
            place.block.as_deref().map(Block::branches)
        else {
            return false;
        };
        let target = Some((address, place.entry.bitness));
        let stub = self.graph.take(state, target, self.time_ns, self.boundaries).run;
        let steps = &self.graph.steps;
        self.boundaries.passes_through(steps.run(self.runs[self.runs.len() - 1]), steps.run(stub))
    }

    fn rest(bits: Bits) -> Outcome {
        if bits == Bits::EMPTY { Outcome::Done } else { Outcome::Again(Input::Tnt(bits)) }
    }

    fn disabled(&self) -> Outcome {
        Outcome::Disabled(self.runs.last().copied())
    }

    fn mismatch(&mut self, position: u32) -> Outcome {
        self.seek(position);
        Outcome::Failed(GapReason::Mismatch)
    }

    fn seek(&mut self, position: u32) {
        self.cursor.state = self.graph.seek(self.cursor.state, position);
    }

    /// Ends the run at the next branch. Returns whether that ends the step.
    fn take(&mut self, target: Option<(u64, Option<u8>)>) -> bool {
        let link = self.graph.take(self.cursor.state, target, self.time_ns, self.boundaries);
        self.runs.push(link.run);
        self.cursor.state = link.next;
        if link.next != StateId::NONE {
            self.validity = self.validity.intersect(self.graph.place(link.next).validity);
        }
        link.ends_step
    }

    fn take_return(&mut self, next: StateId) {
        self.take(None);
        let run = self.runs[self.runs.len() - 1];
        self.cursor = Cursor { state: next, returned: self.graph.return_id(run) };
    }
}
