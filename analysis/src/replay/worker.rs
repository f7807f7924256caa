//! One worker: learns what its steps mean, and has each batch played from the right stacks.

use std::ops::ControlFlow;

use ptprof_decoder::{
    Batch, Consumer, Event, InOrder, Piece, Run, StepId, Steps, ThreadId, make_room,
};
use rustc_hash::FxHashMap;

use super::Observer;
use super::meaning::{Known, Meaning};
use super::phrases::Phrases;
use super::survey::Skeleton;
use crate::analysis::Progress;
use crate::frames::{After, Effect, Machine, Note, Stack};

pub(super) struct Shared<'a> {
    /// Each thread's stack after the batches so far, and their notes on stretches.
    pub order: InOrder<(Vec<Stack>, Vec<Note>)>,
    /// Batches are replayed one after the other, which needs no survey.
    pub plays_in_order: bool,
    pub has_frames: bool,
    pub progress: Option<Progress<'a>>,
}

pub(super) struct Worker<'a, 'r, O: Observer> {
    pub observer: O,
    shared: &'a Shared<'a>,
    pub(super) machine: Machine<'a, 'r>,
    run_effects: Vec<Effect>,
    run_counts: Vec<[u32; 4]>,
    /// By step id.
    pub(super) known: Vec<Known<O::Memo>>,
    pub(super) phrases: Phrases,
    skeleton: Skeleton,
}

impl<'a, 'r, O: Observer> Worker<'a, 'r, O> {
    pub fn new(shared: &'a Shared<'a>, machine: Machine<'a, 'r>, observer: O) -> Self {
        let (run_effects, known) = (Vec::new(), Vec::new());
        Self {
            observer,
            shared,
            machine,
            run_effects,
            run_counts: Vec::new(),
            known,
            phrases: Phrases::default(),
            skeleton: Skeleton::default(),
        }
    }

    fn learn(&mut self, steps: &Steps) {
        if self.shared.has_frames {
            Effect::learn_runs(&mut self.run_effects, steps, &mut self.machine.lookup);
        }
        self.run_counts
            .extend(steps.runs()[self.run_counts.len()..].iter().map(Meaning::counts_of));
        let run_effects = self.shared.has_frames.then_some(&self.run_effects[..]);
        let new = steps.step_count() - self.known.len();
        make_room(&mut self.known, new);
        for id in (self.known.len() as u32..steps.step_count() as u32).map(StepId) {
            let meaning = match steps.parts(id) {
                [] => Meaning::of(id, steps, &self.run_counts, run_effects, &self.machine.lookup),
                parts => self.phrases.learn(id, parts, &self.known),
            };
            self.known.push(Known { meaning, memo: self.observer.learn(&steps.step(id), steps) });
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
}

impl<O: Observer> Consumer for Worker<'_, '_, O> {
    fn ends_step(&mut self, run: &Run) -> bool {
        self.shared.has_frames
            && Effect::of_run(run, &mut self.machine.lookup).after != After::Nothing
    }

    fn passes_through(&mut self, entering: &Run, stub: &Run) -> bool {
        let lookup = &mut self.machine.lookup;
        !self.shared.has_frames
            || Effect::of_run(entering, lookup).through_stub().is_some()
                && Effect::of_run(stub, lookup).after == After::Forward
    }

    fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
        self.learn(batch.steps);
        let shared = self.shared;
        if !shared.plays_in_order {
            self.skeleton.survey(batch, &self.known);
        }
        let mut starts = FxHashMap::default();
        batch.in_order(&shared.order, |(stacks, notes)| {
            for piece in batch.pieces {
                let stack = &mut stacks[piece.thread.0 as usize];
                let start =
                    || if shared.plays_in_order { std::mem::take(stack) } else { stack.clone() };
                starts.entry(piece.thread).or_insert_with(start);
            }
            self.machine.notes.clear();
            if shared.plays_in_order {
                self.play(batch, &mut starts);
                starts.drain().for_each(|(thread, stack)| stacks[thread.0 as usize] = stack);
            } else {
                self.skeleton.play(batch, &self.known, &mut self.machine, stacks);
            }
            notes.append(&mut self.machine.notes);
        });
        if !shared.plays_in_order {
            self.play(batch, &mut starts);
        }
        if let Some(progress) = shared.progress {
            progress(batch.bytes, batch.total_bytes);
        }
        self.observer.end_batch(batch)
    }

    fn retire(&mut self, steps: &Steps) {
        self.run_effects.clear();
        self.run_counts.clear();
        let phrases = std::mem::take(&mut self.phrases);
        phrases.spell_out(steps, &mut self.known, &mut self.machine, &mut self.observer);
        self.observer.retire(&mut self.known.drain(..).map(|known| known.memo), steps);
    }
}
