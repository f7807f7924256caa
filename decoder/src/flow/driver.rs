//! Shares a recording's slices among workers, in batches, and hands their pieces to consumers.

use std::collections::VecDeque;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::batch::decode_slices;
use super::engine::Engine;
use super::follower::{Draft, Shared};
use super::graph::Graph;
use super::lane::TimeNeeds;
use super::leg::Drafts;
use super::order::{Alarm, InOrder};
use super::phrase::Phrasing;
use super::piece::Piece;
use super::step::{Run, Steps};
use super::stitch::Seam;
use crate::code::Relocations;
use crate::{Decoder, Recording, Slice, Turn};

/// What to decode, and how to cut it. The flow does not depend on the cuts.
#[derive(Clone)]
pub struct DecodeOptions<'a> {
    /// Picks the turns to decode, as of some threads. `None` picks all.
    pub turns: Option<&'a (dyn Fn(&Turn) -> bool + Sync)>,
    /// Whether steps carry the trace's timestamps.
    pub ticks: bool,
    /// Which steps may be joined: see [`Steps::parts`]. That is several times faster.
    pub phrasing: Phrasing,
    /// Whether processes that run the same files may share their runs, which is several times faster
    /// where there are many. Their run-time addresses are then stand-ins, but for those of gaps:
    /// equal, and as far apart within a file, where the real ones are.
    pub shares_code: bool,
    /// About how many bytes of trace make a slice.
    pub slice_bytes: u64,
    /// About how many bytes of trace make a batch.
    pub batch_bytes: u64,
}

impl Default for DecodeOptions<'_> {
    fn default() -> Self {
        Self {
            turns: None,
            ticks: false,
            phrasing: Phrasing::None,
            shares_code: false,
            slice_bytes: 16 << 10,
            batch_bytes: 1 << 20,
        }
    }
}

/// Receives the flow that one worker decodes.
pub trait Consumer: Send {
    /// Whether a run that ends in a jump of any kind must be the last of its step, and of its
    /// phrase unless a call in that encloses it. The answer may depend only on that instruction and its target.
    fn ends_step(&mut self, _run: &Run) -> bool {
        false
    }

    /// Whether a step may go on past a call or jump, to end at the indirect jump that is all of the
    /// stub there. The answer may depend only on those two instructions and their targets.
    fn passes_through(&mut self, _entering: &Run, _stub: &Run) -> bool {
        false
    }

    /// Takes a batch. After a break no worker starts another, but those begun are delivered.
    fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()>;

    /// These steps and runs are about to be forgotten, and their ids reused. This happens when
    /// the worker's cache is full, and at the end.
    fn retire(&mut self, _steps: &Steps) {}
}

/// Pieces that follow each other in time. Other workers hold the batches before and after.
pub struct Batch<'a> {
    /// Its place in the order of all batches, from 0.
    pub index: usize,
    /// The pieces, in order.
    pub pieces: &'a [Piece],
    /// What the ids in the pieces mean.
    pub steps: &'a Steps,
    /// The bytes of trace in this batch.
    pub bytes: u64,
    /// The bytes of trace in all batches.
    pub total_bytes: u64,
    has_failed: &'a AtomicBool,
}

impl Batch<'_> {
    /// Runs `work` once every earlier batch has had its turn. Each batch must take exactly one.
    pub fn in_order<T, R>(&self, shared: &InOrder<T>, work: impl FnOnce(&mut T) -> R) -> R {
        shared.enter(self.index, self.has_failed, work)
    }
}

/// Decodes a recording on one thread for each consumer.
pub fn decode<C: Consumer>(
    recording: &Recording,
    options: &DecodeOptions<'_>,
    consumers: &mut [C],
) {
    let turn_of = |slice: &Slice| &recording.streams()[slice.stream].turns[slice.turn];
    let mut slices = recording.slices(options.slice_bytes);
    slices.retain(|slice| options.turns.is_none_or(|is_wanted| is_wanted(turn_of(slice))));
    let mut last_slices = vec![0; recording.threads().len()];
    let (mut batch_starts, mut filled) = (Vec::new(), u64::MAX);
    for (index, slice) in slices.iter().enumerate() {
        last_slices[turn_of(slice).thread.0 as usize] = index;
        if filled >= options.batch_bytes {
            batch_starts.push(index);
            filled = 0;
        }
        filled += size(std::slice::from_ref(slice));
    }
    batch_starts.push(slices.len());

    let mut turns = recording.streams().iter().flat_map(|stream| &stream.turns);
    let versions = turns.any(|turn| recording.space(turn.space).has_versions());
    let job = Job {
        recording,
        needs: TimeNeeds { ticks: options.ticks, versions },
        phrasing: options.phrasing,
        // libipt reads the addresses by itself.
        relocations: (options.shares_code && recording.decoder() == Decoder::Own)
            .then(|| recording.relocations()),
        total_bytes: size(&slices),
        slices,
        last_slices,
        batch_starts,
        next_batch: AtomicUsize::new(0),
        seams: InOrder::new(vec![Seam::START; recording.threads().len()]),
        is_stopped: AtomicBool::new(false),
        has_failed: AtomicBool::new(false),
    };
    let workers = consumers.len().min(job.batch_starts.len() - 1);
    let Some((first, others)) = consumers[..workers].split_first_mut() else { return };
    std::thread::scope(|scope| {
        for consumer in others {
            scope.spawn(|| job.work(consumer));
        }
        job.work(first);
    });
}

