//! Reduces a batch to the steps that can leave a mark on a stack.

use ptprof_decoder::{Batch, Event, StepId, Steps};

use super::meaning::{Known, after, before, prefetch_ahead};
use crate::Cost;
use crate::frames::{After, Before, Live, Machine, Stack};

#[derive(Clone, Copy)]
enum Part {
    Before(StepId),
    After(StepId),
    Tick,
    /// A gap, an exec or the thread's end.
    End,
}

#[derive(Clone, Copy)]
struct Bone {
    part: Part,
    /// The counts since the start of the piece, and the latest timestamp in it.
    clock: Cost,
}

#[derive(Default)]
pub(super) struct Skeleton {
    bones: Vec<Bone>,
    /// For each piece, the end of its bones and its whole cost.
    pieces: Vec<(usize, Cost)>,
    /// The calls that a return may yet cancel: the return address, and the call's bone.
    calls: Vec<(u64, usize)>,
    /// Only the first timestamp since the flow began does more than move the clock.
    may_lack_time: bool,
}

impl Skeleton {
    /// A call, the return that matches it and all between them leave the stack as it was, unless
    /// something irregular happens on the way.
    pub fn survey<M>(&mut self, batch: &Batch<'_>, known: &[Known<M>]) {
        self.bones.clear();
        self.pieces.clear();
        for piece in batch.pieces {
            self.calls.clear();
            let mut clock = Cost::default();
            let mut times = piece.times.iter();
            for (stretch, event) in piece.stretches() {
                self.may_lack_time = true;
                self.survey_steps(stretch, &mut times, known, batch.steps, &mut clock);
                if matches!(event, Some(Event::Gap(_) | Event::Exec))
                    || event.is_none() && piece.is_last
                {
                    self.keep(Part::End, clock);
                }
            }
            self.pieces.push((self.bones.len(), clock));
        }
    }

    fn survey_steps<M>(
        &mut self,
        ids: &[StepId],
        times: &mut std::slice::Iter<'_, u64>,
        known: &[Known<M>],
        steps: &Steps,
        total: &mut Cost,
    ) {
        let mut clock = *total;
        for (index, &id) in ids.iter().enumerate() {
            prefetch_ahead(known, &ids[index..]);
            let meaning = &known[id.0 as usize].meaning;
            let effect = &meaning.effect;
            match (effect.before, self.calls.last()) {
                (Before::Nothing, _) => {}
                (Before::Parts, _) => {
                    *total = clock;
                    self.survey_steps(steps.parts(id), times, known, steps, total);
                    clock = *total;
                    continue;
                }
                (Before::Return, Some(&(address, bone))) if address == effect.returns_to => {
                    self.calls.pop();
                    self.bones.truncate(bone);
                }
                _ => {
                    self.keep(Part::Before(id), clock);
                    self.may_lack_time |= effect.before == Before::Irregular;
                }
            }
            meaning.advance(&mut clock);
            match effect.after {
                After::Nothing => {}
                After::Tick => {
                    clock.time_ns = clock.time_ns.max(times.next().copied().unwrap_or(0));
                    if std::mem::take(&mut self.may_lack_time) {
                        self.keep(Part::Tick, clock);
                    }
                }
                After::Irregular => self.keep(Part::After(id), clock),
                after => {
                    if matches!(after, After::Call | After::CallStub) {
                        self.calls.push((effect.return_address, self.bones.len()));
                    }
                    self.bones.push(Bone { part: Part::After(id), clock });
                }
            }
        }
        *total = clock;
    }

    /// Adds a bone that no return cancels.
    fn keep(&mut self, part: Part, clock: Cost) {
        self.calls.clear();
        self.bones.push(Bone { part, clock });
    }

    /// Takes `stacks` from the start of the surveyed batch to its end.
    pub fn play<M>(
        &self,
        batch: &Batch<'_>,
        known: &[Known<M>],
        machine: &mut Machine<'_, '_>,
        stacks: &mut [Stack],
    ) {
        let (mut ends, mut first_bone) = (self.pieces.iter(), 0);
        for pieces in batch.pieces.chunk_by(|a, b| a.thread == b.thread) {
            let stack = &mut stacks[pieces[0].thread.0 as usize];
            machine.take_up(pieces[0].thread, std::mem::take(stack));
            for &(end, total) in ends.by_ref().take(pieces.len()) {
                let start = machine.stack.clock;
                let absolute = |clock: Cost| Cost {
                    time_ns: start.time_ns.max(clock.time_ns),
                    ..start + clock
                };
                for bone in &self.bones[std::mem::replace(&mut first_bone, end)..end] {
                    let mut clock = absolute(bone.clock);
                    let effect = |id: StepId| &known[id.0 as usize].meaning.effect;
                    let live = &mut Live::new(machine);
                    match bone.part {
                        Part::Before(id) => {
                            before(live, effect(id), id, batch.steps, &clock, &mut ())
                        }
                        Part::After(id) => {
                            after(live, effect(id), id, batch.steps, &clock, &mut ())
                        }
                        Part::Tick => _ = live.tick(clock.time_ns, &mut clock),
                        Part::End => live.with_machine(|it| it.end(&clock, &mut ())),
                    }
                }
                machine.stack.clock = absolute(total);
            }
            *stack = machine.put_away();
        }
    }
}
