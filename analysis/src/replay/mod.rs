//! Replays the flow, with its clocks and frames, to observers on all cores.
//!
//! A batch begins in mid-stack. So each worker first *surveys* its batch: it cancels every call
//! against its return, which leaves a short skeleton. Only the skeletons pass through the frame
//! machine in order, which gives each batch the exact stacks that it starts from.

mod meaning;
mod phrases;
mod play;
mod survey;
mod worker;

use std::ops::ControlFlow;

use ptprof_decoder::{
    Batch, DecodeOptions, Event, InOrder, Phrasing, Step, StepId, Steps, ThreadId, Turn, decode,
};

use crate::frames::{Frame, FrameObserver, Lookup, Machine, Note, Seeds, Stack};
use crate::{Analysis, Cost, Scope};
use worker::{Shared, Worker};

/// Sees one worker's batches. Other observers see the batches in between.
///
/// Within a batch come [`switch`](FrameObserver::switch), then steps, frames and events of that
/// thread in order, then the next `switch`. A call's own run comes before its frame opens, and a
/// return's before its frame closes. Under [`Scope::within`] only visible steps are passed on.
pub trait Observer: FrameObserver + Send {
    /// What a step means to this observer.
    type Memo: Send;

    /// Whether it only adds up, so that the same steps and calls made often can be reported
    /// together. Then most steps that it is told of are empty stand-ins for such phrases, and it
    /// must implement [`Self::repeats`], [`Self::repeat_step`] and [`Self::repeat_call`].
    const ADDS_UP: bool = false;

