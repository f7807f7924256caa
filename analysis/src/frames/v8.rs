//! V8, the JavaScript engine of Node.js, which has no landing pads and builds frames by hand.
//!
//! To throw, it walks its stack until a frame has a handler, loads that frame's stack pointer and
//! jumps. Each frame that it passes made one call that is still open here, so the number of steps
//! in the walk names the catcher, even among interpreted frames, which all run the same code.

use ptprof_decoder::{CodeAddress, ExitKind, Run};

use super::catalog::{CallKind, Edge, EdgeKey, Spot};
use super::idioms;
use super::irregular::Landing;
use super::machine::{FrameObserver, Machine};
use super::stack::{Frame, Link};
use crate::Cost;
use crate::symbols::{Role, Symbols, V8Role};

/// Stands for the return address that [`V8Role::Reentry`] pushes. No code is there.
const PUSHED_ADDRESS: u64 = 1;

/// A call or jump of V8's that means more than it seems to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum V8Move {
    /// The search for a handler passes a frame.
    Pass,
    /// The jump to the handler.
    Catch,
    /// Any other jump to [`V8Role::Reentry`].
    Reenter,
}

impl V8Move {
    pub fn of(run: &Run, from: Spot, to: Spot, symbols: &Symbols<'_>) -> Option<Self> {
        match (run.kind, from.role, to.role) {
            (ExitKind::IndirectJump, ..) if idioms::is_v8_catch(run.last().at, symbols) => {
                Some(Self::Catch)
            }
            (ExitKind::Call, Role::V8(V8Role::Unwinder), Role::V8(V8Role::NextFrame)) => {
                Some(Self::Pass)
            }
            (_, _, Role::V8(V8Role::Reentry)) if to.is_entry => Some(Self::Reenter),
            _ => None,
        }
    }
}

impl Machine<'_, '_> {
    pub(super) fn move_in_v8(
        &mut self,
        kind: V8Move,
        run: &Run,
        edge: EdgeKey,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let return_address = match kind {
            V8Move::Pass => {
                self.stack.frames_passed = self.stack.frames_passed.saturating_add(1);
                Some(run.end())
            }
            V8Move::Catch => self.catch(to, clock, observer),
            V8Move::Reenter => Some(PUSHED_ADDRESS),
        };
        if let Some(address) = return_address {
            self.open(edge, to.spot.function, Link::Call, address, clock, observer);
        }
    }

    /// Closes the frames that an exception leaves. If the catcher is interpreted, `to` goes on
    /// in a call from the interpreter's loop, with this return address.
    fn catch(
        &mut self,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) -> Option<u64> {
        let passed = std::mem::take(&mut self.stack.frames_passed) as usize;
        let is_compiled = self.lookup.symbols.is_generated(to.code.object);
        let is_reentry = to.spot.role == Role::V8(V8Role::Reentry);
        let frames = &self.stack.frames;
        let calls = (2..frames.len()).rev().filter(|&index| frames[index].link != Link::Tail);
        // A frame that moved to faster code has left a call open that V8 has forgotten, so the
        // catcher may lie further down than the count says.
        let mut calls = calls.skip(passed.saturating_sub(1)).peekable();
        let counted = calls.peek().copied().filter(|_| passed != 0);
        let call = if is_compiled {
            let runs_target = self.runs_function_at(to);
            calls.find(|&call| runs_target(call - 1))
        } else if is_reentry && counted.is_some() {
            calls.find(|&call| self.is_dispatch(&frames[call])).or(counted)
        } else {
            counted
        };
        let Some(call) = call else {
            self.lose_stack(to, clock, observer);
            return None;
        };
        let call_frame = frames[call];
        self.close_above(call - 1, clock, observer);
        if is_reentry {
            return Some(PUSHED_ADDRESS);
        }
        // Stripping takes the names of V8's built-in code, but leaves those of its C++.
        (!is_compiled && self.is_dispatch(&call_frame)).then_some(call_frame.return_address)
    }

    /// Whether the interpreter's loop opened this frame.
    fn is_dispatch(&self, frame: &Frame) -> bool {
        let follows_dispatch = |at: CodeAddress| idioms::is_v8_dispatch(at, self.lookup.symbols);
        frame.return_address == PUSHED_ADDRESS
            || self.lookup.edge(frame.edge).return_address.is_some_and(follows_dispatch)
    }

    /// Applies a return to an address that V8 made up, and says whether it was one. `call` is the
    /// index of the newest call.
    pub(super) fn return_in_v8(
        &mut self,
        call: usize,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) -> bool {
        let function = to.spot.function;
        match (to.spot.is_entry, to.spot.role) {
            (true, Role::V8(V8Role::Reentry)) => {
                let edge = self.edge_key(Edge::without_site(function, CallKind::Untraced));
                self.open(edge, function, Link::Call, PUSHED_ADDRESS, clock, observer);
            }
            (true, Role::V8(V8Role::Deoptimized)) => {
                self.close_above((call - 1).max(1), clock, observer);
                self.enter_unseen(function, clock, observer);
            }
            (false, _) if self.stack.frames[call].return_address == PUSHED_ADDRESS => {
                self.close_above((call - 1).max(1), clock, observer);
            }
            _ => return false,
        }
        true
    }
}
