//! The perf.data container, and ptprof's additions to it.

pub mod extension;
pub(crate) mod fields;
pub mod layout;

pub use extension::{Backend, Extension, FORMAT_VERSION, FileIdentity, NamesKind};
