//! Opens and closes frames, for the calls and returns that need no second thought.

use std::sync::Arc;

use ptprof_decoder::ThreadId;
use rustc_hash::FxHashSet;

use super::catalog::{Edge, EdgeKey, FunctionKey, Lookup};
use super::effect::{After, Effect};
use super::live::{Live, Opening};
use super::seeds::Seeds;
use super::stack::{Frame, Link, Stack};
use super::stretches::{Note, Stretch};
use crate::Cost;

/// Is told of each visible frame.
pub trait FrameObserver {
    /// The flow goes on in this thread with these frames, from the outermost on, of which
    /// some are not [visible](Frame::is_visible). Frames that were open before are not closed.
    fn switch(&mut self, _thread: ThreadId, _frames: &[Frame], _clock: &Cost) {}

    /// A frame is opened.
    fn open(&mut self, _frame: &Frame) {}

    /// The newest visible frame is closed, above these others. Without `has_end`, only the
    /// trace ends there, or its fiber is switched out.
    fn close(&mut self, _frame: &Frame, _below: &[Frame], _clock: &Cost, _has_end: bool) {}
}

impl FrameObserver for () {}

pub(crate) struct Machine<'a, 'r> {
    pub lookup: Lookup<'a, 'r>,
    pub stack: Stack,
    pub(super) thread: ThreadId,
    pub(super) seeds: &'a Seeds,
    /// The finished stretches that the seeds know nothing of.
    pub notes: Vec<Note>,
    pub(super) distinct_stretches: FxHashSet<Arc<Stretch>>,
    /// How many visible frames each function has on the stack, by key.
    pub(super) functions: Vec<u32>,
    pub(super) edges: Vec<EdgeState>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct EdgeState {
    /// How many visible frames on the stack it has opened.
    pub frames: u32,
    /// For an edge to a stub, the edge that it turned out to be last time.
    forwarded: Option<(FunctionKey, EdgeKey)>,
}

impl<'a, 'r> Machine<'a, 'r> {
    pub fn new(lookup: Lookup<'a, 'r>, seeds: &'a Seeds) -> Self {
        let (functions, edges) = (Vec::new(), Vec::new());
        let (stack, notes, distinct_stretches) = Default::default();
        Self {
            lookup,
            stack,
            thread: ThreadId(0),
            seeds,
            notes,
            distinct_stretches,
            functions,
            edges,
        }
    }

    /// Takes up a thread's stack. The previous one must have been put away.
    pub fn take_up(&mut self, thread: ThreadId, stack: Stack) {
        (self.thread, self.stack) = (thread, stack);
        if self.stack.frames.is_empty() {
            let flags = if self.lookup.shows_everything() { 0 } else { Frame::HIDDEN };
            self.stack.frames.push(Frame::floor(flags));
        }
        self.cover_keys();
        self.count_frames(1);
    }

    pub fn put_away(&mut self) -> Stack {
        self.count_frames(-1);
        std::mem::take(&mut self.stack)
    }

    fn count_frames(&mut self, change: i32) {
        for frame in self.stack.frames.iter().filter(|frame| frame.is_visible()) {
            let function = &mut self.functions[frame.function.0 as usize];
            let edge = &mut self.edges[frame.edge.0 as usize].frames;
            *function = function.wrapping_add_signed(change);
            *edge = edge.wrapping_add_signed(change);
        }
    }

    /// Makes room for every key that has been given out.
    pub(super) fn cover_keys(&mut self) {
        let (functions, edges) = self.lookup.key_counts();
        self.functions.resize(functions, 0);
        self.edges.resize(edges, EdgeState::default());
    }

    #[cold]
    pub(super) fn edge_key(&mut self, edge: Edge) -> EdgeKey {
        let key = self.lookup.edge_key(edge);
        self.cover_keys();
        key
    }

    #[cold]
    pub(super) fn make_room(&mut self) {
        self.stack.frames.reserve(1);
    }

    /// Takes up a stack of no thread, on which to try out calls that return.
    pub fn take_up_stage(&mut self, is_nested: bool) {
        let frames = vec![Frame::floor(if is_nested { Frame::NESTED } else { 0 })];
        self.take_up(ThreadId(0), Stack { frames, ..Stack::default() });
    }

    pub fn frames(&self) -> &[Frame] {
        &self.stack.frames
    }

    #[inline(always)]
    pub fn top(&self) -> &Frame {
        self.stack.frames.last().expect("there is a floor")
    }

    /// Gives the open frames the first timestamp since the flow began or broke off.
    #[cold]
    pub(super) fn date_frames(&mut self, time_ns: u64) {
        self.stack.has_time = true;
        self.stack.frames.iter_mut().for_each(|frame| frame.start.time_ns = time_ns);
    }

