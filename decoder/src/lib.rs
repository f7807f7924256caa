//! Decodes Intel Processor Trace recordings into the exact flow of blocks.

pub mod perf;

pub use perf::{Backend, Extension, FORMAT_VERSION, FileIdentity, NamesKind};
