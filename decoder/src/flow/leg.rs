//! The stretches of a stream that are read in a row, each of one thread.

use std::collections::VecDeque;

use super::engine::Engine;
use super::follower::{Draft, Follower};
use super::piece::GapReason;
use super::step::StepId;
use super::walker::LONGEST_SILENT_WALK;
use crate::{Slice, Stream, Turn};

/// Where finished drafts go, and where their memory comes from.
#[derive(Default)]
pub(super) struct Drafts {
    pub finished: Vec<(usize, Draft)>,
    pub spare: Vec<Vec<StepId>>,
}

/// A stretch of one turn.
pub(super) struct Leg {
    pub turn: Turn,
    pub start: u64,
    pub end: u64,
    /// The index of its slice in the batch. Without one it is read only for the state it leaves.
    pub slice: Option<usize>,
}

impl Leg {
    /// The legs from the PSB before the first slice to the end of the last. `slices` must follow
    /// each other in `stream`. Each comes with its index in the batch.
    pub fn plan(stream: &Stream, slices: &[(usize, &Slice)]) -> VecDeque<Leg> {
        let (turns, first) = (&stream.turns, slices[0].1);
        let mut legs = VecDeque::new();
        if first.sync < first.range.start {
            let earliest = turns.partition_point(|turn| turn.position <= first.sync) - 1;
            legs.extend((earliest..=first.turn).map(|index| {
                let end = turns.get(index + 1).map_or(u64::MAX, |next| next.position);
                Leg {
                    turn: turns[index],
                    start: first.sync.max(turns[index].position),
                    end: end.min(first.range.start),
                    slice: None,
                }
            }));
        }
        legs.extend(slices.iter().map(|&(index, slice)| Leg {
            turn: turns[slice.turn],
            start: slice.range.start,
            end: slice.range.end,
            slice: Some(index),
        }));
        legs
    }

    /// Starts this leg's draft. `now_ns` is the time of the trace so far.
    pub fn begin(
        &self,
        follower: &mut Follower,
        engine: &mut Engine<'_>,
        now_ns: Option<u64>,
        drafts: &mut Drafts,
    ) {
        follower.most_steps = self.own_steps() + engine.spare_steps.min(4 * LONGEST_SILENT_WALK);
        let graph = &mut engine.graph;
        follower.now_ns = now_ns.unwrap_or(0).max(self.turn.time_ns);
        follower.begin(graph, self.turn.space, drafts.spare.pop().unwrap_or_default());
        if let Some(loss) = self.turn.loss_before.filter(|_| self.start == self.turn.position) {
            follower.lose(graph, GapReason::Lost(loss));
        }
    }

    /// A byte holds at most six returns, so this allows each call a chain of eight tail calls.
    fn own_steps(&self) -> usize {
        64 * (self.end - self.start + 1) as usize
    }

    pub fn finish(self, follower: &mut Follower, engine: &mut Engine<'_>, drafts: &mut Drafts) {
        let draft = follower.finish(&mut engine.graph);
        let borrowed = draft.steps.len().saturating_sub(self.own_steps());
        engine.spare_steps = engine.spare_steps.saturating_sub(borrowed);
        match self.slice {
            Some(slice) => drafts.finished.push((slice, draft)),
            None => drafts.spare.push(draft.steps),
        }
    }
}
