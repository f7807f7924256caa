//! How reports name a place in the code.

use std::sync::Arc;

use ptprof_decoder::CodeAddress;
use serde::Serialize;

use super::page::Row;
use crate::source::{innermost_inlined, short_file_line};
use crate::symbols::{InlineFrame, Symbols};

/// An instruction, as the binary and as the source have it.
#[derive(Clone, Debug, Serialize)]
pub struct Place {
    /// `function+0x1a`.
    pub location: String,
    /// The innermost function that was inlined there.
    pub inlined: Option<Arc<str>>,
    /// The source file.
    pub file: Option<Arc<str>>,
    /// The line in it.
    pub line: Option<u32>,
}

impl Place {
    pub(crate) fn new(symbols: &Symbols<'_>, at: CodeAddress, frames: &[InlineFrame]) -> Self {
        let line = frames.last().and_then(|frame| frame.line.as_ref());
        Self {
            location: symbols.location(at),
            inlined: innermost_inlined(frames),
            file: line.map(|line| line.file.clone()),
            line: line.map(|line| line.line),
        }
    }

    pub(crate) fn row<const N: usize>(&self, figures: [String; N]) -> Row {
        let source = self.file.as_deref().zip(self.line);
        Row {
            host: self.inlined.as_ref().map(|_| self.location.clone()),
            source: source.map(|(file, line)| short_file_line(file, line)),
            ..Row::new(figures, self.inlined.as_deref().unwrap_or(&self.location))
        }
    }
}
