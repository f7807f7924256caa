//! Everything but a call and the return that matches it: signals, `longjmp`, exceptions, and
//! flow that begins in mid-stack.

use ptprof_decoder::{Arrival, Cause, CodeAddress, ExitKind, Run, Target};

use super::catalog::{CallKind, Edge, FunctionKey, Spot};
use super::effect::Effect;
use super::machine::{FrameObserver, Machine};
use super::stack::{JumpMark, Link, Outer, UNKNOWN_ADDRESS};
use crate::Cost;
use crate::symbols::Role;

/// The length of the instruction that the kernel backs up over to restart a system call.
const SYSCALL_BYTES: u64 = 2;

/// A target whose code is known.
#[derive(Clone, Copy)]
struct Landing {
    address: u64,
    code: CodeAddress,
    spot: Spot,
}

impl Machine<'_, '_> {
    fn landing(&mut self, target: Target) -> Option<Landing> {
        target.code.map(|code| Landing {
            address: target.address,
            code,
            spot: self.lookup.spot(code),
        })
    }

    /// Applies an arrival that is not a return to the newest frame's return address.
    #[cold]
    pub fn arrive(&mut self, arrival: Arrival, clock: &Cost, observer: &mut impl FrameObserver) {
        // Where the code is missing a gap follows, which closes every frame.
        let Some(to) = self.landing(arrival.to) else { return };
        match arrival.cause {
            _ if self.stack.frames.len() == 1 => self.start(to, arrival.cause, clock, observer),
            Cause::Start => {
                self.end(clock, observer);
                self.start(to, arrival.cause, clock, observer);
            }
            Cause::Return { .. } => self.stray_return(to, clock, observer),
            Cause::Resume { from, expected } => {
                let site = from.map(|from| from.0).or(expected.code);
                let is_syscall = matches!(from, Some((_, ExitKind::Syscall)));
                let is_restart =
                    is_syscall && to.address == expected.address.wrapping_sub(SYSCALL_BYTES);
                if is_syscall && self.top().link == Link::Restorer {
                    self.return_from_signal(to, site, clock, observer);
                } else if !is_restart {
                    self.divert(to, site, expected.address, clock, observer);
                }
            }
            Cause::Unfiltered { left_by } => self.unfiltered(to, left_by, clock, observer),
        }
    }

    /// Applies the last run of a step whose effect is irregular.
    #[cold]
    pub fn leave(
        &mut self,
        run: &Run,
        effect: &Effect,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let Some(to) = run.target.and_then(|target| self.landing(target)) else { return };
        // A system call has a target only if the kernel is traced too.
        if matches!(run.kind, ExitKind::Call | ExitKind::IndirectCall | ExitKind::Syscall) {
            self.open(effect.edge, to.spot.function, Link::Call, run.end(), clock, observer);
        } else if self.is_pending() {
            self.leave_stub(to, clock, observer);
        } else if to.spot.is_entry {
            self.tail_call(effect.edge, to.spot.function, clock, observer);
        } else {
            self.unwind(to, clock, observer);
        }
        if to.spot.role == Role::SetJump && to.spot.is_entry {
            self.mark_set_jump();
        }
    }

    /// Closes every frame, because the flow ends or breaks off.
    pub fn end(&mut self, clock: &Cost, observer: &mut impl FrameObserver) {
        while self.stack.frames.len() > 1 {
            self.close(clock, false, observer);
        }
        self.stack.marks.clear();
        self.stack.signals.clear();
        self.stack.has_time = false;
    }

    /// Moves the clock on to a timestamp, and returns the time that the thread has spent since
    /// the last. The first of an epoch dates the frames instead: the time before it is unknown.
    #[inline]
    pub fn tick(&mut self, time_ns: u64, clock: &mut Cost) -> u64 {
        let elapsed = time_ns.saturating_sub(clock.time_ns);
        clock.time_ns += elapsed;
        if self.stack.has_time {
            return elapsed;
        }
        self.stack.has_time = true;
        self.stack.frames.iter_mut().for_each(|frame| frame.start.time_ns = clock.time_ns);
        0
    }

