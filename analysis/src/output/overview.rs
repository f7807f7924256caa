//! What reports say of a recording as a whole.

use ptprof_decoder::Backend;
use serde::Serialize;

use super::{command_line, incompleteness};
use crate::{Analysis, Profile, ThreadGap};

/// What ran, and how it was seen.
#[derive(Clone, Debug, Serialize)]
pub struct Overview {
    /// The command line.
    pub command: String,
    /// `hardware`, `software`, `perf` or `imported`.
    pub backend: String,
    /// As a shell reports it, if the recorder saw the program end.
    pub exit_status: Option<i32>,
    /// All instructions in scope.
    pub instructions: u64,
    /// Whether the trace is whole.
    pub is_complete: bool,
    /// Why it is not.
    pub incomplete: Option<String>,
    /// How many gaps it has.
    pub gaps: usize,
    /// The address filters that it was recorded with, or an empty string.
    pub filters: String,
    /// The function that the scope was narrowed to.
    pub within: Option<String>,
    #[serde(skip)]
    pub(crate) origin: &'static str,
}

impl Overview {
    pub(crate) fn new(analysis: &Analysis<'_>, profile: &Profile) -> Self {
        Self::of(analysis, profile.total.instructions, &profile.gaps)
    }

    pub(crate) fn of(analysis: &Analysis<'_>, instructions: u64, gaps: &[ThreadGap]) -> Self {
        let info = analysis.recording.info();
        let incomplete = incompleteness(analysis.recording, gaps);
        Self {
            command: command_line(analysis.recording),
            backend: info.backend.to_string(),
            exit_status: info.exit_status,
            instructions,
            is_complete: incomplete.is_none(),
            incomplete,
            gaps: gaps.len(),
            filters: info.filters.clone(),
            within: analysis.scope.within.clone(),
            origin: match info.backend {
                Backend::Hardware => "Intel PT",
                Backend::Software => "software recorder",
                Backend::Imported => "imported trace",
                Backend::Perf => "Intel PT, by perf",
            },
        }
    }

    /// Says how the program ended, unless that was well.
    pub(crate) fn failure(&self) -> Option<String> {
        const CRASHES: [(i32, &str); 6] =
            [(4, "ILL"), (5, "TRAP"), (6, "ABRT"), (7, "BUS"), (8, "FPE"), (11, "SEGV")];
        let status = self.exit_status.filter(|&status| status != 0)?;
        Some(match CRASHES.iter().find(|(signal, _)| status == 128 + signal) {
            Some((_, name)) => {
                format!(
                    "Exit status {status} (SIG{name}): `ptprof trace --last 20` shows the way there"
                )
            }
            None => format!("Exit status {status}"),
        })
    }

    /// A line that says what the figures leave out on purpose.
    pub(crate) fn narrowing(&self) -> Option<String> {
        let within = self.within.iter().map(|function| format!("within {function}"));
        let filters = (!self.filters.is_empty()).then(|| format!("traced with {}", self.filters));
        let parts: Vec<_> = within.chain(filters).collect();
        (!parts.is_empty()).then(|| format!("Only {}", parts.join(", ")))
    }
}
