//! Turns decoded Intel Processor Trace flow into profiles, tables and reports.
//!
//! Start with [`Analysis`]. It adds a recording up into a [`Profile`], or replays its sequence to
//! an [`Observer`]. The modules of [`output`] write either in some format.

mod analysis;
mod cost;
pub mod diff;
mod disassembly;
pub mod frames;
mod listing;
pub mod output;
pub mod profile;
mod replay;
mod source;
pub mod symbols;

pub use analysis::{Analysis, Progress, Scope};
pub use cost::Cost;
pub use frames::{CallKind, EdgeKey, Frame, FrameObserver, FunctionKey};
pub use profile::{ControlFlow, Profile, ProfileOptions, ThreadGap};
pub use replay::{Needs, Observer};
pub use source::SourceFinder;
