//! Joins each draft to the previous piece of its thread, so that no cut leaves a mark.

use super::follower::{Draft, HEAD_STEPS, Rest};
use super::graph::{Entry, Graph, StateId};
use super::piece::{Event, Gap};
use super::step::{Arrival, Cause, Step, StepId};
use crate::SpaceId;

/// A state in terms that mean the same to every worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct PortableState {
    entry: Entry,
    time_ns: u64,
    position: u32,
}

/// How a thread's latest piece ended.
#[derive(Clone, Copy)]
pub(super) struct Seam {
    rest: Rest<PortableState>,
    space: Option<SpaceId>,
}

impl<S> Rest<S> {
    fn map<T>(self, convert: impl FnOnce(S) -> T) -> Rest<T> {
        match self {
            Self::Unknown => Rest::Unknown,
            Self::Open(state) => Rest::Open(convert(state)),
            Self::Closed(cause) => Rest::Closed(cause),
            Self::Lost => Rest::Lost,
        }
    }
}

impl Seam {
    pub const START: Self = Self { rest: Rest::Unknown, space: None };

    /// Makes `draft` continue from this seam, and moves the seam to its end.
    pub fn stitch(
        &mut self,
        graph: &mut Graph<'_>,
        draft: &mut Draft,
        space: SpaceId,
        is_last: bool,
    ) {
        let rest = self.rest.map(|portable| {
            let entered = graph.enter(portable.entry, portable.time_ns);
            graph.seek(entered, portable.position)
        });
        if draft.end == Rest::Unknown {
            draft.end = rest;
        } else if self.space.replace(space).is_some_and(|before| before != space) {
            draft.steps[0] = rest.close(graph);
            draft.events.insert(0, (1, Event::Exec));
            if let Some(start) = draft.start {
                draft.steps[1] = graph.arrive(Cause::Start, start);
            }
        } else {
            match (rest, draft.start) {
                (Rest::Open(open), Some(start)) if continues(graph, open, start) => {
                    join(graph, open, draft);
                }
                (Rest::Lost, Some(start)) if graph.target(start).code.is_none() => {
                    stay_lost(graph, start, draft);
                }
                (_, Some(start)) => {
                    draft.steps[..HEAD_STEPS].copy_from_slice(&rest.leave_for(graph, start));
                }
                // The draft opens with a gap: the same one, or one that ends what was open.
                (Rest::Lost, None) => _ = draft.events.remove(0),
                (_, None) => {
                    draft.steps[0] = rest.close(graph);
                    if let (Rest::Open(open), Some((_, Event::Gap(gap)))) =
                        (rest, draft.events.first_mut())
                    {
                        gap.at = Some(graph.target(open));
                    }
                }
            }
        }

        for (_, event) in &mut draft.events {
            if let Event::Gap(Gap { at: Some(at), .. }) = event {
                at.address = graph.view_of(space).translate_back(at.address);
            }
        }
        if is_last {
            draft.steps.push(draft.end.close(graph));
        }
        self.rest = draft.end.map(|state| PortableState {
            entry: graph.place(state).entry,
            time_ns: graph.place(state).validity.from_ns,
            position: graph.state(state).position,
        });
    }
}

/// Whether the block entered at `start` is the rest of the one that is `open`.
fn continues(graph: &Graph<'_>, open: StateId, start: StateId) -> bool {
    let addresses = |state| {
        let instructions = graph.place(state).block.iter().flat_map(|block| block.instructions());
        instructions.skip(graph.state(state).position as usize).map(|instruction| instruction.at)
    };
    graph.address(open) == graph.address(start) && addresses(open).eq(addresses(start))
}

/// The draft begins in missing code, where the thread is in a gap already.
fn stay_lost(graph: &mut Graph<'_>, start: StateId, draft: &mut Draft) {
    let end = draft.events.first().map_or(draft.steps.len(), |event| event.0);
    for step in &mut draft.steps[..end] {
        if let Some(arrival) = graph.steps.step(*step).arrival {
            // It was sent elsewhere before the missing code could show.
            let arrival = Some(Arrival { cause: Cause::Start, ..arrival });
            *step = graph.steps.add_step(Step { arrival, runs: &[], tick: None });
            return;
        }
    }
    match draft.events.first() {
        Some((_, Event::Gap(_))) => _ = draft.events.remove(0),
        _ if draft.end == Rest::Open(start) => draft.end = Rest::Lost,
        _ => {}
    }
}

/// Replaces each phrase before the end of the first run with its parts.
fn spell_out_head(graph: &Graph<'_>, draft: &mut Draft) {
    let mut index = HEAD_STEPS;
    while let Some(&step) = draft.steps.get(index)
        && graph.steps.step(step).runs.is_empty()
    {
        match graph.steps.parts(step) {
            [] => index += 1,
            parts => {
                draft.steps.splice(index..=index, parts.iter().copied());
                let later = draft.events.iter_mut().filter(|event| event.0 > index);
                later.for_each(|event| event.0 += parts.len() - 1);
            }
        }
    }
}

/// Makes the draft's first run a run of the block that is `open`.
fn join(graph: &mut Graph<'_>, open: StateId, draft: &mut Draft) {
    let head = graph.state(open).position;
    if head == 0 {
        return;
    }
    spell_out_head(graph, draft);
    let ends_block =
        |&step: &StepId| step == StepId::EMPTY || !graph.steps.step(step).runs.is_empty();
    let closing = draft.steps[HEAD_STEPS..].iter().position(ends_block).map(|at| at + HEAD_STEPS);

    for (_, event) in
        draft.events.iter_mut().take_while(|event| closing.is_none_or(|at| event.0 <= at))
    {
        if let Event::PtWrite { ahead, .. } = event {
            *ahead += head;
        }
    }
    let Some(closing) = closing else {
        draft.end = draft.end.map(|end| graph.seek(open, head + graph.state(end).position));
        return;
    };

    let mut runs = graph.steps.step(draft.steps[closing]).runs.to_vec();
    if let Some(first) = runs.first_mut() {
        let tail = graph.steps.run(*first);
        let whole = graph.run(open, head + tail.instructions, tail.kind, tail.target);
        *first = graph.steps.add_run(whole);
        draft.steps[closing] =
            graph.steps.add_step(Step { arrival: None, runs: &runs, tick: None });
        return;
    }

    // The block was cut short right at the cut, where the draft took it for not yet begun.
    draft.steps[closing] = graph.interrupt(open);
    let cause = graph.diversion(open);
    let is_unplaced = |cause| matches!(cause, Cause::Resume { from: None, .. });
    match draft.steps[closing + 1..].iter_mut().find(|step| **step != StepId::EMPTY) {
        Some(next) => {
            if let Some(arrival) = graph.steps.step(*next).arrival.filter(|a| is_unplaced(a.cause))
            {
                let arrival = Some(Arrival { cause, ..arrival });
                *next = graph.steps.add_step(Step { arrival, runs: &[], tick: None });
            }
        }
        None if matches!(draft.end, Rest::Closed(old) if is_unplaced(old)) => {
            draft.end = Rest::Closed(cause)
        }
        None => {}
    }
}
