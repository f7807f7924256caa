//! The loop that takes steps through the frame machine and an observer.

use std::slice::Iter;

use ptprof_decoder::{StepId, Steps};

use super::Observer;
use super::meaning::{Known, after, before, prefetch_ahead};
use super::worker::Worker;
use crate::Cost;
use crate::frames::{After, Before, Live};

impl<O: Observer> Worker<'_, '_, O> {
    pub(super) fn play_steps(&mut self, ids: &[StepId], times: &mut Iter<'_, u64>, steps: &Steps) {
        let mut ids = ids.iter();
        while let Some((phrase, has_arrived)) = self.play_whole(&mut ids, times, steps) {
            let (arrived, rest) = steps.parts(phrase).split_at(has_arrived.into());
            // The first part's arrival was the phrase's, and must not happen again.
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
        #[allow(unsafe_code, reason = "it picks instructions at run time")]
        if is_x86_feature_detected!("avx2") {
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
            // Steps that leave the stack alone have a shorter loop.
            let (id, meaning, memo) = loop {
                let Some(&id) = rest.next() else { break 'steps None };
                prefetch_ahead(known, rest.as_slice());
                let Known { meaning, memo } = &mut known[id.0 as usize];
                if !meaning.effect.is_none() || frame.is_hidden() {
                    break (id, meaning, memo);
                }
                observer.step(memo, frame, &Cost { time_ns: clock.time_ns, ..sum });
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
                    let elapsed_ns = live.tick(times.next().copied().unwrap_or(0), clock);
                    if !live.top().is_hidden() {
                        observer.tick(id, elapsed_ns, live.top(), clock);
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