fn size(slices: &[Slice]) -> u64 {
    slices.iter().map(|slice| slice.range.end - slice.range.start).sum()
}

struct Job<'r> {
    recording: &'r Recording,
    needs: TimeNeeds,
    phrasing: Phrasing,
    relocations: Option<&'r Relocations>,
    slices: Vec<Slice>,
    total_bytes: u64,
    /// By thread.
    last_slices: Vec<usize>,
    /// The first slice of each batch, then the number of slices.
    batch_starts: Vec<usize>,
    next_batch: AtomicUsize,
    /// By thread.
    seams: InOrder<Vec<Seam>>,
    is_stopped: AtomicBool,
    has_failed: AtomicBool,
}

impl Job<'_> {
    fn work(&self, consumer: &mut impl Consumer) {
        /// Batches differ in cost, so a worker that would have to wait for its turn decodes on.
        const MOST_WAITING: usize = 3;
        let _alarm = Alarm(&self.has_failed);
        let mut engine = Engine::new(self.recording, self.relocations, self.phrasing);
        let mut drafts = Drafts::default();
        let mut waiting = VecDeque::new();
        loop {
            let may_go_on = match waiting.front() {
                Some(&(index, _)) => {
                    waiting.len() < MOST_WAITING
                        && !engine.is_full()
                        && !self.seams.is_turn_of(index)
                }
                None => true,
            };
            if may_go_on && let Some(index) = self.take_batch() {
                if engine.is_full() {
                    consumer.retire(&engine.graph.steps);
                    engine = Engine::new(self.recording, self.relocations, self.phrasing);
                }
                self.decode(
                    index,
                    &mut Shared { engine: &mut engine, boundaries: consumer },
                    &mut drafts,
                );
                waiting.push_back((index, std::mem::take(&mut drafts.finished)));
            } else if let Some((index, finished)) = waiting.pop_front() {
                let pieces = self.stitch(index, &mut engine.graph, finished);
                self.deliver(index, &pieces, &engine.graph.steps, consumer);
                drafts.spare.clear();
                drafts.spare.extend(pieces.into_iter().map(|piece| piece.steps));
            } else {
                return consumer.retire(&engine.graph.steps);
            }
        }
    }

    fn take_batch(&self) -> Option<usize> {
        let index = (!self.is_stopped.load(Relaxed)).then(|| self.next_batch.fetch_add(1, Relaxed));
        index.filter(|index| index + 1 < self.batch_starts.len())
    }

    fn slices_of(&self, batch: usize) -> &[Slice] {
        &self.slices[self.batch_starts[batch]..self.batch_starts[batch + 1]]
    }

    fn decode(&self, batch: usize, shared: &mut Shared<'_, '_>, drafts: &mut Drafts) {
        let slices = self.slices_of(batch);
        shared.engine.begin_batch(size(slices));
        decode_slices(shared, slices, self.needs, drafts);
        shared.engine.end_batch();
        for slice in slices {
            self.recording.release(slice.stream, slice.range.clone());
        }
    }

    fn stitch(
        &self,
        batch: usize,
        graph: &mut Graph<'_>,
        drafts: Vec<(usize, Draft)>,
    ) -> Vec<Piece> {
        self.seams.enter(batch, &self.has_failed, |seams| {
            let pieces = drafts.into_iter().map(|(number, mut draft)| {
                let number = self.batch_starts[batch] + number;
                let slice = &self.slices[number];
                let Turn { thread, space, .. } =
                    self.recording.streams()[slice.stream].turns[slice.turn];
                let is_last = self.last_slices[thread.0 as usize] == number;
                seams[thread.0 as usize].stitch(graph, &mut draft, space, is_last);
                let Draft { steps, events, times, .. } = draft;
                Piece { thread, is_last, steps, events, times }
            });
            pieces.collect()
        })
    }

    fn deliver(&self, index: usize, pieces: &[Piece], steps: &Steps, consumer: &mut impl Consumer) {
        let (bytes, total_bytes) = (size(self.slices_of(index)), self.total_bytes);
        let batch =
            Batch { index, pieces, steps, bytes, total_bytes, has_failed: &self.has_failed };
        if consumer.consume(&batch).is_break() {
            self.is_stopped.store(true, Relaxed);
        }
    }
}
