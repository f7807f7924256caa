//! The call stack, worked out from flow alone.
//!
//! A trace has no stack pointer, so frames are matched by return address. `effect` decides once
//! for each distinct step what it does to the stack. `machine` does the common things, calls and
//! the returns that match them, and `irregular` all the rest.

mod catalog;
mod effect;
mod irregular;
mod machine;
mod stack;

pub use catalog::{CallKind, Edge, EdgeKey, FunctionKey};
pub(crate) use catalog::{Catalog, Lookup};
pub(crate) use effect::{After, Before, Effect};
pub use machine::FrameObserver;
pub(crate) use machine::Machine;
pub use stack::Frame;
pub(crate) use stack::{Seeds, Stack};
