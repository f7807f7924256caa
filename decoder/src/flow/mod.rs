//! From packets to the exact sequence of block runs.
//!
//! ```text
//! packets --tokens--> TNT bits, TIP targets --hot loop--> step ids --stitch--> Consumer
//!    |                                         |  miss       ^
//!    +--- rare packets --> rules --------------+--> walker --+
//! ```
//!
//! The flow rules are written once: `walker` says what an instruction does with a packet, and
//! `rules` what a sequence of packets means. Everything else makes them fast. A [`Step`] is
//! what the walker did from one state on one input; it is worked out once, and afterwards costs
//! one table look-up, or a share of one in a `phrase`. A [`Consumer`] likewise works out once what a step means to it.
//!
//! Start at [`decode`].

mod batch;
mod block;
mod cache;
mod driver;
mod engine;
mod follower;
mod graph;
mod hot;
mod lane;
mod leg;
#[cfg(feature = "libipt")]
mod libipt;
mod order;
mod phrase;
mod piece;
mod reader;
mod returns;
mod rules;
mod step;
mod stitch;
mod tokens;
mod walker;

pub use block::{Block, BlockKey, Branch, ExitKind, Instruction};
pub use driver::{Batch, Consumer, DecodeOptions, decode};
pub use order::InOrder;
pub use phrase::Phrasing;
pub use piece::{Event, Gap, GapReason, Piece};
pub use step::{Arrival, Cause, Run, RunId, Step, StepId, Steps, Target};
