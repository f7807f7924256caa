//! The call stack, worked out from flow alone.
//!
//! A trace has no stack pointer, so frames are matched by return address. `effect` decides once
//! for each distinct step what it does to the stack. `live` and `machine` do the common things,
//! calls and the returns that match them, and `irregular` hands the rest to `unwinding`, `signals`, `v8`
//! and `stretches`. Between passes, `seeds` works out the stacks on which stretches begin.

mod catalog;
mod effect;
mod idioms;
mod irregular;
#[allow(unsafe_code, reason = "it keeps the top of the stack in a register")]
mod live;
mod machine;
mod seeds;
mod signals;
mod stack;
mod stretches;
mod unwinding;
mod v8;

pub use catalog::{CallKind, Edge, EdgeKey, FunctionKey};
pub(crate) use catalog::{Catalog, Lookup};
pub(crate) use effect::{After, Before, Effect};
pub(crate) use live::Live;
pub use machine::FrameObserver;
pub(crate) use machine::Machine;
pub(crate) use seeds::Seeds;
pub use stack::Frame;
pub(crate) use stack::Stack;
pub(crate) use stretches::Note;
