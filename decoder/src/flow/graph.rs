//! The part of the program that one worker has seen: its blocks, the states within them and the
//! ways between them. Everything is made on first use and has a small dense id.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::block::{Block, BlockReader, ExitKind};
use super::driver::Consumer;
use super::piece::GapReason;
use super::step::{Arrival, Cause, Run, RunId, Step, StepId, Steps, Target};
use super::tokens::Targets;
use crate::code::{Relocation, Relocations};
use crate::{CodeAddress, Recording, SpaceId, Validity};

/// A position in a block that is loaded at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub(super) struct StateId(pub u32);

impl StateId {
    /// What an empty return stack holds.
    pub const NONE: Self = Self(0);
}

/// Names a return instruction. Zero is none.
pub(super) type ReturnId = u32;

/// A run-time address, with all else that decides which instructions are there but the time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Entry {
    pub address: u64,
    pub space: SpaceId,
    pub bitness: Option<u8>,
}

/// The space of a thread, as the graph knows it.
#[derive(Clone, Copy)]
pub(super) struct View<'r> {
    pub own: SpaceId,
    /// Set if it shares its code with others.
    relocation: Option<&'r Relocation>,
}

impl View<'_> {
    /// Of a space that shares nothing.
    pub fn plain(own: SpaceId) -> Self {
        Self { own, relocation: None }
    }

    /// The space of its entries.
    pub fn space(self) -> SpaceId {
        self.relocation.map_or(self.own, |_| SpaceId::SHARED)
    }

    /// The address in that space for one in the trace.
    pub fn translate(self, address: u64) -> u64 {
        self.relocation.map_or(address, |relocation| relocation.stand_in(address))
    }

    pub fn translate_back(self, address: u64) -> u64 {
        self.relocation.map_or(address, |relocation| relocation.actual(address))
    }
}

/// One version of the block at an entry.
pub(super) struct Place {
    pub entry: Entry,
    /// `None` where the code is missing.
    pub block: Option<Arc<Block>>,
    pub validity: Validity,
    /// The state at the entry. The one just past side exit `k` has this id plus `k + 1`.
    pub first_state: StateId,
    /// The first state of another version at this entry.
    other_version: StateId,
}

#[derive(Clone, Copy)]
pub(super) struct State {
    place: u32,
    /// How many instructions of the block have run.
    pub position: u32,
    /// The index of the next branch.
    pub branch: u32,
    /// What taking that branch gave last time, to spare the hashing.
    taken: Option<Link>,
}

/// A way out of a block.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub run: RunId,
    pub next: StateId,
    pub ends_step: bool,
}

/// Says where steps must end.
pub(super) type Boundaries<'a> = &'a mut dyn Consumer;

pub(super) struct Graph<'r> {
    pub recording: &'r Recording,
    pub steps: Steps,
    pub targets: Targets,
    /// How many instructions all blocks have.
    pub instructions: u64,
    /// How much more disassembling and walking the current batch may take. Without a bound, a few
    /// bytes of trace that lead into huge blocks could take hours.
    pub allowance: u64,
    relocations: Option<&'r Relocations>,
    reader: BlockReader,
    places: Vec<Place>,
    states: Vec<State>,
    entries: FxHashMap<Entry, StateId>,
    /// States that are not just past a branch, by first state and position.
    inner_states: FxHashMap<(StateId, u32), StateId>,
    /// By the state before the branch and the state after it.
    links: FxHashMap<(StateId, StateId), Link>,
    interruptions: FxHashMap<StateId, StepId>,
    arrivals: FxHashMap<(Cause, StateId), StepId>,
    returns: Vec<CodeAddress>,
    return_ids: FxHashMap<CodeAddress, ReturnId>,
}

impl<'r> Graph<'r> {
    pub fn new(recording: &'r Recording, relocations: Option<&'r Relocations>) -> Self {
        Self {
            recording,
            relocations,
            steps: Steps::new(),
            targets: Targets::new(),
            instructions: 0,
            allowance: u64::MAX,
            reader: BlockReader::default(),
            places: Vec::new(),
            states: vec![State { place: u32::MAX, position: 0, branch: 0, taken: None }],
            entries: FxHashMap::default(),
            inner_states: FxHashMap::default(),
            links: FxHashMap::default(),
            interruptions: FxHashMap::default(),
            arrivals: FxHashMap::default(),
            returns: Vec::new(),
            return_ids: FxHashMap::default(),
        }
    }

