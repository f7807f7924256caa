//! One module for each output format. None of them decodes or tracks frames by itself.

pub mod annotate;
pub mod callgrind;
pub mod diff;
pub mod lcov;
mod overview;
mod page;
pub mod parquet;
pub mod perfetto;
mod place;
pub mod stacks;
pub mod summary;
mod text;
pub mod trace;

use std::io::{self, Write};

pub use overview::Overview;
pub use page::Screen;
pub use place::Place;
use ptprof_decoder::Recording;
pub use text::{command_line, one_line};

use crate::profile::ThreadGap;

/// Says in one line why the flow is not whole, if it is not. Every output carries this.
pub fn incompleteness(recording: &Recording, gaps: &[ThreadGap]) -> Option<String> {
    let of_gaps = gaps.first().map(|first| match gaps.len() {
        1 => format!("1 gap: {}", first.gap.reason),
        count => format!("{count} gaps, the first: {}", first.gap.reason),
    });
    let reasons: Vec<_> = recording.info().incomplete.iter().cloned().chain(of_gaps).collect();
    (!reasons.is_empty()).then(|| one_line(&reasons.join("; ")).into_owned())
}

/// Writes a summary or a comparison as JSON.
pub fn write_json(value: &impl serde::Serialize, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}
