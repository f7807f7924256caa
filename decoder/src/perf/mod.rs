//! The perf.data container, and ptprof's additions to it.

mod attributes;
mod compressed;
pub mod extension;
mod features;
pub(crate) mod fields;
pub(crate) mod index;
pub mod layout;
pub(crate) mod sideband;
pub(crate) mod trace_info;

pub use extension::{Backend, Extension, FORMAT_VERSION, FileIdentity, NamesKind};
