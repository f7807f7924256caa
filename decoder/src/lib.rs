//! Decodes Intel Processor Trace recordings into the exact flow of blocks.
//!
//! Open a [`Recording`], then [`decode`] it to one [`Consumer`] for each core. This crate knows
//! nothing of symbols or call stacks: `ptprof-analysis` adds those.
//!
//! ```
//! use std::ops::ControlFlow;
//!
//! use ptprof_decoder::{Batch, Consumer, DecodeOptions, OpenOptions, Recording, decode};
//!
//! #[derive(Default)]
//! struct Instructions(u64);
//!
//! impl Consumer for Instructions {
//!     fn consume(&mut self, batch: &Batch<'_>) -> ControlFlow<()> {
//!         for &step in batch.pieces.iter().flat_map(|piece| &piece.steps) {
//!             for &run in batch.steps.step(step).runs {
//!                 self.0 += u64::from(batch.steps.run(run).instructions);
//!             }
//!         }
//!         ControlFlow::Continue(())
//!     }
//! }
//!
//! # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../testdata/recordings/v1-hardware.data").as_ref();
//! let recording = Recording::open(path, &OpenOptions::default())?;
//! let mut counters = [Instructions::default(), Instructions::default()];
//! decode(&recording, &DecodeOptions::default(), &mut counters);
//! assert!(counters[0].0 + counters[1].0 > 0);
//! # Ok::<(), ptprof_decoder::Error>(())
//! ```

#![deny(unsafe_code)]

#[allow(unsafe_code, reason = "it maps files")]
mod bytes;
pub mod code;
pub mod config;
pub mod errata;
pub mod error;
#[allow(unsafe_code, reason = "it has the hot loop, and the binding to libipt")]
pub mod flow;
pub mod jitdump;
pub mod limits;
#[allow(unsafe_code, reason = "it prefetches")]
mod memory;
pub mod packet;
pub mod perf;
pub mod range_map;
pub mod recording;
mod scanner;
pub mod schedule;
pub mod stream;
mod tasks;
pub mod time;

pub use bytes::Bytes;
pub use code::{
    Code, CodeAddress, Mapping, MissingCode, Object, ObjectId, ObjectKind, Space, SpaceId,
    Unavailable, Validity,
};
pub use config::{AddressFilter, Cpu, TraceConfig, TscConversion};
pub use errata::Errata;
pub use error::{Defect, Error};
pub use flow::{
    Arrival, Batch, Block, BlockKey, Branch, Cause, Consumer, DecodeOptions, Event, ExitKind, Gap,
    GapReason, InOrder, Instruction, Phrasing, Piece, Run, RunId, Step, StepId, Steps, Target,
    decode,
};
pub use memory::{make_room, prefetch};
pub use packet::{Ip, ItemBlock, Packet, PacketError, Packets, find_psb};
pub use perf::{Backend, Extension, FORMAT_VERSION, FileIdentity, NamesKind};
pub use recording::{Decoder, Info, OpenOptions, Recording, Thread, ThreadId};
pub use schedule::Slice;
pub use stream::{Buffer, Loss, Stream, Turn};
pub use time::Timer;
