//! Decodes Intel Processor Trace recordings into the exact flow of blocks.

mod bytes;
pub mod code;
pub mod config;
pub mod errata;
pub mod error;
pub mod flow;
pub mod jitdump;
pub mod limits;
pub mod packet;
pub mod perf;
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
    Arrival, Batch, Block, Branch, Cause, Consumer, DecodeOptions, Event, ExitKind, Gap, GapReason,
    InOrder, Instruction, Piece, Run, RunId, Step, StepId, Steps, Target, decode,
};
pub use packet::{Ip, ItemBlock, Packet, PacketError, Packets, find_psb};
pub use perf::{Backend, Extension, FORMAT_VERSION, FileIdentity, NamesKind};
pub use recording::{Decoder, Info, OpenOptions, Recording, Thread, ThreadId};
pub use schedule::Slice;
pub use stream::{Buffer, Loss, Stream, Turn};
pub use time::Timer;
