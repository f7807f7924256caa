//! Takes one worker's batches through the frame machine and its observer.

use std::ops::ControlFlow;
use std::slice::Iter;

use ptprof_decoder::{
    Batch, Consumer, Event, InOrder, Piece, Run, StepId, Steps, ThreadId, make_room,
};
use rustc_hash::FxHashMap;

use super::Observer;
use super::meaning::{Known, Meaning, after, before, prefetch_ahead};
use super::phrases::Phrases;
use super::survey::Skeleton;
use crate::Cost;
use crate::analysis::Progress;
use crate::frames::{After, Before, Effect, Live, Machine, Note, Stack};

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
    machine: Machine<'a, 'r>,
    run_effects: Vec<Effect>,
    run_counts: Vec<[u32; 4]>,
    /// By step id.
    known: Vec<Known<O::Memo>>,
    phrases: Phrases,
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

    fn play_steps(&mut self, ids: &[StepId], times: &mut Iter<'_, u64>, steps: &Steps) {
        let mut ids = ids.iter();
        while let Some((phrase, has_arrived)) = self.play_whole(&mut ids, times, steps) {
            let (arrived, rest) = steps.parts(phrase).split_at(has_arrived.into());
            for &id in arrived {
                let meaning = &mut self.known[id.0 as usize].meaning;
                let before = std::mem::replace(&mut meaning.effect.before, Before::Nothing);
                self.play_whole(&mut [id].iter(), times, steps);
                self.known[id.0 as usize].meaning.effect.before = before;
            }
            self.play_whole(&mut rest.iter(), times, steps);
        }
    }

    /// Stops at a phrase that must be taken part by part, and says whether its arrival is done.
    #[inline(never)]
    fn play_whole(
        &mut self,
        ids: &mut Iter<'_, StepId>,
        times: &mut Iter<'_, u64>,
        steps: &Steps,
    ) -> Option<(StepId, bool)> {
        #[cfg(target_arch = "x86_64")]
        if O::ADDS_UP && is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the feature.
            return unsafe { self.play_with_avx2(ids, times, steps) };
        }
        self.play_loop(ids, times, steps)
    }

    /// One vector then holds a clock's four counts.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn play_with_avx2(
        &mut self,
        ids: &mut Iter<'_, StepId>,
        times: &mut Iter<'_, u64>,
        steps: &Steps,
    ) -> Option<(StepId, bool)> {
        self.play_loop(ids, times, steps)
    }

    #[inline(always)]
    fn play_loop(
        &mut self,
        ids: &mut Iter<'_, StepId>,
        times: &mut Iter<'_, u64>,
        steps: &Steps,
    ) -> Option<(StepId, bool)> {
        let Self { machine, observer, known, phrases, .. } = self;
        let (known, mut rest) = (&mut known[..], ids.clone());
        // The counts are added up in a register, and passed on through memory that the compiler
        // cannot see into. Otherwise it would take the vector apart.
        let (mut sum, mut clock) = (machine.stack.clock, machine.stack.clock);
        let clock = std::hint::black_box(&mut clock);
        let mut live = Live::new(machine);
        let blocked = 'steps: loop {
            let frame = live.top();
            let (id, meaning, memo) = loop {
                let Some(&id) = rest.next() else { break 'steps None };
                prefetch_ahead(known, rest.as_slice());
                let Known { meaning, memo } = &mut known[id.0 as usize];
                if !O::ADDS_UP || !meaning.effect.is_none() || frame.is_hidden() {
                    break (id, meaning, memo);
                }
                observer.step(memo, frame, &sum);
                meaning.advance(&mut sum);
            };
            *clock = Cost { time_ns: clock.time_ns, ..sum };
            let effect = &meaning.effect;
            if effect.before != Before::Nothing {
                if effect.before == Before::Parts {
                    break Some((id, false));
                }
                before(&mut live, effect, id, steps, clock, observer);
            }
            if O::ADDS_UP && effect.callees != 0 && phrases.would_recurse(effect.callees, &mut live)
            {
                break Some((id, true));
            }
            let frame = live.top();
            // These are read first, or they would have to wait for what the observer writes.
            let (start, last) = (*clock, effect.after);
            meaning.advance(&mut sum);
            *clock = Cost { time_ns: clock.time_ns, ..sum };
            if !frame.is_hidden() {
                observer.step(memo, frame, &start);
            }
            match last {
                After::Nothing => {}
                After::Tick => {
                    let (time_ns, mut later) = (times.next().copied().unwrap_or(0), *clock);
                    let elapsed_ns = live.with_machine(|it| it.tick(time_ns, &mut later));
                    clock.time_ns = later.time_ns;
                    if !live.top().is_hidden() {
                        observer.tick(id, elapsed_ns, live.top(), &later);
                    }
                }
                _ => after(&mut live, effect, id, steps, clock, observer),
            }
        };
        drop(live);
        (machine.stack.clock, *ids) = (Cost { time_ns: clock.time_ns, ..sum }, rest);
        blocked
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
