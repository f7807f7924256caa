//! Flow that begins in mid-stack: at the start of a trace, after a gap, or after a fiber switch.
//!
//! A *stretch* is one thread's flow from such a point to the next. The first pass starts each
//! stretch on one frame, and notes which outer frames it returns to and what stack it leaves
//! behind. [`Seeds`](super::Seeds) makes whole stacks of these notes, and later passes start on those.

use std::sync::Arc;

use ptprof_decoder::ThreadId;

use super::catalog::{CallKind, Edge, EdgeKey, FunctionKey};
use super::irregular::Landing;
use super::live::Opening;
use super::machine::{FrameObserver, Machine};
use super::stack::{Frame, Link, UNKNOWN_ADDRESS};
use crate::Cost;

/// How a stretch begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Beginning {
    /// What came before is unknown.
    Unknown,
    /// On a stack that may have been left earlier.
    Resumed,
    /// At the entry of the outermost function.
    Entry,
}

/// A place at which a frame went on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub function: FunctionKey,
    pub address: u64,
}

/// A frame without its clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Seed {
    pub function: FunctionKey,
    /// `None` if the call was not seen.
    pub edge: Option<EdgeKey>,
    /// It shares the return address of the frame below, and has none here.
    pub is_tail: bool,
    pub return_address: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Stretch {
    pub(super) beginning: Beginning,
    /// Where it began, then each outer frame that it returned to.
    pub(super) path: Vec<Place>,
    /// If it ended in a switch, the frames that it left, from that of the path's end on.
    pub(super) parked: Vec<Seed>,
}

/// A finished stretch, with its thread and the clock at its beginning.
pub(crate) type Note = (ThreadId, u64, Arc<Stretch>);

impl Machine<'_, '_> {
    /// The flow begins, or goes on after a gap.
    pub(super) fn start(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        self.begin_stretch(Beginning::Unknown, to, clock);
        self.open_seeds(to, clock, observer);
    }

    pub(super) fn start_at_entry(
        &mut self,
        to: Landing,
        kind: CallKind,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        self.begin_stretch(Beginning::Entry, to, clock);
        let edge = self.edge_key(Edge::without_site(to.spot.function, kind));
        self.open(edge, to.spot.function, Link::Call, UNKNOWN_ADDRESS, clock, observer);
    }

    /// The newest function has put another stack in place, and goes on at `to`.
    pub(super) fn switch_fiber(
        &mut self,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        // LLVM's unwinder installs a landing pad in the same way.
        let is_pad = self.lookup.symbols.is_landing_pad(to.code);
        match if is_pad { self.pad_owner(to) } else { self.grown_frame(to) } {
            Some(index) => self.close_above(index, clock, observer),
            None => self.take_up_other_stack(to, clock, observer),
        }
    }

    /// The thread goes on at `to`, and nothing tells how many frames it has left.
    pub(super) fn lose_stack(
        &mut self,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        self.close_all(clock, observer);
        self.start(to, clock, observer);
    }

    /// Closes every frame without an end, and opens those of the stack that `to` lies on.
    pub(super) fn take_up_other_stack(
        &mut self,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        if let Some((start, stretch)) = self.stack.stretch.take() {
            let indices = 1..self.stack.frames.len();
            let parked = indices.filter_map(|index| self.seed_of(index)).collect();
            self.stack.stretch = Some((start, Stretch { parked, ..stretch }));
        }
        // The function that switches is done: the stack goes on after its call.
        self.close_above(self.newest_call() - 1, clock, observer);
        self.close_all(clock, observer);
        if to.spot.is_entry {
            self.start_at_entry(to, CallKind::Fiber, clock, observer);
        } else {
            self.begin_stretch(Beginning::Resumed, to, clock);
            self.open_seeds(to, clock, observer);
        }
    }

