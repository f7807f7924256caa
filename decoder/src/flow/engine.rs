//! The walker with its memory: each transition is walked once.

use rustc_hash::FxHashMap;

use super::cache::{Key, Slot, Table};
use super::graph::{Boundaries, Graph, StateId};
use super::phrase::{Phrasing, Trainer};
use super::step::RunId;
use super::tokens::Token;
use super::walker::{Cursor, Input, Transition, walk};
use crate::code::Relocations;
use crate::{Recording, Validity};

pub(super) struct Engine<'r> {
    pub graph: Graph<'r>,
    /// The transitions that the hot loop can replay.
    pub table: Table,
    /// Set if the consumer takes phrases.
    pub trainer: Option<Trainer>,
    /// The others: those on rare inputs, with rare outcomes, or through code that changes.
    rare: FxHashMap<(Cursor, Input), Transition>,
    runs: Vec<RunId>,
    /// How many more steps the batch's slices may make than their sizes allow.
    pub spare_steps: usize,
    size_before_batch: usize,
    /// It has run out of its allowance, and remembers the failures that followed.
    is_spoilt: bool,
}

impl<'r> Engine<'r> {
    /// Short of this many transitions or states an engine is replaced, which bounds memory. A C++
    /// compiler needs about half as many.
    const LIMIT: usize = 1 << 20;

    pub fn new(
        recording: &'r Recording,
        relocations: Option<&'r Relocations>,
        phrasing: Phrasing,
    ) -> Self {
        let (graph, table) = (Graph::new(recording, relocations), Table::new());
        Self {
            graph,
            table,
            trainer: Trainer::new(phrasing),
            rare: FxHashMap::default(),
            runs: Vec::new(),
            spare_steps: 0,
            size_before_batch: 0,
            is_spoilt: false,
        }
    }

    /// Bounds the work on a batch of this much trace.
    pub fn begin_batch(&mut self, bytes: u64) {
        self.graph.allowance = (1 << 27) + 64 * bytes;
        self.spare_steps = 1 << 24;
        self.size_before_batch = self.size();
    }

    pub fn end_batch(&mut self) {
        self.is_spoilt |= std::mem::replace(&mut self.graph.allowance, u64::MAX) == 0;
    }

    fn size(&self) -> usize {
        let transitions = self.graph.steps.step_count().max(self.table.used() + self.rare.len());
        transitions.max(self.graph.state_count())
    }

    /// Whether another batch like the latest would take it past its limit.
    pub fn is_full(&self) -> bool {
        2 * self.size() - self.size_before_batch > Self::LIMIT
            || self.graph.instructions > 64 * Self::LIMIT as u64
            || self.graph.targets.is_full()
            || self.is_spoilt
    }

    /// Whether the table can be used. It takes a pathological batch to outgrow it.
    pub fn has_keys(&self) -> bool {
        self.graph.state_count() < Key::MOST_STATES
    }

    /// Whether the table can have moves from this state. It has none through code that changes.
    pub fn may_know(&self, state: StateId) -> bool {
        self.has_keys()
            && state != StateId::NONE
            && self.graph.place(state).validity == Validity::ALWAYS
    }

    /// The transition on `input`. If that came as a `token`, which the table does not have, the
    /// table learns it where it can.
    pub fn transition(
        &mut self,
        cursor: Cursor,
        input: Input,
        token: Option<Token>,
        time_ns: u64,
        boundaries: Boundaries<'_>,
    ) -> Transition {
        if let Some(known) = self.rare.get(&(cursor, input))
            && known.validity.contains(time_ns)
        {
            return known.clone();
        }
        let transition = walk(&mut self.graph, &mut self.runs, cursor, input, time_ns, boundaries);
        let token = token.filter(|_| transition.validity == Validity::ALWAYS && self.has_keys());
        match token.and_then(|token| Slot::new(Key::new(cursor, token), &transition)) {
            Some(slot) => self.table.insert(slot),
            None => _ = self.rare.insert((cursor, input), transition.clone()),
        }
        transition
    }
}
