//! Turns decoded Intel Processor Trace flow into profiles, tables and reports.
//!
//! Start with [`Analysis`]. It adds a recording up into a [`Profile`], or replays its sequence to
//! an [`Observer`]. The modules of [`output`] write either in some format.
//!
//! ```
//! use ptprof_analysis::symbols::{SymbolOptions, Symbols};
//! use ptprof_analysis::{Analysis, ProfileOptions};
//! use ptprof_decoder::{OpenOptions, Recording};
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata/recordings/v1-software.data").as_ref();
//! let recording = Recording::open(path, &OpenOptions::default())?;
//! let symbols = Symbols::new(&recording, &SymbolOptions::default());
//! let profile = Analysis::new(&recording, &symbols).profile(&ProfileOptions::default());
//! for function in &profile.functions {
//!     let name = symbols.name(function.symbol).name;
//!     println!("{name}: {} calls, {} instructions", function.calls, function.own.instructions);
//! }
//! assert!(profile.gaps.is_empty() && profile.total.instructions > 0);
//! # Ok::<(), ptprof_decoder::Error>(())
//! ```

#![deny(unsafe_code)]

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
