//! How much a recording may hold. Past these it is refused while it is opened.

use crate::error::Defect;

/// An upper bound on the count of something.
#[derive(Clone, Copy, Debug)]
pub struct Limit {
    /// What is counted.
    pub what: &'static str,
    /// The highest count allowed.
    pub most: usize,
}

impl Limit {
    pub(crate) fn check(self, count: usize) -> Result<(), Defect> {
        if count > self.most {
            return Err(Defect::TooLarge { what: self.what, limit: self.most });
        }
        Ok(())
    }
}

/// Events that were recorded side by side.
pub const ATTRIBUTES: Limit = Limit { what: "event attributes", most: 1 << 12 };
/// Ids of those events: about one for each event, CPU and attached thread.
pub const EVENT_IDS: Limit = Limit { what: "event ids", most: 1 << 22 };
/// Processors have two to four address ranges.
pub const FILTERS: Limit = Limit { what: "address filters", most: 64 };
/// Switches, mappings, names, pieces of code and pieces of trace.
pub const RECORDS: Limit = Limit { what: "side-band records", most: 1 << 25 };
/// Threads over the whole run.
pub const THREADS: Limit = Limit { what: "threads", most: 1 << 22 };
/// Mapped files and versions of generated or patched code.
pub const OBJECTS: Limit = Limit { what: "objects", most: 1 << 20 };
/// Ranges of code in all processes, and the work of overlaying them.
pub const CODE_RANGES: Limit = Limit { what: "ranges of code", most: 1 << 24 };
/// Generated and patched code, in all its versions.
pub const SAVED_CODE: Limit = Limit { what: "bytes of generated code", most: u32::MAX as usize };
/// How far `perf record -z` data may expand, beyond its first mebibytes.
pub const EXPANSION: Limit = Limit { what: "bytes for each compressed byte", most: 1000 };