    /// Begins an epoch, on the outer frames that an earlier pass found for it.
    fn start(
        &mut self,
        to: Landing,
        cause: Cause,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        if matches!(cause, Cause::Unfiltered { .. }) && to.spot.is_entry {
            return self.open_unsited(
                to.spot.function,
                CallKind::Untraced,
                UNKNOWN_ADDRESS,
                clock,
                observer,
            );
        }
        self.stack.epoch += 1;
        let mut return_address = UNKNOWN_ADDRESS;
        let seeds = self.seeds.get(&(self.thread, self.stack.epoch));
        for outer in seeds.into_iter().flatten().rev() {
            self.open_unsited(outer.function, CallKind::Outer, return_address, clock, observer);
            return_address = outer.address;
        }
        self.open_unsited(to.spot.function, CallKind::Outer, return_address, clock, observer);
    }

    fn open_unsited(
        &mut self,
        callee: FunctionKey,
        kind: CallKind,
        return_address: u64,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let edge = self.edge_key(Edge { site: None, return_address: None, callee, kind });
        let link = if kind == CallKind::Outer { Link::Outer } else { Link::Call };
        self.open(edge, callee, link, return_address, clock, observer);
    }

    /// A stub or the resolver jumps to `function`, but the call that led there was not seen.
    pub(super) fn enter_unseen(
        &mut self,
        function: FunctionKey,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let edge =
            Edge { site: None, return_address: None, callee: function, kind: CallKind::Untraced };
        let edge = self.edge_key(edge);
        self.tail_call(edge, function, clock, observer);
    }

    /// A stub goes on by a return, as a retpoline does, or into the middle of a function.
    fn leave_stub(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        if to.spot.role == Role::Stub {
            return;
        }
        let is_jump = self.top().link == Link::Tail;
        if !is_jump || to.spot.is_entry && to.spot.function != self.top().function {
            return self.forward(to.spot.function, clock, observer);
        }
        self.close(clock, true, observer);
        if to.spot.function != self.top().function {
            self.unwind(to, clock, observer);
        }
    }

    fn stray_return(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        let call = self.newest_call();
        if self.is_pending() && self.stack.frames[call].link != Link::Signal {
            self.leave_stub(to, clock, observer);
        } else if self.stack.frames[call].link == Link::Signal {
            self.close_above(call - 1, clock, observer);
            // A handler that the runtime injected, as Go's preemption is, returns straight back.
            if self.struck_at(call) != Some(to.address) {
                self.push_silent(Link::Restorer, UNKNOWN_ADDRESS);
            }
        } else if self.stack.frames[call].return_address == UNKNOWN_ADDRESS
            && call == 1
            && !to.spot.is_entry
            && self.catcher(to).is_none()
        {
            self.infer_outer(to, clock, observer);
        } else {
            self.unwind(to, clock, observer);
        }
    }

    /// The index of the frame that the next return would end last.
    fn newest_call(&self) -> usize {
        self.stack.frames.iter().rposition(|frame| frame.link != Link::Tail).unwrap_or(0).max(1)
    }

    /// Where the signal struck whose frame has, or had, this index.
    fn struck_at(&self, index: usize) -> Option<u64> {
        self.stack.signals.iter().rfind(|signal| signal.0 == index).map(|signal| signal.1)
    }

    /// The kernel sent the thread elsewhere than where it stood.
    fn divert(
        &mut self,
        to: Landing,
        site: Option<CodeAddress>,
        struck_at: u64,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        // Without symbols a handler is no entry, but neither is it in a function that is running.
        if !to.spot.is_entry && self.newest_frame_of(to.spot.function).is_some() {
            return self.unwind(to, clock, observer);
        }
        let index = self.stack.frames.len();
        self.stack.signals.retain(|signal| signal.0 < index);
        self.stack.signals.push((index, struck_at));
        let callee = to.spot.function;
        let edge =
            self.edge_key(Edge { site, return_address: None, callee, kind: CallKind::Signal });
        self.open(edge, callee, Link::Signal, UNKNOWN_ADDRESS, clock, observer);
    }

