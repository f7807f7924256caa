//! The top of the stack, held in registers while calls and returns follow each other.

use super::catalog::{EdgeKey, FunctionKey};
use super::effect::{After, Effect};
use super::machine::{EdgeState, FrameObserver, Machine};
use super::stack::{Frame, Link};
use crate::Cost;

/// A view of a [`Machine`] through which frames are opened and closed.
pub(crate) struct Live<'m, 'a, 'r> {
    /// Its vectors are left alone while these point into them, and its frames' length lags.
    machine: &'m mut Machine<'a, 'r>,
    top: *mut Frame,
    /// The last frame for which there is room.
    limit: *mut Frame,
    functions: *mut [u32],
    edges: *mut [EdgeState],
}

/// How a frame is opened.
#[derive(Clone, Copy)]
pub(super) struct Opening {
    pub edge: EdgeKey,
    pub function: FunctionKey,
    pub link: Link,
    pub return_address: u64,
    pub flags: u8,
}

impl<'m, 'a, 'r> Live<'m, 'a, 'r> {
    /// The machine must have taken up a stack.
    #[inline(always)]
    pub fn new(machine: &'m mut Machine<'a, 'r>) -> Self {
        let (top, limit, functions, edges) = Self::pointers(machine);
        Self { machine, top, limit, functions, edges }
    }

    #[inline(always)]
    fn pointers(
        machine: &mut Machine<'_, '_>,
    ) -> (*mut Frame, *mut Frame, *mut [u32], *mut [EdgeState]) {
        let frames = &mut machine.stack.frames;
        assert!(!frames.is_empty(), "there is a floor");
        let last = frames.as_mut_ptr().wrapping_sub(1);
        let (top, limit) = (last.wrapping_add(frames.len()), last.wrapping_add(frames.capacity()));
        (top, limit, &raw mut *machine.functions, &raw mut *machine.edges)
    }

    #[inline(always)]
    fn write_back(&mut self) {
        let frames = &mut self.machine.stack.frames;
        // SAFETY: `top` is within the capacity, and the frames up to it have been written.
        unsafe { frames.set_len(self.top.offset_from_unsigned(frames.as_ptr()) + 1) };
    }

    /// Lends the whole machine, for all that is rare.
    #[inline(always)]
    pub fn with_machine<T>(&mut self, work: impl FnOnce(&mut Machine<'a, 'r>) -> T) -> T {
        self.write_back();
        // Should `work` panic, `drop` finds nothing to write back.
        self.top = std::ptr::null_mut();
        let result = work(self.machine);
        (self.top, self.limit, self.functions, self.edges) = Self::pointers(self.machine);
        result
    }

    #[inline(always)]
    pub fn top(&self) -> &Frame {
        // SAFETY: it points at a frame, as the floor is never closed.
        unsafe { &*self.top }
    }

    /// How many visible frames each function, and each edge, has on the stack.
    #[inline(always)]
    fn counts(&mut self) -> (&mut [u32], &mut [EdgeState]) {
        // SAFETY: they are the machine's, which `self` borrows.
        unsafe { (&mut *self.functions, &mut *self.edges) }
    }

    /// Whether any of these functions has a visible frame on the stack.
    #[inline(always)]
    pub fn has_any(&mut self, functions: &[FunctionKey; 4]) -> bool {
        let counts = self.counts().0;
        functions.iter().fold(0, |any, function| any | counts[function.0 as usize]) != 0
    }

    /// Moves the clock on to a timestamp, and returns the time that the thread has spent since
    /// the last. The first after a gap dates the frames instead: the time before it is unknown.
    #[inline(always)]
    pub fn tick(&mut self, time_ns: u64, clock: &mut Cost) -> u64 {
        let elapsed = time_ns.saturating_sub(clock.time_ns);
        clock.time_ns += elapsed;
        if self.machine.stack.has_time {
            return elapsed;
        }
        self.with_machine(|machine| machine.date_frames(clock.time_ns));
        0
    }

    /// Closes the frames that a return to `address` ends, if they are the newest.
    #[inline(always)]
    pub fn try_return(
        &mut self,
        address: u64,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) -> bool {
        if self.top().return_address != address {
            return false;
        }
        while self.close(clock, true, observer) == Link::Tail {}
        true
    }

    #[inline(always)]
    pub(super) fn open(
        &mut self,
        opening: Opening,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let Opening { edge, function, link, return_address, mut flags } = opening;
        let Frame { mut height, flags: caller, .. } = *self.top();
        if caller & Frame::HIDDEN != 0 && !self.machine.lookup.is_shown(function) {
            flags = Frame::HIDDEN | Frame::SILENT;
        } else {
            let (functions, edges) = self.counts();
            let of_function = &mut functions[function.0 as usize];
            let of_edge = &mut edges[edge.0 as usize].frames;
            flags |= (u8::from(*of_function != 0) * Frame::NESTED)
                | (u8::from(*of_edge != 0) * Frame::EDGE_NESTED)
                | ((caller & Frame::NESTED) * Frame::CALLER_NESTED);
            *of_function += 1;
            *of_edge += 1;
            height += 1;
        }
        self.push(Frame { start: *clock, return_address, edge, function, height, link, flags });
        if flags & Frame::SILENT == 0 {
            observer.open(self.top());
        }
    }

    #[inline(always)]
    fn push(&mut self, frame: Frame) {
        if self.top == self.limit {
            self.with_machine(Machine::make_room);
        }
        // SAFETY: `top` is below `limit`.
        unsafe {
            self.top = self.top.add(1);
            self.top.write(frame);
        }
    }

    /// Closes the top frame, which must not be the floor.
    #[inline(always)]
    pub(super) fn close(
        &mut self,
        clock: &Cost,
        has_end: bool,
        observer: &mut impl FrameObserver,
    ) -> Link {
        let floor = self.machine.stack.frames.as_ptr();
        assert!(self.top.cast_const() != floor, "the floor is never closed");
        // SAFETY: the frames from the floor to `top` have been written.
        let (frame, below) = unsafe {
            (&*self.top, std::slice::from_raw_parts(floor, self.top.offset_from_unsigned(floor)))
        };
        self.top = self.top.wrapping_sub(1);
        let link = frame.link;
        if frame.is_visible() {
            let (functions, edges) = self.counts();
            functions[frame.function.0 as usize] -= 1;
            edges[frame.edge.0 as usize].frames -= 1;
            observer.close(frame, below, clock, has_end);
        }
        link
    }

    /// Applies an effect of a run if it is a plain call or tail call, and says whether it was.
    #[inline(always)]
    pub fn try_call(
        &mut self,
        effect: &Effect,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) -> bool {
        let Effect { edge, function, return_address, after, .. } = *effect;
        let (link, return_address) = match after {
            After::Call => (Link::Call, return_address),
            After::TailCall if self.top().link != Link::Tail => {
                (Link::Tail, self.top().return_address)
            }
            _ => return false,
        };
        self.open(Opening { edge, function, link, return_address, flags: 0 }, clock, observer);
        true
    }
}

impl Drop for Live<'_, '_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.top.is_null() {
            self.write_back();
        }
    }
}