    /// Works that out, once for each distinct step. Some steps that are learnt are never made.
    fn learn(&mut self, step: &Step<'_>, steps: &Steps) -> Self::Memo;

    /// The thread makes a step, in `frame` and with the clock as it is before the first run.
    fn step(&mut self, memo: &mut Self::Memo, frame: &Frame, clock: &Cost);

    /// The time has moved on to that of `clock`, at a step with a [`Step::tick`].
    fn tick(&mut self, _step: StepId, _elapsed_ns: u64, _frame: &Frame, _clock: &Cost) {}

    /// Something rare has happened. Gaps are passed on wherever they lie.
    fn event(&mut self, _event: &Event, _clock: &Cost) {}

    /// The thread of the latest `switch` pauses or, if `is_last`, has ended.
    fn end_piece(&mut self, _clock: &Cost, _is_last: bool) {}

    /// The batch is over. Output that must be in order is written in [`Batch::in_order`].
    fn end_batch(&mut self, _batch: &Batch<'_>) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// How often a step was made in a frame that is nested, or is not.
    fn repeats(_memo: &Self::Memo, _is_nested: bool) -> u64 {
        0
    }

    /// A step was made this many more times, in a frame like this.
    fn repeat_step(_memo: &mut Self::Memo, _frame: &Frame, _times: u64) {}

    /// A frame like this was opened and closed, with this clock, this many more times.
    fn repeat_call(&mut self, _frame: &Frame, _clock: &Cost, _times: u64) {}

    /// Hands back every memo, in the order of step ids, before the worker forgets its steps.
    fn retire(&mut self, _memos: &mut dyn Iterator<Item = Self::Memo>, _steps: &Steps) {}
}

/// What a pass has to work out.
#[derive(Clone, Debug)]
pub struct Needs {
    /// Frames. Without them no symbols are read, and every step seems to be in one silent frame.
    pub frames: bool,
    /// Timestamps.
    pub time: bool,
    /// About how many bytes of trace make a batch. Less suits observers that write much.
    pub batch_bytes: u64,
}

impl Default for Needs {
    fn default() -> Self {
        Self { frames: true, time: false, batch_bytes: DecodeOptions::default().batch_bytes }
    }
}

/// What a pass has learnt about flow that begins in mid-stack.
pub(crate) struct Findings {
    notes: Vec<Note>,
    /// How far it followed each thread.
    clocks: Vec<u64>,
}

/// Wants nothing but the frames that turn up below the known ones.
struct Scout;

impl FrameObserver for Scout {}

impl Observer for Scout {
    type Memo = ();

    const ADDS_UP: bool = true;

    fn learn(&mut self, _: &Step<'_>, _: &Steps) {}

    fn step(&mut self, (): &mut (), _: &Frame, _: &Cost) {}
}

impl Analysis<'_> {
    /// Replays the flow to one observer for each job, and returns the observers.
    ///
    /// Frames that were open before the trace began are known only after a whole pass, by
    /// [`Self::profile`] or [`Self::replay_whole`]. Until then each appears when it is returned to.
    pub fn replay<O: Observer>(&self, needs: &Needs, make: impl FnMut() -> O) -> Vec<O> {
        match self.seeds.get() {
            Some(seeds) => self.pass(&self.scope, needs, seeds, None, make).0,
            None => self.pass(&self.scope, needs, &Seeds::default(), None, make).0,
        }
    }

    /// Like [`Self::replay`], for observers that only add up. If frames turn out to have been
    /// open before the trace began, it starts again with new observers, and those frames open.
    pub fn replay_whole<O: Observer>(&self, needs: &Needs, mut make: impl FnMut() -> O) -> Vec<O> {
        if needs.frames && self.seeds.get().is_none() {
            let mut seeds = self.scout_forks();
            let (observers, found) = self.pass(&self.scope, needs, &seeds, None, &mut make);
            let is_whole = found.notes.is_empty();
            seeds.learn(found.notes, self.recording.threads());
            self.seeds.get_or_init(|| seeds.settled());
            if is_whole {
                return observers;
            }
        }
        self.replay(needs, make)
    }

    /// A forked child always begins in mid-stack, and is mostly quick to exec. Reading just that
    /// part beforehand spares a second pass over the whole.
    fn scout_forks(&self) -> Seeds {
        let threads = self.recording.threads();
        let is_forked = |thread: ThreadId| {
            let thread = &threads[thread.0 as usize];
            thread.parent.is_some_and(|parent| threads[parent.0 as usize].pid != thread.pid)
        };
        let mut seeds = Seeds::default().wanting_notes_from(Vec::new());
        if !(0..threads.len() as u32).map(ThreadId).any(is_forked) {
            return seeds;
        }
        let mut first_turns: Vec<Option<&Turn>> = vec![None; threads.len()];
        for turn in self.recording.streams().iter().flat_map(|stream| &stream.turns) {
            let first = first_turns[turn.thread.0 as usize].get_or_insert(turn);
            *first = std::cmp::min_by_key(*first, turn, |turn| turn.time_ns);
        }
        let is_before_exec = |turn: &Turn| {
            is_forked(turn.thread)
                && first_turns[turn.thread.0 as usize]
                    .is_some_and(|first| first.space == turn.space)
        };
        let (_, found) =
            self.pass(&self.scope, &Needs::default(), &seeds, Some(&is_before_exec), || Scout);
        seeds.learn(found.notes, threads);
        seeds.wanting_notes_from(found.clocks)
    }

    /// Returns the observers, and what the seeds lacked.
    pub(crate) fn pass<O: Observer>(
        &self,
        scope: &Scope,
        needs: &Needs,
        seeds: &Seeds,
        turns: Option<&(dyn Fn(&Turn) -> bool + Sync)>,
        mut make: impl FnMut() -> O,
    ) -> (Vec<O>, Findings) {
        let thread_count = self.recording.threads().len();
        let mut is_in_scope = vec![scope.threads.is_none(); thread_count];
        scope.threads.iter().flatten().for_each(|thread| is_in_scope[thread.0 as usize] = true);
        let is_wanted = |turn: &Turn| {
            is_in_scope[turn.thread.0 as usize] && turns.is_none_or(|wanted| wanted(turn))
        };
        let options = DecodeOptions {
            turns: Some(&is_wanted),
            ticks: needs.time,
            shares_code: self.shares_code,
            phrasing: match needs.frames {
                _ if !O::ADDS_UP || scope.within.is_some() => Phrasing::None,
                true => Phrasing::Framed,
                false => Phrasing::Any,
            },
            batch_bytes: needs.batch_bytes,
            ..DecodeOptions::default()
        };

        let shared = Shared {
            order: InOrder::new((vec![Stack::default(); thread_count], Vec::new())),
            // Adding up takes less than decoding, so one core can do either while the other decodes.
            plays_in_order: self.jobs.get() <= if O::ADDS_UP { 2 } else { 1 },
            has_frames: needs.frames || scope.within.is_some(),
            progress: self.progress,
        };
        let machine = || {
            Machine::new(Lookup::new(self.symbols, &self.catalog, scope.within.as_deref()), seeds)
        };
        let mut workers: Vec<_> =
            (0..self.jobs.get()).map(|_| Worker::new(&shared, machine(), make())).collect();
        decode(self.recording, &options, &mut workers);
        let observers = workers.into_iter().map(|worker| worker.observer).collect();
        let (stacks, notes) = shared.order.into_inner();
        let clocks = stacks.iter().map(|stack| stack.clock.instructions).collect();
        (observers, Findings { notes, clocks })
    }
}
