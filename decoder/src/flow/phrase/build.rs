//! Turns a path of keys into a phrase.

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::{Cut, Phrase, Phrasing};
use crate::flow::ExitKind;
use crate::flow::cache::{Key, Move, Table};
use crate::flow::graph::{Boundaries, StateId};
use crate::flow::step::{StepId, Steps};
use crate::flow::tokens::Token;

/// What a step looks like to a call stack.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    Plain,
    Call,
    Return,
    /// It ends in anything else that the consumer has to see.
    Other,
}

/// Joins steps as far as the consumer allows.
pub(super) struct Joiner {
    phrasing: Phrasing,
    /// By step id.
    shapes: Vec<Option<Shape>>,
    joined: FxHashMap<Box<[StepId]>, StepId>,
}

impl Joiner {
    pub fn new(phrasing: Phrasing) -> Self {
        Self { phrasing, shapes: Vec::new(), joined: FxHashMap::default() }
    }

    fn shape(&mut self, id: StepId, steps: &Steps, boundaries: Boundaries<'_>) -> Shape {
        use ExitKind::{Call, Conditional, IndirectCall, IndirectJump, Jump, Return};
        if self.phrasing == Phrasing::Any {
            return Shape::Plain;
        }
        self.shapes.resize(steps.step_count(), None);
        *self.shapes[id.0 as usize].get_or_insert_with(|| {
            let runs = steps.step(id).runs;
            let mut runs = runs.iter().rev().map(|&run| steps.run(run));
            let Some(run) = runs.next() else { return Shape::Plain };
            match run.kind {
                Call | IndirectCall => Shape::Call,
                IndirectJump if runs.next().is_some_and(|run| run.kind == Call) => Shape::Call,
                Return => Shape::Return,
                Conditional | Jump | IndirectJump if !boundaries.ends_step(run) => Shape::Plain,
                _ => Shape::Other,
            }
        })
    }

    fn join(&mut self, parts: &[StepId], steps: &mut Steps) -> StepId {
        match (parts, self.joined.get(parts)) {
            (&[id], _) | (_, Some(&id)) => id,
            _ => *self.joined.entry(parts.into()).or_insert(steps.add_phrase(parts)),
        }
    }
}

/// The whole effect of the first keys of a path.
#[derive(Clone)]
struct Prefix {
    whole: Move,
    pushed: ArrayVec<StateId, { Cut::MOST_PUSHES }>,
    /// How many of the phrase's tokens must be as expected, and which of its returns.
    needed: (usize, usize),
    /// How many of the builder's parts it makes, and how many of those end a joined step.
    parts: usize,
    open_calls: usize,
    ends: ArrayVec<u8, { Cut::MOST_STEPS }>,
}

pub(super) struct Builder<'a> {
    joiner: &'a mut Joiner,
    steps: &'a mut Steps,
    boundaries: Boundaries<'a>,
    phrase: Phrase,
    parts: Vec<StepId>,
    /// By length, from 1.
    prefixes: Vec<Prefix>,
}

impl<'a> Builder<'a> {
    pub fn new(joiner: &'a mut Joiner, steps: &'a mut Steps, boundaries: Boundaries<'a>) -> Self {
        let (parts, prefixes) = (Vec::new(), Vec::new());
        Self { joiner, steps, boundaries, phrase: Phrase::NEVER, parts, prefixes }
    }

    /// Makes the moves of `path` for as long as they follow each other and fit into a phrase.
    /// Returns how many do.
    pub fn follow(&mut self, path: &[Key], table: &Table) -> usize {
        let whole = Phrase::NEVER.cuts[0].whole;
        let (pushed, ends) = Default::default();
        let mut prefix = Prefix { whole, pushed, needed: (0, 0), parts: 0, open_calls: 0, ends };
        let mut framing = Framing::default();
        for &key in path {
            let Some(slot) = table.get(key).filter(|_| key.token() != Token::TICK) else { break };
            if !self.prefixes.is_empty() && !self.expect(key, &mut prefix) {
                break;
            }
            let Move { advance, pops, pushes, steps, .. } = prefix.whole;
            let mut whole =
                Move { advance: advance + slot.single.advance, pops, pushes, steps, ..slot.single };
            if slot.single.pops > 0 {
                match prefix.pushed.pop() {
                    Some(state) => {
                        (whole.next, whole.state_mask) = (whole.next_key(Token::END, state), 0);
                    }
                    None => whole.pops += 1,
                }
            }
            if slot.single.steps > 0 {
                self.parts.push(slot.step);
                framing.add(self.joiner.shape(slot.step, self.steps, self.boundaries));
            }
            let Some(ends) = framing.ends() else { break };
            if usize::from(whole.pops) > Phrase::RETURNS
                || slot.single.pushes > 0 && prefix.pushed.try_push(slot.push).is_err()
            {
                break;
            }
            (whole.pushes, whole.steps) = (prefix.pushed.len() as u8, ends.len() as u8);
            (prefix.whole, prefix.parts, prefix.ends) = (whole, self.parts.len(), ends);
            prefix.open_calls = framing.calls.len();
            self.prefixes.push(prefix.clone());
        }
        self.prefixes.len()
    }

