//! The way in: a recording with its symbols, and which part of its flow is of interest.

use std::num::NonZeroUsize;
use std::sync::OnceLock;

use ptprof_decoder::{Recording, ThreadId};

use crate::frames::{Catalog, Edge, EdgeKey, FunctionKey, Seeds};
use crate::symbols::{FunctionRef, Symbols};

/// Is told how far a pass over the trace has come: a further `bytes` of `total_bytes` are done.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// The part of the flow that is looked at.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Scope {
    /// Only these threads.
    pub threads: Option<Vec<ThreadId>>,
    /// Only while the function of this name or symbol is on the stack. Parameters may be left off.
    pub within: Option<String>,
}

/// Answers questions about a recording. Start with [`Analysis::profile`] for totals, or
/// [`Analysis::replay`] for the sequence.
pub struct Analysis<'a> {
    /// The recording.
    pub recording: &'a Recording,
    /// Its names and lines.
    pub symbols: &'a Symbols<'a>,
    /// What is looked at. Everything, by default.
    pub scope: Scope,
    /// How many threads decode. All cores, by default. No result depends on it. Other parallel work
    /// goes to rayon's current pool.
    pub jobs: NonZeroUsize,
    /// As [`DecodeOptions::shares_code`](ptprof_decoder::DecodeOptions::shares_code), and off by
    /// default. It must not change after the first pass.
    pub shares_code: bool,
    /// Called after each batch of trace.
    pub progress: Option<Progress<'a>>,
    pub(crate) catalog: Catalog,
    /// Set once a whole pass has found the frames that were open where the trace began.
    pub(crate) seeds: OnceLock<Seeds>,
}

impl<'a> Analysis<'a> {
    /// Looks at all of `recording`, on all cores.
    pub fn new(recording: &'a Recording, symbols: &'a Symbols<'a>) -> Self {
        Self {
            recording,
            symbols,
            scope: Scope::default(),
            jobs: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            shares_code: false,
            progress: None,
            catalog: Catalog::default(),
            seeds: OnceLock::new(),
        }
    }

    /// The function of a frame. This takes a lock: remember the answer.
    pub fn function(&self, key: FunctionKey) -> FunctionRef {
        self.catalog.function(key)
    }

    /// The edge of a frame. This takes a lock: remember the answer.
    pub fn edge(&self, key: EdgeKey) -> Edge {
        self.catalog.edge(key)
    }
}