    /// The thread has returned to a frame below all that were known.
    pub(super) fn infer_outer(
        &mut self,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        self.close_above(0, clock, observer);
        self.open_seed(Seed::outer(to.spot.function, UNKNOWN_ADDRESS), clock, observer);
        if let Some((_, stretch)) = &mut self.stack.stretch {
            stretch.path.push(Place { function: to.spot.function, address: to.address });
        }
    }

    /// Closes every frame, because the flow ends or breaks off.
    pub fn end(&mut self, clock: &Cost, observer: &mut impl FrameObserver) {
        self.close_all(clock, observer);
        self.end_stretch();
        self.stack.has_time = false;
    }

    fn close_all(&mut self, clock: &Cost, observer: &mut impl FrameObserver) {
        while self.stack.frames.len() > 1 {
            self.close(clock, false, observer);
        }
        self.stack.marks.clear();
        self.stack.signals.clear();
        self.stack.frames_passed = 0;
    }

    fn begin_stretch(&mut self, beginning: Beginning, to: Landing, clock: &Cost) {
        self.end_stretch();
        if self.seeds.is_open_question(self.thread, clock.instructions) {
            let path = vec![Place { function: to.spot.function, address: to.address }];
            let stretch = Stretch { beginning, path, parked: Vec::new() };
            self.stack.stretch = Some((clock.instructions, stretch));
        }
    }

    fn end_stretch(&mut self) {
        let Some((clock, stretch)) = self.stack.stretch.take() else { return };
        let lacked_frames = match stretch.beginning {
            Beginning::Unknown => stretch.path.len() > 1,
            Beginning::Resumed => true,
            Beginning::Entry => false,
        };
        if lacked_frames || !stretch.parked.is_empty() {
            // Fibers go round in circles, so most notes are the same few.
            let known = self.distinct_stretches.get(&stretch).cloned();
            let stretch = known.unwrap_or_else(|| {
                let stretch = Arc::new(stretch);
                self.distinct_stretches.insert(stretch.clone());
                stretch
            });
            self.notes.push((self.thread, clock, stretch));
        }
    }

    fn seed_of(&self, index: usize) -> Option<Seed> {
        let Frame { function, edge, link, return_address, flags, .. } = self.stack.frames[index];
        let (edge, return_address) = match link {
            _ if flags & Frame::PENDING != 0 => return None,
            Link::Restorer | Link::Switch => return None,
            Link::Outer => (None, return_address),
            Link::Call => (Some(edge), return_address),
            Link::Tail => (Some(edge), UNKNOWN_ADDRESS),
            // Go preempts a goroutine from a handler that returns straight to that address.
            Link::Signal => (Some(edge), self.signal_of(index).struck_at),
        };
        Some(Seed { function, edge, is_tail: link == Link::Tail, return_address })
    }

    fn open_seeds(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        let mut seeds = self.seeds.stack_at(self.thread, clock.instructions);
        if seeds.first().is_none_or(|top| top.function != to.spot.function) {
            seeds = vec![Seed::outer(to.spot.function, UNKNOWN_ADDRESS)];
        }
        for seed in seeds.into_iter().rev() {
            self.open_seed(seed, clock, observer);
        }
    }

    fn open_seed(&mut self, seed: Seed, clock: &Cost, observer: &mut impl FrameObserver) {
        let Seed { function, edge, is_tail, return_address } = seed;
        let (link, return_address) = match edge {
            _ if is_tail => (Link::Tail, self.top().return_address),
            Some(_) => (Link::Call, return_address),
            None => (Link::Outer, return_address),
        };
        let flags = if edge.is_some() { Frame::RESUMED } else { 0 };
        let edge =
            edge.unwrap_or_else(|| self.edge_key(Edge::without_site(function, CallKind::Outer)));
        self.open_with(Opening { edge, function, link, return_address, flags }, clock, observer);
    }
}

impl Seed {
    pub fn outer(function: FunctionKey, return_address: u64) -> Self {
        Seed { function, edge: None, is_tail: false, return_address }
    }
}