    /// The length, of at least `shortest`, that leaves the fewest calls open. A call that is cut
    /// off from its return costs the consumer two more steps.
    pub fn shallowest(&self, shortest: usize) -> usize {
        let prefixes = self.prefixes.iter().enumerate().skip(shortest).rev();
        prefixes.min_by_key(|(_, prefix)| prefix.open_calls).map_or(0, |(index, _)| index + 1)
    }

    /// Notes what it takes for `key` to follow `prefix`. Returns whether it can.
    fn expect(&mut self, key: Key, prefix: &mut Prefix) -> bool {
        let (whole, state) = (prefix.whole, key.cursor().state);
        if whole.next_key(key.token(), state) != key || usize::from(whole.advance) >= Phrase::TOKENS
        {
            return false;
        }
        if whole.token_mask != 0 {
            prefix.needed.0 = whole.advance.into();
            self.phrase.tokens[prefix.needed.0 - 1] = key.token();
        }
        if whole.state_mask != 0 {
            let index = Phrase::RETURNS - usize::from(whole.pops);
            prefix.needed.1 |= 1 << index;
            self.phrase.returns[index] = state;
        }
        true
    }

    /// The phrase with cuts after these numbers of keys, which must rise.
    pub fn finish(mut self, lengths: &[u8]) -> Phrase {
        for (cut, &length) in self.phrase.cuts.iter_mut().zip(lengths) {
            let prefix = &self.prefixes[usize::from(length) - 1];
            let mut start = 0;
            let steps = prefix.ends.iter().map(|&end| {
                let parts = &self.parts[std::mem::replace(&mut start, end.into())..end.into()];
                self.joiner.join(parts, self.steps).0
            });
            let ids = steps.chain(prefix.pushed.iter().map(|state| state.0));
            cut.ids.iter_mut().zip(ids).for_each(|(place, id)| *place = id);
            cut.whole = prefix.whole;

            let (tokens, returns) = prefix.needed;
            self.phrase.by_tokens[tokens..].iter_mut().for_each(|cuts| *cuts += 1);
            for (equal, cuts) in self.phrase.by_returns.iter_mut().enumerate() {
                *cuts += u8::from(equal & returns == returns);
            }
        }
        self.phrase
    }
}

/// Finds where a growing list of steps has to be split under [`Phrasing::Framed`].
#[derive(Default)]
struct Framing {
    count: u8,
    last: Option<Shape>,
    /// The numbers of steps after which to split.
    splits: Vec<u8>,
    /// For each open call, how many of `splits` came before it.
    calls: Vec<usize>,
}

impl Framing {
    fn add(&mut self, shape: Shape) {
        // It is the step after a return that reports its arrival.
        if self.last.replace(shape) == Some(Shape::Return)
            && let Some(before) = self.calls.pop()
        {
            self.splits.truncate(before);
        }
        self.count += 1;
        if shape == Shape::Call {
            self.calls.push(self.splits.len());
        }
        if shape != Shape::Plain {
            self.splits.push(self.count);
        }
    }

    /// Where each joined step ends, unless they are too many.
    fn ends(&self) -> Option<ArrayVec<u8, { Cut::MOST_STEPS }>> {
        let mut ends = ArrayVec::try_from(&self.splits[..]).ok()?;
        if self.count > ends.last().copied().unwrap_or(0) {
            ends.try_push(self.count).ok()?;
        }
        Some(ends)
    }
}
