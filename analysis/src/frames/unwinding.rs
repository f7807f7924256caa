//! `longjmp` and exceptions: finds the frame that control has gone back to.

use ptprof_decoder::CodeAddress;

use super::irregular::Landing;
use super::machine::{FrameObserver, Machine};
use super::stack::{Frame, JumpMark, Link};
use crate::Cost;
use crate::symbols::Role;

impl Machine<'_, '_> {
    /// Control has left the newest function for the middle of another, and not by its return.
    pub(super) fn unwind(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        match self.catcher(to).or_else(|| self.newest_frame_in(to)) {
            Some(index) => self.close_above(index, clock, observer),
            // Nothing shows whether that frame lies further down this stack or on another one.
            None => self.take_up_other_stack(to, clock, observer),
        }
    }

    /// The newest frame that is running the function around `to`.
    pub(super) fn newest_frame_in(&self, to: Landing) -> Option<usize> {
        let runs_target = self.runs_function_at(to);
        (1..self.stack.frames.len()).rfind(|&index| runs_target(index))
    }

    /// Tells by its index whether a frame is running the function around `to`. It may have begun in
    /// another: a JIT compiler moves a frame from its interpreter into compiled code by a jump.
    pub(super) fn runs_function_at(&self, to: Landing) -> impl Fn(usize) -> bool {
        let part = self.lookup.symbols.function_at(to.code).range;
        let bias = to.address.wrapping_sub(to.code.address);
        let frames = &self.stack.frames;
        move |index| {
            let callee = frames.get(index + 1).filter(|callee| callee.link == Link::Call);
            frames[index].function == to.spot.function
                || callee.is_some_and(|it| part.contains(&it.return_address.wrapping_sub(bias)))
        }
    }

    /// The index of the frame that is waiting to go on at exactly this address: at a landing pad,
    /// after `setjmp`, or after a call.
    pub(super) fn catcher(&self, to: Landing) -> Option<usize> {
        // A pad often follows a call that never returns, so it may be a return address too.
        if self.lookup.symbols.is_landing_pad(to.code) {
            return self.pad_owner(to);
        }
        let mut marks = self.stack.marks.iter();
        let mark = marks.rfind(|mark| mark.address == to.address && self.is_live(mark));
        mark.map(|mark| mark.frame)
            .or_else(|| self.caller_of(|callee| callee.return_address == to.address))
    }

    /// The newest frame whose call in progress has this landing pad. In a recursion, that need
    /// not be the function's newest frame.
    pub(super) fn pad_owner(&self, to: Landing) -> Option<usize> {
        let symbols = self.lookup.symbols;
        let object = symbols.base_object(to.code.object);
        self.caller_of(|callee| {
            let edge = self.lookup.edge(callee.edge);
            // With `-fnon-call-exceptions`, a signal handler throws from any instruction.
            let past =
                |site: CodeAddress| CodeAddress { address: site.address.wrapping_add(1), ..site };
            edge.site.is_some_and(|site| {
                symbols.base_object(site.object) == object
                    && symbols.landing_pad(past(site)) == Some(to.code.address)
            })
        })
    }

    /// If Go's `newstack` itself has called the newest function, to switch to `to`, the frame
    /// that asked for more stack. A goroutine that is preempted leaves through the scheduler instead.
    pub(super) fn grown_frame(&mut self, to: Landing) -> Option<usize> {
        let call = Some(self.newest_call()).filter(|&call| call > 1)?;
        let site = self.lookup.edge(self.stack.frames[call].edge).site?;
        if self.lookup.spot(site).role != Role::GrowStack {
            return None;
        }
        self.caller_of(|callee| callee.return_address == to.address)
    }

    fn caller_of(&self, is_callee: impl Fn(&Frame) -> bool) -> Option<usize> {
        let callees = self.stack.frames.get(2..)?;
        Some(1 + callees.iter().rposition(|frame| frame.link != Link::Tail && is_callee(frame))?)
    }

    /// On entry to `setjmp`, notes that its caller can be come back to, where that call returns.
    pub(super) fn mark_if_set_jump(&mut self, to: Landing) {
        if to.spot.role != Role::SetJump || !to.spot.is_entry {
            return;
        }
        let call = self.newest_call();
        let frame_start = self.stack.frames[call - 1].start.instructions;
        let address = self.stack.frames[call].return_address;
        let mark = JumpMark { frame: call - 1, frame_start, address };
        while self.stack.marks.last().is_some_and(|last| !self.is_live(last)) {
            self.stack.marks.pop();
        }
        let mut same_frame =
            self.stack.marks.iter().rev().take_while(|old| old.frame == mark.frame);
        if mark.frame != 0 && !same_frame.any(|old| *old == mark) {
            self.stack.marks.push(mark);
        }
    }

    fn is_live(&self, mark: &JumpMark) -> bool {
        let frame = self.stack.frames.get(mark.frame);
        frame.is_some_and(|frame| frame.start.instructions == mark.frame_start)
    }
}
