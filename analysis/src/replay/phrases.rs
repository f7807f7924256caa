//! Takes a phrase as one step, and works out only at the end what happened inside it.
//!
//! The calls that begin and end within a phrase cost the same each time. They also count the same
//! each time, unless one of their functions is on the stack already.

use ptprof_decoder::{StepId, Steps};

use super::Observer;
use super::meaning::{Known, Meaning, after, before};
use crate::Cost;
use crate::frames::{After, Before, Effect, Frame, FrameObserver, FunctionKey, Live, Machine};

/// Part of the list of the functions that a phrase calls, padded with repeats.
struct Callees {
    functions: [FunctionKey; 4],
    /// The number of the next part, or zero.
    more: u32,
}

#[derive(Default)]
pub(super) struct Phrases {
    /// Those that are taken as one step.
    ids: Vec<StepId>,
    /// Numbered from 1.
    callees: Vec<Callees>,
}

impl Phrases {
    pub fn learn<M>(&mut self, id: StepId, parts: &[StepId], known: &[Known<M>]) -> Meaning {
        let parts: Vec<_> = parts.iter().map(|part| known[part.0 as usize].meaning).collect();
        let mut whole = parts[parts.len() - 1].effect;
        let sum = |index: usize| {
            parts.iter().try_fold(0_u32, |sum, part| sum.checked_add(part.counts[index]))
        };
        // The other counts are no larger than the first.
        let Some(mut functions) = inner_callees(&parts).filter(|_| sum(0).is_some()) else {
            whole.before = Before::Parts;
            return Meaning { counts: [0; 4], effect: whole };
        };
        self.ids.push(id);
        (whole.before, whole.returns_to) = (parts[0].effect.before, parts[0].effect.returns_to);
        functions.sort_unstable_by_key(|function| function.0);
        functions.dedup();
        for chunk in functions.chunks(4) {
            let functions = std::array::from_fn(|index| chunk[index % chunk.len()]);
            self.callees.push(Callees { functions, more: whole.callees });
            whole.callees = self.callees.len() as u32;
        }
        Meaning { counts: std::array::from_fn(|index| sum(index).unwrap_or(0)), effect: whole }
    }

    /// Whether a function of the list that [`Effect::callees`] names is on the stack.
    #[inline(always)]
    pub fn would_recurse(&self, mut number: u32, live: &mut Live<'_, '_, '_>) -> bool {
        while number != 0 {
            let callees = &self.callees[number as usize - 1];
            if live.has_any(&callees.functions) {
                return true;
            }
            number = callees.more;
        }
        false
    }

    /// Tells the observer of the steps and calls inside all the phrases that it has counted.
    pub fn spell_out<O: Observer>(
        self,
        steps: &Steps,
        known: &mut [Known<O::Memo>],
        machine: &mut Machine<'_, '_>,
        observer: &mut O,
    ) {
        for is_nested in [false, true] {
            machine.take_up_stage(is_nested);
            let mut live = Live::new(machine);
            for &id in &self.ids {
                let times = O::repeats(&known[id.0 as usize].memo, is_nested);
                let parts = if times == 0 { &[] } else { steps.parts(id) };
                let (mut clock, mut repeater) =
                    (Cost::default(), Repeater { observer: &mut *observer, times });
                for (index, &part) in parts.iter().enumerate() {
                    let Known { meaning, memo } = &mut known[part.0 as usize];
                    if index > 0 && meaning.effect.before != Before::Nothing {
                        before(&mut live, &meaning.effect, part, steps, &clock, &mut repeater);
                    }
                    O::repeat_step(memo, live.top(), times);
                    meaning.advance(&mut clock);
                    if index + 1 < parts.len() {
                        after(&mut live, &meaning.effect, part, steps, &clock, &mut repeater);
                    }
                }
            }
            drop(live);
            machine.put_away();
        }
    }
}

/// The functions that get frames between the first arrival and the last run, unless the parts do
/// more there than calls that return.
fn inner_callees(parts: &[Meaning]) -> Option<Vec<FunctionKey>> {
    let (mut functions, mut return_addresses) = (Vec::new(), Vec::new());
    for pair in parts.windows(2) {
        let (Effect { after, function, return_address, .. }, next) =
            (pair[0].effect, pair[1].effect);
        match after {
            After::Nothing => {}
            After::Call | After::CallStub => return_addresses.push(return_address),
            After::Tick | After::Irregular => return None,
            _ if return_addresses.is_empty() => return None,
            _ => {}
        }
        if matches!(after, After::Call | After::TailCall | After::Forward | After::Resolve) {
            functions.push(function);
        }
        match next.before {
            Before::Nothing => {}
            Before::Return if return_addresses.pop() == Some(next.returns_to) => {}
            _ => return None,
        }
    }
    let ends_in_tick = parts.last().is_some_and(|last| last.effect.after == After::Tick);
    (return_addresses.is_empty() && !ends_in_tick).then_some(functions)
}

struct Repeater<'a, O> {
    observer: &'a mut O,
    times: u64,
}

impl<O: Observer> FrameObserver for Repeater<'_, O> {
    fn close(&mut self, frame: &Frame, _: &[Frame], clock: &Cost, _: bool) {
        self.observer.repeat_call(frame, clock, self.times);
    }
}
