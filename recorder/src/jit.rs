//! What a JIT compiler publishes about its code: a perf map or a jitdump.

use std::io::Read;
use std::path::Path;
use std::time::{Duration, SystemTime};

use ptprof_decoder::{Extension, NamesKind};

use crate::procfs::{self, Mapping};
use crate::writer::encode;

/// Finds the names of generated code.
pub(crate) struct JitNames {
    started: SystemTime,
}

impl JitNames {
    pub fn new(_pid: u32) -> Self {
        // File times come from a clock that lags by up to a tick.
        JitNames { started: SystemTime::now() - Duration::from_millis(20) }
    }

    pub fn note_mapping(&mut self, _pid: u32, _tid: u32, _mapping: &Mapping) {}

    /// The records that hold the process's names.
    pub fn take(&mut self, pid: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Ok(mut file) = procfs::open_regular(Path::new(&format!("/tmp/perf-{pid}.map"))) {
            // An older file was left by another process with this id.
            if file.metadata().and_then(|data| data.modified()).is_ok_and(|at| at >= self.started) {
                let _ = file.read_to_end(&mut bytes);
            }
        }
        encode(&Extension::Names { pid, kind: NamesKind::PerfMap, bytes: &bytes })
    }
}