    /// How the addresses in the trace of this space become those of entries.
    pub fn view_of(&self, space: SpaceId) -> View<'r> {
        View { relocation: self.relocations.and_then(|all| all.get(&space)), ..View::plain(space) }
    }

    pub fn spend(&mut self, work: u64) {
        self.allowance = self.allowance.saturating_sub(work);
    }

    pub fn state_count(&self) -> usize {
        self.states.len()
    }

    pub fn state(&self, id: StateId) -> &State {
        &self.states[id.0 as usize]
    }

    pub fn place(&self, id: StateId) -> &Place {
        &self.places[self.state(id).place as usize]
    }

    /// The state at the entry of the block that is there at this time.
    pub fn enter(&mut self, entry: Entry, time_ns: u64) -> StateId {
        let newest = self.entries.get(&entry).copied().unwrap_or(StateId::NONE);
        let mut version = newest;
        while version != StateId::NONE {
            let place = self.place(version);
            if place.validity.contains(time_ns) {
                return version;
            }
            version = place.other_version;
        }

        let space = self.recording.space(entry.space);
        let is_read = self.allowance > 0;
        let (block, validity) = match is_read {
            false => (None, Validity::ALWAYS),
            true => self.reader.read(&space, entry.address, entry.bitness, time_ns),
        };
        let first_state = StateId(self.states.len() as u32);
        let start = State { place: self.places.len() as u32, position: 0, branch: 0, taken: None };
        self.states.push(start);
        if let Some(block) = &block {
            self.instructions += u64::from(block.instruction_count());
            self.spend(u64::from(block.instruction_count()) + 16 * block.branches().len() as u64);
            let side_exits = block.branches()[..block.side_exits() as usize].iter().zip(1..);
            self.states.extend(side_exits.map(|(exit, branch)| State {
                position: exit.index + 1,
                branch,
                ..start
            }));
        }
        let block = block.map(Arc::new);
        self.places.push(Place { entry, block, validity, first_state, other_version: newest });
        if is_read {
            self.entries.insert(entry, first_state);
        }
        first_state
    }

    /// Enters a fresh block at the instruction where `state` stands.
    pub fn reenter(&mut self, state: StateId, time_ns: u64) -> StateId {
        self.enter(Entry { address: self.address(state), ..self.place(state).entry }, time_ns)
    }

    /// The same at that run-time address in another space.
    pub fn carry_over(
        &mut self,
        state: StateId,
        [from, to]: [View<'_>; 2],
        time_ns: u64,
    ) -> StateId {
        let address = to.translate(from.translate_back(self.address(state)));
        self.enter(Entry { address, space: to.space(), ..self.place(state).entry }, time_ns)
    }

    /// The state after `position` instructions of the block that `state` lies in.
    pub fn seek(&mut self, state: StateId, position: u32) -> StateId {
        let place = self.place(state);
        let branch = place.block.as_ref().map_or(0, |block| block.conditionals_in(position));
        let (first, past_branch) = (place.first_state, StateId(place.first_state.0 + branch));
        let near = *self.state(past_branch);
        if near.position == position {
            return past_branch;
        }
        *self.inner_states.entry((first, position)).or_insert_with(|| {
            self.states.push(State { position, taken: None, ..near });
            StateId(self.states.len() as u32 - 1)
        })
    }

    /// The run-time address of the instruction that runs next.
    pub fn address(&self, state: StateId) -> u64 {
        let place = self.place(state);
        let position = self.state(state).position;
        let offset = place.block.as_ref().map_or(0, |block| block.offset_of(position));
        place.entry.address.wrapping_add(offset.into())
    }

    /// The instruction that runs next.
    pub fn target(&self, state: StateId) -> Target {
        let (place, position) = (self.place(state), self.state(state).position);
        let code = place.block.as_ref().and_then(|block| match position {
            0 => Some(block.start()),
            _ => (position < block.instruction_count()).then(|| block.instruction(position).at),
        });
        Target { address: self.address(state), code }
    }

    /// Why no instruction can be read where `state` stands.
    pub fn why_unreadable(&self, state: StateId, time_ns: u64) -> GapReason {
        let space = self.recording.space(self.place(state).entry.space);
        match space.code_at(self.address(state), time_ns).0 {
            Ok(_) if self.allowance == 0 => GapReason::TooMuchWork,
            Ok(_) => GapReason::BadInstruction,
            Err(missing) => GapReason::MissingCode(missing.to_string()),
        }
    }

    /// Takes the next branch of `state`. It leads to `address`, where the run should say so.
    pub fn take(
        &mut self,
        state: StateId,
        target: Option<(u64, Option<u8>)>,
        time_ns: u64,
        boundaries: Boundaries<'_>,
    ) -> Link {
        let place = self.place(state);
        if let Some(link) = self.state(state).taken {
            let is_same = match target {
                None => link.next == StateId::NONE,
                Some(_) if link.next == StateId::NONE => false,
                Some(target) => {
                    let next = self.place(link.next);
                    (next.entry.address, next.entry.bitness) == target
                        && next.validity.contains(time_ns)
                }
            };
            if is_same {
                return link;
            }
        }
        let space = place.entry.space;
        let before = StateId(place.first_state.0 + self.state(state).branch);
        let next = target.map_or(StateId::NONE, |(address, bitness)| {
            self.enter(Entry { address, space, bitness }, time_ns)
        });
        let link = self.link(before, next, boundaries);
        self.states[state.0 as usize].taken = Some(link);
        link
    }

    fn link(&mut self, before: StateId, next: StateId, boundaries: Boundaries<'_>) -> Link {
        // Most branches have one target, and never get as far as the map.
        match self.state(before).taken {
            Some(link) if link.next == next => return link,
            Some(other) => {
                self.links.insert((before, other.next), other);
                if let Some(&link) = self.links.get(&(before, next)) {
                    return link;
                }
            }
            None => {}
        }
        let branch = self.state(before).branch as usize;
        let branch = self.block(before).branches()[branch];
        let target = (next != StateId::NONE).then(|| self.target(next));
        let run = self.run(before, branch.index + 1, branch.kind, target);
        let is_jump = matches!(branch.kind, ExitKind::Conditional | ExitKind::Jump);
        let ends_step = !is_jump || boundaries.ends_step(&run);
        let link = Link { run: self.steps.add_run(run), next, ends_step };
        self.states[before.0 as usize].taken = Some(link);
        link
    }

    /// The block of a state that has run, or is about to run, an instruction.
    pub fn block(&self, state: StateId) -> &Arc<Block> {
        self.place(state).block.as_ref().expect("a state with an instruction has a block")
    }

    /// A run of the block that `state` lies in.
    pub fn run(
        &self,
        state: StateId,
        instructions: u32,
        kind: ExitKind,
        target: Option<Target>,
    ) -> Run {
        let entry = self.place(state).entry.address;
        Run { block: self.block(state).clone(), entry, instructions, kind, target }
    }

    /// The step that cuts the open block short where `state` stands.
    pub fn interrupt(&mut self, state: StateId) -> StepId {
        let position = self.state(state).position;
        if position == 0 {
            return StepId::EMPTY;
        }
        if let Some(&step) = self.interruptions.get(&state) {
            return step;
        }
        let run = self.run(state, position, ExitKind::Interrupted, None);
        let runs = &[self.steps.add_run(run)];
        let step = self.steps.add_step(Step { arrival: None, runs, tick: None });
        self.interruptions.insert(state, step);
        step
    }

    /// The cause of going on elsewhere after an interruption at `state`.
    pub fn diversion(&self, state: StateId) -> Cause {
        let last = self.state(state).position.checked_sub(1);
        let from = last.map(|last| (self.block(state).instruction(last).at, ExitKind::Interrupted));
        Cause::Resume { from, expected: self.target(state) }
    }

    /// The step that does nothing but arrive at `state`.
    pub fn arrive(&mut self, cause: Cause, state: StateId) -> StepId {
        if let Some(&step) = self.arrivals.get(&(cause, state)) {
            return step;
        }
        let arrival = Some(Arrival { cause, to: self.target(state) });
        let step = self.steps.add_step(Step { arrival, runs: &[], tick: None });
        self.arrivals.insert((cause, state), step);
        step
    }

    /// The id of the return instruction that ended `run`.
    pub fn return_id(&mut self, run: RunId) -> ReturnId {
        let at = self.steps.run(run).last().at;
        *self.return_ids.entry(at).or_insert_with(|| {
            self.returns.push(at);
            self.returns.len() as ReturnId
        })
    }

    /// The cause of arriving through this return, if it is one.
    pub fn returned(&self, id: ReturnId) -> Option<Cause> {
        id.checked_sub(1).map(|index| Cause::Return { from: self.returns[index as usize] })
    }
}