    /// Applies any effect of a run but [`After::Irregular`].
    #[inline(always)]
    pub fn after(&mut self, effect: &Effect, clock: &Cost, observer: &mut impl FrameObserver) {
        let Effect { edge, function, return_address, .. } = *effect;
        match effect.after {
            After::Nothing | After::Tick | After::Irregular => {}
            After::Call => self.open(edge, function, Link::Call, return_address, clock, observer),
            After::CallStub => self.pend(edge, Link::Call, return_address),
            After::JumpToStub => self.pend(edge, Link::Tail, self.top().return_address),
            After::TailCall => self.tail_call(edge, function, clock, observer),
            After::Forward => self.forward(function, clock, observer),
            After::Resolve => self.resolve(function, clock, observer),
            After::Stray => {
                if let Some(index) = self.in_tail_chain(function) {
                    self.close_above(index, clock, observer);
                }
            }
        }
    }

    #[inline(always)]
    pub(super) fn open(
        &mut self,
        edge: EdgeKey,
        function: FunctionKey,
        link: Link,
        return_address: u64,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        self.open_with(Opening { edge, function, link, return_address, flags: 0 }, clock, observer);
    }

    #[inline(never)]
    pub(super) fn open_with(
        &mut self,
        opening: Opening,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        Live::new(self).open(opening, clock, observer);
    }

    /// Closes the top frame, which must not be the floor.
    #[inline(never)]
    pub(super) fn close(
        &mut self,
        clock: &Cost,
        has_end: bool,
        observer: &mut impl FrameObserver,
    ) -> Link {
        Live::new(self).close(clock, has_end, observer)
    }

    #[cold]
    pub(super) fn close_above(
        &mut self,
        index: usize,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        while self.stack.frames.len() > index + 1 {
            self.close(clock, true, observer);
        }
    }

    /// Pushes a frame that observers do not see. The caller's steps go on in it.
    #[inline(always)]
    pub(super) fn push_silent(&mut self, link: Link, return_address: u64) -> &mut Frame {
        let Frame { edge, function, height, flags, .. } = *self.top();
        let flags = flags & (Frame::NESTED | Frame::HIDDEN) | Frame::SILENT;
        let start = Cost::default();
        self.stack.frames.push(Frame {
            start,
            return_address,
            edge,
            function,
            height,
            link,
            flags,
        });
        self.stack.frames.last_mut().expect("it was just pushed")
    }

    #[inline(always)]
    pub(super) fn pend(&mut self, edge: EdgeKey, link: Link, return_address: u64) {
        let frame = self.push_silent(link, return_address);
        (frame.edge, frame.flags) = (edge, frame.flags | Frame::PENDING);
    }

    pub(super) fn is_pending(&self) -> bool {
        self.top().flags & Frame::PENDING != 0
    }

    /// The call or jump that led to a stub turns out to be one of `function`.
    #[inline(always)]
    pub(super) fn forward(
        &mut self,
        function: FunctionKey,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        if self.is_pending() {
            self.replace_top(function, clock, observer);
        } else {
            self.enter_unseen(function, clock, observer);
        }
    }

    /// The resolver gives its frame up to the function that the caller meant.
    #[cold]
    pub(super) fn resolve(
        &mut self,
        function: FunctionKey,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        if matches!(self.top().link, Link::Call | Link::Tail) {
            self.replace_top(function, clock, observer);
        } else {
            self.enter_unseen(function, clock, observer);
        }
    }

    #[inline(always)]
    fn replace_top(
        &mut self,
        function: FunctionKey,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let Frame { edge: first, return_address, .. } = *self.top();
        let edge = match self.edges[first.0 as usize].forwarded {
            Some((known, edge)) if known == function => edge,
            _ => {
                let edge = self.edge_key(Edge { callee: function, ..self.lookup.edge(first) });
                self.edges[first.0 as usize].forwarded = Some((function, edge));
                edge
            }
        };
        match self.close(clock, true, observer) {
            Link::Tail => self.tail_call(edge, function, clock, observer),
            link => self.open(edge, function, link, return_address, clock, observer),
        }
    }

    /// A tail call nests in the jumper. In a loop of tail calls that would never end, so a
    /// function that the chain has already jumped to gives up its frame, with all above it.
    #[inline(always)]
    pub(super) fn tail_call(
        &mut self,
        edge: EdgeKey,
        function: FunctionKey,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        if self.top().link == Link::Tail
            && let Some(index) = self.in_tail_chain(function)
            && self.stack.frames[index].link == Link::Tail
        {
            self.close_above(index - 1, clock, observer);
        }
        self.open(edge, function, Link::Tail, self.top().return_address, clock, observer);
    }

    /// The index of the newest frame of `function` among those that the next return would end.
    fn in_tail_chain(&self, function: FunctionKey) -> Option<usize> {
        for (index, frame) in self.stack.frames.iter().enumerate().rev() {
            if frame.function == function {
                return Some(index);
            }
            if frame.link != Link::Tail {
                break;
            }
        }
        None
    }
}
