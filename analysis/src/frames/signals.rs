//! Signal handlers, which nest in what they interrupt.
//!
//! The kernel enters a handler as if it had been called from the *restorer*, a few instructions
//! that ask for `sigreturn`. That system call resumes the thread where the signal struck.

use ptprof_decoder::{CodeAddress, ExitKind, Target};

use super::catalog::{CallKind, Edge};
use super::idioms;
use super::irregular::Landing;
use super::machine::{FrameObserver, Machine};
use super::stack::{Link, Signal, UNKNOWN_ADDRESS};
use crate::Cost;

/// Whether a thread that stood at `address` goes on from there, or has been backed up to
/// restart its system call.
fn goes_on_at(address: u64, to: Landing) -> bool {
    const SYSCALL_BYTES: u64 = 2;
    to.address == address || to.address == address.wrapping_sub(SYSCALL_BYTES)
}

impl Machine<'_, '_> {
    /// The kernel has sent the thread elsewhere than `expected`.
    pub(super) fn resume(
        &mut self,
        from: Option<(CodeAddress, ExitKind)>,
        expected: Target,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        let site = from.map(|from| from.0).or(expected.code);
        let Some((syscall, ExitKind::Syscall)) = from else {
            return self.divert(to, site, expected.address, clock, observer);
        };
        if self.top().link == Link::Restorer {
            self.return_from_signal(to, clock, observer);
        } else if idioms::is_signal_return(syscall, self.lookup.symbols) {
            // The flow began inside the handler, so the restorer has an outer frame of its own.
            if self.newest_call() == 1 {
                self.infer_outer(to, clock, observer);
            } else {
                self.unwind(to, clock, observer);
            }
        } else if !goes_on_at(expected.address, to) {
            self.divert(to, site, expected.address, clock, observer);
        }
    }

    fn divert(
        &mut self,
        to: Landing,
        site: Option<CodeAddress>,
        struck_at: u64,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        // Without symbols a handler is no entry, but neither is it in a function that is running.
        if !to.spot.is_entry && self.newest_frame_in(to).is_some() {
            return self.unwind(to, clock, observer);
        }
        let index = self.stack.frames.len();
        let older = self.stack.signals.partition_point(|signal| signal.frame < index);
        self.stack.signals.truncate(older);
        self.stack.signals.push(Signal { frame: index, site, struck_at });
        let callee = to.spot.function;
        let edge = self.edge_key(Edge { site, ..Edge::without_site(callee, CallKind::Signal) });
        self.open(edge, callee, Link::Signal, UNKNOWN_ADDRESS, clock, observer);
    }

    /// The handler whose frame has this index returns.
    pub(super) fn leave_handler(
        &mut self,
        index: usize,
        to: Landing,
        clock: &Cost,
        observer: &mut impl FrameObserver,
    ) {
        self.close_above(index - 1, clock, observer);
        // A handler that the runtime injected, as Go's preemption is, returns straight back.
        if self.signal_of(index).struck_at != to.address {
            self.push_silent(Link::Restorer, UNKNOWN_ADDRESS);
        }
    }

    fn return_from_signal(&mut self, to: Landing, clock: &Cost, observer: &mut impl FrameObserver) {
        let signal = self.signal_of(self.stack.frames.len() - 1);
        self.close(clock, true, observer);
        if goes_on_at(signal.struck_at, to) {
            return;
        }
        if to.spot.is_entry {
            // Another signal was due, or the handler put a call into its context.
            self.divert(to, signal.site, signal.struck_at, clock, observer);
        } else {
            self.unwind(to, clock, observer);
        }
    }

    /// The signal whose frame has, or had, this index.
    pub(super) fn signal_of(&self, frame: usize) -> Signal {
        let signal = self.stack.signals.iter().rfind(|signal| signal.frame == frame);
        signal.copied().unwrap_or(Signal { frame, site: None, struck_at: UNKNOWN_ADDRESS })
    }
}
