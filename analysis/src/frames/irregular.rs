//! Sorts out everything but a call and the return that matches it, and follows stubs.

use ptprof_decoder::{Arrival, Cause, CodeAddress, ExitKind, Run, Target};

use super::catalog::{CallKind, Edge, FunctionKey, Spot};
use super::effect::{Effect, Twist};
use super::idioms;
use super::machine::{FrameObserver, Machine};
use super::stack::{Link, UNKNOWN_ADDRESS};
use crate::Cost;
use crate::symbols::Role;

/// A target whose code is known.
#[derive(Clone, Copy)]
pub(super) struct Landing {
    pub address: u64,
    pub code: CodeAddress,
    pub spot: Spot,
}

impl Machine<'_, '_> {
    fn landing(&mut self, target: Target) -> Option<Landing> {
        let code = target.code?;
        Some(Landing { address: target.address, code, spot: self.lookup.spot(code) })
    }

    /// Applies an arrival that is not a return to the newest frame's return address.
    #[cold]
    pub fn arrive(&mut self, arrival: Arrival, clock: &Cost, observer: &mut impl FrameObserver) {
        // Where the code is missing a gap follows, which closes every frame.
        let Some(to) = self.landing(arrival.to) else { return };
        match arrival.cause {
            Cause::Unfiltered { left_by } => self.unfiltered(to, left_by, clock, observer),
            _ if self.stack.frames.len() == 1 => self.start(to, clock, observer),
            Cause::Start => {
                self.end(clock, observer);
                self.start(to, clock, observer);
            }
            Cause::Return { from } => self.stray_return(from, to, clock, observer),
            Cause::Resume { from, expected } => self.resume(from, expected, to, clock, observer),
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
        if run.kind == ExitKind::Return {
            // Another fiber may have stopped at the same address, so the return must not match.
            self.push_silent(Link::Switch, UNKNOWN_ADDRESS);
            return;
        }
        let Some(to) = run.target.and_then(|target| self.landing(target)) else { return };
        // A system call has a target only if the kernel is traced too.
        let is_call =
            matches!(run.kind, ExitKind::Call | ExitKind::IndirectCall | ExitKind::Syscall);
        match effect.twist {
            Twist::Switch => self.switch_fiber(to, clock, observer),
            Twist::Retpoline if self.is_pending() => {}
            Twist::Retpoline => self.pend(effect.edge, Link::Tail, self.top().return_address),
            Twist::Resolve => self.resolve(to.spot.function, clock, observer),
            Twist::V8(kind) => self.move_in_v8(kind, run, effect.edge, to, clock, observer),
            Twist::None if is_call => {
                self.open(effect.edge, to.spot.function, Link::Call, run.end(), clock, observer);
            }
            Twist::None if self.is_pending() => self.leave_stub(to, clock, observer),
            Twist::None if to.spot.is_entry => {
                self.tail_call(effect.edge, to.spot.function, clock, observer);
            }
            Twist::None => self.unwind(to, clock, observer),
        }
        self.mark_if_set_jump(to);
    }

    /// A stub or the resolver jumps to `function`, but the call that led there was not seen.
    #[cold]
    pub(super) fn enter_unseen(
        &mut self,
        function: FunctionKey,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let edge = self.edge_key(Edge::without_site(function, CallKind::Untraced));
        self.tail_call(edge, function, clock, observer);
    }

    /// A stub goes on by a return, as a retpoline does, or into the middle of a function.
    fn leave_stub(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        if to.spot.role == Role::Stub {
            return;
        }
        let is_jump = self.top().link == Link::Tail;
        if !is_jump || to.spot.is_entry && to.spot.function != self.top().function {
            self.forward(to.spot.function, clock, observer);
        } else {
            // A jump table, most likely.
            self.close(clock, true, observer);
        }
    }

    fn stray_return(
        &mut self,
        from: CodeAddress,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let call = self.newest_call();
        if self.return_in_v8(call, to, clock, observer) {
            return;
        }
        let frame = self.stack.frames[call];
        if frame.link == Link::Switch {
            self.close(clock, true, observer);
            self.switch_fiber(to, clock, observer);
        } else if self.is_pending() && idioms::is_retpoline_return(from, self.lookup.symbols) {
            self.leave_stub(to, clock, observer);
            self.mark_if_set_jump(to);
        } else if frame.link == Link::Signal {
            self.leave_handler(call, to, clock, observer);
        } else if call == 1 && frame.return_address == UNKNOWN_ADDRESS {
            self.infer_outer(to, clock, observer);
        } else if let Some(index) = self.catcher(to) {
            self.close_above(index, clock, observer);
        } else if to.spot.is_entry {
            // `push`, then `ret`, is a jump.
            self.enter_unseen(to.spot.function, clock, observer);
        } else if self.lookup.symbols.is_generated(to.code.object) {
            // A JIT compiler has pointed the return address at a new version of the caller.
            self.close_above((call - 1).max(1), clock, observer);
        } else {
            self.unwind(to, clock, observer);
        }
    }

    /// The index of the frame that the next return would end last.
    pub(super) fn newest_call(&self) -> usize {
        self.stack.frames.iter().rposition(|frame| frame.link != Link::Tail).unwrap_or(0).max(1)
    }

    /// The thread is back from code that an address filter leaves out.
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
        match (self.stack.frames.len(), to.spot.is_entry) {
            (1, true) => self.start_at_entry(to, CallKind::Untraced, clock, observer),
            (1, false) => self.start(to, clock, observer),
            (_, true) => {
                let edge = self.edge_key(Edge::without_site(to.spot.function, CallKind::Untraced));
                self.open(edge, to.spot.function, Link::Call, UNKNOWN_ADDRESS, clock, observer);
            }
            (_, false) => self.unwind(to, clock, observer),
        }
    }
}
