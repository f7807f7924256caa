//! Takes one worker's batches through the frame machine and its observer.

use std::ops::ControlFlow;

use ptprof_decoder::{Batch, Consumer, Event, InOrder, Piece, Run, StepId, Steps, ThreadId};
use rustc_hash::FxHashMap;

use super::Observer;
use super::survey::Skeleton;
use crate::Cost;
use crate::analysis::Progress;
use crate::frames::{After, Before, Effect, FrameObserver, Machine, Note, Stack};

pub(super) struct Shared<'a> {
    /// Each thread's stack after the batches so far, and their notes on stretches.
    pub order: InOrder<(Vec<Stack>, Vec<Note>)>,
    /// A worker that gets every batch needs no survey.
    pub is_alone: bool,
    pub has_frames: bool,
    pub progress: Option<Progress<'a>>,
}

/// What a step means to the clock and the stack.
#[derive(Clone, Copy)]
pub(super) struct Meaning {
    /// The counts of [`Cost`], in its order.
    counts: [u32; 4],
    pub effect: Effect,
}

impl Meaning {
    #[inline(always)]
    pub fn advance(&self, clock: &mut Cost) {
        clock.instructions += u64::from(self.counts[0]);
        clock.conditionals += u64::from(self.counts[1]);
        clock.taken += u64::from(self.counts[2]);
        clock.indirect += u64::from(self.counts[3]);
    }
}

/// Both are needed at each step, so they share a cache line.
#[repr(C, align(64))]
pub(super) struct Known<M> {
    pub meaning: Meaning,
    memo: M,
}

pub(super) struct Worker<'a, 'r, O: Observer> {
    pub observer: O,
    shared: &'a Shared<'a>,
    machine: Machine<'a, 'r>,
    run_effects: Vec<Effect>,
    /// By step id.
    known: Vec<Known<O::Memo>>,
    skeleton: Skeleton,
}

impl<'a, 'r, O: Observer> Worker<'a, 'r, O> {
    pub fn new(shared: &'a Shared<'a>, machine: Machine<'a, 'r>, observer: O) -> Self {
        let (run_effects, known) = (Vec::new(), Vec::new());
        Self { observer, shared, machine, run_effects, known, skeleton: Skeleton::default() }
    }

    fn learn(&mut self, steps: &Steps) {
        if self.shared.has_frames {
            Effect::learn_runs(&mut self.run_effects, steps, &mut self.machine.lookup);
        }
        for id in self.known.len()..steps.step_count() {
            let step = steps.step(StepId(id as u32));
            let cost: Cost = step.runs.iter().map(|&run| Cost::of(steps.run(run))).sum();
            let counts = [cost.instructions, cost.conditionals, cost.taken, cost.indirect];
            let counts = counts.map(|count| count as u32);
            let mut effect = Effect::NONE;
            if self.shared.has_frames {
                effect = Effect::of_step(&step, &self.run_effects);
            }
            if step.tick.is_some() {
                effect.after = After::Tick;
            }
            let memo = self.observer.learn(&step, steps);
            self.known.push(Known { meaning: Meaning { counts, effect }, memo });
        }
    }

    /// Replays a batch from these stacks, and leaves them as they are after it.
    fn play(&mut self, batch: &Batch<'_>, stacks: &mut FxHashMap<ThreadId, Stack>) {
        for pieces in batch.pieces.chunk_by(|a, b| a.thread == b.thread) {
            let thread = pieces[0].thread;
            let stack = stacks.entry(thread).or_default();
            self.machine.take_up(thread, std::mem::take(stack));
            self.observer.switch(thread, self.machine.frames(), &self.machine.stack.clock);
            for piece in pieces {
                self.play_piece(piece, batch.steps);
            }
            let is_last = pieces.iter().any(|piece| piece.is_last);
            self.observer.end_piece(&self.machine.stack.clock, is_last);
            *stack = self.machine.put_away();
        }
    }

