//! What all threads of one recording share.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use crate::Error;
use crate::clock::TscClock;
use crate::writer::Writer;

/// How many threads at a time get a whole ring of log, which is 4 MiB. The others wait while
/// their one segment is packed.
const DEEP_RINGS: u32 = 16;

/// How to record in software.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub compress_returns: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { compress_returns: true }
    }
}

/// One recording under way.
pub struct Session {
    pub writer: Writer,
    pub clock: TscClock,
    pub settings: Settings,
    streams: AtomicU32,
    threads: AtomicU32,
    deep_rings: AtomicU32,
    why_not_tracing: OnceLock<String>,
    why_incomplete: OnceLock<&'static str>,
    failure: OnceLock<Error>,
    is_program_stopped: AtomicBool,
}

impl Session {
    pub fn new(writer: Writer, clock: TscClock, settings: Settings) -> Self {
        Session {
            writer,
            clock,
            settings,
            streams: AtomicU32::new(0),
            threads: AtomicU32::new(0),
            deep_rings: AtomicU32::new(DEEP_RINGS),
            why_not_tracing: OnceLock::new(),
            why_incomplete: OnceLock::new(),
            failure: OnceLock::new(),
            is_program_stopped: AtomicBool::new(false),
        }
    }

    pub fn next_stream_index(&self) -> u32 {
        self.streams.fetch_add(1, SeqCst)
    }

    /// Counts a thread in, and returns how many others are being traced.
    pub fn add_thread(&self) -> u32 {
        self.threads.fetch_add(1, SeqCst)
    }

    pub fn remove_thread(&self) {
        self.threads.fetch_sub(1, SeqCst);
    }

    /// Whether a thread may have a whole ring. If so, it must return it.
    pub fn take_deep_ring(&self) -> bool {
        self.deep_rings.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok()
    }

    pub fn return_deep_ring(&self) {
        self.deep_rings.fetch_add(1, SeqCst);
    }

    /// From now on threads leave the code cache and run natively.
    pub fn stop_tracing(&self, reason: String) {
        let _ = self.why_not_tracing.set(reason);
    }

    pub fn why_not_tracing(&self) -> Option<&str> {
        self.why_not_tracing.get().map(String::as_str)
    }

    pub fn is_tracing(&self) -> bool {
        self.why_not_tracing.get().is_none()
    }

    /// Something has run that the recording lacks.
    pub fn mark_incomplete(&self, reason: &'static str) {
        let _ = self.why_incomplete.set(reason);
    }

    pub fn why_incomplete(&self) -> Option<String> {
        self.why_incomplete.get().map(|&reason| reason.to_owned())
    }

    /// Ends the recording. The tracer kills the program when it next wakes. The first cause counts.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.set(error);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn set_program_stopped(&self, is_stopped: bool) {
        self.is_program_stopped.store(is_stopped, SeqCst);
    }

    /// Whether job control has stopped the process that was launched.
    pub fn is_program_stopped(&self) -> bool {
        self.is_program_stopped.load(SeqCst)
    }

    pub fn end(self) -> (Writer, Option<Error>) {
        (self.writer, self.failure.into_inner())
    }
}

/// Refuses the program that thread `tid` runs. `deed` is worded to follow "the program".
pub fn refusal(tid: u32, deed: &str) -> Error {
    let program = std::fs::read_link(format!("/proc/{tid}/exe")).unwrap_or_default();
    Error::Refused(format!(
        "the program {program:?} {deed}, which the software recorder cannot follow: \
         record it on a machine with Intel PT"
    ))
}
