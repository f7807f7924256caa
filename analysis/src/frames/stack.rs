//! What is known of one thread between two steps.

use ptprof_decoder::CodeAddress;

use super::catalog::{EdgeKey, FunctionKey};
use super::stretches::Stretch;
use crate::Cost;

/// The return address of a frame whose call was not seen.
pub(super) const UNKNOWN_ADDRESS: u64 = 0;

/// How a frame ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum Link {
    /// At its own return.
    Call,
    /// Together with the frame below, whose return address it shares.
    Tail,
    /// At its own return, which leads to the code that calls `sigreturn`.
    Signal,
    /// It only stands for that code, until the thread resumes.
    Restorer,
    /// At its own return, wherever that leads: its call was not seen.
    Outer,
    /// It only stands for a return that switches fibers, until that arrives.
    Switch,
}

/// One activation of a function.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Frame {
    /// The thread's clock when it was opened.
    pub start: Cost,
    pub(super) return_address: u64,
    /// How it was opened.
    pub edge: EdgeKey,
    /// Its function.
    pub function: FunctionKey,
    /// How many visible frames lie below it, plus one if it is visible itself.
    pub(super) height: u32,
    pub(super) link: Link,
    pub(super) flags: u8,
}

impl Frame {
    pub(super) const NESTED: u8 = 1;
    pub(super) const CALLER_NESTED: u8 = 2;
    pub(super) const EDGE_NESTED: u8 = 4;
    /// Observers are not told of it.
    pub(super) const SILENT: u8 = 8;
    /// Observers are not told of its steps either: it is outside `--within`.
    pub(super) const HIDDEN: u8 = 16;
    /// A stub is running, and has yet to show the real callee.
    pub(super) const PENDING: u8 = 32;
    pub(super) const RESUMED: u8 = 64;

    /// Lies below every stack, so that there is always a top.
    pub(super) fn floor(flags: u8) -> Self {
        Self {
            start: Cost::default(),
            return_address: UNKNOWN_ADDRESS,
            edge: EdgeKey(u32::MAX),
            function: FunctionKey(u32::MAX),
            height: 0,
            link: Link::Outer,
            flags: flags | Self::SILENT,
        }
    }

    /// Whether observers are told of this frame. Stacks also hold frames that they are not.
    pub fn is_visible(&self) -> bool {
        self.flags & Self::SILENT == 0
    }

    /// How many visible frames lie below this visible one.
    pub fn depth(&self) -> u32 {
        self.height.saturating_sub(1)
    }

    /// Whether this visible frame has none below it.
    #[inline(always)]
    pub(crate) fn is_outermost(&self) -> bool {
        self.height == 1
    }

    /// Whether a frame below is of the same function.
    pub fn is_nested(&self) -> bool {
        self.flags & Self::NESTED != 0
    }

    /// Whether the frame that opened this one is nested.
    pub fn is_caller_nested(&self) -> bool {
        self.flags & Self::CALLER_NESTED != 0
    }

    /// Whether a frame below was opened by the same edge.
    pub fn is_edge_nested(&self) -> bool {
        self.flags & Self::EDGE_NESTED != 0
    }

    /// Whether the trace shows how it was opened.
    pub fn has_start(&self) -> bool {
        self.link != Link::Outer && !self.is_resumed()
    }

    /// Whether it continues a call that was closed when its fiber was switched out. It has that
    /// call's edge, and is no further call.
    #[inline(always)]
    pub fn is_resumed(&self) -> bool {
        self.flags & Self::RESUMED != 0
    }

    #[inline(always)]
    pub(crate) fn is_hidden(&self) -> bool {
        self.flags & Self::HIDDEN != 0
    }
}

/// A signal whose handler has been entered.
#[derive(Clone, Copy, Debug)]
pub(super) struct Signal {
    /// The index of the handler's frame.
    pub frame: usize,
    /// The last instruction before it.
    pub site: Option<CodeAddress>,
    /// Where the thread would otherwise have gone on.
    pub struck_at: u64,
}

/// A place that `longjmp` can lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct JumpMark {
    /// The index of the frame that called `setjmp`.
    pub frame: usize,
    /// That frame's start, which tells it from later ones at the same index.
    pub frame_start: u64,
    pub address: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Stack {
    /// Empty until the thread first runs, then the floor and the frames from the outermost on.
    pub(super) frames: Vec<Frame>,
    pub clock: Cost,
    /// The notes on the current stretch, if any are wanted, and the clock at its beginning.
    pub(super) stretch: Option<(u64, Stretch)>,
    /// Whether a timestamp has come since the flow began or broke off.
    pub(super) has_time: bool,
    pub(super) marks: Vec<JumpMark>,
    pub(super) signals: Vec<Signal>,
    /// How many frames V8 has passed so far in its search for an exception's handler.
    pub(super) frames_passed: u32,
}