    fn play_piece(&mut self, piece: &Piece, steps: &Steps) {
        let mut times = piece.times.iter();
        for (stretch, event) in piece.stretches() {
            self.play_steps(stretch, &mut times, steps);
            let clock = self.machine.stack.clock;
            match event {
                Some(event @ Event::PtWrite { .. }) if !self.machine.top().is_hidden() => {
                    self.observer.event(event, &clock);
                }
                Some(event @ (Event::Gap(_) | Event::Exec)) => {
                    self.machine.end(&clock, &mut self.observer);
                    self.observer.event(event, &clock);
                }
                None if piece.is_last => self.machine.end(&clock, &mut self.observer),
                _ => {}
            }
        }
    }

    #[inline(never)]
    fn play_steps(&mut self, ids: &[StepId], times: &mut std::slice::Iter<'_, u64>, steps: &Steps) {
        let Self { machine, observer, known, .. } = self;
        let known = &mut known[..];
        let mut clock = machine.stack.clock;
        for &id in ids {
            let Known { meaning, memo } = &mut known[id.0 as usize];
            let effect = &meaning.effect;
            if effect.before != Before::Nothing {
                before(machine, effect, id, steps, &clock, observer);
            }
            if !machine.top().is_hidden() {
                observer.step(memo, machine.top(), &clock);
            }
            meaning.advance(&mut clock);
            match effect.after {
                After::Nothing => {}
                After::Tick => {
                    let elapsed_ns = machine.tick(times.next().copied().unwrap_or(0), &mut clock);
                    if let Some(at) = steps.step(id).tick.filter(|_| !machine.top().is_hidden()) {
                        observer.tick(at, elapsed_ns, machine.top(), &{ clock });
                    }
                }
                _ => after(machine, effect, id, steps, &clock, observer),
            }
        }
        machine.stack.clock = clock;
    }
}

/// Applies a step's arrival.
#[inline(always)]
pub(super) fn before(
    machine: &mut Machine<'_, '_>,
    effect: &Effect,
    id: StepId,
    steps: &Steps,
    clock: &Cost,
    observer: &mut impl FrameObserver,
) {
    let has_returned =
        effect.before == Before::Return && machine.try_return(effect.returns_to, clock, observer);
    if !has_returned && let Some(arrival) = steps.step(id).arrival {
        // The copy keeps the caller's clock in registers.
        machine.arrive(arrival, &{ *clock }, observer);
    }
}

/// Applies a step's last run.
#[inline(always)]
pub(super) fn after(
    machine: &mut Machine<'_, '_>,
    effect: &Effect,
    id: StepId,
    steps: &Steps,
    clock: &Cost,
    observer: &mut impl FrameObserver,
) {
    if effect.after != After::Irregular {
        machine.after(effect, clock, observer);
    } else if let Some(&last) = steps.step(id).runs.last() {
        machine.leave(steps.run(last), effect, &{ *clock }, observer);
    }
}

impl<O: Observer> Consumer for Worker<'_, '_, O> {
    fn ends_step(&mut self, run: &Run) -> bool {
        self.shared.has_frames
            && Effect::of_run(run, &mut self.machine.lookup).after != After::Nothing
    }

    fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        self.learn(batch.steps);
        let shared = self.shared;
        if !shared.is_alone {
            self.skeleton.survey(batch.pieces, &self.known);
        }
        let mut starts = FxHashMap::default();
        batch.in_order(&shared.order, |(stacks, notes)| {
            for piece in batch.pieces {
                let stack = &mut stacks[piece.thread.0 as usize];
                let start = || if shared.is_alone { std::mem::take(stack) } else { stack.clone() };
                starts.entry(piece.thread).or_insert_with(start);
            }
            self.machine.notes.clear();
            if shared.is_alone {
                self.play(batch, &mut starts);
                starts.drain().for_each(|(thread, stack)| stacks[thread.0 as usize] = stack);
            } else {
                self.skeleton.play(batch, &self.known, &mut self.machine, stacks);
            }
            notes.append(&mut self.machine.notes);
        });
        if !shared.is_alone {
            self.play(batch, &mut starts);
        }
        if let Some(progress) = shared.progress {
            progress(batch.bytes, batch.total_bytes);
        }
        self.observer.end_batch(batch)
    }

    fn retire(&mut self, steps: &Steps) {
        self.run_effects.clear();
        self.observer.retire(&mut self.known.drain(..).map(|known| known.memo), steps);
    }
}