    fn return_from_signal(
        &mut self,
        to: Landing,
        site: Option<CodeAddress>,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let struck_at = self.struck_at(self.stack.frames.len() - 1).unwrap_or(UNKNOWN_ADDRESS);
        self.close(clock, true, observer);
        if to.address != struck_at && to.address != struck_at.wrapping_sub(SYSCALL_BYTES) {
            // Another signal was due, or the handler rewrote its context.
            self.divert(to, site, struck_at, clock, observer);
        }
    }

    fn unfiltered(
        &mut self,
        to: Landing,
        left_by: ExitKind,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        // A function that jumps out of the filter is taken to have ended in a tail call.
        if left_by == ExitKind::Return || to.spot.is_entry && left_by == ExitKind::Jump {
            self.close_above(self.newest_call() - 1, clock, observer);
        }
        if to.spot.is_entry {
            self.open_unsited(
                to.spot.function,
                CallKind::Untraced,
                UNKNOWN_ADDRESS,
                clock,
                observer,
            );
        } else {
            self.unwind(to, clock, observer);
        }
    }

    /// Notes that the caller of the newest call can be come back to, where that call returns.
    fn mark_set_jump(&mut self) {
        let call = self.newest_call();
        let frame_start = self.stack.frames[call - 1].start.instructions;
        let address = self.stack.frames[call].return_address;
        let mark = JumpMark { frame: call - 1, frame_start, address };
        while self.stack.marks.last().is_some_and(|last| !self.is_live(last)) {
            self.stack.marks.pop();
        }
        let mut same_frame =
            self.stack.marks.iter().rev().take_while(|old| old.frame == mark.frame);
        if !same_frame.any(|old| *old == mark) {
            self.stack.marks.push(mark);
        }
    }

    fn is_live(&self, mark: &JumpMark) -> bool {
        self.stack
            .frames
            .get(mark.frame)
            .is_some_and(|frame| frame.start.instructions == mark.frame_start)
    }

    /// Control has left the newest function for the middle of another, and not by a return.
    fn unwind(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        match self.catcher(to).or_else(|| self.newest_frame_of(to.spot.function)) {
            Some(index) => self.close_above(index, clock, observer),
            None if self.stack.frames.get(1).is_none_or(|outermost| !outermost.has_start()) => {
                self.infer_outer(to, clock, observer);
            }
            None => {}
        }
    }

    /// The index of the frame that is waiting to go on at exactly this address: after a call,
    /// after `setjmp`, or at a landing pad.
    fn catcher(&self, to: Landing) -> Option<usize> {
        let marks = self.stack.marks.iter();
        let mark = marks.rev().find(|mark| mark.address == to.address && self.is_live(mark));
        mark.map(|mark| mark.frame).or_else(|| {
            self.stack.frames.windows(2).rposition(|pair| {
                let (caller, callee) = (&pair[0], &pair[1]);
                let lands = || {
                    let returns_to = self.lookup.edge(callee.edge).return_address;
                    returns_to.and_then(|at| self.lookup.symbols.landing_pad(at))
                        == Some(to.code.address)
                };
                callee.link != Link::Tail
                    && (callee.return_address == to.address
                        || callee.link == Link::Call
                            && caller.function == to.spot.function
                            && lands())
            })
        })
    }

    fn newest_frame_of(&self, function: FunctionKey) -> Option<usize> {
        self.stack.frames.iter().rposition(|frame| frame.function == function)
    }

    /// The thread has gone back to a frame below all that were known.
    fn infer_outer(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        self.close_above(0, clock, observer);
        self.open_unsited(to.spot.function, CallKind::Outer, UNKNOWN_ADDRESS, clock, observer);
        let outer = Outer { function: to.spot.function, address: to.address };
        self.unseeded.entry((self.thread, self.stack.epoch)).or_default().push(outer);
    }
}
