//! One module for each output format. None of them decodes or tracks frames by itself.

pub mod callgrind;
pub mod parquet;
mod text;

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
