//! What a step means to the clock and the stack, worked out once.

use ptprof_decoder::{Run, StepId, Steps, prefetch};

use crate::Cost;
use crate::frames::{After, Before, Effect, FrameObserver, Live, Lookup, Machine};

#[derive(Clone, Copy)]
pub(super) struct Meaning {
    /// The counts of [`Cost`], in its order.
    pub counts: [u32; 4],
    pub effect: Effect,
}

impl Meaning {
    pub fn counts_of(run: &Run) -> [u32; 4] {
        let cost = Cost::of(run);
        [cost.instructions, cost.conditionals, cost.taken, cost.indirect].map(|count| count as u32)
    }

    /// The meaning of a step that is no phrase. Without frames there are no `run_effects`.
    pub fn of(
        id: StepId,
        steps: &Steps,
        run_counts: &[[u32; 4]],
        run_effects: Option<&[Effect]>,
        lookup: &Lookup<'_, '_>,
    ) -> Self {
        let step = steps.step(id);
        let counts = step.runs.iter().fold([0; 4], |sum, run| {
            std::array::from_fn(|index| sum[index] + run_counts[run.0 as usize][index])
        });
        let mut effect =
            run_effects.map_or(Effect::NONE, |of_runs| Effect::of_step(&step, of_runs, lookup));
        if step.tick.is_some() {
            effect.after = After::Tick;
        }
        Self { counts, effect }
    }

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
    pub memo: M,
}

/// Starts to load what one of the `coming` steps will need. The processor would not get that far
/// by itself, as it mispredicts what the steps before do.
#[inline(always)]
pub(super) fn prefetch_ahead<M>(known: &[Known<M>], coming: &[StepId]) {
    if let Some(id) = coming.get(16) {
        prefetch(known.as_ptr().wrapping_add(id.0 as usize));
    }
}

/// Applies a step's arrival.
#[inline(always)]
pub(super) fn before(
    live: &mut Live<'_, '_, '_>,
    effect: &Effect,
    id: StepId,
    steps: &Steps,
    clock: &Cost,
    observer: &mut impl FrameObserver,
) {
    if effect.before != Before::Return || !live.try_return(effect.returns_to, clock, observer) {
        live.with_machine(|machine| arrive(machine, id, steps, clock, observer));
    }
}

#[cold]
fn arrive(
    machine: &mut Machine<'_, '_>,
    id: StepId,
    steps: &Steps,
    clock: &Cost,
    observer: &mut impl FrameObserver,
) {
    if let Some(arrival) = steps.step(*steps.parts(id).first().unwrap_or(&id)).arrival {
        machine.arrive(arrival, clock, observer);
    }
}

/// Applies a step's last run.
#[inline(always)]
pub(super) fn after(
    live: &mut Live<'_, '_, '_>,
    effect: &Effect,
    id: StepId,
    steps: &Steps,
    clock: &Cost,
    observer: &mut impl FrameObserver,
) {
    if !live.try_call(effect, clock, observer) {
        live.with_machine(|machine| leave(machine, effect, id, steps, clock, observer));
    }
}

#[cold]
#[inline(never)]
fn leave(
    machine: &mut Machine<'_, '_>,
    effect: &Effect,
    id: StepId,
    steps: &Steps,
    clock: &Cost,
    observer: &mut impl FrameObserver,
) {
    if effect.after != After::Irregular {
        machine.after(effect, clock, observer);
    } else if let Some(&last) = steps.step(*steps.parts(id).last().unwrap_or(&id)).runs.last() {
        machine.leave(steps.run(last), effect, clock, observer);
    }
}
